"""`compare`: whether a port plays the same game as its original, or as its own recording."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Callable, Collection, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

from marlspec.api.diagnose import refuse_bad_limits
from marlspec.compare.judging import Tolerance
from marlspec.compare.with_original import WithOriginal
from marlspec.compare.with_recording import WithRecording
from marlspec.envs.preflight import keeping_random_state
from marlspec.harness.findings import conclude
from marlspec.harness.plays.factory import EnvFactory, Target
from marlspec.problems import refusal
from marlspec.report.codes import known_codes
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
    """Find where a port is another game than its original, or than its own recording.

    The original is played, with a search for rare events. At each step the port is given the
    original's state and the same legal actions, and must give the same outputs, or draw them from
    the same distribution. Agents are paired in order. An agent's observations are paired by their
    names, or else flattened and joined in their declared order.

    Args:
        port: A `FunctionalEnv` or a `VmapEnv`, as an instance, a class or a factory. Any other env
            can be held to a recording, or to an original that draws the same numbers from a seed.
        original: A PettingZoo, Gymnasium or TorchRL env in the same forms, or a file from `record`.
        state_of: From the original, the port's state for one env; for a batched original, for
            each of its envs. An original on marlspec with the same state needs none.
        outputs_of: From one env's outputs in the original, as dicts by group, those of the port's
            outputs that are encoded otherwise.
        actions_of: From one env's actions, as `transition` takes them, the original's by group.
        kwargs: The keywords of the port's constructor.
        policy: A policy for the port, which plays half of the envs, to reach its events.
        seed: The same seed gives the same report, unless time cuts it short.
        seconds: How long to look for a difference. By default it is 8 seconds of CPU time, or
            until nothing new happens. With a recording, it is the time for trying its facts again.
        ignore: Codes of problems to leave out.
        rtol: The share of a floating-point output by which it may differ.
        atol: The amount by which it may differ besides.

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
    refuse_bad_limits(seed, None, seconds)
    functions = {"state_of": state_of, "outputs_of": outputs_of, "actions_of": actions_of}
    _refuse_bad_options(functions, rtol, atol)
    ignored, factory = known_codes(ignore), EnvFactory(port, None, kwargs)
    report = Report(factory.name)
    settings = factory, report, seed, seconds, Tolerance(rtol, atol)
    run: WithRecording | WithOriginal
    if isinstance(original, str | os.PathLike):
        for name in (name for name, x in (functions | {"policy": policy}).items() if x is not None):
            message = f"{name}= has no use with a recording, whose plays are fixed"
            raise refusal(message, "leave it out; record takes a policy", code="bad_argument")
        findings = (run := WithRecording(*settings)).run(Path(original), port)
    else:
        other = EnvFactory(original, None, None)
        findings = (run := WithOriginal(*settings)).run(other, policy, **functions)
    with keeping_random_state(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # every copy of the original would repeat them
        run.enter("steps", findings)
    conclude(report, {"steps": run.gaps}, ignored)
    return report


def _refuse_bad_options(functions: Mapping[str, Any], rtol: Any, atol: Any) -> None:
    for name, function in functions.items():
        if function is not None and not callable(function):
            message = f"{name} is a {type(function).__name__}"
            raise refusal(message, "pass a function", code="bad_argument")
    if not all(isinstance(x, Real) and 0 <= float(x) < math.inf for x in (rtol, atol)):
        message = f"cannot use rtol={rtol!r}, atol={atol!r}"
        raise refusal(message, "pass numbers that are not negative", code="bad_argument")
