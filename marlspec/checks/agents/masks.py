"""An action mask should forbid every action that the step refuses. It may forbid more."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from marlspec._compat.tracing import storage_id
from marlspec.harness.agents.sample import SAMPLE_COST, Sample
from marlspec.harness.agents.taped_step import OUTSIDE_TORCH, TapedStep, taped_step
from marlspec.harness.agents.trials import Trials, usual_trials
from marlspec.harness.chance import is_systematic
from marlspec.harness.experiments import Check, one_experiment
from marlspec.harness.findings import Finding, NotRun
from marlspec.harness.tape.tape import Value
from marlspec.harness.tester import EnvTester
from marlspec.layout.leaves import Leaf
from marlspec.layout.validation.rules import align
from marlspec.problems import Problem

_HINT = "return the same table that the step tests actions against, for the state after the step"


def check_masks(tester: EnvTester) -> Iterator[Finding]:
    trial_set = usual_trials(tester)
    sample = trial_set.sample
    if tester.env.library:
        yield NotRun("against the step's own table", OUTSIDE_TORCH)
    for trials in trial_set.trials:
        mask = sample.specs.leaves.get(trials.action.mask or ())
        if mask is None or mask.kind != "action_mask" or mask.key not in sample.before:
            continue
        if any(problem.key == mask.key for problem in tester.report.problems):
            continue
        taped = None if tester.env.library else taped_step(tester)
        if taped and (problem := _against_the_step(taped, sample, mask)):
            yield tester.found_at(taped.player.sizes, problem)
        elif problem := _forbids_nothing(sample, trials, mask):
            yield tester.found_at(sample.sizes, problem)


def _against_the_step(taped: TapedStep, sample: Sample, mask: Leaf) -> Problem | None:
    """Compare the mask with each table of its shape in which the step looks up the action."""
    if mask.key not in taped.seen.tensors:
        return None
    allowed, found = taped.seen.tensors[mask.key] != 0, None
    if mask.group in sample.alive_flags:
        key, when_alive = sample.alive_flags[mask.group]
        living = (taped.seen.tensors[key] != 0) == when_alive
        allowed = allowed & align(living.reshape(allowed.shape[: mask.lead]), allowed)
    for op in taped.tape.ops:
        tables = [
            v for v in op.inputs if v.data.shape == allowed.shape and v.data.dtype is torch.bool
        ]
        if op.call != taped.last.call or not tables or not op.location:
            continue
        tables = [table for table in tables if not taped.actions_in(table)]
        if not tables or not any(_is_action(taped, value) for value in op.inputs):
            continue
        table = tables[0].data.cpu()
        options = table.flatten(0, -2)  # [slot, option]
        if (options == options[0]).all():
            continue
        agrees, opposes = (table == allowed).sum(), (table != allowed).sum()
        if not options.all(0).any() and ((~options).all(0).any() or opposes > agrees):
            table = ~table  # it lists what is forbidden
        if not (wrong := (allowed & ~table).nonzero()).numel():
            return None
        *_, agent, option = [0, *wrong[0].tolist()]
        whose = f" to agent {agent}" if mask.group else ""
        message = f"it allows option {option}{whose}, which the step then refuses"
        if len(wrong) > 1:
            message += f", and likewise in {len(wrong) - 1} more places"
        found = found or Problem("mask_mismatch", message, mask.key, _HINT, "warning", op.location)
    return found


def _is_action(taped: TapedStep, value: Value) -> bool:
    """Whether a value is the action in some encoding, and does not depend on the state."""
    changing = {storage_id(taped.old[path]) for path in taped.new}
    read = {given.memory for _, given in taped.reads(value)}
    return bool(taped.actions_in(value)) and changing.isdisjoint(read)


def _forbids_nothing(sample: Sample, trials: Trials, mask: Leaf) -> Problem | None:
    allowed = sample.by_agent(mask, sample.before[mask.key])[sample.living(mask, sample.before)]
    counted = trials.living & trials.watched.all(1)
    void = int((counted & ~trials.had_effect).sum())
    if allowed.all() and void < counted.sum() and is_systematic(void, counted.sum()):
        message = "it never forbids a living agent anything, yet choosing another option changed "
        message += f"nothing in {void} of {int(counted.sum())} tries"
        return Problem("mask_mismatch", message, mask.key, _HINT, "warning")
    return None


def _has_masks(tester: EnvTester) -> bool:
    return tester.traits is not None and bool(tester.specs.of("action_mask"))


CHECK = Check(
    "masks",
    one_experiment(check_masks, SAMPLE_COST),
    reads=("routing", "timing", "views"),
    applies=_has_masks,
    waits_for_fixes=True,
)
