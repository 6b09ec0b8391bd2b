"""`compare`: whether a port plays the same game as its original, or as its own recording."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Collection, Mapping
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

from marlspec.api.arguments import known_codes, known_limits
from marlspec.api.diagnose import facts_of
from marlspec.compare.comparison import RULES, Comparison
from marlspec.compare.with_original import WithOriginal
from marlspec.compare.with_recording import WithRecording
from marlspec.envs.preflight import keeping_random_state
from marlspec.harness.plays.factory import EnvFactory, Target
from marlspec.harness.scheduler import Budget, run_checks
from marlspec.layout.validation.tolerance import Tolerance
from marlspec.problems import bad_argument
from marlspec.report.report import Report


def compare(
    port: Target,
    original: Target | str | os.PathLike[str],
    *,
    state_of: Callable[[Any], Any] | None = None,
    outputs_of: Callable[[Any], Any] | None = None,
    actions_of: Callable[[Any], Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    policy: Any = None,
    seed: int = 0,
    seconds: float | None = None,
    ignore: Collection[str] | str = (),
    rtol: float = 1e-4,
    atol: float = 1e-5,
) -> Report:
    """Find where a port plays differently from its original, or an env from its recording.

    The original is played, with a search for rare events. At each step the port is given the
    original's state and the same legal actions, and must give the same outputs, or draw them from
    the same distribution. Agents are paired in order. An agent's observations are paired by their
    names, or else flattened and joined in their declared order.

    Args:
        port: A `FunctionalEnv` or a `VmapEnv`, as an instance, a class or a factory. Any other env
            needs a recording, or an original that draws the same numbers from the same seed.
        original: A PettingZoo, Gymnasium or TorchRL env in the same forms, or a file from `record`.
        state_of: A function from the original to the port's state for one env, or for each env
            of a batched original. An original on marlspec with the same state needs none.
        outputs_of: A function from one env's outputs in the original, as dicts by group, to those
            outputs of the port that are encoded differently.
        actions_of: A function from one env's actions, as `transition` takes them, to the
            original's actions by group.
        kwargs: The keywords of the port's constructor.
        policy: A policy for the port. It plays half of the envs, to reach events that need skill.
        seed: The same seed gives the same report, unless `seconds` cuts the search short.
        seconds: How long to look for a difference. By default the search ends when no new kind of
            step comes. With a recording, this is the time for testing its facts again.
        ignore: Codes of problems to leave out.
        rtol: The relative tolerance for floating-point outputs.
        atol: The absolute tolerance, which is added to the relative one.

    Returns:
        A report with the first difference, and with `compared`, which says what was compared how
        often. `raise_errors()` turns it into a test.

    Raises:
        SpecError: For a wrong call, for two sides that cannot be paired, or for a file that is
            damaged or of another layout.

    Examples:
        >>> from marlspec.examples import Swarm, VmapSwarm
        >>> compare(VmapSwarm(horizon=3), Swarm(horizon=3)).problems
        []
    """
    seconds = known_limits(seed, None, seconds)
    functions = {"state_of": state_of, "outputs_of": outputs_of, "actions_of": actions_of}
    _refuse_bad_options(functions, rtol, atol)
    ignored, factory = known_codes(ignore), EnvFactory(port, None, kwargs)
    against: WithRecording | WithOriginal
    if isinstance(original, str | os.PathLike):
        for name in (name for name, x in (functions | {"policy": policy}).items() if x is not None):
            message = f"{name}= has no use with a recording, whose plays are fixed"
            raise bad_argument(message, "leave it out; record takes a policy")
        facts = partial(facts_of, port, factory.kwargs, seed, seconds) if seconds else None
        against, seconds = WithRecording(Path(original), facts), None
    else:
        against = WithOriginal(EnvFactory(original, None, None), policy, functions)
    run = Comparison(factory, seed, ignored, Budget(seconds), Tolerance(rtol, atol))
    with keeping_random_state(), run.closing:
        return run_checks(run, [*against.checks(), RULES])


def _refuse_bad_options(functions: Mapping[str, Any], rtol: Any, atol: Any) -> None:
    for name, function in functions.items():
        if function is not None and not callable(function):
            message = f"{name} is a {type(function).__name__}"
            raise bad_argument(message, "pass a function")
    if not all(isinstance(x, Real) and 0 <= float(x) < math.inf for x in (rtol, atol)):
        message = f"cannot use rtol={rtol!r}, atol={atol!r}"
        raise bad_argument(message, "pass numbers that are not negative")
