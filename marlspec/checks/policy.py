"""`check_policy`: an actor, a critic or a Q-network against a layout, before any training."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.envs import EnvBase

from marlspec.checks.codes import known_codes
from marlspec.checks.locating import blame
from marlspec.checks.locating.tape import Tape
from marlspec.checks.policies.bench import Bench
from marlspec.checks.policies.guard import enlarged, guarded, modules_of
from marlspec.checks.policies.inputs import Batch, Inputs
from marlspec.checks.policies.outputs import missing_actions, output_problems
from marlspec.checks.policies.recurrence import changed, check_memory, check_replay, learn_memory
from marlspec.checks.probing.draws import noting_draws
from marlspec.checks.probing.subject import Skip, name_of
from marlspec.checks.report import Report
from marlspec.envs.preflight import keeping_random_state
from marlspec.layout.axes import Axis, env_axes
from marlspec.layout.layout import Layout
from marlspec.problems import Problem, refusal
from marlspec.validation.rules import align


def check_policy(
    policy: Any,
    layout: Layout | EnvBase,
    *,
    in_keys: Sequence[Any] | None = None,
    out_keys: Sequence[Any] | None = None,
    seed: int = 0,
    ignore: Collection[str] | str = (),
    strict: bool = False,
) -> Report:
    """Try a policy on acting batches, replay minibatches and `[env, time]` batches.

    It is a TensorDict module, a function of a tensordict, or a plain module with its `in_keys`
    and `out_keys`. Raises `SpecError` if there is an error. The policy is left as it was.

    >>> from marlspec.examples import Swarm
    >>> critic, keys = nn.Linear(4, 1), Swarm.layout.keys("agents")
    >>> check_policy(critic, Swarm.layout, in_keys=[keys.observation], out_keys=[keys.value]).errors
    []
    """
    ignored, name = known_codes(ignore), name_of(policy)
    if (in_keys is None) != (out_keys is None):
        raise refusal(
            "only one set of keys is given", "give in_keys and out_keys", code="bad_argument"
        )
    if in_keys is not None and callable(policy):
        policy = TensorDictModule(policy, in_keys, out_keys)
    report = replace(policy_report(policy, layout, seed), target=name)
    report.problems = [problem for problem in report.problems if problem.code not in ignored]
    return report.raise_errors(strict)


def policy_report(policy: Any, source: Layout | EnvBase, seed: int) -> Report:
    if not callable(policy) or not isinstance(source, Layout | EnvBase):
        message = f"cannot check a {type(policy).__name__} against a {type(source).__name__}"
        raise refusal(message, "pass a policy, then a Layout or an env", code="bad_argument")
    report, modules = Report(name_of(policy)), modules_of(policy)
    weights = [p for module in modules for p in module.parameters(False)]
    if isinstance(policy, nn.Module) and any(map(nn.parameter.is_lazy, weights)):
        modules = modules_of(policy := copy.deepcopy(policy))  # running it would fix its sizes
    device = (
        weights[0].device if weights else getattr(source, "device", None) or torch.device("cpu")
    )
    with keeping_random_state(), torch.no_grad(), guarded(modules), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            bench = Bench(policy, modules, Inputs(source, device), seed)
        except Skip as reason:
            report.skipped["acting"] = str(reason)
            return report
        _run_all(bench, report)
    return report


def _run_all(bench: Bench, report: Report) -> None:
    few, more, steps = (next(bench.inputs.spare) for _ in range(3))
    minibatch = (Axis("batch", more, "env"),)
    checks = {
        "acting": lambda: _acting(bench),
        "minibatches": lambda: _batches(
            bench, (Axis("batch", 32, "env"),), minibatch, (Axis("batch", 1, "env"),)
        ),
        "actions": lambda: _actions(bench, minibatch),
        "memory": lambda: check_memory(bench, minibatch),
        "independence": lambda: _independence(bench, minibatch),
        "sequences": lambda: _sequences(bench, few, steps),
    }
    blocker = ""
    for name, run in checks.items():
        count = len(bench.found)
        try:
            if blocker:
                raise Skip(blocker)
            run()
            report.ran.append(name)
        except Skip as reason:
            report.skipped[name] = str(reason)
        except Exception as error:  # on inputs of a kind that it had taken before
            bench.crashed(error, {}, minibatch)
        report.problems += [replace(problem, check=name) for problem in bench.found[count:]]
        mild = ("out_of_range", "mask_ignored", "input_mutated")
        if any(p.severity == "error" and p.code not in mild for p in bench.found):
            blocker = "the errors must be mended first"


def _acting(bench: Bench) -> None:
    batch = env_axes(bench.inputs.batch_size)
    if (written := bench.attempt(bench.draw(batch), batch)) is not None:
        learn_memory(bench, written, batch)
        for problem in missing_actions(bench.inputs, written):
            bench.add(problem, batch)


def _batches(bench: Bench, *batches: Batch, sequence: bool = False) -> bool:
    return all(bench.attempt(bench.draw(b), b, sequence=sequence) is not None for b in batches)


def _actions(bench: Bench, batch: Batch) -> None:
    """Exploring, on large inputs and with large weights, actions stay legal and in range."""
    acting = env_axes(bench.inputs.batch_size)  # exploration modules may take no other batch
    for salt in range(1, max(24 // math.prod(bench.inputs.batch_size), 3) + 1):
        values = bench.draw(acting, salt, 1 if salt % 2 else 10)
        if bench.attempt(values, acting, explore=True, salt=salt) is None:
            return
    values = bench.draw(batch)
    with enlarged(bench.modules):
        try:
            written = bench.call(values, batch)
        except Exception:  # such weights may overflow, which says nothing of the range
            return
    for problem in output_problems(bench.inputs, values, written, batch):
        if problem.code in ("out_of_range", "mask_ignored"):
            bench.add(replace(problem, message=f"with larger weights, {problem.message}"), batch)


def _independence(bench: Bench, batch: Batch, sequence: bool = False) -> None:
    count = batch[0].size
    for salt, rows in enumerate(
        (torch.arange(count) > 0, torch.arange(count) == 0, torch.arange(count) % 2 == 0)
    ):
        rows = rows.to(bench.inputs.device)
        usual, other = bench.draw(batch, salt), bench.draw(batch, salt + 10, 5)
        both = (usual, {k: other[k].where(align(rows, v), v) for k, v in usual.items()})
        a, b = (bench.call(values, batch, sequence=sequence) for values in both)
        if not (mixed := changed(*({k: v[~rows] for k, v in out.items()} for out in (a, b)))):
            continue
        tapes, draws, outs = (Tape(bench.user), Tape(bench.user)), ([], []), []  # type: ignore[var-annotated]
        for values, tape, drawn in zip(both, tapes, draws):
            with noting_draws(bench.policy, drawn):
                bench.call(values, batch, sequence=sequence)
            outs.append(bench.call(values, batch, sequence=sequence, tape=tape))
        if draws[0] != draws[1]:
            raise Skip("the random numbers that one sample gets depend on the others")
        op = blame.mixer(tapes[1], tapes[0], tapes[1].value(outs[1][mixed[0]]), rows)
        message = "it changed for one sample when only the others' inputs did"
        hint = "normalise, pool and attend within each sample, not along the batch axis"
        bench.add(
            Problem("samples_mixed", message, mixed[0], hint, location=op.location if op else None),
            batch,
        )
        return


def _sequences(bench: Bench, envs: int, steps: int) -> None:
    def batch(envs: int, steps: int) -> Batch:
        return Axis("env", envs, "env"), Axis("time", steps, "time")

    count = len(bench.found)
    if not _batches(bench, batch(envs, steps), batch(1, steps), batch(envs, 1), sequence=True):
        return
    _independence(bench, batch(envs, steps), sequence=True)
    if bench.memory and len(bench.found) == count:
        check_replay(bench, batch(envs, steps))
