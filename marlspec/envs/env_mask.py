"""Replacing the rows of some envs and leaving the others bit for bit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import NonTensorStack
from torch import Tensor

from marlspec.problems import Key

INDEX_FROM = 4096  # elements; `where` is slow on the CPU once a mask has to broadcast this far


def grow(value: Tensor, shape: Sequence[int]) -> Tensor:
    """`value` padded with zeros at the end of each axis, to at least `shape`."""
    padding = [n for have, want in zip(value.shape, shape) for n in (max(want - have, 0), 0)]
    return torch.constant_pad_nd(value, padding[::-1]) if any(padding) else value


def _pick_objects(envs: Tensor, new: Any, old: Any) -> Any:
    if not envs.ndim:
        return new if envs else old
    return NonTensorStack(*map(_pick_objects, envs, new.unbind(0), old.unbind(0)))


class EnvMask:
    """The envs that a `[env, 1]` mask chooses. Results are always new tensors.

    Without `eager`, no method takes a size from the mask's values, so they can be traced.
    """

    def __init__(self, mask: Tensor, eager: bool = True) -> None:
        self.mask = mask
        self._views = {mask.ndim: mask}
        self._may_index = eager and mask.ndim == 2 and mask.is_cpu
        self._index: Tensor | None = None

    @property
    def envs(self) -> Tensor:
        return self.mask.squeeze(-1)

    def _view(self, ndim: int) -> Tensor:
        if ndim not in self._views:
            lead = self.mask.shape[:-1]
            self._views[ndim] = self.mask.view((*lead, *(1,) * (ndim - len(lead))))
        return self._views[ndim]

    def _indices(self) -> Tensor:
        if self._index is None:
            self._index = self.envs.nonzero().squeeze(-1)
        return self._index

    def pick(self, new: Tensor, old: Tensor) -> Tensor:
        """`new` in the chosen envs, `old` elsewhere. Unbounded axes take the greater length."""
        if not isinstance(new, Tensor):
            return _pick_objects(self.envs, new, old)
        if new.shape != old.shape:
            new, old = grow(new, old.shape), grow(old, new.shape)
        if self._may_index and old.numel() >= INDEX_FROM:
            index = self._indices()
            return old.index_copy(0, index, new.index_select(0, index))
        return torch.where(self._view(old.ndim), new, old)

    def clear(self, old: Tensor) -> Tensor:
        """Zeros in the chosen envs."""
        if self._may_index and old.numel() >= INDEX_FROM:
            return old.index_fill(0, self._indices(), 0)
        return old.masked_fill(self._view(old.ndim), 0)

    def clear_others(self, value: Tensor) -> Tensor:
        """Zeros in the envs that were not chosen."""
        return value.masked_fill(~self._view(value.ndim), 0)

    def merge(self, new: Mapping[Key, Tensor], old: Mapping[Key, Tensor]) -> dict[Key, Tensor]:
        return {key: self.pick(value, old[key]) for key, value in new.items()}
