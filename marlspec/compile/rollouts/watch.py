"""Noticing when a Python value that a graph has frozen is changed."""

from __future__ import annotations

import functools
import inspect
import operator
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from tensordict import TensorDict
from torch import Tensor
from torchrl.data import TensorSpec
from torchrl.envs import EnvBase

from marlspec._compat.env_base import own_attributes
from marlspec._compat.tensordicts import entries
from marlspec._frames import owner
from marlspec._objects import Entries, Held, walk
from marlspec.layout.layout import Layout
from marlspec.layout.leaves import Leaf

_VALUES = (bool, int, float, complex, str, bytes, np.generic)
_CLOSED = (*_VALUES, type(None), Tensor, TensorSpec, Layout, Leaf)


@dataclass
class Place:
    """Somewhere that holds named values, such as an object, a dict or a function's closure."""

    label: str  # a format for an entry's full name
    read: Callable[[], Mapping[Any, Any]]
    table: MutableMapping[Any, Any] | None = None  # where a change can be undone
    users: bool = True  # or a library's, which may keep caches there

    def __post_init__(self) -> None:
        self.saved = dict(self.read())
        self.ignored: set[Any] = set()

    def changed(self) -> list[Any]:
        now, saved = self.read(), self.saved
        if now.keys() == saved.keys() and all(map(operator.is_, now.values(), saved.values())):
            return []
        names = (name for name in now.keys() | saved.keys() if name not in self.ignored)
        return [n for n in names if n not in now or n not in saved or not _same(now[n], saved[n])]


def _same(a: Any, b: Any) -> bool:
    if type(a) is type(b) and isinstance(a, tuple) and len(a) == len(b):
        return all(map(_same, a, b))
    return a is b or (type(a) is type(b) and isinstance(a, _VALUES) and bool(a == b))


class FrozenValues:
    """Every place that can be reached from some named roots. A tensor's values are not watched."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.places: list[Place] = []
        values = (held.value for held in walk(roots, self._entries))
        self.tensors = list(dict.fromkeys(x for x in values if isinstance(x, Tensor)))

    def _entries(self, held: Held) -> Entries:
        """Notes each place on the way. A name is a full label, and whether the user owns it."""
        if not held.path:
            yield from (((name, True), value) for name, value in held.value.items())
        elif not isinstance(held.value, _CLOSED):
            name, users = held.path[-1]
            for place in _places(name, held.value, users):
                self.places.append(place)
                for key, value in place.saved.items():
                    yield (place.label.format(key), place.users), value

    def changed(self) -> str | None:
        """The name of a value that has changed, if any has."""
        for place in self.places:
            if names := place.changed():
                return place.label.format(names[0])
        return None

    def undo(self) -> list[str]:
        """Take back what the user's code has changed, and name it. Libraries keep their caches."""
        found = []
        for place in self.places:
            for name in place.changed():
                if not place.users:
                    place.ignored.add(name)
                    continue
                found.append(place.label.format(name))
                if place.table is not None and name in place.saved:
                    place.table[name] = place.saved[name]
                elif place.table is not None:
                    del place.table[name]
        return found


def _places(name: str, value: Any, users: bool) -> Iterator[Place]:
    name = name.replace("{", "{{").replace("}", "}}")
    attribute, item = name + ".{}", name + "[{!r}]"
    if isinstance(value, np.ndarray):
        yield Place(name, lambda: {"": (value.shape, value.tobytes())})
    elif isinstance(value, dict):
        yield Place(item, lambda: value, value, users)
    elif isinstance(value, list | tuple | set | deque):
        yield Place(item, lambda: dict(enumerate(value)), None, users)
    elif type(value) is TensorDict:
        yield Place(item, lambda: entries(value), None, users)
    elif isinstance(value, FunctionType):
        yield from _function_places(value)
    elif isinstance(value, MethodType | functools.partial | property | staticmethod | classmethod):
        parts = ("__self__", "__func__", "func", "args", "keywords", "fget")
        held = {part: getattr(value, part, None) for part in parts}
        yield Place(name, lambda: held)
    elif isinstance(value, type):
        for cls in filter(_is_users, value.__mro__):
            yield Place(cls.__name__ + ".{}", functools.partial(_class_attributes, cls))
    elif isinstance(value, ModuleType):
        if "." in name and _is_users(value):  # a function's own globals are watched by their use
            yield Place(attribute, functools.partial(_settings_of, value))
    elif isinstance(value, Iterator) and not _is_users(type(value)):
        yield Place(name, lambda: {"": _progress_of(value)}, None, users)
    else:
        users = users if isinstance(value, SimpleNamespace | Namespace) else _is_users(type(value))
        if isinstance(value, EnvBase):
            yield Place(attribute, lambda: own_attributes(value), vars(value))
        elif isinstance(getattr(value, "__dict__", None), dict):
            yield Place(attribute, lambda: vars(value), vars(value), users)
        if users:
            slots = [n for n, _ in inspect.getmembers(type(value), inspect.ismemberdescriptor)]
            held = {"": type(value)}
            yield Place(attribute, lambda: held | {n: getattr(value, n, None) for n in slots})


def _function_places(function: FunctionType) -> Iterator[Place]:
    code, scope = function.__code__, function.__globals__
    users = owner(code.co_filename) == "user" or scope.get("__name__") == "__main__"
    cells = dict(zip(code.co_freevars, function.__closure__ or ()))

    def enclosed() -> dict[str, Any]:
        held = {}
        for name, cell in cells.items():
            with suppress(ValueError):  # a variable that has no value yet
                held[name] = cell.cell_contents
        return held

    if cells:
        yield Place("{}", enclosed, None, users)
    if not users:
        return
    names = _names(code)
    defaults = {"": (function.__defaults__, function.__kwdefaults__)}
    yield Place(f"a default of {function.__name__}", lambda: defaults)
    yield Place("{}", lambda: {name: scope[name] for name in names if name in scope}, scope)
    modules = [scope.get(name) for name in names]
    for module in modules:  # it grows by the submodules that are named
        if isinstance(module, ModuleType) and _is_users(module):
            inner = (x for x in _chosen(module, names).values() if isinstance(x, ModuleType))
            modules += [x for x in inner if not any(x is known for known in modules)]
            yield Place(module.__name__ + ".{}", functools.partial(_chosen, module, names))


def _names(code: CodeType) -> set[str]:
    """The globals and attributes that a function names, with those of the functions inside it."""
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)


def _chosen(module: ModuleType, names: set[str]) -> dict[str, Any]:
    return {name: vars(module)[name] for name in names if name in vars(module)}


def _settings_of(module: ModuleType) -> dict[str, Any]:
    is_plain = (*_VALUES, Tensor, dict, list, tuple, np.ndarray)
    return {k: v for k, v in vars(module).items() if isinstance(v, is_plain) and k[:2] != "__"}


def _progress_of(iterator: Any) -> str:
    """A count shows it in its text, a generator in its frame, and most others in what is left."""
    frame = getattr(iterator, "gi_frame", None)
    numbers = [x for x in (frame.f_locals.values() if frame else ()) if isinstance(x, _VALUES)]
    return repr((iterator, operator.length_hint(iterator), frame and frame.f_lasti, numbers))


def _class_attributes(cls: type) -> dict[str, Any]:
    """Without those that Python itself adds when a class is first copied or inspected."""
    return {k: v for k, v in vars(cls).items() if k not in ("__slotnames__", "__annotations__")}


def _is_users(thing: Any) -> bool:
    if isinstance(thing, type) and any(map(_is_users, thing.__bases__)):
        return True  # one made by `type(...)` names the metaclass's module as its own
    try:
        return owner(inspect.getfile(thing)) == "user"
    except (TypeError, OSError):  # built in, or defined in a notebook
        return getattr(thing, "__module__", thing.__name__) not in sys.stdlib_module_names
