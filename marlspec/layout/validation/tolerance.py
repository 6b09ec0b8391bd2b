"""When two values count as the same. Every comparison in marlspec goes through here."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

LAST_BITS = 4  # units in the last place, by which any floating-point value may have been rounded


class Tolerance(NamedTuple):
    """How far floating-point values may differ. With no `atol`, that is a tenth of `rtol`."""

    rtol: float
    atol: float | None = None

    def limits(self, dtype: torch.dtype) -> tuple[float, float]:
        """The relative and the absolute one, for values of this dtype."""
        if not dtype.is_floating_point:
            return 0, 0
        last_bits = LAST_BITS * torch.finfo(dtype).eps
        if self.atol is None:
            return max(self.rtol, last_bits), max(self.rtol / 10, last_bits)
        # Near zero, the last bits of half precision would forgive a whole small reward.
        near_zero = min(last_bits, LAST_BITS * torch.finfo(torch.float32).eps)
        return max(self.rtol, last_bits), max(self.atol, near_zero)

    def around(self, value: Tensor, dtype: torch.dtype) -> Tensor:
        """How far from `value` one of this dtype may lie. For integers, that is an integer."""
        rtol, atol = self.limits(dtype)
        return atol + rtol * value.abs().nan_to_num(0, 0)


EXACT = Tolerance(0)  # the last few bits alone
ROUNDING = Tolerance(1e-5)  # of the same sums, which a kernel may split in another way
REORDERING = Tolerance(1e-3)  # of sums in another order or in fused kernels, over several steps


def unequal(a: Tensor, b: Tensor, tolerance: Tolerance = ROUNDING) -> Tensor:
    """Where `a` differs from `b` by more than the tolerance for its dtype. NaN equals NaN."""
    if not a.is_floating_point():
        return a != b
    both = torch.promote_types(a.dtype, b.dtype)
    return ~torch.isclose(a.to(both), b.to(both), *tolerance.limits(a.dtype), equal_nan=True)


def same(a: Any, b: Any, tolerance: Tolerance = ROUNDING) -> bool:
    """Of tensors, which must have one form; of arrays and plain values; and of lists of those."""
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
            return False
        return torch.equal(a, b) or not unequal(a, b, tolerance).any()
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return False
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return np.array_equal(a, b, equal_nan=np.asarray(a).dtype.kind == "f")
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(same(x, y, tolerance) for x, y in zip(a, b))
    return bool(a == b or (a != a and b != b))


def equal(a: Any, b: Any) -> bool:
    return same(a, b, EXACT)
