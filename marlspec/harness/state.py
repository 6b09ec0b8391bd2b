"""What an env holds between steps, wherever it keeps them."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeGuard

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import TensorSpec

from marlspec._objects import ATOMS, Entries, Held, Item, Path, contents, walk
from marlspec.envs.core import Carry
from marlspec.layout.layout import Layout
from marlspec.layout.leaves import Leaf

MAX_OBJECTS = 5000  # a simulator's own state is near its root; beyond lie whole libraries
CLOSED = (Tensor, np.ndarray, TensorSpec, Layout, Leaf)

State = dict[Path, Tensor]


class Length(int):
    """Stands for a list or a dict, whose items have paths of their own."""


def reachable(root: object) -> Iterator[Held]:
    """What can be reached through attributes and containers, nearest first."""

    def entries(held: Held) -> Entries:
        if isinstance(held.value, Carry):  # the last outputs are no state of the game's
            return contents(held.value._replace(shown={}, assigned=()))
        return () if isinstance(held.value, CLOSED) else contents(held.value)

    return walk(root, entries, limit=MAX_OBJECTS)


def state_of(root: object) -> State:
    """The tensors themselves, not copies. An array comes as a tensor on the same memory."""
    state = {}
    for path, item, _ in reachable(root):
        if (tensor := as_tensor(item)) is not None:
            state[path] = tensor
    return state


def as_tensor(value: Any) -> Tensor | None:
    """A dense tensor itself, or one on the memory of an array of numbers that can be written."""
    if isinstance(value, np.ndarray):
        is_usable = value.dtype.kind in "biuf" and value.flags.writeable and value.dtype.isnative
        if not is_usable or min(value.strides, default=0) < 0:
            return None
        is_wide_unsigned = (
            value.dtype.kind == "u" and value.itemsize > 1
        )  # torch does little with it
        return torch.from_numpy(value.view(f"i{value.itemsize}") if is_wide_unsigned else value)
    return value if is_dense(value) else None


def is_dense(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and not value.is_nested and value.layout is torch.strided


def attributes_of(root: object) -> dict[Path, Any]:
    """Copies of every number, text, set and tensor that an env holds, and each list's length."""
    found: dict[Path, Any] = {}
    for path, item, holder in _with_class_defaults(root):
        if _is_plain_tuple(holder):
            continue
        if isinstance(item, (*ATOMS, set, np.generic)) or _is_plain_tuple(item):
            found[path] = copy.copy(item)
        elif isinstance(item, list | deque | dict):
            found[path] = Length(len(item))
    return found | copied(state_of(root))


def _with_class_defaults(root: object) -> Iterator[Held]:
    """`self.count += 1` may start from a value in the class, which the instance does not hold."""
    defaults = {name: x for cls in reversed(type(root).__mro__) for name, x in vars(cls).items()}
    for name, value in defaults.items():
        if name not in vars(root) and (isinstance(value, ATOMS) or _is_plain_tuple(value)):
            yield Held((name,), value, root)
    yield from reachable(root)


def _is_plain_tuple(value: Any) -> bool:
    """Such as a position, which is assigned as a whole."""
    return isinstance(value, tuple) and all(isinstance(item, ATOMS) for item in value)


def assign(root: object, paths: Collection[Path], source: object) -> None:
    """Give `root` a copy of what `source` holds at these paths, where both have such a place."""
    own, other = (
        {x.path: x for x in _with_class_defaults(env) if x.path in paths} for env in (root, source)
    )
    for path in own.keys() & other.keys():
        value, holder = other[path].value, own[path].holder
        value = value.detach().clone() if is_dense(value) else copy.deepcopy(value)
        name: Any = path[-1].position if isinstance(path[-1], Item) else path[-1]
        if isinstance(holder, dict | list | deque | TensorDictBase):
            holder[name] = value
        elif not isinstance(holder, tuple):
            object.__setattr__(holder, name, value)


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
