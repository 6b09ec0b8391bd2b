"""Giving a group's agents other numbers, in an env's state, its actions and its draws."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from marlspec._objects import Item, Path
from marlspec.layout.leaves import Leaf
from marlspec.validation.tolerance import REORDERING, unequal


@dataclass(frozen=True)
class Guess:
    """A guess at where the agents are in an env's tensors.

    `axes` is "all" for every axis of the group's size, "first" for the one after the env axes,
    or "none". With `in_state` or `in_actions`, integers there are taken for agents' numbers; the
    first agent is `offset` in an action.
    """

    axes: str
    in_state: bool = False
    in_actions: bool = False
    offset: int = 0


@dataclass(frozen=True)
class Renumbering:
    """The agent that was number `order[i]` becomes number `i`."""

    group: str
    order: Tensor
    names: Sequence[str]
    batch: torch.Size
    guess: Guess

    def along(self, tensor: Tensor, *axes: int) -> Tensor:
        for axis in axes:
            tensor = tensor.index_select(axis, self.order.to(tensor.device))
        return tensor

    def axes_of(self, tensor: Tensor) -> list[int]:
        start = len(self.batch) if tensor.shape[: len(self.batch)] == self.batch else 0
        axes = [i for i in range(start, tensor.ndim) if tensor.shape[i] == len(self.order)]
        return {"all": axes, "first": [i for i in axes if i == start], "none": []}[self.guess.axes]

    def tensor(self, tensor: Tensor) -> Tensor:
        merged = (self.batch.numel() * len(self.order),)
        if self.batch and self.guess.axes == "all" and tensor.shape[:1] == merged:
            return self.tensor(tensor.unflatten(0, (*self.batch, -1))).reshape(tensor.shape)
        return self.along(tensor, *self.axes_of(tensor))

    def numbers(self, tensor: Tensor, offset: int = 0) -> Tensor:
        """Each agent's number replaced by its new one. Other values, such as -1, stay."""
        index = tensor.long() - offset
        new = self.order.argsort().to(tensor.device)[index.clamp(0, len(self.order) - 1)] + offset
        return new.to(tensor.dtype).where((index >= 0) & (index < len(self.order)), tensor)

    def source(self, path: Path, in_lists: bool) -> Path:
        """Where the tensor that now belongs at `path` was."""

        def earlier(part: object) -> object:
            if isinstance(part, Item) and in_lists and part.length == len(self.order):
                return part._replace(position=int(self.order[part.position]))
            if isinstance(part, str) and part in self.names:
                return self.names[int(self.order[self.names.index(part)])]
            return part

        return tuple(map(earlier, path))

    def action(self, leaf: Leaf, value: Tensor, is_own: bool, names_agents: bool) -> Tensor:
        value = self.along(value, leaf.lead - 1) if is_own else value
        if self.guess.in_actions and names_agents and leaf.n:
            if not leaf.one_hot:
                return self.numbers(value, self.guess.offset)
            return value[..., self._options(value.shape[-1])]
        if self.guess.axes == "all" and not leaf.one_hot:
            value = self.along(value, *(i for i in self.axes_of(value) if i >= leaf.lead))
        return value

    def _options(self, count: int) -> Tensor:
        return self.numbers(torch.arange(count), self.guess.offset).argsort()

    def departures(self, leaf: Leaf, old: Tensor, new: Tensor, is_own: bool, grows: bool) -> Tensor:
        """Where an output is not the old one renumbered, as `[row, agent]`.

        An output whose width `grows` with the group lists other agents in an order of its own,
        so failing all else it need only hold the same values.
        """
        shape = (self.batch.numel(), len(self.order) if is_own else 1, -1)
        old = self.along(old, leaf.lead - 1) if is_own else old
        wrong = unequal(old, new, REORDERING).reshape(shape)  # [row, agent, value]
        if not wrong.any():
            return wrong.any(-1)
        flat = old.reshape(shape)
        is_label = shape[0] > 1 and not (wrong.any(0) & (flat != flat[:1]).any(0)).any()
        if is_label:  # it differs only in values that are the same in every env, such as ids
            return wrong.any(-1)
        axes = [i for i in self.axes_of(old) if i >= leaf.lead]
        forms = [self.along(old, *axes)] if axes else []
        if self.guess.in_state and not old.is_floating_point() and old.dtype is not torch.bool:
            forms.append(self.numbers(self.along(old, *axes)))
        verdicts = [wrong.any(-1)]
        verdicts += [unequal(form, new, REORDERING).reshape(shape).any(-1) for form in forms]
        if grows and not (axes and self.guess.axes == "all"):
            was, now = (x.reshape(shape).double().sort(-1).values for x in (old, new))
            verdicts.append(unequal(was, now, REORDERING).any(-1))
        return min(verdicts, key=lambda verdict: int(verdict.sum()))
