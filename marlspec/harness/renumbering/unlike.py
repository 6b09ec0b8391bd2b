"""Explains a renumbered play that differs: whether the env is to blame, which agent, and where."""

from __future__ import annotations

import linecache
import math
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from marlspec._frames import Location
from marlspec.harness.agents.sample import is_per_agent
from marlspec.harness.draws import shift_generators
from marlspec.harness.findings import if_time
from marlspec.harness.plays.player import Player
from marlspec.harness.plays.result import Frame
from marlspec.harness.renumbering.guesses import OF_CONSTANTS, OF_DRAWS, Guess
from marlspec.harness.renumbering.lines import Evidence, line_behind
from marlspec.harness.renumbering.rounds import RAW, Mismatch, Rounds
from marlspec.harness.renumbering.starts import has_fixed_places
from marlspec.harness.snapshot import name_in
from marlspec.harness.tape.following import on_lines
from marlspec.layout.validation.tolerance import REORDERING, same, unequal
from marlspec.report.facts import Fact

MAX_CONSTANTS = 6  # constants that are tested as the cause; each costs one play
# By chance, REDRAWS values are all greater or all less than as many others once in 6,435 times.
REDRAWS, WATCHED_VALUES = 8, 32
REPEATS = 5  # by chance, two plays each repeat their own value so often once in 1,024 at most
_SEEDING = re.compile(r"\b(default_rng|RandomState|Random|np_random|seed)\(")


@dataclass
class Asymmetry:
    """A difference between the usual and the renumbered play that no guess removes."""

    played: Rounds
    group: str
    guess: Guess
    found: Mismatch

    @property
    def order(self) -> Tensor:
        return self.played.order(self.group, self.found.round)

    @cached_property
    def agent(self) -> int | None:
        return if_time(self._outlier)

    @cached_property
    def constant(self) -> str | None:
        return if_time(self._constant)

    @cached_property
    def line(self) -> Location | None:
        known = (self.played, self.group, self.guess, self.found, self.agent, self.constant)
        return if_time(line_behind, Evidence(*known))

    def fact(self) -> Fact:
        if caveat := self._caveat():
            return Fact(None, caveat)
        count, step = len(self.order), self.found.step + 1
        message = f"{self._difference()}, at step {step} of a play with {count} agents"
        if self.agent is not None or self.constant:
            who = "the agents differ" if self.agent is None else f"agent {self.agent} stands apart"
            message = (
                f"{who}{f' in the attribute {self.constant}' if self.constant else ''}: {message}"
            )
        return Fact(False, message, self.found.key, self.line)

    def _difference(self) -> str:
        leaf, order = self.played.specs.leaves[self.found.key or ()], self.order.tolist()
        kind = leaf.kind.replace("_", " ")
        for number in self._differing_agents():
            if order[number] != number:
                return f"agent {order[number]} gets another {kind} when it is numbered {number}"
        return f"the {kind} changes when the agents are renumbered"

    def _differing_agents(self) -> list[int]:
        """Those of the renumbered group. There are none if the output is not that group's."""
        leaf = self.played.specs.leaves[self.found.key or ()]
        is_own = leaf.group == self.group and is_per_agent(leaf)
        return self.found.wrong.any(-1).any(0).nonzero().flatten().tolist() if is_own else []

    def _agrees(self, order: Tensor, guess: Guess) -> bool:
        """Whether the play in this order agrees with the usual one, up to the differing step."""
        round_ = replace(self.found.round, steps=self.found.round.steps[: self.found.step + 1])
        return not self.played.mismatches(round_, {self.group: order}, guess)

    def _outlier(self) -> int | None:
        """The one agent such that the rest are alike if it keeps its number."""
        count = len(self.order)
        if count < 3 or self.played.takes_turns:
            return None
        suspects = [
            x for number in self._differing_agents()[:2] for x in (number, int(self.order[number]))
        ]
        outliers = [
            agent
            for agent in dict.fromkeys([0, count - 1, *suspects])
            if self._agrees(self.played.order(self.group, self.found.round, agent), self.guess)
        ]
        return outliers[0] if len(outliers) == 1 else None

    def _constant(self) -> str | None:
        """The constant that makes the two plays agree if it moves with its agent."""
        constants = [x for x in self.guess.asked if x.rank == OF_CONSTANTS][:MAX_CONSTANTS]
        causes = (x for x in constants if self._agrees(self.order, self.guess.but(x, 1)))
        return next((str(x.subject) for x in causes), None)

    def _caveat(self) -> str:
        """Why the checker may have caused the difference itself. Empty if the env did."""
        played, found = self.played, self.found
        if found.key is None:
            return next(iter(self.guess.caveats), "the env fails when its agents are renumbered")
        # A first step or a play that agrees shows that the renumbering reached the state.
        caveats = self.guess.caveats
        if caveats and not (self._starts_well() or self.constant or self._are_the_rest_alike()):
            return caveats[0]
        if played.takes_turns and found.step < len(self.order) and not (self.constant or self.line):
            return "could not find where the env stores the current player or the pieces' owners"
        if self._may_be_a_start():
            return "the agents start in fixed places, and their constants may belong to the places"
        frames, _ = self._again(hiding=False)
        played.close()  # so that the next renumbered play has a fresh env too
        if not frames or self._agrees(self.order, self.guess):
            return "the env does not repeat a play from its seed, once it has played others"
        without, hidden = self._again(hiding=True)
        if not without:
            return f"{hidden} may hold state that cannot be renumbered"
        if self._makes_generator():
            return "a step seeds a generator, whose numbers cannot be matched to agents"
        sources = {source for frame in frames for source, _ in frame.draws}
        # torch's earlier draws were matched to the agents, or the plays would have differed then.
        # They are matched by the size of an axis, which fails if another group has the same.
        is_ambiguous = [*played.specs.groups.values()].count(len(self.order)) > 1
        since = 0 if "other" in sources else found.step
        if sources and (is_ambiguous or not self._is_beyond_chance(since)):
            return "it draws random numbers that cannot be matched to agents"
        return ""

    def _makes_generator(self) -> bool:
        """Whether a step seeds a generator. No state shows its draws, and no seed changes them."""
        lines: set[Location] = set()

        def around(step: int) -> AbstractContextManager[None]:
            return on_lines(lambda frame, *_: lines.add((frame.f_code.co_filename, frame.f_lineno)))

        with self.played.player() as player:
            self.played.frames(player, self.found, around=around)
        return any(_SEEDING.search(linecache.getline(*line)) for line in lines)

    def _are_the_rest_alike(self) -> bool:
        played = self.played
        pair = ((x, {self.group: played.order(self.group, x, self.agent)}) for x in played.rounds)
        return self.agent is not None and not any(played.mismatches(*x, self.guess) for x in pair)

    def _starts_well(self) -> bool:
        """Whether the first step agrees in every round."""
        played = self.played
        return self.found.step > 0 and not any(
            played.mismatches(
                replace(x, steps=x.steps[:1]),
                {self.group: played.order(self.group, x)},
                self.guess,
            )
            for x in played.rounds
        )

    def _may_be_a_start(self) -> bool:
        """Whether the cause may be part of a fixed start, like a goal opposite each place."""
        constants = {x: 1 for x in self.guess.asked if x.rank == OF_CONSTANTS}
        if not (constants and has_fixed_places(self.played, self.group, self.guess)):
            return False
        return bool(self.constant) or self._agrees(
            self.order, Guess({**self.guess.answers, **constants})
        )

    def _again(self, hiding: bool) -> tuple[list[Frame], str]:
        """Run the usual play on a fresh env. Returns its frames, or none if they now differ.

        `hiding` first removes the unreadable attributes, to see whether the game needs them, as it
        does not need a window or a font. Their names are returned too.
        """
        played, found, frames = self.played, self.found, list[Frame]()
        names: list[str] = []

        @contextmanager
        def around(step: int) -> Iterator[None]:
            with player.snapshot(whole=True) as snapshot:
                for path in snapshot.unreadable:
                    names.append(name_in(path))
                    snapshot.put(path, object())  # None might pass for a null pointer
                yield

        with played.tester.player(played.sizes, replace(RAW, draws=True)) as player:
            frames = played.frames(player, found, around=around if hiding else None)
        key = found.key or ()
        is_same = frames and same(
            found.round.steps[found.step].tensors[key], frames[-1].tensors[key]
        )
        return frames if is_same else [], " or ".join(list(dict.fromkeys(names))[:3])

    def _is_beyond_chance(self, since: int) -> bool:
        """Whether some value differs between the plays whatever is drawn from step `since` on."""
        played, found = self.played, self.found
        output = next(x for x in played.outputs if x.leaf.key == found.key)
        guess = Guess({q: a for q, a in self.guess.answers.items() if q.rank != OF_DRAWS})
        wrong = found.wrong.nonzero()
        watched = wrong[:: math.ceil(len(wrong) / WATCHED_VALUES)].unbind(1)
        seen: list[Tensor] = []  # each [play, value], of the usual and the renumbered play
        for redraw in range(REDRAWS):
            changes, values = played.changes({self.group: self.order}, guess), []
            for subseed, own in enumerate(([], changes), 2 * redraw + 1):
                with played.player() as player:
                    frames = played.frames(
                        player, found, own, partial(_reseeding, player, subseed, since)
                    )
                    values.append(frames[-1].tensors[output.leaf.key])
            if len(values) < 2:
                return False
            pair = output.closest(values[0], values[1], changes, REORDERING)
            seen.append(torch.stack([x[watched].double() for x in pair]))
            least, most = torch.stack(seen).aminmax(dim=0)  # each [play, value]
            is_apart = (least > most.flip(0)) & unequal(least, most.flip(0), REORDERING)
            if not is_apart.any() or (
                len(seen) == REPEATS and (is_apart & (least == most).all(0)).any()
            ):
                return bool(is_apart.any())
        return True


@contextmanager
def _reseeding(player: Player, subseed: int, since: int, step: int) -> Iterator[None]:
    if step == since:
        player.seed(1000 + subseed)
        shift_generators(player.own_object, subseed)
    yield
