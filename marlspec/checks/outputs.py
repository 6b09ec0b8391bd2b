"""Raw outputs and their ownership, through whole episodes and staggered resets."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from marlspec.checks.probing.actions import Actions, Style
from marlspec.checks.probing.lab import Lab, Script
from marlspec.checks.probing.run import Frame, Run
from marlspec.checks.probing.witness import Watch


def first_rows(like: Tensor, count: int) -> Tensor:
    """A mask of the first `count` envs; negative counts leave out that many at the end."""
    return (torch.arange(like.numel()) < count % like.numel()).reshape(like.shape)


def tour(limits: Mapping[Style, int], lengths: list[int]) -> Script:
    """Reset one, several and all envs; then, in each style, play until every env has ended."""

    def script(run: Run) -> Iterator[Frame]:
        run.reseed()
        yield run.reset()
        for rows in (first_rows(run.all, 1), ~first_rows(run.all, 1), run.all):
            yield (frame := run.step(Actions()))
            if (rows := rows | frame.ended).any():
                yield run.reset(rows)
        for style, limit in limits.items():
            ended = ~run.all
            for step in range(1, limit + 1):
                yield (frame := run.step(Actions(style)))
                if frame.ended.any():
                    lengths.extend([step] * bool((frame.ended & ~ended).any()))
                    ended = ended | frame.ended
                    yield run.reset(frame.ended)
                    if ended.all() and step >= min(limit, 12):
                        break
            yield run.reset()

    return script


def check_outputs(lab: Lab) -> None:
    short, lengths = max(lab.steps // 4, 1), list[int]()
    limits: dict[Style, int] = {"random": lab.steps, "idle": lab.steps}
    limits |= {"highest": short, "lowest": short, "held": short, "zigzag": short}
    script = tour(limits, lengths)
    run = lab.play(script, lab.subject.sizes, Watch(outputs=True))
    lab.length = min(max(lengths) + 2, lab.steps) if lengths else lab.length
    lab.add_faults(run, script)
    if run.halted:
        lab.blocker = "the env's outputs must be mended first"
    elif not lengths:
        reason = f"no episode ended within {lab.steps} steps; if they do end, raise steps="
        lab.report.skipped["outputs at an episode's end"] = reason
