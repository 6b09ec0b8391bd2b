"""Which places in the user's Python look up which agent, by its object or by its index."""

from __future__ import annotations

import dis
import sys
import traceback
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from numbers import Integral
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np

from marlspec._frames import Location
from marlspec.harness.tape.following import is_users, on_calls


class Site(NamedTuple):
    """One instruction. Of several on a line, one may go through the agents and another not."""

    location: Location
    offset: int
    variable: str  # that held the agent, if one did
    depth: int  # the number of the user's frames on the stack


@dataclass
class Noted:
    """The lookups and assignments that were seen during some calls.

    Attributes:
        objects: How often each site used the object with each id. `indices` counts list indices.
        stores: The line that last set each attribute of a watched object.
    """

    objects: defaultdict[Site, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))
    indices: defaultdict[Site, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))
    stores: dict[str, Location] = field(default_factory=dict)

    def of_one_agent(self, numbers: Mapping[int, int]) -> Counter[tuple[Site, int]]:
        """The sites that used the same agent every time. `numbers` has each object's, by id."""
        picks = Counter[tuple[Site, int]]()
        for site, counts in self.objects.items():
            if len(known := [(numbers[x], n) for x, n in counts.items() if x in numbers]) == 1:
                picks[site, known[0][0]] = known[0][1]
        for site, counts in self.indices.items():
            if len(counts) == 1:
                picks[site, next(iter(counts))] = counts.total()
        return picks


class Lookups:
    """Gives objects a subclass that reports each use. The env must be discarded afterwards."""

    def __init__(self, classes: Collection[str]) -> None:
        self._classes = classes  # by name, since some libraries load their classes for each env
        self._subclasses: dict[type, type] = {}
        self._watched: list[object] = []  # held, so that each id stays its own
        self._noted: Noted | None = None

    @contextmanager
    def noting(self) -> Iterator[Noted]:
        """Note lookups in this block. New objects of the classes are watched once built."""

        def watch_new(frame: FrameType, event: str, result: Any) -> None:
            code = frame.f_code
            if event == "return" and code.co_name == "__init__" and code.co_argcount:
                made = frame.f_locals.get(code.co_varnames[0])
                if type(made).__qualname__ in self._classes:
                    self.watch(made)

        self._noted = noted = Noted()
        try:
            with on_calls(watch_new):
                yield noted
        finally:
            self._noted = None

    def watch(self, member: object) -> None:
        if (cls := type(member)) not in self._subclasses.values():
            with suppress(TypeError):  # a class of C, or one that refuses subclasses
                if cls not in self._subclasses:
                    self._subclasses[cls] = self._reporting(cls)
                object.__setattr__(member, "__class__", self._subclasses[cls])
                self._watched.append(member)

    def watched_copy(self, entries: Any) -> Any:
        """A list, or a view of an array, that reports the indices that it is read at."""
        if not isinstance(entries, list | np.ndarray):
            return entries
        base, count = type(entries), len(entries)

        def read(this: Any, index: Any) -> Any:
            first = index[0] if isinstance(index, tuple) and index else index
            is_entry = isinstance(first, Integral) and len(this) == count
            if self._noted and is_entry and is_users(frame := sys._getframe(1)):
                self._noted.indices[_site(frame)][int(first) % count] += 1
            item = base.__getitem__(this, index)
            return item.view(base) if isinstance(item, np.ndarray) else item

        cls = type(base.__name__, (base,), {"__getitem__": read})
        return cls(entries) if isinstance(entries, list) else entries.view(cls)

    def _reporting(self, cls: Any) -> type:
        def read(member: Any, name: str) -> Any:
            self._note(sys._getframe(1), member)
            return cls.__getattribute__(member, name)

        def write(member: Any, name: str, value: Any) -> None:
            self._note(frame := sys._getframe(1), member)
            if self._noted and is_users(frame):
                self._noted.stores[name] = _site(frame).location
            cls.__setattr__(member, name, value)

        def equals(member: Any, other: Any) -> Any:
            # To compare a variable with the first agent is the usual way to do something once.
            variables = (frame := sys._getframe(1)).f_locals
            used = [variables.get(name) for name in _names_at(frame.f_code, frame.f_lasti)]
            if not any(x is member or x is other for x in used):
                self._note(frame, member)
            return cls.__eq__(member, other)

        methods = {"__getattribute__": read, "__setattr__": write, "__eq__": equals}
        return type(cls.__name__, (cls,), {**methods, "__hash__": cls.__hash__, "__slots__": ()})

    def _note(self, frame: FrameType | None, member: object) -> None:
        """Note who chose the object: this function or, if it was passed in, a caller."""
        while self._noted and frame and is_users(frame):
            code, variables = frame.f_code, frame.f_locals
            given = (
                *code.co_varnames[: code.co_argcount + code.co_kwonlyargcount],
                *code.co_freevars,
            )
            used = sorted(x for x in _names_at(code, frame.f_lasti) if variables.get(x) is member)
            if not set(used).intersection(given):
                self._noted.objects[_site(frame, *used[:1])][id(member)] += 1
                return
            frame = frame.f_back


@lru_cache(maxsize=4096)
def _names_at(code: CodeType, offset: int) -> set[str]:
    """The variables of the expression that this instruction finishes, as far as its lines tell."""
    lines = {at: line or 0 for start, stop, line in code.co_lines() for at in range(start, stop)}
    names: set[str] = set()
    for earlier in reversed([x for x in dis.get_instructions(code) if x.offset <= offset]):
        if lines[earlier.offset] < lines[offset]:
            break
        if earlier.opcode in (*dis.haslocal, *dis.hasfree):
            names.update([earlier.argval] if isinstance(earlier.argval, str) else earlier.argval)
    return names


def _site(frame: FrameType, variable: str = "") -> Site:
    depth = sum(is_users(caller) for caller, _ in traceback.walk_stack(frame))
    return Site((frame.f_code.co_filename, frame.f_lineno), frame.f_lasti, variable, depth)
