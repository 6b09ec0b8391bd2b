"""Which parts of an env's snapshot are state, which are constants, and which grow with agents."""

from __future__ import annotations

from collections.abc import Collection
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from marlspec._objects import Path
from marlspec.harness.plays.player import Player
from marlspec.harness.snapshot import Link
from marlspec.layout.validation.tolerance import equal

Copy = dict[Path, Any]


class Survey:
    """Compares snapshots over play. A pattern is a path with indices and agent names left out.

    Attributes:
        starts: Copies of the snapshot after each reset.
        varying: The patterns of what differs between envs, starts or steps, and of its holders.
        unsteady: The patterns of containers whose length differs between starts.
        relinked: The patterns of links that do not always lead to the same place.
        ranges: The least and greatest value under each pattern of integers.
        shapes: Under each pattern, the shapes of tensors and lists at other agent counts.
    """

    def __init__(self, batch: torch.Size, names: Collection[str]) -> None:
        self.batch, self.names = batch, names
        self.starts: list[Copy] = []
        self.varying: set[Path] = set()
        self.unsteady: set[Path] = set()
        self.relinked: set[Path] = set()
        self.ranges: dict[Path, tuple[int, int]] = {}
        self.shapes: dict[Path, set[torch.Size]] = {}
        self._resized_patterns: set[Path] = set()
        self._patterns: dict[Path, Path] = {(): ()}

    def pattern(self, path: Path) -> Path:
        if path not in self._patterns:
            name = path[-1][-1] if type(path[-1]) is tuple and path[-1] else path[-1]  # of a key
            is_kept = isinstance(name, str) and name not in self.names
            self._patterns[path] = (*self.pattern(path[:-1]), path[-1] if is_kept else ...)
        return self._patterns[path]

    def note(self, player: Player, is_start: bool) -> None:
        copy = player.snapshot(whole=True).copied()
        first = self.starts[0] if self.starts else copy
        if is_start:
            self.starts.append(copy)
        for path, value in copy.items():
            pattern = self.pattern(path)
            if pattern not in self.varying and self._varies(value, first.get(path, ...)):
                self.varying.update(pattern[:depth] for depth in range(len(pattern) + 1))
            if is_start and isinstance(value, torch.Size) and value != first.get(path, value):
                self.unsteady.add(pattern)
            if isinstance(value, Link) and not equal(value, first.get(path)):
                self.relinked.add(pattern)
            if bounds := _bounds(value):
                low, high = self.ranges.get(pattern, bounds)
                self.ranges[pattern] = min(low, bounds[0]), max(high, bounds[1])

    def note_resized(self, player: Player) -> None:
        names = [name for group in player.specs.group_map.values() for name in group]
        other = Survey(self.batch, names)
        for path, value in player.snapshot(whole=True).copied().items():
            self._resized_patterns.add(other.pattern(path))
            if (shape := shape_of(value)) is not None:
                self.shapes.setdefault(other.pattern(path), set()).add(shape)

    def resized(self, path: Path, shape: torch.Size) -> torch.Size | None:
        """The shape at this path with another number of agents, if that is known."""
        shapes = {x for x in self.shapes.get(self.pattern(path), ()) if len(x) == len(shape)}
        return shape if shape in shapes else shapes.pop() if len(shapes) == 1 else None

    def is_extra(self, path: Path) -> bool:
        """Whether it is an attribute that the env has only with this number of agents."""
        pattern, others = self.pattern(path), self._resized_patterns
        is_named = pattern[-1] is not ... and path in self.starts[0]
        return is_named and pattern[:-1] in others and pattern not in others

    def is_entry(self, path: Path) -> bool:
        """Whether it lies within one of a container's many entries."""
        return ... in self.pattern(path)

    def is_batched(self, tensor: Tensor) -> bool:
        return bool(self.batch) and tensor.shape[: len(self.batch)] == self.batch

    def _varies(self, value: Any, first: Any) -> bool:
        if isinstance(value, Tensor) and self.is_batched(value):
            return not (equal(value, first) and equal(value, value.roll(1, 0)))
        return not equal(value, first)


def shape_of(copied: Any) -> torch.Size | None:
    if isinstance(copied, Tensor):
        return copied.shape
    return copied if isinstance(copied, torch.Size) else None


def _bounds(value: Any) -> tuple[int, int] | None:
    if isinstance(value, Tensor) and value.numel() and not value.is_floating_point():
        return None if value.is_complex() else (int(value.long().min()), int(value.long().max()))
    return (int(value), int(value)) if isinstance(value, Integral) else None
