"""The ways in which an env may store a group's agents, and guesses at the right one."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from marlspec.layout.validation.foreign import EnvSpecs

Option = TypeVar("Option")
Positions = Tensor  # [block, agent]: positions along an axis; each block has one for every agent
# The ranks of questions. The last, whether a constant moves with its agent, is never searched.
OF_DRAWS, OF_ACTIONS, OF_NUMBERS, OF_AXES, OF_MERGED_AXES, OF_CONSTANTS = range(6)


class Question(NamedTuple):
    """Something about an env that must be guessed. Those of a lower `rank` are tried first."""

    rank: int
    subject: Hashable


@dataclass
class Guess:
    """An answer to each question, as the number of an option. It is 0 unless given.

    Attributes:
        asked: How many options each question had, of those that came up.
        caveats: Reasons why every guess may be wrong.
        has_members: Whether the env turned out to keep an object for each agent.
    """

    answers: Mapping[Question, int] = field(default_factory=dict)
    asked: dict[Question, int] = field(default_factory=dict)
    caveats: list[str] = field(default_factory=list)
    has_members: bool = False

    def choose(self, question: Question, options: Sequence[Option]) -> Option:
        if len(options) > 1:
            self.asked[question] = len(options)
        return options[min(self.answers.get(question, 0), len(options) - 1)]

    def but(self, question: Question, answer: int) -> Guess:
        return Guess({**self.answers, question: answer})


@dataclass(frozen=True)
class Group:
    """One group of an env, with what is known from the same env at other agent counts.

    Attributes:
        counts: The number of agents in each group. `resized` has the other env's numbers.
    """

    name: str
    names: Sequence[str]
    counts: Mapping[str, int]
    resized: Mapping[str, int]

    @classmethod
    def of(cls, name: str, specs: EnvSpecs, resized: EnvSpecs) -> Group:
        names = [str(x) for x in specs.group_map.get(name, ())]
        names = names if len(names) == specs.groups[name] else []
        return cls(name, names, specs.groups, resized.groups)

    @property
    def count(self) -> int:
        return self.counts[self.name]

    @cached_property
    def total(self) -> int:
        return sum(self.counts.values())

    @property
    def is_resized(self) -> bool:
        return self.resized.get(self.name, self.count) != self.count

    def placements(self, size: int, resized: int | None, is_likely: bool) -> list[Positions | None]:
        """The ways in which an axis may hold the agents, the likeliest first; None if it does not.

        An axis is recognised by how it grows with the group, and failing that by its size.
        """
        count = self.count
        listed = [self._positions()] if size == count else []
        if size == self.total != count:
            before = list(self.counts)[: list(self.counts).index(self.name)]
            listed = [self._positions(sum(self.counts[name] for name in before))]
        if resized is None or not self.is_resized:
            if listed and is_likely:
                return [*listed, None]
            return [None, *(listed or self._merged(size))]
        other = self.resized[self.name]
        if (size, resized) in ((count, other), (self.total, sum(self.resized.values()))):
            return [*listed, None]  # there may be as many landmarks, or places in a queue
        if size * other == resized * count:
            return [*self._merged(size)]
        if not self.grows_unevenly(size, resized):
            return [None]
        each, left = divmod(size - resized, count - other)  # as with landmarks after the agents
        rest = size - each * count
        if left or each < 1 or rest < 0:
            return [None]
        return [*self._merged(each * count), *self._merged(each * count, rest), None]

    def grows_unevenly(self, size: int, resized: int | None) -> bool:
        """Whether an axis grows with the agents, but in proportion to no group nor their total."""
        pairs = [(n, self.resized.get(name, n)) for name, n in self.counts.items()]
        pairs += [(1, 1), (self.total, sum(self.resized.values()))]
        if resized is None or not self.is_resized:
            return False
        return (size, resized) != pairs.pop() and all(size * m != resized * n for n, m in pairs)

    def _merged(self, size: int, start: int = 0) -> list[Positions]:
        """Each way in which an axis of this size may be `[outer, agent, inner]`, flattened."""
        rest, left = divmod(size, self.count)
        outers = [] if left else [n for n in range(1, rest + 1) if rest % n == 0]
        return [self._positions(start, outer, rest // outer) for outer in outers]

    def _positions(self, start: int = 0, outer: int = 1, inner: int = 1) -> Positions:
        positions = torch.arange(outer * self.count * inner).reshape(outer, self.count, inner)
        return start + positions.transpose(1, 2).flatten(0, 1)


def sources(positions: Positions, size: int, order: Tensor) -> Tensor:
    """`[size]`: where each entry of an axis comes from, once agent `order[i]` is number `i`."""
    return torch.arange(size).index_put((positions,), positions[:, order])


def renumbered(numbers: Tensor, order: Tensor, first: int = 0) -> Tensor:
    """Each agent's number, counted from `first`, replaced by its new one. Other values stay."""
    index = (numbers.long() - first).clamp(0, len(order) - 1)
    new = order.argsort().to(numbers.device)[index] + first
    return new.to(numbers.dtype).where(index + first == numbers, numbers)
