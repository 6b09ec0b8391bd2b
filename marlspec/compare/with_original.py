"""Comparing a port with a live original."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import torch

from marlspec.compare.comparison import (
    Comparison,
    limits_of,
    start,
    tester_of,
    unlike_horizon,
    unlike_layout,
    unlike_limits,
)
from marlspec.compare.converting import Converter
from marlspec.compare.from_seeds import FromSeeds
from marlspec.compare.from_states import LEAST_STARTS, FromStates
from marlspec.compare.masks import can_be_tried, real_move
from marlspec.compare.originals import Foreign, Functional, Paired
from marlspec.compare.pairing import Pairing
from marlspec.compare.recorded_plays import MOST_STEPS, recorded_plays, require_steps
from marlspec.compare.recording import first_unlike, forms_of
from marlspec.envs.episodes import Values
from marlspec.harness.draws import seed_globals
from marlspec.harness.experiments import Check, Experiment, Plan, Priority, one_experiment
from marlspec.harness.findings import DoesNotApply, Finding, NotRun, Skip
from marlspec.harness.plays.factory import EnvFactory
from marlspec.harness.states.guided_play import LEAST_STEPS, ROUND_STEPS, GuidedPlay
from marlspec.harness.states.hooks import Simulator, simulator_of
from marlspec.harness.states.transitions import Transitions, joined
from marlspec.harness.tester import STEPS
from marlspec.problems import bad_argument, dotted

ROWS = 32  # copies of an original; fewer where episodes are long, so that some reach their end
EPISODE_STEPS = 50  # a guess, for a port with no horizon
FIRST_STARTS, STARTS = 128, 2048
_FIX = "fix the port, or state_of if it reads the original wrongly"


class WithOriginal:
    """The checks of a port against the `other`. `functions` are the arguments of `compare`."""

    pairing: Pairing
    guided: GuidedPlay

    def __init__(self, other: EnvFactory, policy: Any, functions: dict[str, Any]) -> None:
        self.other, self.policy, self.functions = other, policy, functions
        self._drawn: list[Transitions] = []

    def checks(self) -> list[Check]:
        return [
            Check("steps", self._steps, needs=(), is_needed=True, always=True),
            Check(
                "starts",
                self._starts,
                needs=(),
                applies=lambda x: x.agrees,
                is_needed=True,
                always=True,
            ),
            Check(
                "masks",
                one_experiment(self._masks, ROUND_STEPS),
                needs=(),
                applies=self._has_own_masks,
                always=True,
            ),
        ]

    def _steps(self, run: Comparison) -> Plan:
        start(run.tester)
        if (port := simulator_of(run.factory)) is None:
            yield Experiment("of a first episode", 3 * STEPS, partial(self._by_seed, run, STEPS))
            if not run.report.errors:
                further = partial(self._by_seed, run, MOST_STEPS)
                yield Experiment("of further episodes", 2 * MOST_STEPS, further, Priority.OPTIONAL)
            return
        seed_globals(run.seed)
        state_of = self.functions.pop("state_of")
        original = run.closing.enter_context(closing(self._original(port, state_of, run.seed)))
        self.pairing = Pairing(port, original.side, **self.functions)
        horizon = original.layout.horizon if original.layout else None
        yield from unlike_horizon(port.layout.horizon, horizon, "the original", _FIX)
        yield from self.pairing.ranges()
        if run.report.errors:
            raise Skip("the two sides have different limits")
        game = Paired(original, self.pairing)
        self.guided = guided = GuidedPlay(port, game, run.seed, run.budget, self.policy)
        is_exact = isinstance(original, Functional)
        from_states = FromStates(port, run.tolerance, "the original", _FIX, is_exact)

        def play(is_over: Callable[[], bool]) -> Iterator[Finding]:
            if not (from_states.has_differed or is_over()):
                yield from from_states.through(guided.starts())
            run.from_states = from_states
            while not (from_states.has_differed or is_over()):
                yield from from_states.through(guided.round())

        first = partial(play, lambda: guided.has_played_an_episode)
        yield Experiment("of a first episode", guided.episode_steps, first)
        further = partial(play, lambda: guided.is_done)
        yield Experiment("of further episodes", guided.most_steps, further, Priority.OPTIONAL)
        yield Experiment("until time is up", 0, partial(play, lambda: False), Priority.SPARE)
        if run.agrees and from_states.coverage.steps:
            yield from self.pairing.gaps(from_states.coverage.keys)
        yield from from_states.leftovers()

    def _original(self, port: Simulator, state_of: Any, seed: int) -> Functional | Foreign:
        other, steps = self.other, port.layout.horizon or EPISODE_STEPS
        rows = max(min(ROWS, LEAST_STEPS // steps), 2)
        if other.why_copies_differ:
            raise Skip(other.why_copies_differ)
        if state_of is not None:
            reader = Converter(state_of, "state_of", list(port.state.values()))
            shares = any(x.kind == "observation" and not x.group for x in port.outputs.values())
            return Foreign(other, reader, seed, rows, shares)
        start(tester_of(other, seed))
        game = simulator_of(other)
        unlike = game and first_unlike(forms_of(game.state.values()), forms_of(port.state.values()))
        if game is None or unlike:
            why = f"its {unlike}" if unlike else "it keeps its own"
            hint = "pass state_of=, a function from the original to the port's state"
            message = f"the original's state is not the port's: {why}"
            raise bad_argument(message, hint)
        return Functional(game, min(4 * rows, port.width))

    def _starts(self, run: Comparison) -> Plan:
        guided = self.guided
        if guided.sim.has_restart and run.from_states and not run.from_states.is_exact:
            raise DoesNotApply("with restart, each start depends on those before")
        for count, priority in ((FIRST_STARTS, Priority.NEEDED), (STARTS, Priority.OPTIONAL)):
            if run.agrees and not run.has("starts_differ"):
                resets = math.ceil(min(count, guided.most) / guided.rows)
                compared = partial(self._distributions, run.from_states, resets, count == STARTS)
                yield Experiment(f"of {count} episodes", resets, compared, priority)

    def _distributions(self, from_states: Any, resets: int, is_last: bool) -> Iterator[Finding]:
        rows, drawn = self.guided.rows, self._drawn
        drawn += [self.guided.starts() for _ in range(resets - len(drawn))]
        state, theirs = joined([x.state for x in drawn]), joined([x.theirs for x in drawn])
        starts = Transitions.of_starts(state, theirs, len(drawn) * rows)
        yield from from_states.through(starts)
        if _are_alike(drawn[0].state) and not _are_alike(state):  # the copies ignore their seeds
            starts = starts[torch.arange(0, len(starts), rows)]
        if not from_states.has_differed and (is_last or len(starts) >= LEAST_STARTS):
            yield from from_states.start_problems(starts)

    def _has_own_masks(self, run: Comparison) -> bool:
        is_masked = run.agrees and any(leaf.mask for leaf in self.guided.sim.actions)
        return is_masked and not self.pairing.has_their_masks

    def _masks(self, run: Comparison) -> Iterator[Finding]:
        """Find a real move that the port's masks forbid, for an original that has no masks."""
        guided, from_states = self.guided, run.from_states
        assert from_states is not None
        if from_states.judge.draws:
            raise Skip("the original has no masks, and chance hides a forbidden option's effect")
        for action in (leaf for leaf in guided.sim.actions if leaf.mask):
            if not can_be_tried(action):
                yield NotRun(f"of {dotted(action.key)}", "it has too many options to try each")
                continue
            try:
                found = real_move(guided, action, run.tolerance)
            except Skip:
                raise Skip("the original has no masks, and a forbidden option fails") from None
            if found:
                yield from_states.differences.of_mask(found)

    def _by_seed(self, run: Comparison, steps: int) -> Iterator[Finding]:
        """Compare a port whose state cannot be set, by giving it the original's seeds."""
        hint = "write the port as a FunctionalEnv or a VmapEnv, with no transform around it"
        tester, given = run.tester, {"policy": self.policy} | self.functions
        for name in (name for name, value in given.items() if value is not None):
            message = f"{name}= needs a port whose state can be set, and this one keeps its own"
            raise bad_argument(message, hint)
        with closing(tester_of(self.other, run.seed, run.budget)) as theirs:
            start(theirs)
            recording = recorded_plays(theirs, steps)
        require_steps(recording)
        if unlike := unlike_layout(tester, recording, batch_counts=True):
            message = (
                f"a port that keeps its own state must have the original's specs, whose {unlike}"
            )
            raise bad_argument(message, hint)
        seed_hint = f"both must draw the same numbers from a seed; if they do not, {hint}"
        yield from unlike_limits(limits_of(tester), recording.limits, "the original", _FIX)
        replay = FromSeeds(
            tester, recording.sizes, recording.seed, run.tolerance, "the original", seed_hint
        )
        yield from replay.findings(recording.frames)


def _are_alike(rows: Values) -> bool:
    return all((value == value[0]).all() for value in rows.values())
