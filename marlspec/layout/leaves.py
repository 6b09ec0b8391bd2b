"""A `Leaf` is one tensor of a tensordict, in full: its key, every axis, dtype and bounds."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from marlspec.layout.axes import PENDING, Axis, signature
from marlspec.layout.features import Feature
from marlspec.layout.formulas import names_in
from marlspec.problems import Key

FLAGS = ("done", "terminated", "truncated")
GAME_STATE = "game_state"  # the key under which an env can track its state

Kind = Literal[
    "observation", "info", "alive", "action_mask", "padding", "action", "reward", "flag", "input"
]
OBSERVED: tuple[Kind, ...] = ("observation", "info", "alive", "action_mask", "padding")
# TorchRL's five specs, each with the kind of leaf that it holds, or the first such kind.
SPECS: dict[str, Kind] = {
    "observation": "observation",
    "reward": "reward",
    "done": "flag",
    "action": "action",
    "state": "input",
}
_SPEC_OF = {kind: name for name, kind in SPECS.items()}
_MEMBER = re.compile(r"#\d+")


def member(agent: int) -> str:
    """The part of a key that stands for one agent of a stacked spec."""
    return f"#{agent}"


def members_in(key: Key) -> Key:
    """The parts of a key that stand for single agents."""
    return tuple(part for part in key if _MEMBER.fullmatch(part))


def public(key: Key) -> Key:
    """A key as a tensordict takes it: without the parts that stand for single agents."""
    return tuple(part for part in key if not _MEMBER.fullmatch(part))


@dataclass(frozen=True, eq=False)
class Leaf:
    """`low` and `high` broadcast against the last axes, so they do not grow with the env count.

    An index choice has them too. `mask` is the key of an action's mask, or of the mask that
    tells data from padding. `points_at` names the axis whose entries a choice picks from, and
    `default` is the padding mask that stands in for an action mask which the env leaves out.

    Where a group's agents differ, each `agent` has a leaf of its own, with no agent axis, under a
    key such as `("team", "#0", "action")`. `written_as` is the feature, if that says which TorchRL
    spec to build. An entry that is not a tensor has None for its dtype.
    """

    key: Key
    kind: Kind
    axes: tuple[Axis, ...]
    dtype: torch.dtype
    group: str | None = None
    low: Tensor | None = None
    high: Tensor | None = None
    n: int | tuple[int, ...] | None = None
    one_hot: bool = False
    mask: Key | None = None
    history: int | None = None
    points_at: str | None = None
    default: Key | None = None
    agent: int | None = None
    written_as: Feature | None = None
    turn: Key | None = None  # for an action or its mask, the flag that is False while agents wait

    @property
    def spec(self) -> str:
        """Which of TorchRL's five specs holds it."""
        return _SPEC_OF.get(self.kind, "observation")

    @property
    def is_tensor(self) -> bool:
        return self.dtype is not None

    @property
    def is_empty(self) -> bool:
        """Whether it has no element, as TorchRL declares an entry that some agents lack."""
        return any(axis.name is None and axis.size == 0 for axis in self.axes[self.lead :])

    @cached_property
    def shape(self) -> torch.Size:
        return torch.Size(axis.size for axis in self.axes)

    @cached_property
    def lead(self) -> int:
        """How many axes come before the feature's own: env, time and agent."""
        return sum(axis.role != "feature" for axis in self.axes)

    @property
    def variable(self) -> bool:
        return any(axis.variable for axis in self.axes)

    @property
    def unsized(self) -> list[str]:
        """The names that it uses and that have no size yet."""
        names = [axis.name for axis in self.axes if axis.name and axis.size == PENDING]
        names += [self.points_at] if self.points_at and not self.n else []
        return [name for formula in names for name in names_in(formula)]

    @property
    def slot_axes(self) -> tuple[Axis, ...]:
        """A choice's axes that come before the options in its mask."""
        return self.axes[:-1] if self.one_hot or isinstance(self.n, tuple) else self.axes

    @property
    def slot_shape(self) -> torch.Size:
        return self.shape[: len(self.slot_axes)]

    @property
    def mask_shape(self) -> torch.Size:
        """That of a choice's mask, in which slots of different sizes lie end to end."""
        options = sum(self.n) if isinstance(self.n, tuple) else self.n or 0
        return torch.Size((*self.slot_shape, options))

    def __str__(self) -> str:
        return signature(self.dtype, self.axes)

    def under(self, batch: tuple[Axis, ...]) -> Leaf:
        """This leaf in another batch, such as `[env, time]`."""
        own = (axis for axis in self.axes if axis.role in ("agent", "feature"))
        return replace(self, axes=(*batch, *own))

    def frame(self) -> Leaf:
        """What an env produces at each step: this leaf without its history axis."""
        if not self.history:
            return self
        at = self.lead
        low, high = (
            b.squeeze(at - len(self.axes)) if b is not None and b.ndim >= len(self.axes) - at else b
            for b in (self.low, self.high)
        )
        axes = self.axes[:at] + self.axes[at + 1 :]
        return replace(self, axes=axes, low=low, high=high, history=None)

    def stored(self) -> Leaf:
        """This leaf in a tensordict, where zeros stand for padding and for frames not yet seen."""
        if not (self.history or self.variable):
            return self
        if self.one_hot:
            zero, one = (torch.tensor(end, device="cpu") for end in (0, 1))
            return replace(self, low=zero, high=one, n=None, one_hot=False)
        low = None if self.low is None else self.low.clamp(max=0)
        return replace(self, low=low, high=None if self.high is None else self.high.clamp(min=0))

    def slots(self, options: Tensor) -> Tensor:
        """A choice's mask or one-hot value as `[..., slot, option]`, short slots padded with 0.

        Slots of different sizes lie end to end on one axis, as in TorchRL's `MultiOneHot`.
        """
        if not isinstance(self.n, tuple):
            return options
        widest = max(self.n)
        parts = options.split(list(self.n), -1)
        return torch.stack([torch.constant_pad_nd(p, (0, widest - p.shape[-1])) for p in parts], -2)

    def encode(self, index: Tensor) -> Tensor:
        """Chosen indices in this choice's own encoding and dtype."""
        if self.one_hot and isinstance(self.n, tuple):
            parts = map(torch.nn.functional.one_hot, index.unbind(-1), self.n)
            index = torch.cat(list(parts), -1)
        elif self.one_hot:
            index = torch.nn.functional.one_hot(index, self.n)  # type: ignore[arg-type]
        return index.to(self.dtype)
