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
from marlspec.checks.agents.flow import OUTSIDE_TORCH, Flow, taped_flow
from marlspec.checks.agents.sample import Sample
from marlspec.checks.agents.trials import Study, usual_study
from marlspec.checks.findings import Finding
from marlspec.checks.plays.state import name_in
from marlspec.checks.plays.tester import EnvTester
from marlspec.checks.runner import Check, Skip
from marlspec.checks.tape.tape import Op, Value, ancestors, copies_behind
from marlspec.layout.leaves import Leaf
from marlspec.problems import Problem

ENOUGH = 12
_QUEUES = ("cat", "stack", "roll")


def check_timing(tester: EnvTester) -> Iterator[Finding]:
    if tester.env.library:
        raise Skip(OUTSIDE_TORCH)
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


def _far_fewer(early: Tensor, late: Tensor) -> Tensor:
    return (late >= ENOUGH) & (early <= 0.15 * late)


def _starts_late(sample: Sample, leaf: Leaf) -> bool:
    """Whether the first step repeats some value of the reset's that the second step changes."""
    if leaf.key not in sample.before or len(sample.ended) < 2:
        return False
    changed = sample.by_agent(leaf, sample.before[leaf.key][:2] != sample.after[leaf.key][:2])
    first, second = changed[:, ~sample.ended[0]].sum((1, 2))  # [value], over the rows and agents
    return bool(_far_fewer(first, second).any())


def _answers_late(study: Study, leaf: Leaf) -> bool:
    """Whether some value answers only a step after actions that other values answer at once."""
    early = late = torch.zeros(())
    for trials in study.trials:
        # [lag, value]: the trials in which it changed for any agent, at once and a step later
        counts = {k: v[trials.watched[:, 1], :2].any(2).sum(0) for k, v in trials.hits.items()}
        early = early + counts[leaf.key][0]
        if any((now >= (0.5 * then).clamp(min=ENOUGH)).any() for now, then in counts.values()):
            late = late + counts[leaf.key][1]
    return bool(_far_fewer(early, late).any())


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
    is_queue = any(op.name in _QUEUES for op in copies_behind(new))
    memory = storage_id(flow.old[path])
    return not is_queue and any(given.memory == memory for _, given in flow.reads(new))


CHECK = Check("timing", check_timing)
