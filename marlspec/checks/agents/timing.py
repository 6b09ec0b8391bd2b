"""A step's outputs should describe the state after it, not the one before.

Inertia and delayed actions also make an output answer late. So a late output counts only if the
tape shows it reading a part of the state before the step updated it, and never after.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from marlspec._compat.tracing import storage_id
from marlspec._objects import Path
from marlspec.harness.agents.sample import SAMPLE_COST, Sample
from marlspec.harness.agents.taped_step import Flow, is_in_torch, taped_flow
from marlspec.harness.agents.trials import Study, usual_study
from marlspec.harness.chance import far_outnumbers, is_beyond_chance
from marlspec.harness.experiments import Check, one_experiment
from marlspec.harness.findings import Finding, Skip
from marlspec.harness.snapshot import name_in
from marlspec.harness.tape.tape import Op, Value, ancestors, copies_behind
from marlspec.harness.tester import EnvTester
from marlspec.layout.leaves import Leaf
from marlspec.problems import Problem


def check_timing(tester: EnvTester) -> Iterator[Finding]:
    study = usual_study(tester)
    if len(study.sample.ended) < 2:
        raise Skip("it takes plays of two steps or more; raise steps=")
    for leaf in study.sample.outputs:
        if leaf.kind == "flag" or not (
            _starts_late(study.sample, leaf) or _answers_late(study, leaf)
        ):
            continue
        if found := _read_too_soon(taped_flow(tester), leaf):
            path, op = found
            message = f"it is one step behind: it reads {name_in(path)} before the step updates it"
            hint = "compute it after the update"
            problem = Problem("stale_output", message, leaf.key, hint, "warning", op.location)
            yield tester.found_at(study.sample.sizes, problem)


def _is_late(early: Tensor, late: Tensor) -> Tensor:
    return far_outnumbers(late, early) | ((early == 0) & is_beyond_chance(late, late, 0.5))


def _is_prompt(early: Tensor, late: Tensor) -> Tensor:
    return is_beyond_chance(early, early, 0.5) & ~is_beyond_chance(late, early + late, 0.5)


def _starts_late(sample: Sample, leaf: Leaf) -> bool:
    """Whether the first step repeats some value of the reset's that the second step changes."""
    if leaf.key not in sample.before or len(sample.ended) < 2:
        return False
    changed = sample.by_agent(leaf, sample.before[leaf.key][:2] != sample.after[leaf.key][:2])
    first, second = changed[:, ~sample.ended[0]].sum((1, 2))  # [value], over the rows and agents
    return bool(_is_late(first, second).any())


def _answers_late(study: Study, leaf: Leaf) -> bool:
    """Whether some value answers only a step after actions that other values answer at once."""
    early = late = torch.zeros(())
    for trials in study.trials:
        # [lag, value]: the trials in which it changed for any agent, at once and a step later
        counts = {k: v[trials.watched[:, 1], :2].any(2).sum(0) for k, v in trials.hits.items()}
        early = early + counts[leaf.key][0]
        if any(_is_prompt(now, then).any() for now, then in counts.values()):
            late = late + counts[leaf.key][1]
    return bool(_is_late(early, late).any())


def _read_too_soon(flow: Flow, leaf: Leaf) -> tuple[Path, Op] | None:
    if (output := flow.last.values.get(leaf.key)) is None:
        return None
    # An env may keep the mask that it gave, to vet the next action; that does not make it fresh.
    kept = leaf.kind == "action_mask"
    new = {p: v for p, v in flow.new.items() if not (kept and v.data.shape == output.data.shape)}
    updates = {path: copies_behind(value) for path, value in new.items()}
    stop = {op for ops in updates.values() for op in ops}
    early = list(flow.reads(output, stop))
    upstream = set(ancestors([output], flow.last.call, stop))
    for path, value in new.items():
        if upstream.isdisjoint(updates[path]) and _evolves(flow, path, value):
            memory = storage_id(flow.old[path])
            if readers := [op for op, given in early if given.memory == memory]:
                return path, min(readers, key=lambda op: op.index)
    return None


def _evolves(flow: Flow, path: Path, new: Value) -> bool:
    """Whether a tensor is updated from its own past, unlike a buffer that delays by design."""
    memory = storage_id(flow.old[path])
    is_fed_back = any(given.memory == memory for _, given in flow.reads(new))
    return is_fed_back and not _is_shifted(flow.old_values[path], new.data)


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
