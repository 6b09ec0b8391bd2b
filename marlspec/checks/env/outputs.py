"""Raw outputs and their ownership, through whole episodes and staggered resets."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from marlspec.checks.replay.actions import Actions, Style
from marlspec.checks.replay.play import Frame, Play
from marlspec.checks.replay.recorder import Watch
from marlspec.checks.replay.tester import EnvTester, Script
from marlspec.checks.runner import Check, Skip


def first_rows(like: Tensor, count: int) -> Tensor:
    """A mask of the first `count` envs; negative counts leave out that many at the end."""
    return (torch.arange(like.numel()) < count % like.numel()).reshape(like.shape)


def tour(limits: Mapping[Style, int], lengths: list[int]) -> Script:
    """Reset one, several and all envs; then, in each style, play until every env has ended."""

    def script(play: Play) -> Iterator[Frame]:
        play.reseed()
        yield play.reset()
        for rows in (first_rows(play.all, 1), ~first_rows(play.all, 1), play.all):
            yield (frame := play.step(Actions()))
            if (rows := rows | frame.ended).any():
                yield play.reset(rows)
        for style, limit in limits.items():
            ended = ~play.all
            for step in range(1, limit + 1):
                yield (frame := play.step(Actions(style)))
                if frame.ended.any():
                    lengths.extend([step] * bool((frame.ended & ~ended).any()))
                    ended = ended | frame.ended
                    yield play.reset(frame.ended)
                    if ended.all() and step >= min(limit, 12):
                        break
            yield play.reset()

    return script


def check_outputs(tester: EnvTester) -> None:
    short, lengths = max(tester.steps // 4, 1), list[int]()
    limits: dict[Style, int] = {"random": tester.steps, "idle": tester.steps}
    limits |= {"highest": short, "lowest": short, "held": short, "zigzag": short}
    script = tour(limits, lengths)
    try:
        play = tester.play(script, tester.factory.sizes, Watch(outputs=True))
    except Skip as skip:
        tester.blocker = str(skip)  # the rest rely on outputs being well formed
        raise
    tester.length = min(max(lengths) + 2, tester.steps) if lengths else tester.length
    tester.add_faults(play, script)
    if play.halted:
        tester.blocker = "the env's outputs must be mended first"
    elif not lengths:
        reason = f"no episode ended within {tester.steps} steps; if they do end, raise steps="
        tester.report.skipped["outputs at an episode's end"] = reason


CHECK = Check("outputs", check_outputs, needs=("specs",))
