"""Giving a group's agents other numbers, in a running env and in its actions.

Objects, entries and slices that hold state move to their agent's new seat. What never varies,
such as a name or a size, belongs to the seat and stays there.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from marlspec._objects import Path
from marlspec.checks.agents.sample import is_per_agent
from marlspec.checks.agents.seats import Group, Guess, Question, Seats, renumbered, sources
from marlspec.checks.agents.survey import INPUT, OWN, Survey
from marlspec.checks.plays.holdings import PLAIN, Holdings, Link, are_equal, is_instance
from marlspec.checks.plays.state import name_in
from marlspec.layout.leaves import Leaf

# The ranks of questions. The last asks whether a rule moves with its agent, which no search does.
OF_DRAWS, OF_ACTIONS, OF_NUMBERS, OF_AXES, OF_MERGED_AXES, OF_RULES = range(6)
MAX_PLANES = 8  # of a grid with a plane for each kind of thing, one of which may number the agents


@dataclass
class Renumbering:
    """The agent that was number `order[i]` becomes number `i`.

    Attributes:
        containers: For each that has an entry for every agent, the paths of those entries.
        axes: For each tensor that has the agents on an axis, the first such and its seats.
    """

    group: Group
    order: Tensor
    guess: Guess
    survey: Survey
    containers: dict[Path, list[list[Path]]] = field(default_factory=dict)
    axes: dict[Path, tuple[int, Seats]] = field(default_factory=dict)
    has_members: bool = False

    def members(self, holdings: Holdings) -> Iterator[tuple[int, object]]:
        """The objects that stand for agents, each with its seat."""
        for paths in (paths for blocks in self.containers.values() for paths in blocks):
            held = (holdings.places[path].value for path in paths if path in holdings.places)
            yield from ((seat, value) for seat, value in enumerate(held) if is_instance(value))

    def apply(self, holdings: Holdings) -> None:
        moves = self._moves(holdings)
        self.has_members = any(self.members(holdings))
        tensors = {}  # all are read before any is written, since some are views of others
        for path, value in holdings.values():
            if isinstance(value, Tensor):
                tensors[path] = self._tensor(path, value.detach(), path in moves)
            elif isinstance(value, PLAIN) and self._is_state(path):
                new = self._plain(holdings, path, value, path in moves)
                if not are_equal(new, value):
                    holdings.put(path, new)
        for path, new in tensors.items():
            if new is not None:
                holdings.overwrite(path, new)
        self._keep_rules(holdings, moves)
        for path, blocks in reversed(self.containers.items()):
            entries = holdings.entries(path)
            for paths in blocks:
                for seat, agent in zip(paths, self.order.tolist()):
                    holdings.put(seat, entries[paths[agent][-1]])

    def action(self, leaf: Leaf, value: Tensor, resized: Leaf) -> Tensor:
        group, order = self.group, self.order
        if leaf.group == group.name and is_per_agent(leaf):
            value = value.index_select(leaf.lead - 1, order)
        for axis in range(leaf.lead, value.ndim - leaf.one_hot):
            size, other = value.shape[axis], resized.shape[axis]
            question = Question(OF_ACTIONS, (group.name, leaf.key, axis))
            seats = self.guess.choose(question, group.seatings(size, other, False))
            if seats is not None:
                value = value.index_select(axis, sources(seats, size, order))
            if group.is_odd(size, other):
                self.guess.doubts.append("an action grows with the agents in an unknown way")
        question = Question(OF_ACTIONS, (group.name, leaf.key))
        if (first := self.guess.choose(question, self._first_options(leaf, resized))) is None:
            return value
        if not leaf.one_hot:
            return renumbered(value, order, first)
        return value[..., renumbered(torch.arange(value.shape[-1]), order, first).argsort()]

    def by_size(self, tensor: Tensor, most: int | None = None) -> Tensor:
        """A tensor of which nothing is known, reordered along up to so many axes of the count."""
        count, batch = self.group.count, self.survey.batch
        if batch and tensor.shape[:1] == (batch.numel() * count,):
            return self.by_size(tensor.unflatten(0, (*batch, count)), most).reshape(tensor.shape)
        start = len(batch) if self.survey.is_batched(tensor) else 0
        for axis in [i for i in range(start, tensor.ndim) if tensor.shape[i] == count][:most]:
            tensor = tensor.index_select(axis, self.order.to(tensor.device))
        return tensor

    def _first_options(self, leaf: Leaf, resized: Leaf) -> list[int | None]:
        """Which option of a choice may stand for the first agent."""
        count, grows = self.group.count, leaf.n != resized.n
        if grows and (not isinstance(leaf.n, int) or leaf.n == count - 1):
            self.guess.doubts.append("an action names the other agents in an unknown way")
        if not isinstance(leaf.n, int) or leaf.n < count:
            return [None]
        firsts = dict.fromkeys((0, leaf.n - count))
        if self.group.is_resized:
            return [*firsts, None] if grows else [None]
        return [None, *firsts]

    def _is_state(self, path: Path) -> bool:
        return self.survey.pattern(path) in self.survey.moving

    def _ask(self, rank: int, path: Path, aspect: object, options: list[Any]) -> Any:
        subject = (self.group.name, self.survey.pattern(path), aspect)
        return self.guess.choose(Question(rank, subject), options)

    def _moves_along(self, path: Path) -> bool:
        """Of a rule that differs between the seats."""
        return self.guess.choose(Question(OF_RULES, name_in(path)), [False, True])

    # Containers

    def _moves(self, holdings: Holdings) -> dict[Path, Path]:
        """The new path of everything that moves with an agent."""
        moves: dict[Path, Path] = {}
        entries: dict[Path, Any] = {}  # the new last part of each path that is a seat
        numbers = self.order.argsort().tolist()
        for path, value in holdings.values():
            if path in entries or (path and path[:-1] in moves):
                moves[path] = (*moves.get(path[:-1], path[:-1]), entries.get(path, path[-1]))
            if isinstance(value, (*PLAIN, Tensor, Link)) or not self._is_state(path):
                continue
            if blocks := self._entries(holdings, path, value, path in moves):
                self.containers[path] = blocks
                for paths in blocks:
                    entries |= {old: paths[new][-1] for old, new in zip(paths, numbers)}
        return moves

    def _entries(self, holdings: Holdings, path: Path, value: Any, moves: bool) -> list[list[Path]]:
        """The paths of a container's entries, as `[block][agent]`, if they are the agents'."""
        items, names, count = holdings.entries(path), self.group.names, self.group.count
        if len(items) < count:
            return []
        if names and all(name in items for name in names):
            return [[(*path, name) for name in names]]
        # An alias of an agent's object is a link, and follows its home.
        homes = {key: x for key, x in items.items() if _is_home(holdings, (*path, key), x)}
        named = {name: key for key, x in homes.items() for name in _texts(x) if name in names}
        if names and len(set(named.values())) == len(named) == count:
            return [[(*path, named[name]) for name in names]]
        is_indexed = isinstance(value, dict) and all(isinstance(key, Integral) for key in items)
        if not (isinstance(value, list | tuple | deque) or is_indexed) or self._is_roster(value):
            return []
        held = (holdings.places.get((*path, key)) for key in items)
        if all(x is None or isinstance(x.value, Link) for x in held):
            return []
        if path[0] != OWN and not self.group.is_resized:
            return []
        resized = self.survey.resized(path, torch.Size([len(items)]))
        if self.survey.pattern(path) in self.survey.unsteady:
            return []
        is_likely = path[0] == OWN and not (moves or self.survey.is_entry(path))
        options = self.group.seatings(len(items), resized[0] if resized else None, is_likely)
        if homes and options[-1] is not None:  # they may be landmarks, as many as the agents
            options.append(None)
        rank = OF_AXES if len(items) in (count, self.group.total) else OF_MERGED_AXES
        if (seats := self._ask(rank, path, 0, options)) is None:
            return []
        keys = sorted(items)
        return [[(*path, keys[position]) for position in block] for block in seats.tolist()]

    def _is_roster(self, holder: Any) -> bool:
        """Whether it lists the agents' names in the order of their seats."""
        if not (self.group.names and isinstance(holder, list | tuple)):
            return False
        listed = [x for x in holder if isinstance(x, str) and x in self.group.names]
        return listed == list(self.group.names)

    def _keep_rules(self, holdings: Holdings, moves: dict[Path, Path]) -> None:
        origins = {new: old for old, new in moves.items()}
        for path, value in holdings.values():
            if (seat := holdings.places.get(moves.get(path, path))) is None:
                continue
            if isinstance(seat.value, Link) and seat.value.home in origins:
                if self.survey.pattern(path) not in self.survey.relinked:
                    holdings.put(path, holdings.object_at(origins[seat.value.home]))
                elif isinstance(seat.holder, list | deque):
                    self.guess.doubts.append(f"{name_in(path)} lists the agents in its own order")
            elif path not in moves or isinstance(value, Link):
                continue
            elif isinstance(value, PLAIN) and isinstance(seat.value, PLAIN):
                if self._stays(path, value, seat.value):
                    holdings.put(path, seat.value)
            elif (
                is_instance(value)
                and is_instance(seat.value)
                and type(value) is not type(seat.value)
            ):
                self.guess.doubts.append(f"the objects in {name_in(path)} are of several classes")
        rules = {
            path: seat.value.detach().clone()
            for path, value in holdings.values()
            if isinstance(value, Tensor) and (seat := holdings.places.get(moves.get(path, ())))
            if isinstance(seat.value, Tensor) and self._stays(path, value, seat.value)
        }
        for path, rule in rules.items():
            with suppress(RuntimeError):  # an array cannot take another shape
                holdings.overwrite(path, rule)

    def _stays(self, path: Path, own: Any, seats: Any) -> bool:
        return not (self._is_state(path) or are_equal(own, seats) or self._moves_along(path))

    # Values

    def _plain(self, holdings: Holdings, path: Path, value: Any, moves: bool) -> Any:
        names = self.group.names
        if isinstance(value, str) and value in names:
            if self._is_roster(holdings.places[path].holder):
                return value
            return names[int(self.order.argsort()[names.index(value)])]
        is_small = isinstance(value, Integral) and abs(int(value)) <= self.group.count
        if is_small and (changes := self._changes(path, torch.tensor(value))):
            change = self._ask(OF_NUMBERS, path, None, [None, *changes])
            return type(value)(change(torch.tensor(value)).item()) if change else value  # type: ignore[call-arg]
        holder = holdings.places[path].holder
        is_blank = isinstance(holder, list) and all(
            are_equal(x, value) for x in holder if isinstance(x, PLAIN)
        )
        if value and not (moves or is_blank or isinstance(value, str)):
            self._doubt_shared(path)
        return value

    def _tensor(self, path: Path, old: Tensor, moves: bool) -> Tensor | None:
        """Its new value; None if that is the same."""
        is_state, new = self._is_state(path), old
        if not old.numel() or (moves and not is_state):
            return None
        resized = self.survey.resized(path, old.shape)
        start = len(self.survey.batch) if self.survey.is_batched(old) else 0
        is_likely = not (moves or self.has_members or self.survey.is_entry(path))
        for axis, size in list(enumerate(old.shape))[start:]:
            other = resized[axis] if resized else None
            options = self.group.seatings(size, other, axis == start and is_likely)
            is_plain = size in (self.group.count, self.group.total)
            if all(x is None for x in options) and not self.group.is_odd(size, other):
                continue
            if are_equal(old, old.roll(1, axis)) or not (is_state or is_plain):
                continue
            if self.group.is_odd(size, other) and path[0] == OWN:
                self.guess.doubts.append(f"in {name_in(path)}, the agents lie among other things")
            if is_state or self._moves_along(path):
                seats = self._ask(OF_AXES if is_plain else OF_MERGED_AXES, path, axis, options)
                if seats is not None:
                    self.axes.setdefault(path, (axis, seats))
                    new = new.index_select(axis, sources(seats, size, self.order).to(old.device))
        if is_state and (changes := self._changes(path, new)):
            if change := self._ask(OF_NUMBERS, path, None, [None, *changes]):
                new = change(new)
        elif is_state and new is old and not moves and not _is_blank(old):
            self._doubt_shared(path)
        return None if new is old else new

    def _changes(self, path: Path, value: Tensor) -> list[Callable[[Tensor], Tensor]]:
        """The ways in which integers may stand for the agents, if any would alter these."""
        count, order = self.group.count, self.order
        low, high = self.survey.ranges.get(self.survey.pattern(path), (0, 0))
        changes: list[Callable[[Tensor], Tensor]] = []
        if path[0] not in (OWN, INPUT) or value.is_floating_point() or low < -1 or high < 1:
            return []
        if (low, high) == (0, 1):  # flags, unless it is whose turn it is, of two
            is_single = count == 2 and value.numel() <= self.survey.batch.numel()
            changes += [lambda turn: (turn == 0).to(turn.dtype)] * is_single
        elif high < count - 1 and self.survey.batch:  # a batch would have shown the last agent
            return []
        elif high <= count:
            changes += [torch.neg] * (count == 2 and (low, high) == (-1, 1))
            changes += [
                partial(renumbered, order=order, first=x) for x in (0, 1) if high < count + x
            ]
        elif value.ndim > 2 and len(value) <= MAX_PLANES and not self.survey.is_batched(value):
            planes = [i for i, plane in enumerate(value) if plane.max() == count]
            changes += [partial(_in_plane, order=order, plane=i) for i in planes]
        return changes if any(not torch.equal(x(value), value) for x in changes) else []

    def _doubt_shared(self, path: Path) -> None:
        """With a fixed number of agents and no objects, what seems shared may be one seat's."""
        if not (self.group.is_resized or self.has_members) and path[0] == OWN:
            self.guess.doubts.append(
                f"{name_in(path)} cannot be matched to agents; pass their number in sizes="
            )


def _is_blank(tensor: Tensor) -> bool:
    """Such as an empty board, or a count of zero."""
    return bool((tensor == (tensor.flatten()[0] if tensor.numel() > 2 else 0)).all())


def _in_plane(grid: Tensor, order: Tensor, plane: int) -> Tensor:
    return grid.select_scatter(renumbered(grid[plane], order, 1), 0, plane)


def _is_home(holdings: Holdings, path: Path, value: Any) -> bool:
    return is_instance(value) and path in holdings.places and holdings.places[path].value is value


def _texts(instance: Any) -> list[str]:
    return [x for x in getattr(instance, "__dict__", {}).values() if isinstance(x, str)]
