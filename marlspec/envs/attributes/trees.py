"""A value as a tree of `(kind, content)` pairs, which `torch.load` opens without running code."""

from __future__ import annotations

import enum
import inspect
import logging
import operator
import random
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torchrl.data import TensorSpec

Tree = tuple[str, Any]
Met = dict[int, tuple[str, Any]]  # by an object's id, its first place and the object
MAX_PARTS = 100_000  # of one value, with an array or a list of numbers as one; builds stay quick
ATOMS = {type(None), bool, int, float, complex, str, bytes}
SEQUENCES = {cls.__name__: cls for cls in (list, tuple, set, frozenset)}
DICTS = (dict, OrderedDict, defaultdict, Counter)
_HEAP, _IMMUTABLE = 1 << 9, 1 << 8  # flags of a class; one written in Python has only the first
_SETTINGS = (torch.device, TensorSpec, logging.Logger, type(torch))  # no game is in these
# How to read and how to set each kind's state.
GENERATORS: dict[type, tuple[Callable[..., Any], Callable[..., Any]]] = {
    torch.Generator: (torch.Generator.get_state, lambda g, state: g.set_state(state.cpu())),
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.Generator: (
        lambda g: g.bit_generator.state,
        lambda g, state: setattr(g.bit_generator, "state", state),
    ),
}


def tree_of(value: Any, place: str = "", met: Met | None = None) -> Tree:
    """Its tensors are not copies. An object that was `met` at another place refers to that."""
    try:
        return _Encoder({} if met is None else met).tree(value, place)
    except (OverflowError, RecursionError):
        return "unreadable", f"{type(value).__name__} of {operator.length_hint(value)}"


def children(tree: Tree) -> Iterator[tuple[Any, Tree]]:
    """The parts of a container or an instance, each with its index or its key's tree."""
    kind, content = tree
    if kind in ("dict", "tensordict", "instance"):
        yield from content[1]
    elif kind in (*SEQUENCES, "deque", "namedtuple"):
        yield from enumerate(content[1])


def below(place: str, key: Any) -> str:
    return f"{place}/{key if isinstance(key, int) else digest(key)}"


def digests(tree: Tree, place: str, into: dict[str, int]) -> dict[str, int]:
    """Add the digest of a tree, and of each of its parts, by their places."""
    parts = [(below(place, key), part) for key, part in children(tree)]
    for where, part in parts:
        digests(part, where, into)
    own = [tree[0], tree[1][0], *((x[len(place) :], into[x]) for x, _ in parts)] if parts else tree
    into[place] = digest(own)
    return into


def digest(tree: Any, so_far: int = 0) -> int:
    """A checksum that is the same in every process."""
    if isinstance(tree, Tensor):
        raw = tree.to("cpu", copy=True).contiguous().flatten().view(torch.uint8)
        return zlib.crc32(raw.numpy().data, digest((str(tree.dtype), *tree.shape), so_far))
    if isinstance(tree, list | tuple) and not ATOMS.issuperset(map(type, tree)):
        for part in (len(tree), *tree):
            so_far = digest(part, so_far)
        return so_far
    return zlib.crc32(ascii(tree).encode(), so_far)


def is_readable(tree: Tree) -> bool:
    return tree[0] != "unreadable" and all(is_readable(part) for _, part in children(tree))


def is_numeric(array: Any) -> bool:
    return bool(array.dtype.kind in "biufc" and array.dtype.char not in "gG")  # no long doubles


def is_plain_class(cls: type) -> bool:
    """Whether its instances are no more than their attributes."""
    bases = [x for x in cls.__mro__ if x not in (object, SimpleNamespace)]
    is_python = all(x.__flags__ & (_HEAP | _IMMUTABLE) == _HEAP for x in bases)
    return is_python and cls.__new__ in (object.__new__, SimpleNamespace.__new__)


def is_constant(cls: type) -> bool:
    """Whether it is hashed by its value, as a date or a frozen dataclass is."""
    return cls.__hash__ not in (None, object.__hash__) and cls.__eq__ is not object.__eq__


def fields_of(instance: Any) -> dict[str, Any]:
    members = (vars(cls).items() for cls in type(instance).__mro__)
    slots = [
        k for own in members for k, x in own if inspect.ismemberdescriptor(x) and k[:2] != "__"
    ]
    held = {name: getattr(instance, name) for name in slots if hasattr(instance, name)}
    return getattr(instance, "__dict__", {}) | held


def name_of(value: Any) -> str | None:
    """For what never changes, and is kept as the loading object has it."""
    cls = type(value)
    if isinstance(value, partial):
        return f"{name_of(value.func)}{_atoms([*value.args, *value.keywords.values()])}"
    if inspect.isfunction(value):
        return f"{value.__qualname__}{_atoms(map(_content, value.__closure__ or ()))}"
    if inspect.isroutine(value) or inspect.isclass(value):
        return str(getattr(value, "__qualname__", ""))
    if isinstance(value, _SETTINGS) or cls.__module__.partition(".")[0] == "marlspec":
        return ""
    is_other = not (is_plain_class(cls) or isinstance(value, tuple | frozenset | Tensor))
    return (
        repr(value) if isinstance(value, torch.dtype) or (is_constant(cls) and is_other) else None
    )


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # a variable that has no value yet
        return None


def _atoms(values: Any) -> list[Any]:
    return [x for x in values if type(x) in ATOMS]


class _Encoder:
    def __init__(self, met: Met) -> None:
        self.met, self.count = met, 0

    def tree(self, value: Any, place: str) -> Tree:
        self.count, cls = self.count + 1, type(value)
        if self.count > MAX_PARTS:
            raise OverflowError
        if cls in ATOMS:
            return "atom", value
        if isinstance(value, np.generic) and (is_numeric(value) or isinstance(value, str)):
            return "scalar", [value.dtype.str, value.item()]
        if isinstance(value, enum.Enum):
            return "member", [cls.__qualname__, value.name]
        if cls is torch.Size:
            return "size", list(value)
        if cls is range:
            return "range", [value.start, value.stop, value.step]
        if isinstance(value, PurePath):
            return "path", str(value)
        if id(value) not in self.met and (name := name_of(value)) is not None:
            return "named", name
        met = {} if isinstance(value, tuple) else self.met
        if (first := met.setdefault(id(value), (place, value))[0]) != place:
            return "same", first
        return self._array(value) or self._holder(value, place)

    def _array(self, value: Any) -> Tree | None:
        cls = type(value)
        if cls in (Tensor, nn.Parameter) and not value.is_meta and value.layout is torch.strided:
            return "tensor", value.detach()
        if cls is np.ndarray and is_numeric(value):
            return "array", torch.from_numpy(np.array(value, value.dtype.newbyteorder("=")))
        if cls is np.ndarray and value.dtype.kind in "US":
            return "texts", [value.dtype.str, value.tolist()]
        if cls is list and ATOMS.issuperset(map(type, value)):
            return "atoms", value
        if cls in GENERATORS:
            return "generator", [list(GENERATORS).index(cls), tree_of(GENERATORS[cls][0](value))]
        return None

    def _holder(self, value: Any, place: str) -> Tree:
        cls = type(value)

        def each(items: Any) -> list[Any]:
            return [self.tree(x, below(place, i)) for i, x in enumerate(items)]

        def by_key(items: Any) -> list[Any]:
            keyed = ((tree_of(key), x) for key, x in items)
            return [[key, self.tree(x, below(place, key))] for key, x in keyed]

        if cls in (set, frozenset):
            return cls.__name__, [None, sorted(map(tree_of, value), key=digest)]
        if cls in (list, tuple, deque):
            return cls.__name__, [getattr(value, "maxlen", None), each(value)]
        if isinstance(value, tuple) and hasattr(value, "_make"):
            return "namedtuple", [cls.__qualname__, each(value)]
        if cls in DICTS:
            factory = getattr(getattr(value, "default_factory", None), "__name__", None)
            return "dict", [factory, by_key(value.items())]
        if cls is TensorDict:
            return "tensordict", [list(value.batch_size), by_key(value.items())]
        if is_plain_class(cls) and not isinstance(value, Iterator):
            return "instance", [cls.__qualname__, by_key(fields_of(value).items())]
        # An iterator's text or length may at least show that it has moved.
        text = (
            repr(value)
            if cls.__repr__ is not object.__repr__ and isinstance(value, Iterator)
            else ""
        )
        return "unreadable", f"{cls.__name__} {text.partition(' at 0x')[0]}"
