"""Between leaves or features and Gymnasium's spaces."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from marlspec._extras import require
from marlspec.layout.axes import UNBOUNDED
from marlspec.layout.bounds import limits
from marlspec.layout.features import Choice, Feature, Flag, Integer, Real
from marlspec.layout.leaves import Leaf
from marlspec.problems import Key, bad_argument

spaces: Any = require("gymnasium.spaces", "gymnasium")

Path = tuple[Any, ...]  # into a value of nested Dict and Tuple spaces


class LegalDiscrete(spaces.Discrete):
    """Samples within the agent's current mask, since an env refuses illegal actions."""

    legal: Any = None

    def sample(self, mask: Any = None, **options: Any) -> Any:
        return super().sample(self.legal if mask is None and not options else mask, **options)


class LegalMultiDiscrete(spaces.MultiDiscrete):
    legal: Any = None

    def sample(self, mask: Any = None, **options: Any) -> Any:
        return super().sample(self.legal if mask is None and not options else mask, **options)


def space_of(leaf: Leaf, agent: int) -> Any:
    """One agent's space. A one-hot action becomes an index, and booleans become int8."""
    own = tuple(leaf.shape[leaf.lead :])
    if UNBOUNDED in own:
        hint = 'write "name<=limit"'
        raise bad_argument("a Gymnasium space has a fixed shape", hint, leaf.key)
    if leaf.n and leaf.kind != "action_mask" and (leaf.kind == "action" or not leaf.one_hot):
        if isinstance(leaf.n, tuple):
            return LegalMultiDiscrete(np.tile(leaf.n, (*own[:-1], 1)))
        slots = own[:-1] if leaf.one_hot else own
        return LegalMultiDiscrete(np.full(slots, leaf.n)) if slots else LegalDiscrete(leaf.n)
    if leaf.dtype is torch.bool:
        return spaces.Box(0, 1, own, np.int8)
    leaf = leaf.stored()
    dtype = torch.float32 if leaf.dtype is torch.bfloat16 else leaf.dtype
    ends = (
        (0, 1) if leaf.one_hot else (-np.inf, np.inf) if dtype.is_floating_point else limits(dtype)
    )
    low, high = (
        torch.as_tensor(end if bound is None else bound, dtype=dtype, device="cpu").expand(
            leaf.shape
        )
        for bound, end in zip((leaf.low, leaf.high), ends)
    )
    least, most = (b.reshape(-1, *own)[agent].numpy().copy() for b in (low, high))
    box = spaces.Box(least, most, own, least.dtype.type)
    if dtype in (torch.int32, torch.int64):  # sampling up to the dtype's limit would overflow
        box.bounded_below, box.bounded_above = least > ends[0], most < ends[1]
    return box


def by_slot(legal: Any, n: Any) -> Any:
    """A mask as Gymnasium samples with it: nested tuples, with one array for each slot."""
    if isinstance(legal, tuple):
        return legal
    if legal.ndim > 1:
        return tuple(by_slot(row, n) for row in legal)
    return tuple(np.split(legal, np.cumsum(n)[:-1])) if isinstance(n, tuple) else legal


def mask_space(leaf: Leaf) -> Any:
    """The space of what `by_slot` makes of one agent's mask."""

    def space(part: Any) -> Any:
        if isinstance(part, tuple):
            return spaces.Tuple(map(space, part))
        return spaces.Box(0, 1, part.shape, np.int8)

    return space(by_slot(np.empty(leaf.shape[leaf.lead :]), leaf.n))


def parts_of(space: Any, path: Path = ()) -> dict[Path, Any]:
    """The spaces that hold no others, by path."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return {path: space}
    children = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
    return {p: x for name, child in children for p, x in parts_of(child, (*path, name)).items()}


def assembled(space: Any, parts: Mapping[Path, Any], path: Path = ()) -> Any:
    """A value of `space`, from the values of its parts."""
    if path in parts:
        return parts[path]
    if isinstance(space, spaces.Dict):
        return {name: assembled(child, parts, (*path, name)) for name, child in space.items()}
    return tuple(assembled(child, parts, (*path, i)) for i, child in enumerate(space))


def can_be_masked(space: Any) -> bool:
    if isinstance(space, spaces.MultiDiscrete) and space.nvec.size:
        return bool((space.nvec == space.nvec.reshape(-1, space.shape[-1])[0]).all())
    return isinstance(space, spaces.Discrete)


def feature_of(space: Any, key: Key, masked: bool = False) -> Feature:
    """The feature for a space that holds no others. A masked one is numbered from 0."""
    if isinstance(space, spaces.Discrete):
        start, n = int(space.start), int(space.n)
        return (
            Integer((), start, start + n - 1) if start and not masked else Choice(n, masked=masked)
        )
    if 0 in (space.shape or ()):
        message = f"its space has the shape {space.shape}, which holds nothing"
        raise bad_argument(message, "leave it out, or give it one element", key)
    if isinstance(space, spaces.MultiDiscrete):
        if not can_be_masked(space) or (np.any(space.start) and not masked):
            return Integer(space.shape, space.start, space.start + space.nvec - 1)
        return Choice(space.nvec.reshape(-1, space.shape[-1])[0], space.shape, masked=masked)
    if isinstance(space, spaces.MultiBinary) or space.dtype == np.bool_:
        return Flag(space.shape)
    if not isinstance(space, spaces.Box):
        hint = "use Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple"
        raise bad_argument(f"a layout cannot hold a {type(space).__name__}", hint, key)
    low, high = (b.flat[0] if (b == b.flat[0]).all() else b for b in (space.low, space.high))
    if space.dtype.kind == "u" and space.dtype.itemsize > 1:  # torch can do little with these
        most = np.uint64(np.iinfo(np.int64).max)
        return Integer(space.shape, *(np.minimum(b, most).astype(np.int64) for b in (low, high)))
    dtype = torch.from_numpy(np.empty(0, space.dtype)).dtype
    return (Real if dtype.is_floating_point else Integer)(space.shape, low, high, dtype)
