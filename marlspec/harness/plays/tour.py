"""The validated plays at the author's sizes, which `outputs` and `ownership` both read."""

from __future__ import annotations

from collections.abc import Iterator

from marlspec.harness.plays.actions import ALL, STYLES, Style
from marlspec.harness.plays.play import Reset, Seed, in_styles
from marlspec.harness.plays.result import VALIDATING, Record
from marlspec.harness.tester import EnvTester


def tour(tester: EnvTester) -> Iterator[Record]:
    """The staggered resets, and then whole episodes, unless the env has failed."""
    yield (record := tester.first_record())
    if not (record.halted or tester.is_small):
        moves = (Seed(1), Reset(), Reset(ALL), *in_styles(_limits(tester)))
        yield tester.record(tester.play(*moves, sizes=tester.factory.sizes), VALIDATING)


def longest_episode(tester: EnvTester) -> int:
    """One long episode costs less than one for each check, so it may pass their limit."""
    return min(tester.steps, 4 * tester.step_limit)


def _limits(tester: EnvTester) -> dict[Style, int]:
    """Random play ends an episode by an event, and idle play by the time limit."""
    whole = longest_episode(tester)
    if tester.is_thorough and tester.specs.batch_size.numel() >= 2 * len(STYLES):
        return {"mixed": whole, "idle": whole}
    if tester.is_thorough:
        return dict.fromkeys(STYLES, max(whole // 4, 1)) | {"random": whole, "idle": whole}
    if tester.specs.batch_size.numel() > 2:
        return {"mixed": whole}
    return {"random": whole, "highest": max(tester.length // 4, 1)}
