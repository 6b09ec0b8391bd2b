"""Building values from their trees."""

from __future__ import annotations

import copy
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor, nn

from marlspec.envs.attributes.trees import (
    DICTS,
    GENERATORS,
    SEQUENCES,
    Tree,
    below,
    children,
    fields_of,
    is_constant,
    is_plain_class,
    name_of,
    tree_of,
)

_FACTORIES = {cls.__name__: cls for cls in (int, float, list, set, dict)}
_SIMPLE: dict[str, Callable[[Any], Any]] = {
    "atom": lambda content: content,
    "atoms": list,
    "scalar": lambda content: np.dtype(content[0]).type(content[1]),
    "texts": lambda content: np.array(content[1], content[0]),
    "size": torch.Size,
    "range": lambda content: range(*content),
    "path": Path,
}


class Unfit(Exception):
    """A saved value cannot be built from what the loading object holds."""


class Restorer:
    """Works out new values for an object's attributes, and changes nothing until `apply`.

    An instance that the object holds is filled in. A new one is made only of a class in the
    module of the object's own class.

    Args:
        owner: The object.
        arrays: Its arrays. Where several share memory, a new value is written in place.
        is_kept: Says of a place whether it keeps the value that it has.
        held: What is at each of its places now.
        shared: The ids of what its class refers to, such as a global list's items.
    """

    def __init__(
        self,
        owner: nn.Module,
        arrays: Collection[Any] = (),
        is_kept: Callable[[str], bool] = lambda _: False,
        held: Iterable[tuple[str, Any]] = (),
        shared: Collection[int] = (),
    ) -> None:
        self.owner, self.is_kept, self.held, self.shared = owner, is_kept, dict(held), shared
        self.writes: list[Callable[[], object]] = []
        self._made: dict[str, Any] = dict(self.held)
        self._holders = Counter(map(_address, {id(x): x for x in arrays}.values()))

    def read(self, tree: Tree, old: Any, place: str, in_place: bool) -> Any:
        """An attribute's new value. If that raises `Unfit`, nothing of it is applied."""
        earlier = len(self.writes)
        try:
            new = self._value(tree, old, place)
        except Unfit:
            del self.writes[earlier:]
            raise
        if in_place and tree[0] != "same" and new is not old and self._fill(old, new):
            self._made[place] = new = old
        return new

    def apply(self) -> None:
        for write in self.writes:
            write()

    def _value(self, tree: Tree, old: Any, place: str) -> Any:
        self._made[place] = old  # for a part that refers back to its holder
        if not self.is_kept(place) or self._refers_to_new(tree):
            self._made[place] = self._built(*tree, old, place)
        return self._made[place]

    def _refers_to_new(self, tree: Tree) -> bool:
        if tree[0] == "same":
            return self._made.get(tree[1]) is not self.held.get(tree[1])
        return any(self._refers_to_new(part) for _, part in children(tree))

    def _built(self, kind: str, content: Any, old: Any, place: str) -> Any:
        if kind in _SIMPLE:
            return _SIMPLE[kind](content)
        if kind in ("tensor", "array"):
            return self._array(content if kind == "tensor" else content.numpy(force=True), old)
        if kind == "same":
            return self._made.get(content, old)
        if kind == "named" and name_of(old) == content:
            return old
        if kind == "unreadable" and (old is None or tree_of(old) == (kind, content)):
            return old  # a handle, or one that is made at its first use
        if kind == "member":
            return self._class(content[0], old)[content[1]]
        if kind == "generator":
            return self._generator(content[0], content[1], old)
        if kind in (*SEQUENCES, "deque", "namedtuple"):
            is_sequence = isinstance(old, list | tuple | deque)
            olds = dict(zip(range(len(content[1])), old)) if is_sequence else {}
            # A shuffled deck has other cards in these places, and the class's own must not change.
            olds |= {i: copy.copy(x) for i, x in olds.items() if self._is_shared(x, place, i)}
            items = [self._value(x, olds.get(i), below(place, i)) for i, x in enumerate(content[1])]
            if kind in SEQUENCES:
                return SEQUENCES[kind](items)
            return (
                deque(items, content[0])
                if kind == "deque"
                else self._class(content[0], old)._make(items)
            )
        if kind == "dict":
            fresh: Any = defaultdict(_FACTORIES[content[0]]) if content[0] in _FACTORIES else {}
            new = copy.copy(old) if type(old) in DICTS else fresh
            items = self._by_key(content[1], dict(new), place)
            new.clear()
            new.update(items)
            return new
        if kind == "tensordict":
            is_one = type(old) is TensorDict
            items = self._by_key(content[1], dict(old.items()) if is_one else {}, place)
            return TensorDict(items, content[0], device=old.device if is_one else None)
        if kind == "instance" and is_plain_class(cls := self._class(content[0], old)):
            return self._instance(cls, content[1], old if type(old) is cls else None, place)
        raise Unfit

    def _is_shared(self, item: Any, place: str, index: int) -> bool:
        is_instance = id(item) in self.shared and is_plain_class(type(item))
        return is_instance and not self.is_kept(below(place, index))

    def _instance(self, cls: Any, content: Any, old: Any, place: str) -> Any:
        is_new = old is None or is_constant(cls)
        self._made[place] = instance = cls.__new__(cls) if is_new else old
        fields = self._by_key(content, {} if old is None else fields_of(old), place)
        for write in (partial(_set_field, instance, *field) for field in fields.items()):
            if is_new:  # at once, since a set or a dict hashes it
                write()
            else:
                self.writes.append(write)
        return instance

    def _class(self, name: str, old: Any) -> Any:
        modules = (sys.modules.get(cls.__module__) for cls in type(self.owner).__mro__)
        known = (type(old), *(getattr(x, name, None) for x in modules), SimpleNamespace)
        for cls in (x for x in known if isinstance(x, type) and x.__qualname__ == name):
            return cls
        raise Unfit

    def _by_key(self, content: Any, olds: dict[Any, Any], place: str) -> Any:
        like = next(iter(olds), None)  # a key that is an enum's member needs that enum
        keys = (Restorer(self.owner)._value(x, like, "key") for x, _ in content)
        return {
            key: self._value(x, olds.get(key), below(place, tree))
            for key, (tree, x) in zip(keys, content)
        }

    def _generator(self, number: int, tree: Tree, old: Any) -> Any:
        state = Restorer(self.owner)._value(tree, None, "state")
        if type(old) is not (cls := list(GENERATORS)[number]):
            if cls is np.random.Generator:
                kinds = {x.__name__: x for x in np.random.BitGenerator.__subclasses__()}
                old = cls(kinds[state["bit_generator"]]())  # type: ignore[abstract]
            else:
                old = cls()
        self.writes.append(partial(GENERATORS[cls][1], old, state))
        return old

    def _array(self, new: Any, old: Any) -> Any:
        """A copy, since others may hold the old one. If the owner has views of it, they follow."""
        if not isinstance(new, Tensor):
            new = new.copy()
        else:
            new = new.to(
                getattr(old if isinstance(old, Tensor) else self.owner, "device", None), copy=True
            )
        is_viewed = self._holders[_address(old)] > 1 or isinstance(old, nn.Parameter)
        return old if is_viewed and self._fill(old, new) else new

    def _fill(self, old: Any, new: Any) -> bool:
        """Give an array, a list or a dict the content of another, if that fits."""
        if isinstance(new, Tensor | np.ndarray):
            if fits := isinstance(old, type(new)) and (old.shape, old.dtype) == (
                new.shape,
                new.dtype,
            ):
                target: Any = old.detach() if isinstance(old, Tensor) else old
                self.writes.append(partial(target.__setitem__, ..., new))
            return fits
        if fits := type(old) is type(new) and type(old) in (list, *DICTS):
            self.writes += [
                old.clear,
                partial(old.extend if type(old) is list else old.update, new),
            ]
        return fits


def _set_field(instance: Any, name: str, value: Any) -> None:
    """Past a frozen dataclass's refusal, and past a config's own handling."""
    if name in getattr(instance, "__dict__", ()):
        vars(instance)[name] = value
    else:
        object.__setattr__(instance, name, value)


def _address(value: Any) -> int | None:
    """Of the memory that an array is a view of."""
    while isinstance(value, np.ndarray) and isinstance(value.base, np.ndarray | Tensor):
        value = value.base
    if type(value) is Tensor and value.layout is torch.strided:
        return value.untyped_storage().data_ptr()
    return value.ctypes.data if isinstance(value, np.ndarray) else None
