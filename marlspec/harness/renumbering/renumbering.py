"""Giving a group's agents other numbers, in a running env.

Objects, entries and slices that hold state move to their agent's new index. A constant, such as
a name or a size, belongs to the index and stays there.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from itertools import product
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marlspec._objects import Path
from marlspec.harness.renumbering.guesses import (
    OF_AXES,
    OF_CONSTANTS,
    OF_MERGED_AXES,
    OF_NUMBERS,
    Group,
    Guess,
    Option,
    Positions,
    Question,
    sources,
)
from marlspec.harness.renumbering.numbers import readings
from marlspec.harness.renumbering.survey import Survey
from marlspec.harness.snapshot import OWN, PLAIN, Link, Snapshot, is_instance, name_in
from marlspec.layout.validation.tolerance import equal


@dataclass
class Renumbering:
    """The agent that was number `order[i]` becomes number `i`.

    Attributes:
        containers: For each container that has an entry for every agent, those entries' paths.
        axes: For each tensor that has agent axes, each such axis and the agents' positions on it.
    """

    group: Group
    order: Tensor
    guess: Guess
    survey: Survey
    containers: dict[Path, list[list[Path]]] = field(default_factory=dict)
    axes: dict[Path, list[tuple[int, Positions]]] = field(default_factory=dict)

    def members(self, snapshot: Snapshot) -> Iterator[tuple[int, object]]:
        """The objects that stand for agents, each with its agent's index."""
        for paths in (paths for blocks in self.containers.values() for paths in blocks):
            held = (snapshot.places[path].value for path in paths if path in snapshot.places)
            yield from ((i, value) for i, value in enumerate(held) if is_instance(value))

    def apply(self, snapshot: Snapshot) -> None:
        moves = self._moves(snapshot)
        self.guess.has_members |= any(self.members(snapshot))
        tensors = {}  # all are read before any is written, since some are views of others
        for path, value in snapshot.values():
            if path and path[0] == OWN and self._is_state(path) and self.survey.is_extra(path):
                self.guess.caveats.append(f"{name_in(path)} is an attribute of one agent only")
            if isinstance(value, Tensor):
                tensors[path] = self._tensor(path, value.detach(), path in moves)
            elif isinstance(value, PLAIN) and self._is_state(path):
                new = self._plain(snapshot, path, value, path in moves)
                if not equal(new, value):
                    snapshot.put(path, new)
        for path, new in tensors.items():
            if new is not None:
                snapshot.overwrite(path, new)
        self._keep_constants(snapshot, moves)
        for path, blocks in reversed(self.containers.items()):
            entries = snapshot.entries(path)
            for paths in blocks:
                for target, agent in zip(paths, self.order.tolist()):
                    snapshot.put(target, entries[paths[agent][-1]])
        self._rename_keys(snapshot)

    def by_size(self, tensor: Tensor, most: int | None = None) -> Tensor:
        """Reorder up to `most` axes of an unknown tensor: those that are as long as the group."""
        count, batch = self.group.count, self.survey.batch
        if batch and tensor.shape[:1] == (batch.numel() * count,):
            return self.by_size(tensor.unflatten(0, (*batch, count)), most).reshape(tensor.shape)
        start = len(batch) if self.survey.is_batched(tensor) else 0
        for axis in [i for i in range(start, tensor.ndim) if tensor.shape[i] == count][:most]:
            tensor = tensor.index_select(axis, self.order.to(tensor.device))
        return tensor

    def _is_state(self, path: Path) -> bool:
        return self.survey.pattern(path) in self.survey.varying

    def _ask(self, rank: int, path: Path, aspect: object, options: Sequence[Option]) -> Option:
        subject = (self.group.name, self.survey.pattern(path), aspect)
        return self.guess.choose(Question(rank, subject), options)

    def _moves_along(self, path: Path) -> bool:
        """Whether the guess moves this constant, which differs by agent, along with its agent."""
        return self.guess.choose(
            Question(OF_CONSTANTS, name_in(self.survey.pattern(path))), [False, True]
        )

    # Containers

    def _moves(self, snapshot: Snapshot) -> dict[Path, Path]:
        """The new path of everything that moves with an agent."""
        moves: dict[Path, Path] = {}
        entries: dict[Path, Any] = {}  # the new last part of each path that is one agent's entry
        numbers = self.order.argsort().tolist()
        for path, value in snapshot.values():
            if path in entries or (path and path[:-1] in moves):
                moves[path] = (*moves.get(path[:-1], path[:-1]), entries.get(path, path[-1]))
            if isinstance(value, (*PLAIN, Tensor, Link)):
                continue
            is_state = self._is_state(path)
            if not (is_state or (path not in moves and self._is_table_of_constants(path, value))):
                continue
            blocks = self._entries(snapshot, path, value, path in moves)
            if blocks and (is_state or self._moves_along(path)):
                self.containers[path] = blocks
                for paths in blocks:
                    entries |= {old: paths[new][-1] for old, new in zip(paths, numbers)}
        return moves

    def _is_table_of_constants(self, path: Path, value: Any) -> bool:
        """Whether it lists constants, such as the agents' speeds, but not names or numbers."""
        if path[:1] != (OWN,) or not isinstance(value, dict | list | tuple):
            return False
        entries = list(value.values() if isinstance(value, dict) else value)
        if not all(isinstance(x, Real | tuple | np.ndarray) for x in entries):
            return False
        texts = list(map(str, entries))
        return len(set(texts)) > 1 and texts != list(map(str, range(len(entries))))

    def _entries(self, snapshot: Snapshot, path: Path, value: Any, moves: bool) -> list[list[Path]]:
        """The paths of a container's entries, as `[block][agent]`, if they are the agents'."""
        items, names, count = snapshot.entries(path), self.group.names, self.group.count
        if len(items) < count:
            return []
        if names and all(name in items for name in names):
            return self._unless_views(snapshot, [(*path, name) for name in names])
        # An alias of an agent's object is a link, and follows its target.
        objects = {key: x for key, x in items.items() if _is_object_here(snapshot, (*path, key), x)}
        named = {name: key for key, x in objects.items() for name in _texts(x) if name in names}
        if names and len(set(named.values())) == len(named) == count:
            return self._ask(OF_AXES, path, 0, [[[(*path, named[name]) for name in names]], []])
        is_indexed = isinstance(value, dict) and all(isinstance(key, Integral) for key in items)
        if not (isinstance(value, list | tuple | deque) or is_indexed) or self._is_roster(value):
            return []
        held = (snapshot.places.get((*path, key)) for key in items)
        if all(x is None or isinstance(x.value, Link) for x in held):
            return []
        if path[0] != OWN and not self.group.is_resized:
            return []
        resized = self.survey.resized(path, torch.Size([len(items)]))
        if self.survey.pattern(path) in self.survey.unsteady:
            return []
        is_likely = path[0] == OWN and not (moves or self.survey.is_entry(path))
        options = self.group.placements(len(items), resized[0] if resized else None, is_likely)
        rank = OF_AXES if len(items) in (count, self.group.total) else OF_MERGED_AXES
        if (positions := self._ask(rank, path, 0, options)) is None:
            return []
        keys = sorted(items)
        blocks = [[(*path, keys[position]) for position in block] for block in positions.tolist()]
        if any(len({_buffers(snapshot, x) for x in paths}) > 1 for paths in blocks):
            self.guess.caveats.append(f"the arrays in {name_in(path)} differ in shape")
            return []
        return blocks

    def _unless_views(self, snapshot: Snapshot, paths: list[Path]) -> list[list[Path]]:
        """The entries as one block, or none: arrays by name may be rows of a reordered array."""
        are_arrays = isinstance(getattr(snapshot.places.get(paths[0]), "value", None), Tensor)
        return self._ask(OF_AXES, paths[0][:-1], 0, [[paths], []] if are_arrays else [[paths]])

    def _rename_keys(self, snapshot: Snapshot) -> None:
        """Rename agents in sets, and in dicts that lack some agents or are keyed by pairs."""
        for path, value in snapshot.values():
            if not isinstance(value, set | dict) or path[:1] != (OWN,) or not self._is_state(path):
                continue
            names = self.group.names
            is_by_agent = path in self.containers or (
                isinstance(value, dict) and names and set(names) <= set(value)
            )
            keys = [] if is_by_agent else [self._renamed(key) for key in value]
            if keys and keys != list(value):
                snapshot.refill(
                    path, keys if isinstance(value, set) else dict(zip(keys, value.values()))
                )
            elif keys and all(
                isinstance(x, Integral) and 0 <= int(x) <= self.group.count for x in keys
            ):
                self.guess.caveats.append(f"{name_in(path)} may hold the numbers of some agents")

    def _renamed(self, key: Any) -> Any:
        if type(key) is tuple:
            return tuple(map(self._renamed, key))
        if isinstance(key, str) and key in (names := self.group.names):
            return names[int(self.order.argsort()[names.index(key)])]
        return key

    def _is_roster(self, holder: Any) -> bool:
        """Whether it lists the agents' names in the order of their numbers."""
        if not (self.group.names and isinstance(holder, list | tuple)):
            return False
        listed = [x for x in holder if isinstance(x, str) and x in self.group.names]
        return listed == list(self.group.names)

    def _keep_constants(self, snapshot: Snapshot, moves: dict[Path, Path]) -> None:
        origins = {new: old for old, new in moves.items()}
        for path, value in snapshot.values():
            if (place := snapshot.places.get(moves.get(path, path))) is None:
                continue
            if isinstance(place.value, Link) and place.value.target in origins:
                if self.survey.pattern(path) not in self.survey.relinked:
                    snapshot.put(path, snapshot.object_at(origins[place.value.target]))
                elif isinstance(place.holder, list | deque):
                    self.guess.caveats.append(f"{name_in(path)} lists the agents in its own order")
            elif path not in moves or isinstance(value, Link):
                continue
            elif isinstance(value, PLAIN) and isinstance(place.value, PLAIN):
                if self._stays(path, value, place.value):
                    snapshot.put(path, place.value)
            elif (
                is_instance(value)
                and is_instance(place.value)
                and type(value) is not type(place.value)
            ):
                self.guess.caveats.append(f"the objects in {name_in(path)} are of several classes")
        constants = {
            path: place.value.detach().clone()
            for path, value in snapshot.values()
            if isinstance(value, Tensor) and (place := snapshot.places.get(moves.get(path, ())))
            if isinstance(place.value, Tensor) and self._stays(path, value, place.value)
        }
        for path, constant in constants.items():
            with suppress(RuntimeError):  # an array cannot take another shape
                snapshot.overwrite(path, constant)

    def _stays(self, path: Path, own: Any, other: Any) -> bool:
        return not (self._is_state(path) or equal(own, other) or self._moves_along(path))

    # Values

    def _plain(self, snapshot: Snapshot, path: Path, value: Any, moves: bool) -> Any:
        holder, count = snapshot.places[path].holder, self.group.count
        if isinstance(value, str | Enum):
            return value if self._is_roster(holder) else self._renamed(value)
        high = self.survey.ranges.get(self.survey.pattern(path), (0, 0))[1]
        if high > count and high.bit_length() == count and value and not moves:
            self.guess.caveats.append(f"{name_in(path)} may hold a bit for each agent")
        if (
            isinstance(value, Integral)
            and abs(int(value)) <= count
            and (changes := readings(self.survey, self.order, path, torch.tensor(value)))
        ):
            change = self._ask(OF_NUMBERS, path, None, [None, *changes])
            return type(value)(change(torch.tensor(value)).item()) if change else value  # type: ignore[call-arg]
        is_blank = isinstance(holder, list) and all(
            equal(x, value) for x in holder if isinstance(x, PLAIN)
        )
        if value and not (moves or is_blank):
            self._note_if_shared(path)
        return value

    def _tensor(self, path: Path, old: Tensor, moves: bool) -> Tensor | None:
        """The tensor's value after renumbering. None if it stays the same."""
        is_state, new = self._is_state(path), old
        if not old.numel() or (moves and not is_state):
            return None
        # Agent numbers may be stored in an order of their own, as in a queue.
        changes = readings(self.survey, self.order, path, old) if is_state else []
        ways = [(None, True), *product(changes, (True, False) if old.ndim else (True,))]
        change, is_by_agent = self._ask(OF_NUMBERS, path, None, ways)
        resized = self.survey.resized(path, old.shape)
        start = len(self.survey.batch) if self.survey.is_batched(old) else 0
        is_likely = not (moves or self.guess.has_members or self.survey.is_entry(path))
        for axis, size in list(enumerate(old.shape))[start:] if is_by_agent else ():
            other = resized[axis] if resized else None
            options = self.group.placements(size, other, axis == start and is_likely)
            is_plain = size in (self.group.count, self.group.total)
            if all(x is None for x in options) and not self.group.grows_unevenly(size, other):
                continue
            if equal(old, old.roll(1, axis)) or not (is_state or is_plain):
                continue
            if self.group.grows_unevenly(size, other) and path[0] == OWN:
                self.guess.caveats.append(f"in {name_in(path)}, agents are mixed with other data")
            if is_state or self._moves_along(path):
                # Outside the author's state, an axis that grows with the agents is theirs.
                options = options[:1] if is_plain and path[0] != OWN else options
                positions = self._ask(OF_AXES if is_plain else OF_MERGED_AXES, path, axis, options)
                if positions is not None:
                    self.axes.setdefault(path, []).append((axis, positions))
                    new = new.index_select(
                        axis, sources(positions, size, self.order).to(old.device)
                    )
        if change:
            return change(new)
        if is_state and new is old and not (moves or changes) and not _is_blank(old):
            self._note_if_shared(path)
        return None if new is old else new

    def _note_if_shared(self, path: Path) -> None:
        """Add a caveat: with no resizing and no agent objects, this may be one agent's state."""
        if not (self.group.is_resized or self.guess.has_members) and path[0] == OWN:
            self.guess.caveats.append(
                f"{name_in(path)} cannot be matched to agents; pass their number in sizes="
            )


def renumber(snapshot: Snapshot, changes: Sequence[Renumbering]) -> None:
    """Apply the changes. With several groups, a shortcut moves only axes, known by their sizes."""
    if len(changes) == 1:
        changes[0].apply(snapshot)
        return
    by_count, survey, tensors = {x.group.count: x for x in changes}, changes[0].survey, {}
    for path, tensor in snapshot.tensors().items():
        start = len(survey.batch) * survey.is_batched(tensor)
        for axis in range(start, tensor.ndim) if survey.pattern(path) in survey.varying else ():
            if change := by_count.get(tensor.shape[axis]):
                change.axes.setdefault(path, []).append((axis, change.order.sort().values[None]))
                tensors[path] = tensor = tensor.index_select(axis, change.order.to(tensor.device))
    for path, tensor in tensors.items():
        snapshot.overwrite(path, tensor)


def _buffers(snapshot: Snapshot, path: Path) -> tuple[Any, ...]:
    """The shapes of the arrays in plain containers here. Compiled code may rely on them."""
    if path not in snapshot.places or isinstance(held := snapshot.places[path].value, Link):
        return ()
    if isinstance(held, Tensor):
        return (held.shape,)
    names = snapshot.entries(path) if isinstance(held, dict | list | tuple) else ()
    return tuple(x for name in names for x in _buffers(snapshot, (*path, name)))


def _is_blank(tensor: Tensor) -> bool:
    """Whether the tensor holds nothing yet, like an empty board or a count of zero."""
    return bool((tensor == (tensor.flatten()[0] if tensor.numel() > 2 else 0)).all())


def _is_object_here(snapshot: Snapshot, path: Path, value: Any) -> bool:
    return is_instance(value) and path in snapshot.places and snapshot.places[path].value is value


def _texts(instance: Any) -> list[str]:
    return [x for x in getattr(instance, "__dict__", {}).values() if isinstance(x, str)]
