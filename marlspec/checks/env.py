"""`check` and `diagnose`: every check of an env, in an order that gives one problem per cause."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import torch

from marlspec.checks.codes import known_codes
from marlspec.checks.effects import check_effects
from marlspec.checks.independence import check_independence
from marlspec.checks.outputs import check_outputs
from marlspec.checks.policy import policy_report
from marlspec.checks.probing.contract import Contract
from marlspec.checks.probing.draws import seed_globals
from marlspec.checks.probing.lab import Lab
from marlspec.checks.probing.subject import NotAnEnv, Skip, Subject, Target, close
from marlspec.checks.probing.witness import OWNERSHIP, Watch, own_work
from marlspec.checks.proof import add_proof
from marlspec.checks.report import Report
from marlspec.checks.resets import check_resets
from marlspec.checks.seeding import check_seeding
from marlspec.checks.sizes import check_sizes
from marlspec.checks.specs import spec_problems
from marlspec.envs.preflight import keeping_random_state
from marlspec.problems import SpecError, refusal

_DYNAMIC: dict[str, Callable[[Lab], None]] = {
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
    subject = Subject(target, sizes, kwargs)
    lab = Lab(subject, Report(subject.name), seed, steps)
    with keeping_random_state(), torch.enable_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # each of dozens of builds would repeat them
        _run_all(lab, policy, progress)
    lab.report.problems = [problem for problem in lab.found if problem.code not in ignored]
    return lab.report


def _run_all(lab: Lab, policy: Any, progress: Callable[[str], object]) -> None:
    report = lab.report

    def attempt(name: str, run: Callable[[Lab], object]) -> None:
        progress(name)
        count = len(lab.found)
        try:
            if lab.blocker:
                raise Skip(lab.blocker)
            run(lab)
            report.ran.append(name)
        except Skip as reason:
            report.skipped[name] = str(reason)
            if name == "outputs":  # the rest rely on outputs being well formed
                lab.blocker = str(reason)
        for i, problem in enumerate(lab.found[count:], count):
            lab.found[i] = replace(
                problem, check="ownership" if problem.code in OWNERSHIP else name
            )

    attempt("specs", _check_specs)
    for name, run in _DYNAMIC.items():
        attempt(name, run)
        if name == "outputs":  # one tour serves both
            attempt("ownership", lambda lab: None)
    if lab.is_functional:
        attempt("proof", add_proof)
    if policy is not None:
        attempt("policy", lambda lab: _check_policy(lab, policy))


def _check_specs(lab: Lab) -> None:
    subject = lab.subject
    seed_globals(lab.seed)
    try:
        env = subject.first()
    except NotAnEnv as error:
        raise refusal(str(error), "return an EnvBase", code="bad_argument") from None
    except Exception as error:
        is_refusal = isinstance(error, SpecError) and error.problems[0].code == "bad_argument"
        if is_refusal and (subject.sizes or subject.kwargs):
            raise
        run = lab.run(subject.sizes, Watch())
        run.crashed(error)
        for fault in run.faults:
            lab.add(replace(fault.problem, location=subject.user.raised(error)), subject.sizes)
        lab.blocker = "the env could not be built"
        raise Skip(lab.blocker) from None
    lab.blocker = "the env's specs could not be read"
    with own_work():
        lab.learn(env, Contract(env))
        found = list(spec_problems(env, lab.contract))
    lab.blocker = ""
    if subject.instance is None:
        close(env)
    for problem in found:
        lab.add(problem)
    if any(p.severity == "error" and p.code not in ("group_map", "group_shape") for p in found):
        lab.blocker = "the env's specs must be mended first"


def _check_policy(lab: Lab, policy: Any) -> None:
    env = lab.subject.build(lab.subject.sizes)
    try:
        inner = policy_report(policy, env, seed=lab.seed)
    finally:
        close(env)
    lab.found += inner.problems
    lab.report.skipped.update({f"policy: {name}": why for name, why in inner.skipped.items()})
