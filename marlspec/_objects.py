"""Walking through Python objects, to whatever they hold."""

from __future__ import annotations

import functools
import inspect
import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from numbers import Number
from typing import Any, NamedTuple

from tensordict import LazyStackedTensorDict, TensorDictBase
from torch import Tensor

Path = tuple[Any, ...]
Entries = Iterable[tuple[Any, Any]]  # each a name, and what is held under it
ATOMS = (type(None), Number, str, bytes)


class Item(NamedTuple):
    """The name of a place in a list or a tuple."""

    position: int
    length: int


class Held(NamedTuple):
    """A `value`, the names that lead to it, and the object that holds it under the last."""

    path: Path
    value: Any
    holder: Any


def walk(
    root: object,
    entries: Callable[[Held], Entries],
    avoid: Collection[int] = (),
    limit: float = math.inf,
) -> Iterator[Held]:
    """Every place that `entries` leads to from the root, nearest first.

    An object that is held twice is met twice, and entered once. Those whose ids are in `avoid`
    are not entered, nor any after the first `limit`.
    """
    queue = deque([Held((), root, None)])
    entered = {id(root): root}  # holds each object, so that its id stays its own
    while queue:
        parent = queue.popleft()
        for name, value in entries(parent):
            yield (child := Held((*parent.path, name), value, parent.value))
            is_known = id(value) in entered or id(value) in avoid
            if not (isinstance(value, ATOMS) or is_known) and len(entered) < limit:
                entered[id(value)] = value
                queue.append(child)


def contents(value: Any) -> Entries:
    """The items of a container, or the attributes of an instance."""
    if isinstance(value, LazyStackedTensorDict):  # its members hold the tensors, which may differ
        return [("tensordicts", value.tensordicts)]
    if isinstance(value, dict | TensorDictBase):
        return list(value.items())
    if isinstance(value, list | tuple | deque):
        return [(Item(i, len(value)), item) for i, item in enumerate(value)]
    if inspect.ismodule(value) or inspect.isclass(value):
        return []
    slots = [(name, getattr(value, name, None)) for name in getattr(type(value), "__slots__", ())]
    return [*getattr(value, "__dict__", {}).items(), *slots]


def captured(value: Any) -> Entries:
    """What a function, a method or a partial refers to."""
    if isinstance(value, functools.partial):
        return [("", value.func), ("args", value.args), *value.keywords.items()]
    if inspect.ismethod(value):
        return [("", value.__self__)]
    if inspect.isfunction(value):
        variables = inspect.getclosurevars(value)
        return [*variables.globals.items(), *variables.nonlocals.items()]
    return []


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """Nested dicts with each of their tensors changed."""
    if isinstance(value, Mapping | TensorDictBase):
        return {name: map_tensors(change, child) for name, child in value.items()}
    if isinstance(value, list):  # one for each of a group's unlike agents
        return [map_tensors(change, part) for part in value]
    return change(value) if isinstance(value, Tensor) else value


def spelt(path: Path) -> str:
    """A path as Python would write it, such as `agents[0].speed`."""
    text = ""
    for name in path:
        if isinstance(name, Item):
            text += f"[{name.position}]"
        elif isinstance(name, str) and name.isidentifier():
            text += f".{name}"
        elif name != "":
            text += f"[{name!r}]"
    return text.removeprefix(".")
