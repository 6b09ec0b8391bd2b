"""The search for rare events: play goes on as long as new kinds of step keep happening."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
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

OLDEST = 5000  # the most steps of one episode; more than the time limits that games usually have
PATIENCE = 2000  # steps with nothing new, summed over the envs, after which the search ends
UNPAID_PATIENCE = 20 * PATIENCE  # while a reward has never varied, and may need a rare event
SMALLEST = -8  # numbers under 2 ** SMALLEST all count as equally large
KINDS = 64  # values of each trait; larger values wrap around
OPTIONS = 256  # the first options of a mask, which each get a trait of their own
FIRST_SUBSEED = 9  # above the subseeds that most other plays use


def magnitudes(value: Tensor) -> Tensor:
    """An integer for each value, which is the same for the same sign and power of two."""
    mantissa, exponent = torch.frexp(value.float().nan_to_num())
    return mantissa.sign() * (exponent.clamp(min=SMALLEST) - SMALLEST + 1)


class Rarity:
    """Counts how often each value of each trait has occurred. A step with a new value is new.

    A trait is a small integer that describes one env's step, such as the magnitude of its reward.

    Attributes:
        steps: The steps counted so far, summed over the envs.
        latest: What `steps` was at the last new step.
    """

    def __init__(self, outputs: Iterable[Leaf]) -> None:
        leaves = [x for x in outputs if UNBOUNDED not in x.shape and x.shape.numel()]
        self._rewards = [x for x in leaves if x.kind == "reward"]
        self._flags = [x for x in leaves if x.kind in ("flag", "alive", "action_mask")]
        self.steps = self.latest = 0
        self._counts = torch.zeros(0, KINDS)  # [trait, kind]

    def traits(self, outputs: Values, rows: int, more: Iterable[Tensor] = ()) -> Tensor:
        """`[row, trait]`: the rewards' magnitudes, the flags, the legal options, and `more`."""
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
        """`[trait, row]`: how many steps so far had the same value of that trait."""
        if not len(self._counts):
            self._counts = torch.zeros(traits.shape[1], KINDS)
        return self._counts.gather(1, traits.T)

    def new_kinds(self, traits: Tensor) -> set[str]:
        """The kinds of output whose traits have a value that has not been counted yet."""
        kinds = ["", *["reward"] * 2 * len(self._rewards)]
        for leaf in self._flags:
            kinds += [leaf.kind] * (
                min(leaf.shape[-1], OPTIONS) if leaf.kind == "action_mask" else 1
            )
        return {
            kind for kind, known in zip(kinds, self.counts(traits).all(1).tolist()) if not known
        }

    def note(self, traits: Tensor) -> int | None:
        """Count these steps. If any of them is new, return the row of the rarest."""
        is_new = not self.counts(traits).all()
        self._counts.scatter_add_(1, traits.T, torch.ones(traits.T.shape))
        self.steps += len(traits)
        if not is_new:
            return None
        self.latest = self.steps
        return int(self.counts(traits).reciprocal().sum(0).argmax())

    @property
    def is_exhausted(self) -> bool:
        """Whether the steps since the last new one exceed both the patience and `latest`."""
        kinds = (self._counts[1 : 1 + 2 * len(self._rewards)] > 0).sum(1)  # two traits a reward
        is_unpaid = (kinds.view(-1, 2).amax(1) < 2).any()
        return self.steps > self.latest + max(
            UNPAID_PATIENCE if is_unpaid else PATIENCE, self.latest
        )


class Event(NamedTuple):
    """A new kind of step in env `row`, at this `step` of the round with this `subseed`.

    Attributes:
        total: The steps of all rounds up to this one.
        age: The steps of that env's episode.
        calm: The steps since any env was reset.
        kinds: The kinds of output that had a new value, such as "reward" or "alive".
    """

    subseed: int
    step: int
    row: int
    total: int
    age: int
    calm: int
    kinds: set[str]

    def moves(self, steps: int) -> Moves:
        return Seed(self.subseed), Reset(), Steps(steps, Actions(subseed=self.subseed), "reset")


class Search:
    """Plays rounds on one env. Each round has its own subseed, so it can be replayed alone.

    Actions are random, which reaches the most events, except in one round for each of `styles`.

    Attributes:
        subseed: The current round's subseed.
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
        """One play that consists of all rounds so far."""
        return self.tester.play(*self._moves, sizes=self.player.sizes)

    def frames(self, until: int) -> Iterator[Frame]:
        """Play until `steps` reaches `until`, the env fails, or nothing new happens any more."""
        self.player.budget.spend()  # if time ran out in an earlier call, no frame will come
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
                    kinds = rarity.new_kinds(traits := rarity.traits(frame.tensors, len(ages)))
                    if (row := rarity.note(traits)) is not None:
                        place = (self.subseed, step, row, self.steps, int(ages[row]), calm)
                        self.events.append(Event(*place, kinds))
                    if ages.max() >= 2 * longest:  # an episode twice as long is new too
                        longest, rarity.latest = int(ages.max()), rarity.steps
                yield frame
                if rarity and self.steps > STEPS and rarity.is_exhausted:
                    return
            if self.player.monitor.halted:
                return
            self.subseed += 1

    def _countable(self, frame: Frame) -> list[Leaf]:
        """The outputs that have a row for each env, unlike those of envs whose specs differ."""
        specs, rows = self.player.shown, frame.ended.numel()
        leaves = (specs.leaves[key] for key, x in frame.tensors.items() if not x.numel() % rows)
        return [replace(x, kind="alive") if specs.is_alive_flag(x.key) else x for x in leaves]
