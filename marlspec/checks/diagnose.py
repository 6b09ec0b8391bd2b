"""`check` and `diagnose`: every check of an env, in an order that gives one problem per cause."""

from __future__ import annotations

import importlib
import math
import pkgutil
from collections.abc import Callable, Collection, Mapping
from numbers import Real
from typing import Any

from marlspec.checks import env
from marlspec.checks.codes import known_codes
from marlspec.checks.facts import known_promises
from marlspec.checks.replay.factory import EnvFactory, Target
from marlspec.checks.replay.tester import EnvTester
from marlspec.checks.report import Report
from marlspec.checks.runner import Runner, in_order
from marlspec.problems import refusal

CHECKS = in_order(
    importlib.import_module(f"{env.__name__}.{module.name}").CHECK
    for module in pkgutil.iter_modules(env.__path__)
)


def check(target: Target, *, strict: bool = False, **options: Any) -> Report:
    """`diagnose`, as a test.

    Args:
        target: Any TorchRL or PettingZoo env, as an instance, a class or a factory.
        strict: Whether warnings fail too.
        **options: Those of `diagnose`.

    Returns:
        The report, if the env passes.

    Raises:
        SpecError: With every error found, or for a wrong call.

    Examples:
        >>> from marlspec.examples import Swarm
        >>> check(Swarm, kwargs={"horizon": 4}).problems
        []
    """
    return diagnose(target, **options).raise_errors(strict)


def diagnose(
    target: Target,
    *,
    sizes: Mapping[str, Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    policy: Any = None,
    seed: int = 0,
    steps: int = 200,
    ignore: Collection[str] | str = (),
    progress: Callable[[str], object] = lambda name: None,
    promises: Collection[str] | str = (),
    seconds: float | None = None,
) -> Report:
    """Look for faults in an env, and find out the facts of its game.

    Args:
        target: Any TorchRL or PettingZoo env, as an instance, a class or a factory.
        sizes: The constructor's keywords that may be varied, at your own values.
        kwargs: The constructor's other keywords.
        policy: A policy to check against the env.
        seed: The same seed gives the same report, unless a time budget cuts it short.
        steps: The most steps of one episode.
        ignore: Codes of problems to leave out.
        progress: A function that is told each check's name as it starts.
        promises: Facts that must hold, such as `"alike"` or `"alike:prey"`. They add to the
            `promises` of an `ms.Env`.
        seconds: A time budget. The checks that do not fit in it are listed as skipped.

    Returns:
        The report. A fault in the env never raises.

    Raises:
        SpecError: For a wrong call.
    """
    runner = runner_for(target, sizes, kwargs, policy, seed, steps, ignore, promises, seconds)
    return runner.run(progress=progress)


def runner_for(
    target: Target,
    sizes: Mapping[str, Any] | None,
    kwargs: Mapping[str, Any] | None,
    policy: Any,
    seed: int,
    steps: int,
    ignore: Collection[str] | str,
    promises: Collection[str] | str,
    seconds: float | None,
) -> Runner:
    """The checks of `diagnose`, not yet run."""
    if not (type(seed) is int and 0 <= seed < 2**31 and type(steps) is int and steps > 0):
        hint = "pass a seed from 0 to 2**31 - 1, and at least one step"
        raise refusal(f"cannot use seed={seed!r}, steps={steps!r}", hint, code="bad_argument")
    is_number = isinstance(seconds, Real) and not isinstance(seconds, bool)
    if seconds is not None and not (is_number and seconds > 0):
        hint = "pass a positive number, or None for no limit"
        raise refusal(f"cannot use seconds={seconds!r}", hint, code="bad_argument")
    factory = EnvFactory(target, sizes, kwargs)
    tester = EnvTester(factory, Report(factory.name), seed, steps)
    tester.policy, tester.promises = policy, known_promises(promises)
    return Runner(tester, CHECKS, known_codes(ignore), seconds or math.inf)
