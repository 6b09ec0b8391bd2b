"""Raw outputs against the specs, through staggered resets and whole episodes in several styles."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from marlspec.harness.findings import Blocks, Finding, NotRun
from marlspec.harness.plays.result import Record
from marlspec.harness.plays.tour import longest_episode, tour
from marlspec.harness.scheduler import EVERY_DEPTH, OUT_OF_TIME, Check, OutOfTime, Skip
from marlspec.harness.tester import EnvTester, Episode
from marlspec.report.codes import OWNERSHIP


def check_outputs(tester: EnvTester) -> Iterator[Finding]:
    try:
        records = _tour_with_masks_settled(tester)
    except OutOfTime:
        raise
    except Skip as reason:  # no env to play
        raise Skip(str(reason), [Blocks(str(reason))]) from None
    for record in records:
        yield from tester.problems_in(record, lambda code: code not in OWNERSHIP)
    if records[-1].halted:
        yield Blocks("the env's outputs must be mended first")
    elif not tester.is_small:
        tester.episodes = list(_episodes(records[-1]))
        yield from _limits_met(tester)


def _tour_with_masks_settled(tester: EnvTester) -> list[Record]:
    """In an env with no layout, only play can show which flags are action masks."""
    factory, records = tester.factory, list(tour(tester))
    if seen := records[0].specs:
        masks = (leaf.key for leaf in tester.specs.of("action_mask") if leaf.key in seen.leaves)
        factory.disowned.update(key for key in masks if seen.leaves[key].kind != "action_mask")
        for key in factory.disowned:
            tester.specs.disown(key)
    if records[-1].halted and tester.specs.lookalikes and not factory.heeds_lookalikes:
        factory.heeds_lookalikes = True
        tester.forget_records()
        heeding = list(tour(tester))
        factory.heeds_lookalikes = not heeding[-1].halted
        return heeding if factory.heeds_lookalikes else records
    return records


def _episodes(record: Record) -> Iterator[Episode]:
    for frame in record.frames:
        if frame.actions is not None and frame.ended.any():
            ended, ages = frame.ended.flatten(), frame.age.flatten()
            is_cut = frame.tensors.get(("truncated",), torch.zeros_like(ended))
            is_cut = is_cut.reshape(len(ended), -1).any(-1)
            for row in ended.nonzero().flatten().tolist():
                yield Episode(frame.actions.style_in(row), int(ages[row]), not is_cut[row])


def _limits_met(tester: EnvTester) -> Iterator[NotRun]:
    if not tester.episodes:
        steps = longest_episode(tester)
        is_cut_short = steps < tester.steps
        remedy = OUT_OF_TIME if is_cut_short else "if they do end, raise steps="
        reason = f"no episode ended within {steps} steps; {remedy}"
        yield NotRun("at an episode's end", reason, is_needed=is_cut_short)
    elif tester.length < max(episode.length for episode in tester.episodes):
        yield NotRun(f"of two plays compared past step {tester.length}", OUT_OF_TIME)


CHECK = Check("outputs", check_outputs, needs=("specs",), depths=EVERY_DEPTH, is_needed=True)
