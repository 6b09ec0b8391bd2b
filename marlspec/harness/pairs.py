"""Finds the first difference between two plays that should agree."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice

import torch

from marlspec.envs.env_mask import grow
from marlspec.harness.draws import Draw
from marlspec.harness.findings import Skip
from marlspec.harness.plays.actions import ALL, Rows
from marlspec.harness.plays.play import Play, Seed
from marlspec.harness.plays.result import Capture, Frame
from marlspec.harness.tester import EnvTester
from marlspec.layout.validation.foreign import EnvSpecs, public
from marlspec.layout.validation.rules import align
from marlspec.layout.validation.tolerance import ROUNDING, Tolerance, unequal
from marlspec.problems import Key, dotted

NO_REPEAT = "the env does not repeat under one seed, so two runs cannot be compared"


@dataclass(frozen=True)
class Difference:
    """The first `frames` in which two plays differ, and the `keys` that do, likely cause first."""

    keys: list[Key]
    row: str
    frames: tuple[Frame, Frame]
    index: int

    @property
    def when(self) -> str:
        others = dict.fromkeys(dotted(public(key)) for key in self.keys[1:4])
        return self.frames[1].when + (f"; also in {', '.join(others)}" if others else "")


@dataclass(frozen=True)
class Pair:
    """Two plays that should agree in these `rows`. The first play's result is cached.

    With `steps_only`, resets are left out, since one play may have a reset that the other lacks.
    """

    first: Play
    second: Play
    rows: Rows = ALL
    steps_only: bool = False

    def compared(self, frames: Iterable[Frame]) -> Iterator[Frame]:
        return (frame for frame in frames if not (self.steps_only and frame.is_reset))

    def reseeded(self, offset: int) -> Pair:
        first, second = (replace(x, seed=x.seed + offset) for x in (self.first, self.second))
        return replace(self, first=first, second=second)


def first_difference(
    specs: EnvSpecs,
    first: Iterable[Frame],
    second: Iterable[Frame],
    rows: Rows = ALL,
    info: bool = False,
    tolerance: Tolerance = ROUNDING,
) -> Difference | None:
    """The first difference between two runs in these rows, up to the end of the shorter run.

    Nothing trains on info entries, so they count only with `info`, and if nothing else differs.
    """
    minor = None
    for index, pair in enumerate(zip(first, second)):
        places = dict(_places(*pair, rows, tolerance))
        for is_info in (False, True) if info and not minor else (False,):
            if keys := specs.ranked({k: 0 for k in places if specs.is_info(k) == is_info}):
                if not is_info:
                    return Difference(keys, places[keys[0]], pair, index)
                minor = Difference(keys, places[keys[0]], pair, index)
    return minor


def _places(a: Frame, b: Frame, rows: Rows, tolerance: Tolerance) -> Iterator[tuple[Key, str]]:
    """Each key that differs, with the first env in which it does."""
    batch = a.ended.shape
    mask = None if rows == ALL else rows.mask(batch)
    for key, old in a.tensors.items():
        new = b.tensors.get(key, old)
        if old.ndim != new.ndim or torch.equal(old, new):
            continue
        if mask is not None and old.shape[: len(batch)] != batch:
            continue
        differs = unequal(grow(old, new.shape), grow(new, old.shape), tolerance)  # as if padded
        if mask is not None:
            differs = differs & align(mask, differs)
        if differs.any():
            row = differs.nonzero()[0, : len(batch)].tolist()
            yield key, f"env {', '.join(map(str, row))}" if row else "the env"


def difference_in(
    tester: EnvTester, pair: Pair, fresh: bool = True, info: bool = False
) -> Difference | None:
    """The first difference between the pair's plays. The second play stops there."""
    return tester.shared(_difference_in, pair, fresh, info)


def _difference_in(tester: EnvTester, pair: Pair, fresh: bool, info: bool) -> Difference | None:
    base = pair.compared(tester.frames(pair.first, fresh))
    with closing(tester.stream(pair.second, fresh=fresh)) as frames:
        return first_difference(tester.specs, base, pair.compared(frames), pair.rows, info)


def require_repeats(tester: EnvTester) -> None:
    """Raise `Skip` unless the same play gives the same outputs on two fresh envs."""
    if difference_in(tester, repetition(tester)):
        raise Skip(NO_REPEAT)


def repetition(tester: EnvTester) -> Pair:
    # The second play seeds twice, or it would get the first play's cached result.
    return Pair(tester.beginning(), tester.play(Seed(), *tester.beginning().moves))


def draws(tester: EnvTester, play: Play, until: int) -> list[list[Draw]]:
    """The random draws of each frame of the play, up to the frame with the index `until`."""
    with closing(tester.stream(play, Capture(keep="flags", draws=True))) as frames:
        return [frame.draws for frame in islice(frames, until + 1)]
