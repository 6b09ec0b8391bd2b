"""What an object keeps outside torch's `state_dict`: saving it, and putting it back.

A value is saved as a tree of `(kind, content)` pairs that `torch.load` opens without running code.
So an instance is never made from a file: the one that the loading object holds is filled in.
"""

from __future__ import annotations

import copy
import enum
import inspect
import logging
import random
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torchrl.data import TensorSpec

from marlspec._compat.env_base import own_attributes
from marlspec._objects import contents, walk
from marlspec.layout.layout import Layout

Tree = tuple[str, Any]
MAX_VALUES = 100_000  # in one attribute, counting an array as one; more would slow every build
_ATOMS = (type(None), bool, int, float, complex, str, bytes)
_SEQUENCES = {cls.__name__: cls for cls in (list, tuple, set, frozenset, deque)}
_DICTS = (dict, OrderedDict, defaultdict, Counter)
_SETTINGS = (torch.device, TensorSpec, Layout, logging.Logger, type(torch))  # no game is in these
_NAMED = (torch.dtype, np.dtype, PurePath, range, slice)  # told apart by their text
_NOT_THE_USERS = {*vars(nn.Module()), "layout", "group_map"}
_GENERATORS: dict[type, tuple[Callable[..., Any], Callable[..., Any]]] = {
    torch.Generator: (torch.Generator.get_state, lambda g, state: g.set_state(state.cpu())),
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.Generator: (
        lambda g: g.bit_generator.state,
        lambda g, state: setattr(g.bit_generator, "state", state),
    ),
}


class Unfit(Exception):
    """A saved value cannot be built from what the loading object holds."""


def values_of(owner: nn.Module) -> dict[str, Any]:
    """The plain attributes that a user's subclass has set."""
    held = own_attributes(owner).items()
    return {k: v for k, v in held if k not in _NOT_THE_USERS and not k.startswith("__marlspec")}


def arrays_of(owner: nn.Module) -> dict[str, Any]:
    """Its buffers, and those of its attributes that are tensors or NumPy arrays of numbers."""
    held = (values_of(owner) | dict(owner.named_buffers())).items()
    return {
        name: x
        for name, x in held
        if isinstance(x, Tensor) or (isinstance(x, np.ndarray) and _is_numeric(x))
    }


def generator_states(owner: nn.Module | None = None, with_torch: bool = True) -> list[int]:
    """Digests of Python's and NumPy's global generators, and of those that the object holds."""
    held = walk({} if owner is None else values_of(owner), lambda x: contents(x.value), limit=1000)
    kinds = _GENERATORS.keys() - (() if with_torch else {torch.Generator})
    own = (x.value for x in held if type(x.value) in kinds)
    states = [np.random.get_state(), *own]
    return [hash(random.getstate()), *(digest(tree_of(x)) for x in states)]


def trees_of(owner: nn.Module) -> dict[str, Tree]:
    """Each attribute as a tree. Its arrays are not copies."""
    met: dict[int, str] = {id(owner): ""}
    return {name: _Encoder(met).whole(x, name) for name, x in values_of(owner).items()}


def tree_of(value: Any) -> Tree:
    return _Encoder({}).whole(value, "")


def digests(trees: dict[str, Tree]) -> dict[str, int]:
    return {name: digest(tree) for name, tree in trees.items()}


def digest(tree: Any, so_far: int = 0) -> int:
    """A checksum that is the same in every process."""
    if isinstance(tree, Tensor):
        raw = tree.to("cpu", copy=True).contiguous().flatten().view(torch.uint8)
        return zlib.crc32(raw.numpy().data, digest((str(tree.dtype), *tree.shape), so_far))
    if isinstance(tree, list | tuple):
        for part in (len(tree), *tree):
            so_far = digest(part, so_far)
        return so_far
    return zlib.crc32(repr(tree).encode(errors="replace"), so_far)


def holds(tree: Any, kind: str) -> bool:
    """Whether a tree has a part of this kind, such as "unreadable" or "generator"."""
    if isinstance(tree, tuple) and isinstance(tree[0], str) and tree[0] in (kind, "atom"):
        return tree[0] == kind
    return isinstance(tree, list | tuple) and any(holds(part, kind) for part in tree)


class _Encoder:
    """An object that is met again is saved as the place where it was first met."""

    def __init__(self, met: dict[int, str]) -> None:
        self.met, self.count = met, 0

    def whole(self, value: Any, place: str) -> Tree:
        try:
            return self.tree(value, place)
        except (OverflowError, RecursionError):
            return "unreadable", type(value).__name__

    def tree(self, value: Any, place: str) -> Tree:
        self.count, cls = self.count + 1, type(value)
        if self.count > MAX_VALUES:
            raise OverflowError
        if cls in _ATOMS:
            return "atom", value
        if isinstance(value, np.generic) and _is_numeric(value):
            return "scalar", [value.dtype.str, value.item()]
        if isinstance(value, enum.Enum):
            return "member", value.name
        if cls is torch.Size:
            return "size", list(value)
        if (name := _name_of(value)) is not None:
            return "named", name
        if not isinstance(value, tuple) and self.met.setdefault(id(value), place) != place:
            return "same", self.met[id(value)]

        def each(items: Any) -> list[Any]:
            return [self.tree(x, f"{place}/{i}") for i, x in enumerate(items)]

        def by_key(items: Any) -> list[Any]:
            return [[tree_of(key), self.tree(x, f"{place}/{key!r}")] for key, x in items]

        if cls in (Tensor, nn.Parameter) and not value.is_meta and value.layout is torch.strided:
            return "tensor", value.detach()
        if cls is np.ndarray and _is_numeric(value):
            return "array", torch.from_numpy(np.array(value, value.dtype.newbyteorder("=")))
        if cls in _GENERATORS:
            return "generator", tree_of(_GENERATORS[cls][0](value))
        if cls in (set, frozenset):
            return cls.__name__, sorted(map(tree_of, value), key=digest)
        if cls in _SEQUENCES.values():
            return cls.__name__, each(value)
        if isinstance(value, tuple) and hasattr(value, "_make"):
            return "namedtuple", each(value)
        if cls in _DICTS:
            return "dict", by_key(value.items())
        if cls is TensorDict:
            return "tensordict", [list(value.batch_size), by_key(value.items())]
        is_python = cls.__new__ in (object.__new__, SimpleNamespace.__new__)
        is_ours = cls.__module__.partition(".")[0] == "marlspec"
        if is_python and not is_ours and hasattr(value, "__dict__") and not _has_slots(cls):
            return "instance", [cls.__qualname__, by_key(vars(value).items())]
        return "unreadable", cls.__name__


def _is_numeric(value: Any) -> bool:
    return bool(value.dtype.kind in "biufc" and value.dtype.char not in "gG")  # no long doubles


def _has_slots(cls: type) -> bool:
    return any(vars(base).get("__slots__") for base in cls.__mro__)


def _name_of(value: Any) -> str | None:
    """For what holds no state, and is kept as the loading object has it."""
    if isinstance(value, partial):
        value = value.func
    if inspect.isroutine(value) or inspect.isclass(value):
        return str(getattr(value, "__qualname__", ""))
    if isinstance(value, _NAMED):
        return str(value)
    return "" if isinstance(value, _SETTINGS) else None


class Restorer:
    """Works out new values for an object's attributes, and changes nothing until `apply`.

    An unreadable part, such as a simulator's handle, stays as the object has it.
    """

    def __init__(self, owner: nn.Module, device: torch.device | None) -> None:
        self.owner, self.device = owner, device
        self._made: dict[str, Any] = {"": owner}
        self._writes: list[Callable[[], object]] = []
        arrays = filter(_address, arrays_of(owner).values())
        self._holders = Counter(map(_address, {id(x): x for x in arrays}.values()))

    def read(self, name: str, tree: Tree) -> None:
        """Raises `Unfit`, and then leaves this attribute out."""
        earlier = len(self._writes)
        try:
            value = self._value(tree, getattr(self.owner, name, None), name)
        except Unfit:
            del self._writes[earlier:]
            raise
        self._writes.append(partial(vars(self.owner).__setitem__, name, value))

    def keep(self, name: str) -> None:
        """An attribute that stays as it is may still be what another is the same as."""
        self._made[name] = getattr(self.owner, name, None)

    def forget(self, name: str) -> None:
        self._writes.append(partial(delattr, self.owner, name))

    def apply(self) -> None:
        for write in self._writes:
            write()

    def _value(self, tree: Tree, old: Any, place: str) -> Any:
        self._made[place] = old  # for a part that refers back to its holder
        self._made[place] = value = self._built(*tree, old, place)
        return value

    def _built(self, kind: str, content: Any, old: Any, place: str) -> Any:
        if kind == "atom":
            return content
        if kind == "scalar":
            return np.dtype(content[0]).type(content[1])
        if kind == "size":
            return torch.Size(content)
        if kind in ("tensor", "array"):
            return self._array(content if kind == "tensor" else content.numpy(force=True), old)
        if kind == "same":
            return self._made.get(content, old)
        if kind == "unreadable" or (kind == "named" and _name_of(old) == content):
            return old
        if kind == "member" and content in getattr(type(old), "__members__", ()):
            return type(old)[content]
        if kind == "generator" and type(old) in _GENERATORS:
            state = self._value(content, None, f"{place}/state")
            self._writes.append(partial(_GENERATORS[type(old)][1], old, state))
            return old
        if kind in _SEQUENCES or (kind == "namedtuple" and hasattr(old, "_make")):
            olds = dict(enumerate(old)) if isinstance(old, list | tuple | deque) else {}
            items = [self._value(x, olds.get(i), f"{place}/{i}") for i, x in enumerate(content)]
            if kind == "deque":
                return deque(items, getattr(old, "maxlen", None))
            return _SEQUENCES[kind](items) if kind in _SEQUENCES else old._make(items)
        if kind == "dict":
            new = copy.copy(old) if type(old) in _DICTS else {}
            items = self._by_key(content, dict(new), place)
            new.clear()
            new.update(items)
            return new
        if kind == "tensordict":
            is_one = type(old) is TensorDict
            items = self._by_key(content[1], dict(old.items()) if is_one else {}, place)
            return TensorDict(items, content[0], device=old.device if is_one else None)
        if kind == "instance" and type(old).__qualname__ == content[0]:
            self._writes.append(
                partial(vars(old).update, self._by_key(content[1], vars(old), place))
            )
            return old
        raise Unfit

    def _by_key(self, content: Any, olds: dict[Any, Any], place: str) -> Any:
        like = next(iter(olds), None)  # a key that is an enum's member needs that enum
        pairs = ((self._built(kind, key, like, place), tree) for (kind, key), tree in content)
        return {key: self._value(x, olds.get(key), f"{place}/{key!r}") for key, x in pairs}

    def _array(self, new: Any, old: Any) -> Any:
        """A copy, since others may hold the old one. If the owner has views of it, they follow."""
        if isinstance(new, Tensor):
            new = new.to(old.device if isinstance(old, Tensor) else self.device, copy=True)
        fits = isinstance(old, type(new)) and (old.shape, old.dtype) == (new.shape, new.dtype)
        if fits and (old == new).all():
            return old
        if fits and (self._holders[_address(old)] > 1 or isinstance(old, nn.Parameter)):
            target = old.detach() if isinstance(old, Tensor) else old
            self._writes.append(partial(target.__setitem__, ..., new))
            return old
        return new if isinstance(new, Tensor) else new.copy()


def _address(value: Any) -> int:
    """Of the memory that an array is a view of, or 0."""
    while isinstance(value, np.ndarray) and isinstance(value.base, np.ndarray | Tensor):
        value = value.base
    if type(value) is Tensor and value.layout is torch.strided:
        return value.untyped_storage().data_ptr()
    return value.ctypes.data if isinstance(value, np.ndarray) else 0


@contextmanager
def keeping_buffers(module: nn.Module) -> Iterator[None]:
    """Leave the buffers of a module, and of its children, as they were."""
    buffers = ((part, *x) for part in module.modules() for x in part.named_buffers(recurse=False))
    kept = [(part, name, x, x.clone()) for part, name, x in buffers if not is_lazy(x)]
    try:
        yield
    finally:
        for part, name, buffer, value in kept:
            setattr(part, name, buffer)
            if buffer.shape == value.shape and not (buffer.is_meta or buffer.equal(value)):
                buffer.detach().copy_(value)


@contextmanager
def keeping_attributes(env: Any) -> Iterator[None]:
    """Leave an env's buffers and plain attributes as they were."""
    values, trees = values_of(env), copy.deepcopy(trees_of(env))
    try:
        with keeping_buffers(env):
            yield
    finally:
        for name in values_of(env).keys() - values.keys():
            delattr(env, name)
        vars(env).update(values)
        restorer, now = Restorer(env, env.device), digests(trees_of(env))
        for name, tree in trees.items():
            restorer.keep(name)
            if digest(tree) != now[name]:
                with suppress(Unfit):
                    restorer.read(name, tree)
        restorer.apply()


class Changes:
    """Saves an object's attributes, and tells those that play has changed from its settings.

    Args:
        owner: The object, as it was built.
        arguments: What it was built from. None if that is not known.
    """

    def __init__(self, owner: nn.Module, arguments: Any = None) -> None:
        self.at_first = digests(trees_of(owner))
        self.arguments = None if arguments is None else digest(tree_of(arguments))

    def save(self, owner: nn.Module) -> dict[str, Any]:
        trees = trees_of(owner)
        changed = [k for k, x in digests(trees).items() if x != self.at_first.get(k)]
        return {"trees": copy.deepcopy(trees), "changed": changed, "arguments": self.arguments}

    def read(self, owner: nn.Module, saved: dict[str, Any]) -> tuple[Restorer, list[str]]:
        """What to apply, and the names of the attributes that cannot be restored.

        An object that was built from other arguments keeps what neither it nor the saved one has
        changed since, so a new setting is used.
        """
        restorer, unfit = Restorer(owner, getattr(owner, "device", None)), []
        now = digests(trees_of(owner))
        is_alike = self.arguments is not None and self.arguments == saved["arguments"]
        for name, tree in saved["trees"].items():
            restorer.keep(name)
            is_changed = name in saved["changed"] or now.get(name) != self.at_first.get(name)
            if (is_changed or is_alike) and digest(tree) != now.get(name):
                try:
                    restorer.read(name, tree)
                except Unfit:
                    unfit += [name] * (name in saved["changed"])
        for name in now.keys() - saved["trees"].keys() - self.at_first.keys():
            if hasattr(type(owner), name):  # the saved object still had its class's value
                restorer.forget(name)
        return restorer, unfit
