"""Reading leaves and features from TorchRL's specs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Sized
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
    Stacked,
    TensorSpec,
    Unbounded,
)
from torchrl.envs import EnvBase, ParallelEnv, SerialEnv, TransformedEnv

from marlspec.layout.axes import UNBOUNDED, Axis, env_axes
from marlspec.layout.bounds import open_at_extremes
from marlspec.layout.features import (
    FLOATS,
    INTEGERS,
    AsGiven,
    Choice,
    Feature,
    Flag,
    Integer,
    Real,
)
from marlspec.layout.leaves import Kind, Leaf
from marlspec.layout.specs import finite_bounds, usual_class
from marlspec.layout.wrappers import first_base, innermost
from marlspec.problems import Key, bad_argument, refusal

_DISCRETE = (Binary, Categorical, MultiCategorical, OneHot, MultiOneHot)


def require_env(env: object) -> None:
    if not isinstance(env, EnvBase):
        message = f"expected a TorchRL env, got {type(env).__name__}"
        raise bad_argument(message, "pass an EnvBase instance")


def base_of(env: EnvBase) -> EnvBase:
    """The env beneath any transforms."""
    return base_of(env.base_env) if issubclass(type(env), TransformedEnv) else env


def layout_beneath(env: EnvBase) -> Any:
    """The `layout` of the env that it wraps, or None.

    A worker is looked at only if there are flags, which may mark turns or the living.
    """
    if all(x.dtype is not torch.bool for x in env.full_observation_spec.values(True, True)):
        return vars(innermost(env)).get("layout")
    with first_base(env) as base:
        return vars(base).get("layout")


def group_sizes(env: EnvBase) -> dict[str, int]:
    """The root entries whose Composites, or else whose leaves, have an agent axis."""
    rank, sizes = len(env.batch_size), {}
    shapes: dict[str, list[tuple[str, torch.Size]]] = {}
    for kind in ("reward", "observation", "action"):
        for name, child in getattr(env, f"full_{kind}_spec").items():
            if isinstance(child, Composite) and len(child.shape) > rank:
                sizes[name] = child.shape[rank]
            elif type(child) is Composite:
                leaves = (x for x in child.values() if not isinstance(x, Composite))
                shapes.setdefault(name, []).extend((kind, x.shape[rank:]) for x in leaves)
    unmarked = {name: unmarked_axis(own, ()) for name, own in shapes.items()}
    return sizes | {name: size for name, size in unmarked.items() if size and name not in sizes}


def unmarked_axis(shapes: Sequence[tuple[str, torch.Size]], listed: Sized) -> int:
    """The size of an agent axis that a Composite's leaves have, and it lacks; or else 0.

    Each leaf is its spec's name and its shape past the batch. `listed` is from `group_map`.
    """
    for wanted in ("action", "reward", "done"):
        for size in (shape[0] for name, shape in shapes if name == wanted and shape):
            is_shown = any(len(shape) > 1 and shape[0] == size for _, shape in shapes)
            if size > 0 and (is_shown or len(listed) == size):
                return size
    return 0


def group_map_of(env: EnvBase) -> Mapping[str, Any]:
    """The env's own `group_map`, or an empty one. A batched env would ask its workers."""
    env = innermost(env)
    found = None if isinstance(env, SerialEnv | ParallelEnv) else getattr(env, "group_map", None)
    return found if isinstance(found, Mapping) else {}


def read_leaf(
    key: Key,
    kind: Kind,
    spec: TensorSpec,
    batch_size: Sequence[int],
    group: str | None = None,
    agents: int = 0,
) -> Leaf:
    """What a tensor spec expects. Bounds lose the leading axes along which they repeat."""
    lead = env_axes(batch_size) + ((Axis("agent", agents, "agent"),) if group else ())
    if tuple(spec.shape[: len(lead)]) != tuple(axis.size for axis in lead):
        lead = lead[: len(batch_size)] if spec.shape[: len(batch_size)] == tuple(batch_size) else ()
    axes = (*lead, *(Axis(None, size) for size in spec.shape[len(lead) :]))
    low = high = None
    n: int | tuple[int, ...] | None = None
    if isinstance(spec, MultiOneHot):
        n = tuple(map(int, spec.nvec))
    elif isinstance(spec, MultiCategorical):
        sizes = _compact(spec.nvec)
        low, high = torch.tensor(0, device="cpu"), sizes - 1
        n = None if sizes.ndim > 1 else tuple(sizes.expand(spec.shape[-1]).tolist())
    elif isinstance(spec, OneHot):
        n = int(spec.shape[-1])
    elif isinstance(spec, Categorical) and spec.dtype is not torch.bool and spec.space.n > 0:
        low, high = torch.tensor([0, int(spec.space.n) - 1], device="cpu").unbind()
        n = None if isinstance(spec, Binary) else int(spec.space.n)
    elif isinstance(spec, Bounded) and spec.dtype is not torch.bool:
        low = open_at_extremes(_compact(spec.space.low), -1)
        high = open_at_extremes(_compact(spec.space.high), 1)
    return Leaf(key, kind, axes, spec.dtype, group, low, high, n, isinstance(spec, OneHot))


def _compact(bound: Tensor) -> Tensor:
    while bound.ndim and bound.numel() and (bound == bound[:1]).all():
        bound = bound[0]
    for dim in range(1, bound.ndim if bound.numel() else 0):
        if (bound == bound.narrow(dim, 0, 1)).all():
            bound = bound.narrow(dim, 0, 1)
    return bound.to("cpu", copy=True)


def feature_of(spec: TensorSpec, kind: Kind) -> Feature:
    """The feature that a user declares with one agent's spec, or one env's."""
    if isinstance(spec, Stacked | Composite):
        hint = "pass a list with one spec for each agent, or one leaf at a time"
        raise refusal(f"a {type(spec).__name__} is not the spec of one leaf", hint)
    if getattr(spec, "mask", None) is not None:
        hint = "leave it out of the spec, and use ms.Choice(n, masked=True) for an observed mask"
        raise refusal("the spec holds a mask, which would never change", hint)
    feature, losses = read_feature(spec, read_leaf((), kind, spec, ()))
    for loss in losses:
        raise refusal(f"the spec cannot be built back as it is: {loss}", "use ms.Real and its kin")
    return feature


def read_feature(spec: TensorSpec, leaf: Leaf, masked: Any = False) -> tuple[Feature, list[str]]:
    """The feature from which the spec of this leaf is built again, and what it cannot keep."""
    own, name, losses = leaf.shape[leaf.lead :], _class_of(spec), []
    low, high, rank = leaf.low, leaf.high, len(own) + bool(leaf.group)
    is_usual = name == usual_class(leaf)
    if name and isinstance(spec, Bounded) and spec.dtype is not torch.bool and own.numel():
        exact = _compact(spec.space.low), _compact(spec.space.high)
        is_usual = is_usual and all((a == b).all() for a, b in zip(finite_bounds(leaf), exact))
        low, high = (low, high) if is_usual or UNBOUNDED in own else exact
    if any(bound is not None and bound.ndim > rank for bound in (low, high)):
        losses.append("its bounds differ between envs, and a layout has the widest for all")
        low, high = _widest(low, torch.amin, rank), _widest(high, torch.amax, rank)
    if name is None:
        return AsGiven(spec[(0,) * leaf.lead] if leaf.lead else spec, low, high), losses
    if UNBOUNDED in own and not is_usual:
        is_usual = True
        losses.append(f"with an axis that varies, it is built as the usual {usual_class(leaf)}")
    shape = [f"length{i}=?" if size == UNBOUNDED else str(size) for i, size in enumerate(own)]
    tag, n = None if is_usual else name, leaf.n
    if type(spec) is Categorical and spec.dtype is torch.bool and spec.space.n != 2:
        n = int(spec.space.n)
    if n:
        if leaf.one_hot:
            shape[-1:] = [str(len(n))] if isinstance(n, tuple) else []
        is_wide = type(spec) is Categorical and n > Choice(1, dtype=leaf.dtype).most_choices  # type: ignore[operator]
        tag = name if is_wide else None
        return Choice(n, shape, leaf.one_hot, masked, dtype=leaf.dtype, spec=tag), losses
    if leaf.dtype is torch.bool:
        return Flag(shape, spec=tag), losses
    make = Real if leaf.dtype.is_floating_point else Integer
    return make(shape, low, high, leaf.dtype, spec=tag), losses


def _widest(bound: Tensor | None, reduce: Any, rank: int) -> Tensor | None:
    while bound is not None and bound.ndim > rank:
        bound = reduce(bound, 0)
    return bound


def _class_of(spec: TensorSpec) -> str | None:
    """As a feature's `spec` names it. None if a feature cannot describe all that it does."""
    cls = type(spec)
    if spec.dtype not in (*FLOATS, *INTEGERS, torch.bool) or getattr(spec, "use_register", False):
        return None
    if cls in _DISCRETE:
        return None if cls is Categorical and spec.space.n < 1 else cls.__name__
    for base in (Bounded, Unbounded):
        if isinstance(spec, base) and cls.__module__ == base.__module__:
            usual = "continuous" if spec.dtype.is_floating_point else "discrete"
            return base.__name__ + ("" if spec.domain == usual else spec.domain.title())
    return None
