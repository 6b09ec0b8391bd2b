"""The tensors that an env holds between steps, wherever it keeps them."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import TensorSpec

from marlspec.layout.layout import Layout
from marlspec.layout.leaves import Leaf

MAX_OBJECTS = 5000
_CLOSED = (str, int, float, type, Tensor, np.ndarray, TensorSpec, Layout, Leaf)

Path = tuple[Any, ...]
State = dict[Path, Tensor]


class Item(NamedTuple):
    """A step of a path into a list or a tuple."""

    position: int
    length: int


def reachable(root: object, avoid: Collection[int] = ()) -> Iterator[tuple[Path, Any]]:
    """What can be reached through attributes and containers, nearest first, with its path."""
    queue: list[tuple[Path, Any]] = [((), root)]
    seen = {id(root), *avoid}
    for path, holder in queue:
        for name, child in _children(holder):
            if isinstance(child, Tensor | np.ndarray):
                yield (*path, name), child
            elif _is_open(child) and id(child) not in seen and len(queue) < MAX_OBJECTS:
                seen.add(id(child))
                queue.append(((*path, name), child))
                yield queue[-1]


def _is_open(item: object) -> bool:
    return not (item is None or isinstance(item, _CLOSED) or inspect.ismodule(item))


def _children(holder: Any) -> list[tuple[Any, Any]]:
    if isinstance(holder, dict | TensorDictBase):
        return list(holder.items())
    if isinstance(holder, list | tuple):
        return [(Item(i, len(holder)), child) for i, child in enumerate(holder)]
    slots = [(name, getattr(holder, name, None)) for name in getattr(type(holder), "__slots__", ())]
    return [*getattr(holder, "__dict__", {}).items(), *slots]


def state_of(root: object, avoid: Collection[int] = ()) -> State:
    """The tensors themselves, not copies. An array comes as a tensor on the same memory."""
    state = {}
    for path, item in reachable(root, avoid):
        if isinstance(item, np.ndarray):
            is_usable = item.dtype.kind in "biuf" and item.flags.writeable
            if is_usable and item.dtype.isnative and min(item.strides, default=0) >= 0:
                state[path] = torch.from_numpy(item)
        elif isinstance(item, Tensor) and not item.is_nested and item.layout is torch.strided:
            state[path] = item
    return state


def members_of(root: object, names: Collection[str]) -> State:
    """The state of envs that keep an object for each agent, under paths from its name."""
    everything = list(reachable(root))
    members: dict[str, tuple[Path, Any]] = {}
    for path, item in everything:
        name = getattr(item, "name", None) if _is_open(item) else None
        if isinstance(name, str) and name in names:
            members.setdefault(name, (path, item))
    depth = min((len(path) for path, _ in members.values()), default=0)
    avoid = {id(root), *(id(item) for _, item in members.values())}
    avoid |= {id(item) for path, item in everything if len(path) < depth}
    return {
        (name, *path): tensor
        for name, (_, member) in members.items()
        for path, tensor in state_of(member, avoid).items()
    }


def copied(state: Mapping[Path, Tensor]) -> State:
    return {path: tensor.detach().clone() for path, tensor in state.items()}


def overwrite(tensor: Tensor, value: Tensor) -> None:
    """Change a tensor where it lies, so that whoever holds it sees the value."""
    is_expanded = any(n > 1 and not stride for n, stride in zip(tensor.shape, tensor.stride()))
    if is_expanded or tensor.shape != value.shape:
        tensor.data = value.to(tensor.device, copy=True)
    else:
        tensor.detach().copy_(value)


def name_in(path: Path) -> str:
    """What the env's author calls a tensor."""
    return next((part for part in reversed(_flat(path)) if isinstance(part, str)), "state")


def _flat(path: Path) -> list[Any]:
    return [x for part in path for x in (part if type(part) is tuple else [part])]
