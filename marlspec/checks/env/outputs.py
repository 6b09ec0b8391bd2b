"""Raw outputs and their ownership, through whole episodes and staggered resets."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from marlspec.checks.replay import locating
from marlspec.checks.replay.actions import Actions, Style
from marlspec.checks.replay.play import Frame, Play
from marlspec.checks.replay.recorder import Watch
from marlspec.checks.replay.tester import EnvTester, Episode, Script
from marlspec.checks.runner import Check, OutOfTime, Skip

NEEDED_STEPS = 3  # through the partial resets, without which no other check can be trusted


def first_rows(like: Tensor, count: int) -> Tensor:
    """A mask of the first `count` envs; negative counts leave out that many at the end."""
    return (torch.arange(like.numel()) < count % like.numel()).reshape(like.shape)


def tour(limits: Mapping[Style, int], episodes: list[Episode]) -> Script:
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
                    cut = frame.tensors.get(("truncated",), ~play.all)
                    cut = cut.reshape(*ended.shape, -1).any(-1)[frame.ended & ~ended]
                    episodes.extend(Episode(style, step, not is_cut) for is_cut in cut.tolist())
                    ended = ended | frame.ended
                    yield play.reset(frame.ended)
                    if ended.all() and step >= min(limit, 12):
                        break
            yield play.reset()

    return script


def check_outputs(tester: EnvTester) -> None:
    short, episodes = max(tester.steps // 4, 1), list[Episode]()
    limits: dict[Style, int] = {"random": tester.steps, "idle": tester.steps}
    limits |= {"highest": short, "lowest": short, "held": short, "zigzag": short}
    script, start = tour(limits, episodes), time.perf_counter()
    play = tester.run(tester.factory.sizes, Watch(outputs=True))
    deadline, early = tester.deadline, start + tester.seconds_left / 6
    try:
        for _ in tester.frames(play, script):
            if play.steps > NEEDED_STEPS:  # the later checks may have the rest of the time
                tester.deadline = early
    except Skip as skip:
        if not (isinstance(skip, OutOfTime) and play.steps > NEEDED_STEPS):
            tester.blocker = str(skip)  # the rest rely on outputs being well formed
            raise
        tester.report.skipped[f"outputs after step {play.steps}"] = str(skip)
    tester.deadline = deadline
    tester.pace = (time.perf_counter() - start) / max(play.calls, 1)
    tester.episodes = list(episodes)
    if episodes:
        tester.length = min(max(episode.length for episode in episodes) + 2, tester.steps)
    locating.add_faults(tester, play, script)
    if play.halted:
        tester.blocker = "the env's outputs must be mended first"
    elif not episodes:
        reason = f"no episode ended within {tester.steps} steps; if they do end, raise steps="
        tester.report.skipped["outputs at an episode's end"] = reason


CHECK = Check("outputs", check_outputs, needs=("specs",), share=0.9)
