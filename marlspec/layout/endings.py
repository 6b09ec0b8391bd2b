"""Where a layout keeps its flags, and which envs they say have ended."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from marlspec.layout.axes import Axis, env_axes
from marlspec.layout.leaves import FLAGS, Leaf
from marlspec.problems import Key

DONE, TERMINATED, TRUNCATED = ((name,) for name in FLAGS)


@dataclass(frozen=True)
class Level:
    """The flags in one Composite, by name. `alive` is the key of their group's, if it is mortal."""

    prefix: Key
    flags: dict[str, Leaf]
    alive: Key | None = None

    @property
    def done(self) -> Leaf:
        """TorchRL ends an episode on a flag of any name, where there is no `done`."""
        return self.flags.get("done") or next(iter(self.flags.values()))

    @property
    def reset_key(self) -> Key:
        return (*self.prefix, "_reset")


class Endings:
    """As in TorchRL, an episode ends when any of the outermost flags is set.

    If those are the flags of mortal agents, it ends when all are: a death ends no episode.

    Attributes:
        levels: Every Composite that has flags, the outermost first.
        outermost: Those that lie in no other.
        is_usual: Whether that is only the root, with `done` as `[env, 1]` booleans.
        needs_all: Whether every outermost flag must be set for an episode to end.
    """

    def __init__(self, leaves: Iterable[Leaf]) -> None:
        leaves = list(leaves)
        alive = {leaf.group: leaf.key for leaf in leaves if leaf.kind == "alive"}
        found: dict[Key, Level] = {}
        for leaf in sorted((x for x in leaves if x.kind == "flag"), key=lambda x: len(x.key)):
            level = Level(leaf.key[:-1], {}, alive.get(leaf.group))
            found.setdefault(level.prefix, level).flags[leaf.key[-1]] = leaf
        self.levels = list(found.values())
        self.outermost = [
            x for x in self.levels if not any(x.prefix[:i] in found for i in range(len(x.prefix)))
        ]
        self.needs_all = any(level.alive for level in self.outermost)
        done = found[()].flags.get("done") if () in found else None
        form = done and (done.group, done.dtype, done.shape[done.lead :])
        self.is_usual = form == (None, torch.bool, (1,))

    def ended(self, values: Any) -> Tensor:
        """`[..., 1]` booleans, from a step's tensordict or its flat values."""
        if self.is_usual:
            return values[DONE]  # type: ignore[no-any-return]
        flags = self.side_by_side(values)
        return flags.all(-1, keepdim=True) if self.needs_all else flags.any(-1, keepdim=True)

    def side_by_side(self, values: Any) -> Tensor:
        """Every outermost `done` flag, as `[..., flag]`."""
        return torch.cat([per_env(x.done, values[x.done.key]) for x in self.outermost], -1)

    def are_in(self, values: Any) -> bool:
        return all(values.get(x.done.key, None) is not None for x in self.outermost)


def one_flag(key: Key, batch_size: Sequence[int]) -> Leaf:
    """The leaf of `[env, 1]` booleans."""
    return Leaf(key, "flag", (*env_axes(batch_size), Axis(None, 1)), torch.bool)


def joined_masks(masks: Iterable[Tensor], batch_size: Sequence[int]) -> Tensor:
    """TorchRL's "_reset" masks, each in the shape of its flags, as `[env, flag]` booleans."""
    return torch.cat([mask.bool().reshape(*batch_size, -1) for mask in masks], -1)


def per_env(leaf: Leaf, flag: Tensor) -> Tensor:
    """A flag as `[..., flag]` booleans, with all of its axes after the batch's as one."""
    own = sum(axis.role in ("agent", "feature") for axis in leaf.axes)
    return flag.bool().reshape(*flag.shape[: flag.ndim - own], -1)
