"""`check` and `diagnose`: every check of an env, in an order that gives one problem per cause."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Collection, Mapping
from typing import Any

from marlspec.checks import env
from marlspec.checks.codes import known_codes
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
    """`diagnose`, but raise `SpecError` if there is an error or, with `strict`, a warning.

    >>> from marlspec.examples import Swarm
    >>> check(Swarm).problems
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
) -> Report:
    """Check any TorchRL env, given as an instance, a class or a factory.

    `sizes` are the constructor's keywords that may be varied, at your own values, and `kwargs`
    its other keywords. No episode is played for more than `steps`. Problems whose code is in
    `ignore` are left out. `progress` is told each check's name as it starts. This raises only
    for a wrong call, never for a fault in the env.
    """
    return runner_for(target, sizes, kwargs, policy, seed, steps, ignore).run(progress=progress)


def runner_for(
    target: Target, sizes: Any, kwargs: Any, policy: Any, seed: int, steps: int, ignore: Any
) -> Runner:
    """The checks of `diagnose`, not yet run."""
    if not (type(seed) is int and 0 <= seed < 2**31 and type(steps) is int and steps > 0):
        hint = "pass a seed from 0 to 2**31 - 1, and at least one step"
        raise refusal(f"cannot use seed={seed!r}, steps={steps!r}", hint, code="bad_argument")
    factory = EnvFactory(target, sizes, kwargs)
    tester = EnvTester(factory, Report(factory.name), seed, steps)
    tester.policy = policy
    return Runner(tester, CHECKS, known_codes(ignore))
