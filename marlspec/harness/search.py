"""The search for rare events: play goes on while it brings kinds of step that are new."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from marlspec.envs.episodes import Values
from marlspec.harness.plays.actions import Actions, Style
from marlspec.harness.plays.play import Move, Moves, Play, Reset, Seed, Steps
from marlspec.harness.plays.player import Player
from marlspec.harness.plays.result import Frame
from marlspec.harness.tester import STEPS, EnvTester
from marlspec.layout.axes import UNBOUNDED
from marlspec.layout.leaves import Leaf

OLDEST = 5000  # steps of one episode, past the time limits that games usually have
PATIENCE = 2000  # steps, summed over the envs, in which nothing new may happen
UNPAID_PATIENCE = 20 * PATIENCE  # a reward that has never varied is waiting for a rare event
SMALLEST = -8  # the power of two under which numbers are all of one size
KINDS = 64  # of each trait; values past this share a kind with others
OPTIONS = 256  # of a mask, that each have a trait of their own
FIRST_SUBSEED = 9  # apart from those of the other plays


def magnitudes(value: Tensor) -> Tensor:
    """Numbers of one sign and one power of two are of a kind."""
    mantissa, exponent = torch.frexp(value.float().nan_to_num())
    return mantissa.sign() * (exponent.clamp(min=SMALLEST) - SMALLEST + 1)


class Rarity:
    """Counts the kinds of step that have happened. A *trait* is a small number that describes one.

    Attributes:
        steps: Summed over the envs, and `latest` those up to the last that was of a new kind.
    """

    def __init__(self, outputs: Iterable[Leaf]) -> None:
        leaves = [x for x in outputs if UNBOUNDED not in x.shape and x.shape.numel()]
        self._rewards = [x for x in leaves if x.kind == "reward"]
        self._flags = [x for x in leaves if x.kind in ("flag", "alive", "action_mask")]
        self.steps = self.latest = 0
        self._counts = torch.zeros(0, KINDS)  # [trait, kind]

    def traits(self, outputs: Values, rows: int, more: Iterable[Tensor] = ()) -> Tensor:
        """`[row, trait]`: the sizes of the rewards, the flags, the legal options, and `more`."""
        traits = [torch.zeros(rows)]
        for leaf in self._rewards:
            traits += map(magnitudes, outputs[leaf.key].reshape(rows, -1).aminmax(dim=1))
        for leaf in self._flags:
            options = leaf.shape[-1] if leaf.kind == "action_mask" else 1
            flags = outputs[leaf.key].reshape(rows, -1, options)[..., :OPTIONS] != 0
            traits.append(flags.all(1) if leaf.kind == "alive" else flags.any(1))
        traits = [x.long().reshape(rows, -1) % KINDS for x in (*traits, *more)]
        return torch.cat(traits, 1)

    def counts(self, traits: Tensor) -> Tensor:
        """`[trait, row]`: how many steps so far had the same."""
        if not len(self._counts):
            self._counts = torch.zeros(traits.shape[1], KINDS)
        return self._counts.gather(1, traits.T)

    def note(self, traits: Tensor) -> int | None:
        """Count these steps, and if any is of a new kind, give the row of the rarest."""
        is_new = not self.counts(traits).all()
        self._counts.scatter_add_(1, traits.T, torch.ones(traits.T.shape))
        self.steps += len(traits)
        if not is_new:
            return None
        self.latest = self.steps
        return int(self.counts(traits).reciprocal().sum(0).argmax())

    @property
    def is_exhausted(self) -> bool:
        """Whether nothing new has come for long, and for longer than the latest new thing took."""
        kinds = (self._counts[1 : 1 + 2 * len(self._rewards)] > 0).sum(1)  # two traits a reward
        is_unpaid = (kinds.view(-1, 2).amax(1) < 2).any()
        return self.steps > self.latest + max(
            UNPAID_PATIENCE if is_unpaid else PATIENCE, self.latest
        )


class Event(NamedTuple):
    """A step of a new kind in env `row`, at this `step` of the round of play with this `salt`.

    Attributes:
        total: The steps of all rounds up to it.
        age: The steps of that env's episode, and `calm` those since any env was reset.
    """

    subseed: int
    step: int
    row: int
    total: int
    age: int
    calm: int

    def moves(self, steps: int) -> Moves:
        return Seed(self.subseed), Reset(), Steps(steps, Actions(subseed=self.subseed), "reset")


class Search:
    """Rounds of play on one env, each from a seed of its own, so that it can be played again.

    The actions are random, which reaches the most events, but for a round in each of the `styles`.

    Attributes:
        salt: Of the present round.
        steps: The calls of the env's step so far.
    """

    def __init__(
        self, tester: EnvTester, player: Player, oldest: int, styles: Sequence[Style] = ()
    ) -> None:
        self.tester, self.player, self.subseed, self.steps = tester, player, FIRST_SUBSEED, 0
        self.events: list[Event] = []
        self._moves: list[Move] = []
        self._frames = self._rounds(oldest, [x for style in styles for x in ("random", style)])

    @property
    def play(self) -> Play:
        """All rounds so far."""
        return self.tester.play(*self._moves, sizes=self.player.sizes)

    def frames(self, until: int) -> Iterator[Frame]:
        """Play on to this step, unless the env fails or nothing new comes."""
        while self.steps < until and (frame := next(self._frames, None)):
            yield frame

    def _rounds(self, oldest: int, styles: list[Style]) -> Iterator[Frame]:
        rarity, longest = None, 0
        while True:
            style: Style = styles.pop(0) if styles else "random"
            moves = (
                Seed(self.subseed),
                Reset(),
                Steps(oldest, Actions(style, self.subseed), "finish"),
            )
            self._moves += moves
            step = calm = 0
            for frame in self.player.perform(self.tester.play(*moves)):
                calm = 0 if frame.is_reset else calm + 1
                if not frame.is_reset:
                    rarity = rarity or Rarity(self._countable(frame))
                    step, self.steps, ages = step + 1, self.steps + 1, frame.age.flatten()
                    if (row := rarity.note(rarity.traits(frame.tensors, len(ages)))) is not None:
                        age = int(ages[row])
                        self.events.append(Event(self.subseed, step, row, self.steps, age, calm))
                    if ages.max() >= 2 * longest:  # an episode twice as long is new too
                        longest, rarity.latest = int(ages.max()), rarity.steps
                yield frame
                if rarity and self.steps > STEPS and rarity.is_exhausted:
                    return
            if self.player.monitor.halted:
                return
            self.subseed += 1

    def _countable(self, frame: Frame) -> list[Leaf]:
        """The outputs that have a row for each env. Those of unlike envs do not."""
        leaves, rows = self.player.shown.leaves, frame.ended.numel()
        return [leaves[key] for key, x in frame.tensors.items() if not x.numel() % rows]
