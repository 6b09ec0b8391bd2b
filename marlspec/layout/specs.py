"""Plain TorchRL specs from leaves."""

from __future__ import annotations

import math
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
    StackedComposite,
    TensorSpec,
    Unbounded,
)

from marlspec.layout.bounds import limits
from marlspec.layout.leaves import SPECS, Leaf, public
from marlspec.layout.nesting import Nesting
from marlspec.problems import Key

Device = torch.device | str | int | None


@dataclass(frozen=True)
class Specs:
    """What `Layout.build` returns: assign these to an env's `full_*_spec` and `group_map`."""

    observation: Composite
    action: Composite
    reward: Composite
    done: Composite
    group_map: dict[str, list[str]]
    state: Composite


def build_specs(
    leaves: Iterable[Leaf], nesting: Nesting, group_map: Mapping[str, list[str]], device: Device
) -> Specs:
    leaves = list(leaves)
    roots = {
        name: _root(name, [x for x in leaves if x.spec == name], nesting, device) for name in SPECS
    }
    return Specs(**roots, group_map=dict(group_map))


def _root(name: str, leaves: list[Leaf], nesting: Nesting, device: Device) -> Composite:
    batch, rank = nesting.batch_size, len(nesting.batch_size)
    composites: dict[tuple[Key, int | None], Composite] = {}

    def composite(key: Key, agent: int | None = None) -> Composite:
        """That of one agent, in a stack, lacks the agent axis."""
        if (key, agent) not in composites:
            shape = (*batch, *nesting.sizes(key, name)[agent is not None :])
            made = Composite(shape=shape, device=device, data_cls=nesting.data_cls(key, name))
            if key and (agent is None or key not in nesting.unlike):
                parent = composite(key[:-1], agent)
                parent[key[-1]] = made
                made = parent[key[-1]]  # the parent may keep a copy
            composites[key, agent] = made
        return composites[key, agent]

    stacked = {x.group: nesting.group_of(x.key) for x in leaves if x.agent is not None}
    for leaf in leaves:
        spec, key = leaf_spec(leaf, device), public(leaf.key)
        each = {leaf.agent: spec}
        if leaf.agent is None and leaf.group in stacked and nesting.group_of(key):
            each = dict(enumerate(spec.unbind(rank)))
        for agent, own in each.items():
            composite(key[:-1], agent)[key[-1]] = own
    for group in filter(None, stacked.values()):
        members = [composite(group.key, i) for i in range(group.size)]
        composite(group.key[:-1])[group.key[-1]] = StackedComposite(*members, dim=rank)
    for spec_name, key in nesting.declared:  # some may be empty
        if spec_name == name and nesting.group_of(key) not in [*filter(None, stacked.values())]:
            composite(key)
    return composite(())


def usual_class(leaf: Leaf) -> str:
    """The name of the spec class that a leaf gets if none is declared."""
    if leaf.n and leaf.kind != "action_mask":
        multi = "Multi" if isinstance(leaf.n, tuple) else ""
        return multi + ("OneHot" if leaf.one_hot else "Categorical")
    if leaf.dtype is torch.bool:
        is_binary = leaf.kind != "flag" and len(leaf.axes) > leaf.lead and not leaf.variable
        return "Binary" if is_binary else "Categorical"
    return "Unbounded" if leaf.low is None and leaf.high is None else "Bounded"


def class_name(leaf: Leaf) -> str:
    """The name of the spec class that a leaf gets."""
    declared = leaf.written_as
    if declared is not None and declared.given is not None:
        return type(declared.given).__name__
    return declared.spec if declared and declared.spec else usual_class(leaf.stored())


def leaf_spec(leaf: Leaf, device: Device = None) -> TensorSpec:
    common: dict[str, Any] = {"shape": leaf.shape, "dtype": leaf.dtype, "device": device}
    leaf, declared = leaf.stored(), leaf.written_as
    if declared is not None and (given := declared.given) is not None:
        spec = given.clone() if given.shape == leaf.shape else given.expand(leaf.shape)
        return spec if device is None else spec.to(device)
    name = class_name(leaf)
    for domain in ("Continuous", "Discrete"):
        if name.endswith(domain):
            name, common["domain"] = name.removesuffix(domain), domain.lower()
    n: Any = None if leaf.kind == "action_mask" else leaf.n
    shape = [abs(size) for size in leaf.shape]
    match name:
        case "Binary":
            return Binary(**common)
        case "Unbounded":
            return Unbounded(**common)
        case "Categorical":
            return Categorical(n or 2, **common)
        case "OneHot":
            return OneHot(n, **common)
        case "MultiOneHot":
            return MultiOneHot(list(n), **common)
        case "MultiCategorical":
            sizes = list(n) if n else (closed_bounds(leaf)[1].long() + 1).expand(shape)
            return MultiCategorical(sizes, remove_singleton=False, **common)
    low, high = _exact_bounds(declared) if declared else finite_bounds(leaf)
    return Bounded(low.expand(shape).clone(), high.expand(shape).clone(), **common)


def _exact_bounds(bounded: Any) -> tuple[Tensor, Tensor]:
    """A leaf's or a feature's. An open side is infinite, or the limit of a dtype that cannot be."""
    dtype = bounded.dtype
    ends = (-math.inf, math.inf) if dtype.is_floating_point else limits(dtype)
    low, high = (
        torch.tensor(end, dtype=dtype, device="cpu") if bound is None else bound.to(dtype)
        for bound, end in zip((bounded.low, bounded.high), ends)
    )
    return low, high


def closed_bounds(leaf: Leaf) -> tuple[Tensor, Tensor]:
    """A numeric leaf's bounds, with the dtype's own limits where a side is open."""
    (low, high), (least, most) = _exact_bounds(leaf), limits(leaf.dtype)
    return low.clamp(min=least), high.clamp(max=most)


def finite_bounds(leaf: Leaf) -> tuple[Tensor, Tensor]:
    """`Bounded` samples from `high - low`, so an open side stops where that is still finite."""
    least, most = limits(leaf.dtype)
    low, high = torch.broadcast_tensors(*closed_bounds(leaf))
    if most < 2**16 and not leaf.dtype.is_floating_point:
        return low, high  # narrow integers really reach their limits
    half = most / 2 if leaf.dtype.is_floating_point else most // 2
    finite_low = low.masked_fill(low == least, -half).minimum(high)
    return finite_low, high.masked_fill(high == most, half).maximum(low)
