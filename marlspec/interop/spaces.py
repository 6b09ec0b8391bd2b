"""Between leaves or features and Gymnasium's spaces."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from marlspec._extras import require
from marlspec.layout.axes import UNBOUNDED
from marlspec.layout.bounds import limits
from marlspec.layout.features import Choice, Flag, Integer, Real
from marlspec.layout.leaves import Leaf
from marlspec.problems import Key, refusal

spaces: Any = require("gymnasium.spaces", "pettingzoo")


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
        raise refusal("a Gymnasium space has a fixed shape", hint, leaf.key, "bad_argument")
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
        torch.as_tensor(end if bound is None else bound, dtype=dtype).expand(leaf.shape)
        for bound, end in zip((leaf.low, leaf.high), ends)
    )
    least, most = (b.reshape(-1, *own)[agent].numpy().copy() for b in (low, high))
    return spaces.Box(least, most, own, least.dtype.type)


def features_of(space: Any, key: Key, masked: bool = False) -> Any:
    """A feature, or a dict of them."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        return {str(name): features_of(part, (*key, str(name))) for name, part in parts}
    if isinstance(space, spaces.Discrete):
        start, n = int(space.start), int(space.n)
        return Integer((), start, start + n - 1) if start else Choice(n, masked=masked)
    if isinstance(space, spaces.MultiDiscrete):
        rows = space.nvec.reshape(-1, space.shape[-1])
        if np.any(space.start) or (rows != rows[0]).any():
            return Integer(space.shape, space.start, space.start + space.nvec - 1)
        return Choice(rows[0], space.shape, masked=masked)
    if isinstance(space, spaces.MultiBinary) or space.dtype == np.bool_:
        return Flag(space.shape)
    if not isinstance(space, spaces.Box):
        hint = "use Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple"
        raise refusal(f"a layout cannot hold a {type(space).__name__}", hint, key, "bad_argument")
    low, high = (b.flat[0] if (b == b.flat[0]).all() else b for b in (space.low, space.high))
    dtype = torch.from_numpy(np.empty(0, space.dtype)).dtype
    return (Real if dtype.is_floating_point else Integer)(space.shape, low, high, dtype)
