"""When two tensors count as the same."""

from __future__ import annotations

import torch
from torch import Tensor

# Relative differences that are forgiven. Near zero, a tenth as much is forgiven outright.
EXACT = 0.0  # the last few bits alone
ROUNDING = 1e-5  # of the same sums, which a kernel may split in another way
REORDERING = 1e-3  # of sums in another order or in fused kernels, over several operations


def unequal(a: Tensor, b: Tensor, slack: float = ROUNDING) -> Tensor:
    """Where two tensors differ by more than the slack. NaN equals NaN."""
    if not (a.is_floating_point() and a.dtype == b.dtype):
        return a != b
    last_bits = 4 * torch.finfo(a.dtype).eps
    relative, absolute = max(slack, last_bits), max(slack / 10, last_bits)
    return ~torch.isclose(a, b, relative, absolute, equal_nan=True)


def same(a: Tensor, b: Tensor, slack: float = ROUNDING) -> bool:
    """Whether two tensors have one form, and differ nowhere by more than the slack."""
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        return False
    return torch.equal(a, b) or not unequal(a, b, slack).any()
