"""Legal actions in several styles, since random ones seldom reach walls and limits."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal

import torch
from torch import Tensor

from marlspec.envs.random_policy import narrowed
from marlspec.layout.leaves import Leaf
from marlspec.layout.specs import closed_bounds
from marlspec.layout.validation.rules import IsLegal, align
from marlspec.problems import Key

Style = Literal["random", "idle", "highest", "lowest", "held", "zigzag", "mixed"]
STYLES: tuple[Style, ...] = ("random", "idle", "highest", "lowest", "held", "zigzag")


@dataclass(frozen=True)
class Rows:
    """The envs with these `numbers` in a batch of any size or, with `others`, all the rest."""

    numbers: tuple[int, ...]
    others: bool = False

    def __str__(self) -> str:
        listed = f"env {', '.join(map(str, self.numbers))}"
        return listed if not self.others else f"all but {listed}" if self.numbers else "all envs"

    def __invert__(self) -> Rows:
        return Rows(self.numbers, not self.others)

    def mask(self, batch: torch.Size) -> Tensor:
        """`[*env]`: True for these envs."""
        numbers = torch.tensor(self.numbers, dtype=torch.long)
        return torch.isin(torch.arange(batch.numel()), numbers, invert=self.others).reshape(batch)


FIRST = Rows((0,))
REST = ~FIRST
ALL = ~Rows(())


@dataclass(frozen=True)
class Change:
    """Other actions for some `rows`. A `key` or an `agent` limits it to that action or agent."""

    to: Actions
    rows: Rows = ALL
    key: Key | None = None
    agent: int | None = None

    def mask(self, leaf: Leaf) -> Tensor:
        """`[*env]` or `[*env, agent]`: True where the action is changed."""
        batch = _batch(leaf)
        rows = self.rows.mask(batch)
        if self.agent is None:
            return rows
        return rows.unsqueeze(-1) & (torch.arange(leaf.shape[len(batch)]) == self.agent)


@dataclass(frozen=True)
class Actions:
    """A `style` of play, with an optional `change`. "mixed" gives each env its own style.

    The random numbers depend only on the seed and the step, so two runs agree wherever they can.
    """

    style: Style = "random"
    subseed: int = 0
    change: Change | None = None

    def __str__(self) -> str:
        return f"{self.style} actions"

    def style_in(self, row: int) -> Style:
        return STYLES[row % len(STYLES)] if self.style == "mixed" else self.style

    def choose(self, leaf: Leaf, observed: Mapping[Key, Tensor], seed: int, step: int) -> Tensor:
        if self.style == "mixed":
            return self._mixed(leaf, observed, seed, step)
        fixed = self.style in ("held", "zigzag")
        generator = torch.Generator().manual_seed(hash((seed, self.subseed, 0 if fixed else step)))
        if leaf.n:
            chosen = self._option(leaf, observed, generator, step)
        else:
            chosen = self._number(leaf, generator, step)
        if self.change is None or self.change.key not in (None, leaf.key):
            return chosen
        instead = self.change.to.choose(leaf, observed, seed, step)
        return instead.where(align(self.change.mask(leaf), chosen), chosen)

    def _mixed(self, leaf: Leaf, observed: Mapping[Key, Tensor], seed: int, step: int) -> Tensor:
        batch = _batch(leaf)
        styles = torch.arange(batch.numel()).reshape(batch) % len(STYLES)
        chosen = Actions(STYLES[0], self.subseed).choose(leaf, observed, seed, step)
        for i, style in enumerate(STYLES[1 : batch.numel()], 1):
            own = Actions(style, self.subseed).choose(leaf, observed, seed, step)
            chosen = own.where(align(styles == i, chosen), chosen)
        return chosen

    def _shares(self, shape: tuple[int, ...], generator: torch.Generator, step: int) -> Tensor:
        """How far along its range each element lies, from 0 to 1."""
        shares = torch.rand(shape, generator=generator, dtype=torch.float64)
        if self.style in ("idle", "lowest", "highest"):
            return shares.fill_(self.style == "highest")
        return 1 - shares if self.style == "zigzag" and step % 2 else shares

    def _number(self, leaf: Leaf, generator: torch.Generator, step: int) -> Tensor:
        shares = self._shares(tuple(map(abs, leaf.shape)), generator, step)
        if leaf.dtype is torch.bool:
            return shares > 0.5
        low, high = _range(leaf)
        shares = shares.round() if self.style in ("held", "zigzag") else shares
        value = shares if self.style == "idle" else low + shares * (high.double() - low)
        value = value if leaf.dtype.is_floating_point else value.round()
        return value.to(leaf.dtype).clamp(low, high)

    def _option(
        self, leaf: Leaf, observed: Mapping[Key, Tensor], generator: torch.Generator, step: int
    ) -> Tensor:
        n = leaf.n or 0
        slots = leaf.slot_shape
        mask = observed.get(leaf.mask or ())
        if mask is None and isinstance(n, int):
            shares = self._shares(slots, generator, step)
            if self.style == "lowest":  # the second option, since "idle" takes the first
                shares = shares + 1.5 / n
            return leaf.encode((shares * n).long().clamp(max=n - 1))
        legal = torch.ones(*slots, sum(n) if isinstance(n, tuple) else n, dtype=torch.bool)
        if isinstance(mask, Tensor) and mask.numel() == legal.numel():
            legal = mask.reshape(legal.shape).cpu() != 0
        legal = leaf.slots(legal)
        legal[..., 0] |= ~legal.any(-1)
        counts = legal.cumsum(-1)  # [*slot, option]: how many are legal up to each
        shares = self._shares(legal.shape[:-1], generator, step)
        if self.style == "lowest":
            shares = shares + 1.5 / counts[..., -1]
        nth = (shares * counts[..., -1]).long().minimum(counts[..., -1] - 1)
        return leaf.encode((counts <= nth.unsqueeze(-1)).sum(-1))


RANDOM = Actions()
IDLE = Actions("idle")


@dataclass(frozen=True, eq=False)
class Given(Actions):
    """Stored actions. Unless they are `vetted`, one that the mask forbids is drawn again."""

    values: Mapping[Key, Tensor] = field(default_factory=dict)
    vetted: bool = False

    def choose(self, leaf: Leaf, observed: Mapping[Key, Tensor], seed: int, step: int) -> Tensor:
        value, mask = self.values[leaf.key], observed.get(leaf.mask or ())
        if self.vetted or leaf.mask is None or not isinstance(mask, Tensor):
            return value
        legal = mask.reshape(*leaf.slot_shape, -1).cpu() != 0
        wrong = IsLegal(leaf, leaf.mask).faults({leaf.key: value, leaf.mask: legal})
        if not wrong.any():
            return value
        wrong = wrong.reshape(*value.shape[: leaf.lead], -1).any(-1)
        return super().choose(leaf, observed, seed, step).where(align(wrong, value), value)


def _batch(leaf: Leaf) -> torch.Size:
    return torch.Size(axis.size for axis in leaf.axes if axis.role == "env")


@lru_cache(maxsize=256)
def _range(leaf: Leaf) -> tuple[Tensor, Tensor]:
    if leaf.dtype.is_floating_point and leaf.low is None and leaf.high is None:
        return torch.tensor(-2.0, dtype=leaf.dtype), torch.tensor(2.0, dtype=leaf.dtype)
    return closed_bounds(narrowed(leaf))
