"""Everything that an env holds, by path, with ways to change it and to undo the changes."""

from __future__ import annotations

import copy
import ctypes
import enum
import inspect
import logging
import sys
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from types import CellType, MethodType
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn.parameter import is_lazy
from torchrl.data import TensorSpec

from marlspec._frames import owner
from marlspec._objects import ATOMS, Entries, Held, Item, Path, contents
from marlspec.envs.drivers.eager import Driver
from marlspec.layout.layout import Layout
from marlspec.layout.leaves import Leaf

MAX_OBJECTS = 5000  # a simulator's own state is near its root; further out are whole libraries
# An env's paths begin with one of these if they lead into its author's state, or its next input.
OWN, INPUT = "own", "input"
OWN_ENV = (OWN, "env")  # the object whose class the author wrote
PLAIN = (*ATOMS, np.generic, enum.Enum)
CONTAINERS = (list, tuple, deque, dict, TensorDictBase)
_INERT = (TensorSpec, Layout, Leaf, Driver, logging.Logger, range, slice)
# An object from these modules with no attributes, such as a dtype or a lock, holds no game state.
_PLAIN_MODULES = {*sys.stdlib_module_names, "numpy", "torch"} - {"builtins", "itertools"}
_C_DATA: Any = ctypes.Array.__base__
_PLUMBING = ("cell_contents", "__self__", "__defaults__", "__kwdefaults__")


class Link(NamedTuple):
    """Stands for an object that the snapshot lists under another path, the `target`."""

    target: Path


class Snapshot:
    """Lists each object once, inside a container if any holds it. Other paths get a `Link`.

    Attributes:
        places: Each value by its path, after its holder. An array is a tensor on the same memory.
        unreadable: The paths of objects that may hide state, such as a physics engine's.
        handles: The paths of `ctypes` objects. C checks no size or pointer that it is given, so a
            change to the state around them may corrupt the process.
    """

    def __init__(self, root: dict[str, Any], avoid: Collection[int] = ()) -> None:
        self.places: dict[Path, Held] = {}
        self.unreadable: list[Path] = []
        self.handles: list[Path] = []
        self._rebuilt: dict[Path, Any] = {}
        self._undo: list[Callable[[], object]] = []
        first_paths: dict[int, Path] = {}
        queue, later, last = deque([Held((), root, None)]), deque[Held](), deque[Held]()
        while queue or later or last:
            path, value, holder = held = (queue or later or last).popleft()
            if isinstance(value, PLAIN):
                self.places[path] = held
            elif (tensor := as_tensor(value)) is not None:
                self.places[path] = Held(path, tensor, holder)
            elif id(value) in first_paths and not isinstance(value, tuple):
                self.places[path] = Held(path, Link(first_paths[id(value)]), holder)
            elif isinstance(value, _C_DATA):
                self.handles.append(path)
            elif _is_unreadable(value) or len(first_paths) >= MAX_OBJECTS:
                self.unreadable.append(path)
            elif not (_is_inert(value) or id(value) in avoid):
                self.places[path], first_paths[id(value)] = held, path
                defaults = _class_defaults(value) if path == OWN_ENV else ()
                for name, item in (*contents(value), *defaults):
                    is_near = isinstance(value, CONTAINERS) or not is_instance(item)
                    (queue if is_near else later).append(Held((*path, name), item, value))
                last.extend(Held((*path, name), item, value) for name, item in _captured(value))

    def copied(self) -> dict[Path, Any]:
        """By path: each plain value, tensor or link, a container's length, an object's class."""
        return {path: _copy_of(held.value) for path, held in self.places.items()}

    def tensors(self) -> dict[Path, Tensor]:
        """The tensors themselves, not copies."""
        return {path: value for path, value in self.values() if isinstance(value, Tensor)}

    def object_at(self, path: Path) -> Any:
        value = self._rebuilt.get(path, self.places[path].value)
        return self.object_at(value.target) if isinstance(value, Link) else value

    def entries(self, path: Path) -> dict[Any, Any]:
        """The current entries of the container or instance at this path."""
        return dict((*contents(held := self.object_at(path)), *_captured(held)))

    def put(self, path: Path, value: Any) -> None:
        holder = self.object_at(path[:-1])
        name: Any = path[-1].position if isinstance(path[-1], Item) else path[-1]
        if isinstance(holder, tuple | MethodType | partial):
            self._rebuilt[path[:-1]] = _rebuilt(holder, name, value)
            self.put(path[:-1], self._rebuilt[path[:-1]])
        elif not is_instance(holder):
            self._undo.append(partial(holder.__setitem__, name, holder[name]))
            holder[name] = value
        else:
            self._undo.append(partial(object.__setattr__, holder, name, getattr(holder, name)))
            object.__setattr__(holder, name, value)

    def refill(self, path: Path, content: Any) -> None:
        """Replace the content of a set or a dict in place, since others may hold it too."""

        def fill(new: Any) -> None:
            holder.clear()
            (dict.update if isinstance(holder, Counter) else type(holder).update)(holder, new)

        holder = self.object_at(path)
        self._undo.append(partial(fill, copy.copy(holder)))
        fill(content)

    def overwrite(self, path: Path, value: Tensor) -> None:
        """Change a tensor in place, so that everything that holds it sees the new value."""
        tensor = self.places[path].value
        self._undo.append(partial(_overwrite, tensor, tensor.detach().clone()))
        _overwrite(tensor, value)

    def copy_from(self, other: Snapshot, path: Path) -> None:
        """Copy the other snapshot's value at this path into this one, if both have the path."""
        if path in self.places and path in other.places:
            value = other.entries(path[:-1]).get(path[-1], other.places[path].value)
            self.put(path, value.detach().clone() if is_dense(value) else copy.deepcopy(value))

    def restore(self) -> None:
        """Undo every change, since the env may share its attributes with its class."""
        while self._undo:
            with suppress(IndexError):  # play has shortened a list
                self._undo.pop()()
        self._rebuilt.clear()

    def __enter__(self) -> Snapshot:
        return self

    def __exit__(self, *error: object) -> None:
        self.restore()

    def values(self) -> Iterator[tuple[Path, Any]]:
        return ((path, held.value) for path, held in self.places.items())


def _rebuilt(holder: Any, name: Any, value: Any) -> Any:
    """An object that cannot be changed, made again with another value under this name."""
    if isinstance(holder, MethodType):
        return MethodType(holder.__func__, value)
    if isinstance(holder, partial):
        parts = {"func": holder.func, "args": holder.args, name: value}
        return partial(parts["func"], *parts["args"], **holder.keywords)
    return getattr(holder, "_make", type(holder))([*holder[:name], value, *holder[name + 1 :]])


def _is_users_function(value: Any) -> bool:
    function = getattr(value, "func", value) if isinstance(value, partial) else value
    return inspect.isroutine(function) and owner(_file_of(function)) == "user"


def _file_of(function: Any) -> str:
    return str(getattr(getattr(function, "__code__", None), "co_filename", "<string>"))


def _captured(value: Any) -> Entries:
    """The values that a user's function, method or partial holds, or a closure's cell."""
    if isinstance(value, CellType):
        return [("cell_contents", value.cell_contents)] if value != CellType() else []
    if not _is_users_function(value):
        return []
    if isinstance(value, partial):
        return [(name, getattr(value, name)) for name in ("func", "args", "keywords")]
    if isinstance(value, MethodType):
        return [("__self__", value.__self__)]
    cells = zip(value.__code__.co_freevars, value.__closure__ or ())
    return [*cells, ("__defaults__", value.__defaults__), ("__kwdefaults__", value.__kwdefaults__)]


def is_instance(value: Any) -> bool:
    """Whether the value is an object with attributes, and no plain value, container or array."""
    return not isinstance(value, (*PLAIN, *CONTAINERS, set, frozenset, Tensor, np.ndarray))


def is_dense(value: Any) -> TypeGuard[Tensor]:
    is_plain = isinstance(value, Tensor) and not (
        is_lazy(value) or value.is_nested or value.is_meta
    )
    return is_plain and value.layout is torch.strided


def as_tensor(value: Any) -> Tensor | None:
    """A dense tensor as it is, a writable numeric array as a tensor on its memory, else None."""
    if not isinstance(value, np.ndarray):
        return value if is_dense(value) else None
    is_number = value.dtype.kind in "biuf" and value.dtype.isnative and value.itemsize <= 8
    is_regular = all(stride >= 0 and not stride % (value.itemsize or 1) for stride in value.strides)
    if not (is_number and is_regular and value.flags.writeable):
        return None
    is_wide_unsigned = value.dtype.kind == "u" and value.itemsize > 1  # torch does little with it
    return torch.from_numpy(value.view(f"i{value.itemsize}") if is_wide_unsigned else value)


def name_in(path: Path) -> str:
    """What the env's author calls the value at this path."""
    names = [x for part in path for x in (part if type(part) is tuple else [part])]
    own = (x for x in reversed(names) if isinstance(x, str) and x not in _PLUMBING)
    return next(own, "state")


def _overwrite(tensor: Tensor, value: Tensor) -> None:
    is_expanded = any(n > 1 and not stride for n, stride in zip(tensor.shape, tensor.stride()))
    if is_expanded or tensor.shape != value.shape:
        tensor.data = value.to(tensor.device, copy=True)
    else:
        tensor.detach().copy_(value)


def _class_defaults(instance: object) -> Entries:
    """The plain class attributes, since `self.count += 1` may start from one of them."""
    held = {name: x for cls in reversed(type(instance).__mro__) for name, x in vars(cls).items()}
    return [(k, x) for k, x in held.items() if k not in vars(instance) and isinstance(x, PLAIN)]


def _copy_of(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, (*PLAIN, Link)):
        return value
    if isinstance(value, CONTAINERS) and not isinstance(value, TensorDictBase):
        return torch.Size([len(value)])
    if isinstance(value, set | frozenset):
        return frozenset(value)
    if inspect.isfunction(value):
        return value.__code__
    if inspect.isroutine(value):
        return getattr(value, "__qualname__", "").encode()
    return type(value).__qualname__.encode()


def _package_of(value: Any) -> str:
    return str(getattr(type(value), "__module__", "")).partition(".")[0]  # SWIG's types have none


def _is_inert(value: Any) -> bool:
    """Whether the value holds no game state, like a class. TorchRL's envs and transforms may."""
    if _package_of(value) == "torchrl":
        return not isinstance(value, torch.nn.Module)
    return inspect.isclass(value) or inspect.ismodule(value) or isinstance(value, _INERT)


def _kept_by(function: Any) -> list[Any]:
    cells = [cell.cell_contents for cell in function.__closure__ or () if cell != CellType()]
    return [*cells, *(function.__defaults__ or ())]


def _is_unreadable(value: Any) -> bool:
    if isinstance(value, CellType) or _is_users_function(value):
        return False
    if inspect.isfunction(value):
        return any(isinstance(x, Tensor | np.ndarray | list) for x in _kept_by(value))
    if isinstance(value, Tensor | np.ndarray):  # sparse, read-only, or of objects
        return True
    if isinstance(value, (*CONTAINERS, *_INERT, set, frozenset)) or callable(value):
        return False
    has_attributes = hasattr(value, "__dict__") or hasattr(value, "__slots__")
    return not has_attributes and _package_of(value) not in _PLAIN_MODULES
