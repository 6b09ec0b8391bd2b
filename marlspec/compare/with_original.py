"""Comparing a port with a live original."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any

import torch

from marlspec.compare.comparison import (
    Comparison,
    limits_of,
    sound_tester,
    unlike_horizon,
    unlike_layout,
    unlike_limits,
)
from marlspec.compare.converting import Converter
from marlspec.compare.from_states import Holding
from marlspec.compare.masks import can_be_tried, real_move
from marlspec.compare.originals import Foreign, Original, SelfPlay, Wants
from marlspec.compare.pairing import Pairing
from marlspec.compare.recorded_plays import recorded_plays, require_steps
from marlspec.compare.recording import first_unlike, forms_of
from marlspec.envs.episodes import Values
from marlspec.harness.findings import Finding, NotRun
from marlspec.harness.plays.draws import seed_globals
from marlspec.harness.plays.factory import EnvFactory
from marlspec.harness.scheduler import OUT_OF_TIME, Clock, Skip, WorkClock
from marlspec.harness.states.guided_play import LEAST_STEPS, Walk
from marlspec.harness.states.hooks import Port, port_of
from marlspec.harness.states.transitions import Cases, joined
from marlspec.harness.tester import EnvTester
from marlspec.problems import dotted, refusal

SECONDS = 8
ROWS = 32  # copies of an original; fewer where episodes are long, so that some reach their end
EPISODE_STEPS = 50  # a guess, for a port with no horizon
STARTS = 2048
START_SHARE, MASK_SHARE = 1 / 5, 1 / 7  # of the time
_MEND = "mend the port, or state_of if it reads the original wrongly"


class WithOriginal(Comparison):
    def run(self, other: EnvFactory, policy: Any, **functions: Any) -> Iterator[Finding]:
        clock = WorkClock(SECONDS) if self.seconds is None else Clock(self.seconds)
        with closing(sound_tester(self.factory, self.seed)) as tester:
            if (port := port_of(self.factory)) is None:
                yield from self._by_seed(tester, other, {"policy": policy, **functions})
                return
        seed_globals(self.seed)
        with closing(self._original(port, other, functions.pop("state_of"), clock)) as original:
            pairing = Pairing(port, original.side, **functions)
            ranges = list(pairing.ranges())
            yield from ranges
            if any(problem.severity == "error" for problem in ranges):
                raise Skip("the two sides take other actions")
            walk = Walk(original, pairing, self.seed, clock, policy)
            is_exact = isinstance(original, SelfPlay)
            holding = Holding(port, self.tolerance, clock, "the original", _MEND, is_exact)
            clock.start_turn(START_SHARE)
            self.enter("starts", self._starts(walk, holding))
            if "starts" in self.report.skipped:
                raise Skip(self.report.skipped["starts"])
            is_masked = any(leaf.mask for leaf in port.actions) and not pairing.has_their_masks
            clock.start_turn(1 - MASK_SHARE * is_masked)
            while not holding.has_differed:
                yield from holding.through(walk.round())
                if clock.left <= 0 or (
                    self.seconds is None and walk.is_done(holding.coverage.is_unpaid)
                ):
                    break
            if not holding.has_differed:
                yield from pairing.gaps(holding.coverage.keys)
                if holding.coverage.steps < min(walk.least, LEAST_STEPS) // 8:
                    part = f"past the first {holding.coverage.steps:,}"
                    is_needed = clock.left <= 0 and not holding.coverage.has_ending
                    yield NotRun(part, OUT_OF_TIME, is_needed)
                if is_masked:
                    clock.start_turn(1)
                    self.enter("masks", self._masks(walk, holding))
            if not holding.has_differed and (theirs := original.layout) is not None:
                yield from unlike_horizon(
                    port.layout.horizon, theirs.horizon, "the original", _MEND
                )
            yield from self.conclude(holding)

    def _original(self, port: Port, other: EnvFactory, state_of: Any, clock: Clock) -> Original:
        steps = port.layout.horizon or EPISODE_STEPS
        rows = max(min(ROWS, LEAST_STEPS // steps), 2)
        if other.why_copies_differ:
            raise Skip(other.why_copies_differ)
        if state_of is not None:
            reader = Converter(state_of, "state_of", list(port.state.values()))
            shares = any(x.kind == "observation" and not x.group for x in port.outputs.values())
            return Foreign(other, reader, self.seed, Wants(steps, clock.left / 2, rows, shares))
        with closing(sound_tester(other, self.seed)):
            game = port_of(other)
        unlike = game and first_unlike(forms_of(game.state.values()), forms_of(port.state.values()))
        if game is None or unlike:
            why = f"its {unlike}" if unlike else "it keeps its own"
            hint = "pass state_of=, a function from the original to the port's state"
            message = f"the original's state is not the port's: {why}"
            raise refusal(message, hint, code="bad_argument")
        return SelfPlay(game, min(4 * rows, game.width, port.width))

    def _starts(self, walk: Walk, holding: Holding) -> Iterator[Finding]:
        samples, most = [walk.starts()], min(STARTS, walk.most)
        while len(samples) * walk.rows < most and walk.clock.left > 0:
            samples.append(walk.starts())
        state, theirs = joined([x.state for x in samples]), joined([x.theirs for x in samples])
        starts = Cases.of_starts(state, theirs, len(samples) * walk.rows)
        yield from holding.through(starts)
        if _are_alike(samples[0].state) and not _are_alike(state):  # the copies ignore their seeds
            starts = starts[torch.arange(0, len(starts), walk.rows)]
        if walk.port.has_restart and not isinstance(walk.original, SelfPlay):
            yield NotRun("for their distribution", "with restart, each depends on those before")
        elif not holding.has_differed:
            yield from holding.start_problems(starts)

    def _masks(self, walk: Walk, holding: Holding) -> Iterator[Finding]:
        """The original has none, so see whether the port's forbid any real move."""
        if holding.judge.draws:
            raise Skip("the original has none, and chance hides what a forbidden option does")
        for action in (leaf for leaf in walk.port.actions if leaf.mask):
            if not can_be_tried(action):
                yield NotRun(f"of {dotted(action.key)}", "it has too many options to try each")
                continue
            try:
                found = real_move(walk, action, self.tolerance)
            except Skip:
                raise Skip("the original has none, and a forbidden option fails") from None
            if found:
                yield holding.differences.of_mask(found)

    def _by_seed(
        self, tester: EnvTester, other: EnvFactory, given: Mapping[str, Any]
    ) -> Iterator[Finding]:
        """An env that keeps its own state can only be led to the original's by the same seed."""
        hint = "write the port as a FunctionalEnv or a VmapEnv, with no transform around it"
        for name in (name for name, value in given.items() if value is not None):
            message = f"{name}= needs a port whose state can be set, and this one keeps its own"
            raise refusal(message, hint, code="bad_argument")
        with closing(sound_tester(other, self.seed)) as theirs:
            recording = recorded_plays(theirs, (self.seconds or SECONDS) / 2)
        require_steps(recording)
        if unlike := unlike_layout(tester, recording, batch_counts=True):
            message = (
                f"a port that keeps its own state must have the original's specs, whose {unlike}"
            )
            raise refusal(message, hint, code="bad_argument")
        mend = f"both must draw the same numbers from a seed; if they do not, {hint}"
        yield from unlike_limits(limits_of(tester), recording.limits, "the original", _MEND)
        yield from self.replay(tester, recording, "the original", mend)


def _are_alike(rows: Values) -> bool:
    return all((value == value[0]).all() for value in rows.values())
