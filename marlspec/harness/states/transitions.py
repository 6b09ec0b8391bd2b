"""A table of transitions. Each row is one env's step, and can be replayed by itself."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from marlspec.envs.episodes import Values

NONE = -1


@dataclass(frozen=True)
class Transitions:
    """Every tensor is `[row, ...]`, under the keys of the `FunctionalEnv`.

    Attributes:
        actions: None if the rows are starts, for which only `observe` is called.
        age: The steps that each episode had taken before.
        theirs: The outputs of the game that was played, in float64, with NaN where it gave none.
        successor: The row of the same episode's next step, or NONE.
    """

    state: Values
    actions: Values | None
    age: Tensor
    theirs: Values
    successor: Tensor

    @classmethod
    def of_starts(cls, state: Values, theirs: Values, rows: int) -> Transitions:
        return cls(
            state, None, torch.zeros(rows, dtype=torch.long), theirs, torch.full([rows], NONE)
        )

    def __len__(self) -> int:
        return len(self.age)

    def __getitem__(self, rows: Tensor) -> Transitions:
        """These rows, without their links to successors."""
        actions = None if self.actions is None else take(self.actions, rows)
        parts = take(self.state, rows), actions, self.age[rows], take(self.theirs, rows)
        return Transitions(*parts, torch.full_like(rows, NONE))

    def linked(self, rows: Tensor) -> Transitions:
        """These distinct rows, each still linked to its successor if that is among them."""
        places = torch.full([len(self) + 1], NONE)  # NONE itself indexes the extra place
        places[rows] = torch.arange(len(rows))
        return replace(self[rows], successor=places[self.successor[rows]])

    def earliest(self, chosen: Tensor) -> Tensor:
        """The rows that a `[row]` mask chooses, those earliest in their episodes first."""
        rows = chosen.nonzero().flatten()
        return rows[self.age[rows].argsort(stable=True)]


def take(values: Values, rows: Tensor | int | slice) -> Values:
    return {key: value[rows] for key, value in values.items()}


def joined(parts: Sequence[Values]) -> Values:
    return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}


def by_row(value: Tensor) -> Tensor:
    """The value as `[row, element]`."""
    return value.reshape(len(value), value.shape[1:].numel())


def in_any(masks: Values, rows: int) -> Tensor:
    """`[row]`: where any element of any mask is set."""
    found = torch.zeros(rows, dtype=torch.bool)
    for mask in masks.values():
        found |= by_row(mask).any(1)
    return found


def widened(value: Tensor) -> Tensor:
    """The value in float64, where NaN can mean no value, unless that would round an integer."""
    is_large = value.dtype is torch.int64 and bool((value.double().abs() >= 2**53).any())
    return value if is_large else value.double()
