"""`check` and `diagnose`: every check of an env, in an order that gives one problem per cause."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import torch

from marlspec.checks.codes import known_codes
from marlspec.checks.env.actions import check_effects
from marlspec.checks.env.independence import check_independence
from marlspec.checks.env.outputs import check_outputs
from marlspec.checks.env.resets import check_resets
from marlspec.checks.env.seeding import check_seeding
from marlspec.checks.env.sizes import check_sizes
from marlspec.checks.env.specs import spec_problems
from marlspec.checks.policy.check import policy_report
from marlspec.checks.proof.prove import add_proof
from marlspec.checks.replay.draws import seed_globals
from marlspec.checks.replay.factory import EnvFactory, NotAnEnv, Skip, Target, close
from marlspec.checks.replay.recorder import OWNERSHIP, Watch, own_work
from marlspec.checks.replay.specs import EnvSpecs
from marlspec.checks.replay.tester import EnvTester
from marlspec.checks.report import Report
from marlspec.envs.preflight import keeping_random_state
from marlspec.problems import SpecError, refusal

_DYNAMIC: dict[str, Callable[[EnvTester], None]] = {
    "outputs": check_outputs,
    "sizes": check_sizes,
    "independence": check_independence,
    "resets": check_resets,
    "seeding": check_seeding,
    "actions": check_effects,
}
CHECKS = ("specs", "outputs", "ownership", *list(_DYNAMIC)[1:], "proof", "policy")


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
    ignored = known_codes(ignore)
    if not (type(seed) is int and 0 <= seed < 2**31 and type(steps) is int and steps > 0):
        hint = "pass a seed from 0 to 2**31 - 1, and at least one step"
        raise refusal(f"cannot use seed={seed!r}, steps={steps!r}", hint, code="bad_argument")
    factory = EnvFactory(target, sizes, kwargs)
    tester = EnvTester(factory, Report(factory.name), seed, steps)
    with keeping_random_state(), torch.enable_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # each of dozens of builds would repeat them
        _run_all(tester, policy, progress)
    tester.report.problems = [problem for problem in tester.found if problem.code not in ignored]
    return tester.report


def _run_all(tester: EnvTester, policy: Any, progress: Callable[[str], object]) -> None:
    report = tester.report

    def attempt(name: str, run: Callable[[EnvTester], object]) -> None:
        progress(name)
        count = len(tester.found)
        try:
            if tester.blocker:
                raise Skip(tester.blocker)
            run(tester)
            report.ran.append(name)
        except Skip as reason:
            report.skipped[name] = str(reason)
            if name == "outputs":  # the rest rely on outputs being well formed
                tester.blocker = str(reason)
        for i, problem in enumerate(tester.found[count:], count):
            tester.found[i] = replace(
                problem, check="ownership" if problem.code in OWNERSHIP else name
            )

    attempt("specs", _check_specs)
    for name, run in _DYNAMIC.items():
        attempt(name, run)
        if name == "outputs":  # one tour serves both
            attempt("ownership", lambda tester: None)
    if tester.is_functional:
        attempt("proof", add_proof)
    if policy is not None:
        attempt("policy", lambda tester: _check_policy(tester, policy))


def _check_specs(tester: EnvTester) -> None:
    factory = tester.factory
    seed_globals(tester.seed)
    try:
        env = factory.first()
    except NotAnEnv as error:
        raise refusal(str(error), "return an EnvBase", code="bad_argument") from None
    except Exception as error:
        is_refusal = isinstance(error, SpecError) and error.problems[0].code == "bad_argument"
        if is_refusal and (factory.sizes or factory.kwargs):
            raise
        run = tester.run(factory.sizes, Watch())
        run.crashed(error)
        for fault in run.faults:
            tester.add(replace(fault.problem, location=factory.user.raised(error)), factory.sizes)
        tester.blocker = "the env could not be built"
        raise Skip(tester.blocker) from None
    tester.blocker = "the env's specs could not be read"
    with own_work():
        tester.learn(env, EnvSpecs(env))
        found = list(spec_problems(env, tester.specs))
    tester.blocker = ""
    if factory.instance is None:
        close(env)
    for problem in found:
        tester.add(problem)
    if any(p.severity == "error" and p.code not in ("group_map", "group_shape") for p in found):
        tester.blocker = "the env's specs must be mended first"


def _check_policy(tester: EnvTester, policy: Any) -> None:
    env = tester.factory.build(tester.factory.sizes)
    try:
        inner = policy_report(policy, env, seed=tester.seed)
    finally:
        close(env)
    tester.found += inner.problems
    tester.report.skipped.update({f"policy: {name}": why for name, why in inner.skipped.items()})
