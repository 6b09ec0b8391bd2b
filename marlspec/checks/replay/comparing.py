"""Where two plays differ, and whether a shifted random stream explains it."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from marlspec.checks.blame import finders
from marlspec.checks.blame.tape import Op
from marlspec.checks.replay.draws import Draw
from marlspec.checks.replay.play import Frame
from marlspec.checks.replay.recorder import Watch
from marlspec.checks.replay.specs import public
from marlspec.envs.env_mask import grow
from marlspec.problems import Key, Problem, dotted
from marlspec.validation.rules import align

if TYPE_CHECKING:
    from marlspec.checks.replay.tester import EnvTester, Script

SEEDS = 5
MIXED_HINT = "reduce over the agent or feature axis, and swap axes with permute, not reshape"


@dataclass(frozen=True)
class Difference:
    """The first frame in which two plays differ: its keys, the likeliest cause first."""

    keys: list[Key]
    row: str
    frames: tuple[Frame, Frame]
    index: int

    @property
    def when(self) -> str:
        others = dict.fromkeys(dotted(public(key)) for key in self.keys[1:4])
        return self.frames[1].when + (f"; also in {', '.join(others)}" if others else "")


def differ(
    tester: EnvTester,
    base: Sequence[Frame],
    script: Script,
    rows: Tensor | None = None,
    info: bool = False,
    reuse: bool = False,
) -> Difference | None:
    """Where `script` first departs from the `base` frames, in the given rows.

    Nothing trains on "info" entries, so they count only with `info`, and failing all else.
    """
    minor = None
    with closing(tester.sound(script, reuse=reuse)) as frames:
        for index, pair in enumerate(zip(base, frames)):
            if found := compare(tester, *pair, rows, index):
                return found
            if info and not minor:
                minor = compare(tester, *pair, rows, index, info=True)
    return minor


def compare(
    tester: EnvTester,
    a: Frame,
    b: Frame,
    rows: Tensor | None = None,
    index: int = 0,
    info: bool = False,
) -> Difference | None:
    places: dict[Key, str] = {}
    for key, old in a.tensors.items():
        new = b.tensors.get(key, old)
        if tester.specs.is_info(key) != info or old.ndim != new.ndim or torch.equal(old, new):
            continue
        if rows is not None and old.shape[: rows.ndim] != rows.shape:
            continue
        differs = finders.unequal(grow(old, new.shape), grow(new, old.shape))  # as if padded
        differs = differs if rows is None else differs & align(rows, differs)
        if differs.any():
            row = differs.nonzero()[0, : a.ended.ndim].tolist()
            places[key] = f"env {', '.join(map(str, row))}" if row else "the env"
    keys = tester.specs.ranked(places)
    return Difference(keys, places[keys[0]], (a, b), index) if keys else None


def draws(tester: EnvTester, script: Script, until: int) -> list[list[Draw]]:
    with closing(tester.sound(script, Watch(draws=True))) as frames:
        return [frame.draws for _, frame in zip(range(until + 1), frames)]


def leak(
    tester: EnvTester,
    first: Script,
    second: Script,
    rows: Tensor | None,
    problem: Problem,
    base: Sequence[Frame] = (),
) -> bool:
    """Report `problem` if the plays differ in `rows` though they drew the same numbers."""
    info = not any(tester.specs.is_info(known.key) for known in tester.found)
    usual = base or list(tester.sound(first, reuse=True))
    found = differ(tester, usual, second, rows, info, reuse=True)
    if found and tester._spare:  # only fresh envs are evidence
        found = differ(tester, base or list(tester.sound(first)), second, rows, info)
    if found is None:
        return False
    if (sure := _beyond_chance(tester, first, second, rows, found)) is None:
        tester.inconclusive += 1
        return False
    trial, found = sure
    key, message = found.keys[0], problem.message.format(row=found.row)
    problem = replace(problem, key=key, message=message, context=found.when)
    if problem.code == "envs_mixed" and rows is not None:
        op = tester.if_time(_mixer, trial, first, second, found, ~rows)
        problem = replace(problem, location=op.location if op else None)
    elif problem.code == "reset_disturbs_others" and rows is not None:
        op = tester.if_time(_mixer, trial, first, second, found, ~rows)
        if op and op.call == found.frames[1].call:  # the reset was sound, and a step mixes
            message = f"it changed in {found.row} when only other envs were in another state"
            problem = replace(problem, code="envs_mixed", message=message, hint=MIXED_HINT)
            problem = replace(problem, location=op.location)
    minor = tester.specs.is_info(key)
    trial.add(replace(problem, severity="warning") if minor else problem, tester.sizes)
    return not minor


def _beyond_chance(
    tester: EnvTester, first: Script, second: Script, rows: Tensor | None, found: Difference
) -> tuple[EnvTester, Difference] | None:
    """A difference that a shifted random stream does not explain, under this or a later seed.

    torch's draws are seen one by one, so equal records settle it. Other generators are seen
    once a step, and a sampler that rejects can shift and yet end in the same state.
    """
    coarse, horizon = None, found.index + 8
    for offset in range(SEEDS):
        trial = copy.copy(tester)
        trial.seed += offset
        if offset:
            base = list(islice(trial.sound(first), horizon))
            if (again := differ(trial, base, second, rows)) is None:
                continue
            found = again
        drawn = draws(trial, first, found.index)
        by_torch = all(source == "torch" for draws in drawn for source, _ in draws)
        if drawn != draws(trial, second, found.index):
            if not by_torch or tester.inconclusive >= 2:
                return None
        elif by_torch:
            return trial, found
        else:
            coarse = coarse or (trial, found)
    return coarse


def _mixer(
    tester: EnvTester, first: Script, second: Script, found: Difference, changed: Tensor
) -> Op | None:
    """The operation that let the `changed` rows reach the others."""
    runs = [
        tester.play(script, None, Watch(tape_until=frame.call))
        for script, frame in zip((first, second), found.frames)
    ]
    if any(play.faults or play.calls != play.watch.tape_until for play in runs):
        return None
    for play, other in (runs[::-1], runs):
        value = play.last.values.get(found.keys[0])
        if op := value and finders.mixer(play.tape, other.tape, value, changed):
            return op
    return None
