"""A step's outputs should describe the state after it, not the one before.

Inertia and delayed actions also make an output respond late. So a late output counts only if the
tape shows it reading a part of the state before the step updated it, and never after.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from marlspec._compat.tracing import storage_id
from marlspec._objects import Path
from marlspec.harness.agents.sample import SAMPLE_COST, Sample
from marlspec.harness.agents.taped_step import TapedStep, is_in_torch, taped_step
from marlspec.harness.agents.trials import TrialSet, usual_trials
from marlspec.harness.chance import far_outnumbers, is_beyond_chance
from marlspec.harness.experiments import Check, one_experiment
from marlspec.harness.findings import Finding, Skip
from marlspec.harness.snapshot import name_in
from marlspec.harness.tape.tape import Op, Value, ancestors, copies_behind
from marlspec.harness.tester import EnvTester
from marlspec.layout.leaves import Leaf
from marlspec.problems import Key, Problem


def check_timing(tester: EnvTester) -> Iterator[Finding]:
    trial_set = usual_trials(tester)
    if len(trial_set.sample.ended) < 2:
        raise Skip("it takes plays of two steps or more; raise steps=")
    late = _responding_late(trial_set)
    for leaf in trial_set.sample.outputs:
        if leaf.kind == "flag" or not (leaf.key in late or _starts_late(trial_set.sample, leaf)):
            continue
        if leaf.kind == "reward" and tester.env.takes_turns:  # it rightly reads who has just moved
            continue
        if found := _read_too_soon(taped_step(tester), leaf):
            path, op = found
            message = f"it is one step behind: it reads {name_in(path)} before the step updates it"
            hint = "compute it after the update"
            problem = Problem("stale_output", message, leaf.key, hint, "warning", op.location)
            yield tester.found_at(trial_set.sample.sizes, problem)


def _is_late(early: Tensor, late: Tensor) -> Tensor:
    return far_outnumbers(late, early) | ((early == 0) & is_beyond_chance(late, late, 0.5))


def _is_prompt(early: Tensor, late: Tensor) -> Tensor:
    return is_beyond_chance(early, early, 0.5) & ~is_beyond_chance(late, early + late, 0.5)


def _starts_late(sample: Sample, leaf: Leaf) -> bool:
    """Whether some value keeps its reset value in the first step, and changes in the second."""
    if leaf.key not in sample.before or len(sample.ended) < 2:
        return False
    changed = sample.by_agent(leaf, sample.before[leaf.key][:2] != sample.after[leaf.key][:2])
    first, second = changed[:, ~sample.ended[0]].sum((1, 2))  # [value], over the rows and agents
    return bool(_is_late(first, second).any())


def _responding_late(trial_set: TrialSet) -> list[Key]:
    """Outputs with a value that changes a step after an action that changes others at once."""
    totals: dict[Key, Tensor] = {}  # [lag, value], as each of `counts`
    for trials in trial_set.trials:
        # The trials in which a value changed for any agent: at once, and a step later.
        hits = {key: x[trials.watched[:, 1], :2] for key, x in trials.hits.items() if x.any()}
        counts = {key: x.any(2).sum(0) for key, x in hits.items()}
        counted = torch.tensor([[1], [any(_is_prompt(*x).any() for x in counts.values())]])
        for key, count in counts.items():
            totals[key] = counted * count + totals.get(key, 0)
    return [key for key, total in totals.items() if _is_late(*total).any()]


def _read_too_soon(taped: TapedStep, leaf: Leaf) -> tuple[Path, Op] | None:
    if (output := taped.last.values.get(leaf.key)) is None:
        return None
    # An env may keep the last mask to validate the next action. That copy is no state update.
    kept = leaf.kind == "action_mask"
    new = {p: v for p, v in taped.new.items() if not (kept and v.data.shape == output.data.shape)}
    updates = {path: copies_behind(value) for path, value in new.items()}
    stop = {op for ops in updates.values() for op in ops}
    early = list(taped.reads(output, stop))
    upstream = set(ancestors([output], taped.last.call, stop))
    for path, value in new.items():
        if upstream.isdisjoint(updates[path]) and _evolves(taped, path, value):
            memory = storage_id(taped.old[path])
            if readers := [op for op, given in early if given.memory == memory]:
                return path, min(readers, key=lambda op: op.index)
    return None


def _evolves(taped: TapedStep, path: Path, new: Value) -> bool:
    """Whether a tensor is updated from its own past, unlike a buffer that delays by design."""
    memory = storage_id(taped.old[path])
    is_fed_back = any(given.memory == memory for _, given in taped.reads(new))
    return is_fed_back and not _is_shifted(taped.old_values[path], new.data)


def _is_shifted(old: Tensor, new: Tensor) -> bool:
    """Whether values only move along some axis, to make room for others."""
    for axis, size in enumerate(old.shape if old.shape == new.shape else ()):
        for by in range(1, size // 2 + 1):
            for a, b in ((old, new), (new, old)):
                if torch.equal(a.narrow(axis, by, size - by), b.narrow(axis, 0, size - by)):
                    return True
    return False


CHECK = Check(
    "timing", one_experiment(check_timing, SAMPLE_COST), applies=is_in_torch, waits_for_fixes=True
)
