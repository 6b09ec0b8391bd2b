"""The checks of a policy, and the check of an env that runs them on the policy given with it."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torchrl.envs import EnvBase

from marlspec.harness.draws import Draw, noting_draws
from marlspec.harness.experiments import Check, one_experiment
from marlspec.harness.findings import Blocks, Finding, NotRun, Skip
from marlspec.harness.labels.tracker import Tracker
from marlspec.harness.plays.factory import name_of
from marlspec.harness.scheduler import Budget, run_checks
from marlspec.harness.tester import EnvTester
from marlspec.layout.axes import Axis, env_axes
from marlspec.layout.layout import Layout
from marlspec.layout.validation.rules import align
from marlspec.policy.guard import enlarged, guarded, modules_of
from marlspec.policy.inputs import Batch, Inputs
from marlspec.policy.outputs import missing_actions, output_problems
from marlspec.policy.recurrence import changed, check_memory, check_replay, learn_memory
from marlspec.policy.tester import PolicyTester
from marlspec.problems import Problem, SpecError, bad_argument
from marlspec.report.report import Report


def policy_report(
    policy: Any, source: Layout | EnvBase, seed: int, ignored: Collection[str], budget: Budget
) -> Report:
    if not callable(policy) or not isinstance(source, Layout | EnvBase):
        message = f"cannot check a {type(policy).__name__} against a {type(source).__name__}"
        raise bad_argument(message, "pass a policy, then a Layout or an env")
    modules = modules_of(policy)
    weights = [p for module in modules for p in module.parameters(False)]
    if isinstance(policy, nn.Module) and any(map(nn.parameter.is_lazy, weights)):
        modules = modules_of(policy := copy.deepcopy(policy))  # running it would fix its sizes
    device = (
        weights[0].device if weights else getattr(source, "device", None) or torch.device("cpu")
    )
    try:
        tester = PolicyTester(policy, modules, Inputs(source, device), seed, ignored, budget)
    except Skip as reason:
        return Report(name_of(policy), skipped={"acting": str(reason)})
    with guarded(modules):
        return run_checks(tester, _checks(tester))


def _checks(tester: PolicyTester) -> list[Check]:
    few, more, steps = (next(tester.inputs.spare) for _ in range(3))
    minibatch, usual, single = ((Axis("batch", size, "env"),) for size in (more, 32, 1))
    checks = {
        "acting": lambda: _acting(tester),
        "minibatches": lambda: _batches(tester, usual, minibatch, single),
        "actions": lambda: _actions(tester, minibatch),
        "memory": lambda: check_memory(tester, minibatch),
        "independence": lambda: _independence(tester, minibatch),
        "sequences": lambda: _sequences(tester, few, steps),
    }

    def attempt(run: Callable[[], object], tester: PolicyTester) -> Iterator[Finding]:
        known = len(tester.problems)
        try:
            with torch.no_grad():
                run()
        except Skip as reason:
            raise Skip(str(reason), tester.problems[known:]) from None
        except (Exception, SystemExit) as error:  # on inputs of a kind that it had taken before
            if error is not tester.last_error and not isinstance(error, SpecError):
                raise
            tester.crashed(error, {}, minibatch)
        yield from tester.problems[known:]
        mild = ("out_of_range", "mask_ignored", "input_mutated")
        if any(p.severity == "error" and p.code not in mild for p in tester.problems):
            yield Blocks("the errors must be fixed first")

    return [
        Check(name, partial(attempt, run), needs=(), is_needed=True) for name, run in checks.items()
    ]


def _acting(tester: PolicyTester) -> None:
    batch = env_axes(tester.inputs.batch_size)
    if (written := tester.attempt(tester.draw(batch), batch)) is not None:
        learn_memory(tester, written, batch)
        for problem in missing_actions(tester.inputs, written):
            tester.add(problem, batch)


def _batches(tester: PolicyTester, *batches: Batch, sequence: bool = False) -> bool:
    return all(tester.attempt(tester.draw(b), b, sequence=sequence) is not None for b in batches)


def _actions(tester: PolicyTester, batch: Batch) -> None:
    """Check that actions stay legal and in range with exploration, large inputs and weights."""
    acting = env_axes(tester.inputs.batch_size)  # exploration modules may take no other batch
    for subseed in range(1, max(24 // math.prod(tester.inputs.batch_size), 3) + 1):
        values = tester.draw(acting, subseed, 1 if subseed % 2 else 10)
        if tester.attempt(values, acting, explore=True, subseed=subseed) is None:
            return
    values = tester.draw(batch)
    with enlarged(tester.modules):
        try:
            written = tester.call(values, batch)
        except Exception:  # such weights may overflow, which says nothing of the range
            return
    for problem in output_problems(tester.inputs, values, written, batch):
        if problem.code in ("out_of_range", "mask_ignored"):
            tester.add(replace(problem, message=f"with larger weights, {problem.message}"), batch)


def _independence(tester: PolicyTester, batch: Batch, sequence: bool = False) -> None:
    count = batch[0].size
    for subseed, rows in enumerate(
        (torch.arange(count) > 0, torch.arange(count) == 0, torch.arange(count) % 2 == 0)
    ):
        rows = rows.to(tester.inputs.device)
        usual, other = tester.draw(batch, subseed), tester.draw(batch, subseed + 10, 5)
        both = (usual, {k: other[k].where(align(rows, v), v) for k, v in usual.items()})
        a, b = (tester.call(values, batch, sequence=sequence) for values in both)
        if not (mixed := changed(*({k: v[~rows] for k, v in out.items()} for out in (a, b)))):
            continue
        draws: tuple[list[Draw], list[Draw]] = ([], [])
        for values, drawn in zip(both, draws):
            with noting_draws(tester.policy, drawn):
                tester.call(values, batch, sequence=sequence)
        if draws[0] != draws[1]:
            raise Skip("the random numbers that one sample gets depend on the others")
        tracker = Tracker(rows.shape)
        for value in usual.values():
            tracker.store.label_rows(value)
        with tracker.following():
            output = tester.call(usual, batch, sequence=sequence)[mixed[0]]
        line = tracker.line_in(tracker.store.of(output))
        message = "it changed for one sample when only the others' inputs did"
        hint = "normalise, pool and attend within each sample, not along the batch axis"
        tester.add(Problem("samples_mixed", message, mixed[0], hint, location=line), batch)
        return


def _sequences(tester: PolicyTester, envs: int, steps: int) -> None:
    def batch(envs: int, steps: int) -> Batch:
        return Axis("env", envs, "env"), Axis("time", steps, "time")

    count = len(tester.problems)
    if not _batches(tester, batch(envs, steps), batch(1, steps), batch(envs, 1), sequence=True):
        return
    _independence(tester, batch(envs, steps), sequence=True)
    if tester.memory and len(tester.problems) == count:
        check_replay(tester, batch(envs, steps))


def check_given_policy(tester: EnvTester) -> Iterator[Finding]:
    """Check the policy that was given to `diagnose`, against the env."""
    with tester.player(tester.factory.sizes) as player:
        inner = policy_report(
            tester.options.policy, player.env, tester.seed, tester.ignored, tester.budget
        )
        yield from (replace(problem, check="") for problem in inner.problems)
        yield from (NotRun(name, reason) for name, reason in inner.skipped.items())
        if not inner.ran:
            raise Skip(inner.skipped["acting"])


CHECK = Check(
    "policy",
    one_experiment(check_given_policy, 50),
    needs=("outputs",),
    applies=lambda tester: tester.options.policy is not None,
    is_needed=True,
)
