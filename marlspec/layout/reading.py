"""Reading leaves and features back from the specs of any TorchRL env."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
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
    NonTensor,
    OneHot,
    Stacked,
    TensorSpec,
)
from torchrl.envs import EnvBase, ParallelEnv, SerialEnv, TransformedEnv

from marlspec.layout.axes import UNBOUNDED, Axis, env_axes
from marlspec.layout.bounds import limits
from marlspec.layout.features import Choice, Feature, Flag, Integer, Real
from marlspec.layout.flat import flatten
from marlspec.layout.groups import KEYWORDS
from marlspec.layout.leaves import Kind, Leaf
from marlspec.problems import Key, dotted, refusal


def base_of(env: EnvBase) -> EnvBase:
    """The env beneath any transforms."""
    return base_of(env.base_env) if issubclass(type(env), TransformedEnv) else env


def group_sizes(env: EnvBase) -> dict[str, int]:
    """The root entries whose specs carry an agent axis after the batch."""
    rank, sizes = len(env.batch_size), {}
    for spec in (env.full_reward_spec, env.full_observation_spec, env.full_action_spec):
        for name, child in spec.items():
            if isinstance(child, Composite) and len(child.shape) > rank:
                sizes[name] = child.shape[rank]
    return sizes


def group_map_of(env: EnvBase) -> Mapping[str, Any]:
    """The env's own `group_map`, or an empty one. A batched env would ask its workers."""
    env = base_of(env)
    found = None if isinstance(env, SerialEnv | ParallelEnv) else getattr(env, "group_map", None)
    return found if isinstance(found, Mapping) else {}


def read_leaf(
    key: Key, kind: Kind, spec: TensorSpec, batch_size: Sequence[int], groups: Mapping[str, int]
) -> Leaf:
    """What a tensor spec expects. Bounds lose the leading axes along which they repeat."""
    group = key[0] if len(key) > 1 and key[0] in groups else None
    lead = env_axes(batch_size) + ((Axis("agent", groups[group], "agent"),) if group else ())
    if tuple(spec.shape[: len(lead)]) != tuple(axis.size for axis in lead):
        lead = lead[: len(batch_size)] if spec.shape[: len(batch_size)] == tuple(batch_size) else ()
    axes = (*lead, *(Axis(None, size) for size in spec.shape[len(lead) :]))
    low = high = None
    n: int | tuple[int, ...] | None = None
    if isinstance(spec, MultiOneHot):
        n = tuple(map(int, spec.nvec))
    elif isinstance(spec, MultiCategorical):
        sizes = _compact(spec.nvec)
        low, high = torch.tensor(0), sizes - 1
        n = None if sizes.ndim > 1 else tuple(sizes.expand(spec.shape[-1]).tolist())
    elif isinstance(spec, OneHot):
        n = int(spec.shape[-1])
    elif isinstance(spec, Categorical) and spec.dtype is not torch.bool and spec.space.n > 0:
        low, high = torch.tensor(0), torch.tensor(int(spec.space.n) - 1)
        n = None if isinstance(spec, Binary) else int(spec.space.n)
    elif isinstance(spec, Bounded) and spec.dtype is not torch.bool:
        low, high = _bound(spec.space.low, -1), _bound(spec.space.high, 1)
    return Leaf(key, kind, axes, spec.dtype, group, low, high, n, isinstance(spec, OneHot))


def _compact(bound: Tensor) -> Tensor:
    while bound.ndim and bound.numel() and (bound == bound[:1]).all():
        bound = bound[0]
    for dim in range(1, bound.ndim if bound.numel() else 0):
        if (bound == bound.narrow(dim, 0, 1)).all():
            bound = bound.narrow(dim, 0, 1)
    return bound.to("cpu", copy=True)


def _bound(bound: Tensor, sign: int) -> Tensor | None:
    """A bound at half the dtype's range or beyond stands for an open side."""
    bound, most = _compact(bound), limits(bound.dtype)[1]
    if most < 2**16 and not bound.is_floating_point():
        return bound
    is_open = sign * bound.double() >= most // 2
    if is_open.all():
        return None
    return bound.masked_fill(is_open, sign * math.inf) if bound.is_floating_point() else bound


def describe_env(env: EnvBase) -> tuple[dict[str, dict[str, Any]], dict[str, Any]]:
    """The arguments of `Layout.group` for each group, and those of `Layout.shared`."""
    if not isinstance(env, EnvBase):
        message = f"expected a TorchRL env, got {type(env).__name__}"
        raise refusal(message, "pass an EnvBase instance", code="bad_argument")
    sizes, leaves = group_sizes(env), {}
    roots: dict[Kind, Composite] = {
        "observation": env.full_observation_spec,
        "action": env.full_action_spec,
        "reward": env.full_reward_spec,
    }
    for kind, root in roots.items():
        for key, spec in flatten(root).items():
            if isinstance(spec, NonTensor) or (isinstance(spec, Stacked) and kind == "action"):
                message = f"{dotted(key)} is left out: a layout cannot hold a {type(spec).__name__}"
                warnings.warn(message, stacklevel=3)
            else:
                leaves[key] = read_leaf(key, kind, spec, env.batch_size, sizes)
    group_map = group_map_of(env)
    owners: dict[str | None, dict[str, Any]] = {None: {}}
    for name, size in sizes.items():
        names = group_map.get(name, ())
        agents = list(map(str, names)) if len(names) == size else size
        owners[name] = {"agents": agents, "observe": None, "act": None, "reward": None}
    masks = {leaf.key: mask for leaf in leaves.values() if (mask := _mask_of(leaf, leaves))}
    for key, leaf in leaves.items():
        path, owner = key[bool(leaf.group) :], owners[leaf.group]
        if leaf.group and path == ("alive",) and leaf.dtype is torch.bool:
            owner["mortal"] = True
        elif key not in masks.values():
            is_info = leaf.kind == "observation" and path[0] == "info"
            *parents, last = path if is_info else (KEYWORDS[leaf.kind], *path)
            for name in parents:
                owner[name] = owner.get(name) or {}
                owner = owner[name]
            owner[last] = _feature(leaf, masked=key in masks and leaf.kind == "action")
    shared = owners.pop(None)
    return owners, shared  # type: ignore[return-value]


def _mask_of(leaf: Leaf, leaves: Mapping[Key, Leaf]) -> Key | None:
    """The key of the mask that a layout would generate for this leaf, if the env has it."""
    key, at = leaf.key, int(bool(leaf.group))
    if UNBOUNDED in leaf.shape:
        mask = (*key[:-1], f"{key[-1]}_mask")
        return mask if mask in leaves else None
    found = leaves.get((*key[:at], f"{key[at]}_mask", *key[at + 1 :]))
    if leaf.kind != "action" or not leaf.n or found is None or found.dtype is not torch.bool:
        return None
    options = sum(leaf.n) if isinstance(leaf.n, tuple) else leaf.n
    return found.key if found.shape == (*leaf.slot_shape, options) else None


def _feature(leaf: Leaf, masked: bool) -> Feature:
    own = leaf.shape[leaf.lead :]
    shape = [f"length{i}=?" if size == UNBOUNDED else size for i, size in enumerate(own)]
    if leaf.n and (leaf.one_hot or not leaf.dtype.is_floating_point):
        if leaf.one_hot:
            shape[-1:] = [len(leaf.n)] if isinstance(leaf.n, tuple) else []
        return Choice(leaf.n, shape, leaf.one_hot, masked, dtype=leaf.dtype)
    if leaf.dtype is torch.bool:
        return Flag(shape)
    # A layout's bounds hold for every env, so take the widest.
    low, high, rank = leaf.low, leaf.high, len(own) + bool(leaf.group)
    while low is not None and low.ndim > rank:
        low = low.amin(0)
    while high is not None and high.ndim > rank:
        high = high.amax(0)
    return (Real if leaf.dtype.is_floating_point else Integer)(shape, low, high, leaf.dtype)
