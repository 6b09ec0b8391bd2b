"""Plain TorchRL specs from leaves."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchrl.data import (
    Binary,
    Bounded,
    Categorical,
    Composite,
    MultiCategorical,
    MultiOneHot,
    OneHot,
    TensorSpec,
    Unbounded,
)

from marlspec.layout.bounds import limits
from marlspec.layout.leaves import OBSERVED, Leaf

Device = torch.device | str | int | None


@dataclass(frozen=True)
class Specs:
    """What `Layout.build` returns: assign these to an env's `full_*_spec` and `group_map`."""

    observation: Composite
    action: Composite
    reward: Composite
    done: Composite
    group_map: dict[str, list[str]]


def build_specs(
    leaves: Iterable[Leaf],
    batch_size: tuple[int, ...],
    group_map: Mapping[str, list[str]],
    device: Device,
) -> Specs:
    kinds = (OBSERVED, ("action",), ("reward",), ("flag",))
    roots = [Composite(shape=batch_size, device=device) for _ in kinds]
    for leaf in leaves:
        node = next(root for root, held in zip(roots, kinds) if leaf.kind in held)
        for name in leaf.key[:-1]:
            if name not in node.keys():
                node[name] = Composite(shape=leaf.shape[: leaf.lead], device=device)
            node = node[name]
        node[leaf.key[-1]] = leaf_spec(leaf, device)
    observation, action, reward, done = roots
    return Specs(observation, action, reward, done, dict(group_map))


def leaf_spec(leaf: Leaf, device: Device = None) -> TensorSpec:
    common: dict[str, Any] = {"shape": leaf.shape, "dtype": leaf.dtype, "device": device}
    leaf = leaf.stored()
    if leaf.n and leaf.kind != "action_mask":
        if isinstance(leaf.n, tuple):
            if leaf.one_hot:
                return MultiOneHot(list(leaf.n), **common)
            return MultiCategorical(list(leaf.n), remove_singleton=False, **common)
        return (OneHot if leaf.one_hot else Categorical)(leaf.n, **common)
    if leaf.dtype is torch.bool:
        is_binary = leaf.kind != "flag" and len(leaf.axes) > leaf.lead and not leaf.variable
        return Binary(**common) if is_binary else Categorical(2, **common)
    if leaf.low is None and leaf.high is None:
        return Unbounded(**common)
    low, high = _finite_bounds(leaf)
    shape = [abs(size) for size in leaf.shape]
    return Bounded(low.expand(shape), high.expand(shape), **common)


def closed_bounds(leaf: Leaf) -> tuple[Tensor, Tensor]:
    """A numeric leaf's bounds, with the dtype's own limits where a side is open."""
    least, most = limits(leaf.dtype)
    low, high = (
        torch.tensor(end, dtype=leaf.dtype) if bound is None else bound.to(leaf.dtype)
        for bound, end in ((leaf.low, least), (leaf.high, most))
    )
    return low.clamp(min=least), high.clamp(max=most)


def _finite_bounds(leaf: Leaf) -> tuple[Tensor, Tensor]:
    """`Bounded` samples from `high - low`, so an open side stops where that is still finite."""
    least, most = limits(leaf.dtype)
    low, high = torch.broadcast_tensors(*closed_bounds(leaf))
    if most < 2**16 and not leaf.dtype.is_floating_point:
        return low, high  # narrow integers really reach their limits
    half = most / 2 if leaf.dtype.is_floating_point else most // 2
    open_low, open_high = low == least, high == most
    return low.masked_fill(open_low, -half).minimum(high), high.masked_fill(
        open_high, half
    ).maximum(low)
