"""A label for each element of each tensor: an integer, whose bits say where its value came from.

Zero is a constant. A value that was computed from several others has all their bits.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Labels = NDArray[np.int64]
MAX_ENVS = 24  # each has a bit; in a larger batch, envs share bits
ENV_BITS = (1 << MAX_ENVS) - 1
VARIES = 1 << MAX_ENVS  # it is no constant, though it may be no env's: a random draw, say
UNSURE = VARIES << 1  # the value may depend on fewer envs than its label names
# Envs may rightly swap the rows of a random draw, so only a value that pools all rows is a leak.
# These bits stand for a draw's first, middle and last row.
DRAW_BITS = (UNSURE << 1, UNSURE << 2, UNSURE << 3)
WHOLE_DRAW = sum(DRAW_BITS)
EXTREME = UNSURE << 4  # it was computed from the largest or smallest value of several envs
FIRST_LINE = EXTREME << 1  # each higher bit stands for a line at which a value left its env
MAX_LINES = 63 - FIRST_LINE.bit_length()
_BYTES = np.dtype(np.int64).itemsize


def is_mixed(labels: Any) -> Any:
    """Where a label has the bits of two envs or more."""
    envs = labels & ENV_BITS
    return envs & (envs - 1) != 0


def across(labels: Labels, axes: Iterable[int] | None = None) -> Labels:
    """The labels joined along these axes, or along all. Each stays as an axis of size 1."""
    chosen = None if axes is None or not labels.ndim else tuple(axes)
    return np.asarray(np.bitwise_or.reduce(labels, chosen, keepdims=True))


def values_of(tensor: Tensor) -> Any:
    """A copy, since torch can no longer resize memory that it has shared with NumPy."""
    return tensor.clone().numpy(force=True)


class LabelStore:
    """Keeps the labels by memory, so that a view has those of its base.

    Attributes:
        batch: The env axes.
    """

    def __init__(self, batch: torch.Size) -> None:
        self.batch = tuple(batch)
        self._own = (1 << np.arange(batch.numel()) % MAX_ENVS).reshape(self.batch)
        self._stored = WeakKeyDictionary[Any, tuple[int, Labels]]()  # with an element's bytes

    def has(self, tensor: Tensor) -> bool:
        return tensor.layout is torch.strided and tensor.untyped_storage() in self._stored

    def of(self, value: Any) -> Labels:
        """The labels of a tensor or a number, to read."""
        if isinstance(value, Tensor) and self.has(value):
            return self.writable(value)
        return np.zeros(getattr(value, "shape", ()), np.int64)

    def writable(self, tensor: Tensor) -> Labels:
        if not tensor.numel():
            return np.zeros(tensor.shape, np.int64)
        storage, size = tensor.untyped_storage(), tensor.element_size()
        count = storage.nbytes() // size
        if storage not in self._stored:
            self._stored[storage] = size, np.zeros(count, np.int64)
        old_size, flat = self._stored[storage]
        if (old_size, len(flat)) != (size, count):  # it is read as another dtype, or was resized
            by_byte = np.pad(flat.repeat(old_size), (0, count * size))[: count * size]
            self._stored[storage] = size, (flat := across(by_byte.reshape(-1, size), [1]).ravel())
        start, strides = _BYTES * int(tensor.storage_offset()), tensor.stride()
        return np.ndarray(tensor.shape, np.int64, flat, start, [_BYTES * n for n in strides])

    def is_batched(self, value: Tensor | Labels) -> bool:
        return value.shape[: len(self.batch)] == self.batch

    def own(self, ndim: int) -> Labels:
        """Each env's bit, shaped to broadcast against a batched tensor with so many axes."""
        return self._own.reshape(*self.batch, *(1,) * (ndim - len(self.batch)))

    def foreign(self, labels: Labels) -> Labels:
        """For a batched tensor's labels, the bits of other envs than each row's own."""
        return labels & (ENV_BITS & ~self.own(labels.ndim))

    def label_rows(self, tensor: Tensor) -> None:
        """Give each element that belongs to no env yet the bit of its row."""
        if self.is_batched(tensor) and all(tensor.stride()[: len(self.batch)]):
            labels = self.writable(tensor)
            labels |= np.where(labels & ENV_BITS, 0, self.own(labels.ndim))

    def label_state(self, tensor: Tensor) -> None:
        """Label a tensor that changes in play, along any axis that is as long as the batch."""
        self.writable(tensor)[...] |= VARIES
        if self.batch[0] in tensor.shape:
            self.label_rows(tensor.movedim(tensor.shape.index(self.batch[0]), 0))

    def label_draw(self, tensor: Tensor) -> None:
        axes = [i for i, size in enumerate(tensor.shape) if size and self.may_span_envs(size)]
        for axis in axes[:1]:
            rows = np.moveaxis(self.writable(tensor), axis, 0)
            for row, bit in zip((0, len(rows) // 2, -1), DRAW_BITS):
                rows[row] |= bit

    def may_span_envs(self, size: int) -> bool:
        """Whether an axis of this size may be an env axis, alone or merged with another."""
        return any(n > 1 and size % n == 0 for n in self.batch)
