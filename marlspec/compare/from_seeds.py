"""Compares an env that keeps its own state, by running stored plays again from their seeds."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from marlspec._frames import Location
from marlspec.compare.coverage import Coverage
from marlspec.compare.differences import ENDING_HINT, difference
from marlspec.compare.judging import apart
from marlspec.envs.episodes import Values
from marlspec.harness.findings import Finding, Sets, Skip, if_time
from marlspec.harness.plays.actions import Given
from marlspec.harness.plays.play import Sizes
from marlspec.harness.plays.player import Player
from marlspec.harness.plays.result import SUMS, Capture, Frame, is_wide, last_calls
from marlspec.harness.tape.finders import computing_op
from marlspec.harness.tester import EnvTester
from marlspec.layout.axes import Axis
from marlspec.layout.flat import nest
from marlspec.layout.leaves import Leaf
from marlspec.layout.validation.foreign import EnvSpecs, public
from marlspec.layout.validation.tolerance import Tolerance
from marlspec.problems import Key, Problem

LARGEST_WEIGHT = 1024  # in the sums that stand for a wide output


class StoredFrame(NamedTuple):
    """A reset or a step of the play with this `subseed`. A play's first frame seeds the env."""

    subseed: int
    actions: Values | None
    outputs: Values


def stored_frame(specs: EnvSpecs, subseed: int, frame: Frame) -> StoredFrame:
    outputs = {key: value for key, value in frame.tensors.items() if not specs.is_info(key)}
    return StoredFrame(subseed, None if frame.is_reset else frame.acted, outputs)


def played_again(player: Player, recorded: Sequence[StoredFrame]) -> Iterator[Frame]:
    """Yield the env's frame for each stored frame, until the env fails."""
    subseed, frame = None, None
    with player.going_on():
        for stored in recorded:
            if stored.subseed != subseed or frame is None:
                player.seed(subseed := stored.subseed)
                frame = player.reset()
            elif stored.actions is None:
                frame = player.reset(frame.ended)
            else:
                frame = player.step(Given(subseed=subseed, values=stored.actions, vetted=True))
            yield frame


def _as_held(leaf: Leaf) -> Leaf:
    """The leaf as frames hold it: a wide output as a few weighted sums."""
    if not is_wide(leaf) or leaf.kind == "action_mask":
        return leaf
    return replace(leaf, axes=(*leaf.axes[: leaf.lead], Axis(None, SUMS)))


def wrong_in(specs: EnvSpecs, stored: StoredFrame, frame: Frame, tolerance: Tolerance) -> Values:
    """The elements in which a frame differs from the stored one, for each key that has any."""
    wrong = {}
    for key, theirs in stored.outputs.items():
        ours, leaf, own = frame.tensors.get(key), specs.leaves[key], tolerance
        if ours is None or ours.numel() != theirs.numel():
            wrong[key] = torch.ones_like(theirs, dtype=torch.bool)
            continue
        if ours.dtype is torch.float64 and is_wide(leaf):  # each sum gathers many values' rounding
            stretch = leaf.shape[leaf.lead :].numel() / SUMS
            own = tolerance._replace(
                atol=max(tolerance.limits(ours.dtype)) * LARGEST_WEIGHT * stretch**0.5
            )
        if not ours.equal(theirs) and (mask := apart(ours.view(theirs.shape), theirs, own)).any():
            wrong[key] = mask
    return wrong


class FromSeeds:
    """Compares an env with the stored frames of the `other`, played at these `sizes`."""

    def __init__(
        self,
        tester: EnvTester,
        sizes: Mapping[str, Any],
        seed: int,
        tolerance: Tolerance,
        other: str,
        hint: str,
    ) -> None:
        self.tester, self.seed = tester, seed
        self.sizes = Sizes({name: n for name, n in sizes.items() if name in tester.factory.sizes})
        self.tolerance, self.other, self.hint = tolerance, other, hint
        self.coverage = Coverage.of(tester.specs.leaves.values())

    def findings(self, recorded: Sequence[StoredFrame]) -> Iterator[Finding]:
        if not recorded:
            raise Skip("the env did not repeat under one seed when it was recorded")
        yield from (problems := list(self._problems(recorded)))
        yield Sets("compared", list(self.coverage.lines()))
        if not any(problem.severity == "error" for problem in problems):
            yield from self.coverage.problems()

    def _problems(self, recorded: Sequence[StoredFrame]) -> Iterator[Problem]:
        before = None
        with self.tester.player(self.sizes, seed=self.seed) as player:
            for count, frame in enumerate(played_again(player, recorded), 1):
                stored, specs = recorded[count - 1], player.shown
                wrong = wrong_in(specs, stored, frame, self.tolerance)
                serious = {k: v for k, v in wrong.items() if not _is_ending(specs.leaves[k])}
                if wrong:
                    yield self._problem(specs, recorded[:count], frame, before, serious or wrong)
                if serious:
                    return
                if not frame.is_reset:
                    self.coverage.note_batch(stored.outputs, frame.ended.shape)
                before = frame
        if player.monitor.faults:
            raise Skip("the env failed", [fault.problem for fault in player.monitor.faults])

    def _problem(
        self,
        specs: EnvSpecs,
        recorded: Sequence[StoredFrame],
        frame: Frame,
        before: Frame | None,
        wrong: Values,
    ) -> Problem:
        key, stored, rank = specs.ranked(wrong)[0], recorded[-1], frame.ended.ndim
        leaf, theirs, ours = specs.leaves[key], stored.outputs[key], frame.tensors.get(key)
        place = tuple(wrong[key].nonzero()[0].tolist()) if wrong[key].any() else (0,) * theirs.ndim
        row, index = place[:rank], place[rank:]
        if ours is None or ours.numel() != theirs.numel():
            got = "missing" if ours is None else f"of shape {list(ours.shape)}"
            message = f"it is {got}, and of shape {list(theirs.shape)} in {self.other}"
            problem = Problem("differs", message, public(key))
        else:
            ours = ours.view(theirs.shape)
            problem = difference(_as_held(leaf), index, ours[row], theirs[row], self.other, wrong)
            if _as_held(leaf) is not leaf:
                problem = replace(
                    problem, message=f"{problem.message}; these are sums over its parts"
                )
            elif not _is_ending(leaf):
                problem = replace(problem, location=if_time(self._line, recorded, key, ours[place]))
        age = int(frame.age[row])
        when = f"at step {age}" if stored.actions is not None else "at a start"
        play = [x for x in recorded if x.subseed == stored.subseed]
        seen = before.tensors if before is not None and len(play) > 1 else frame.tensors
        example: Any = tuple(
            x and nest({k: v[row] for k, v in x.items() if v.shape[:rank] == frame.ended.shape})
            for x in (seen, stored.actions)
        )
        given = ", ".join(
            filter(None, [str(self.sizes), f"seed={self.seed + 1000 * stored.subseed}"])
        )
        steps = sum(x.actions is not None for x in play)
        return replace(
            problem,
            context=f"{when}, in env {', '.join(map(str, row))}" if row else when,
            hint=ENDING_HINT if _is_ending(leaf) else self.hint,
            severity="warning" if _is_ending(leaf) else "error",
            example=example,
            reproduce=f"{given}, {steps} steps with the recorded actions",
        )

    def _line(
        self, recorded: Sequence[StoredFrame], key: Key, value: torch.Tensor
    ) -> Location | None:
        capture = Capture(outputs=True, keep="flags", tape=last_calls(len(recorded), 1))
        with self.tester.player(self.sizes, capture, self.seed) as player:
            frames = list(played_again(player, recorded))
            taped = frames[-1].values.get(key) if len(frames) == len(recorded) else None
            op = taped and computing_op(taped, value)
            return op.location if op else None
        return None


def _is_ending(leaf: Leaf) -> bool:
    """Whether the leaf only tells a termination from a truncation."""
    return leaf.kind == "flag" and leaf.key[-1] != "done"
