"""Turning what users write as bounds into small tensors of the feature's dtype."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from marlspec.layout.axes import PENDING, Axis
from marlspec.problems import refusal

_COPIES: Any = WeakIdKeyDictionary()  # type: ignore[no-untyped-call]


def limits(dtype: torch.dtype) -> tuple[float, float]:
    """The least and the greatest finite value of a dtype."""
    if dtype is torch.bool:
        return 0, 1
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return info.min, info.max


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """One that holds a return. A narrower one would stop growing, or would wrap."""
    return torch.promote_types(dtype, torch.float32 if dtype.is_floating_point else torch.int32)


def open_at_extremes(bound: Tensor | None, sign: int) -> Tensor | None:
    """A spec's bound at half the dtype's range or beyond stands for an open side."""
    if bound is None or (
        (most := limits(bound.dtype)[1]) < 2**16 and not bound.is_floating_point()
    ):
        return bound
    is_open = sign * bound.double() >= most // 2
    if is_open.all():
        return None
    return bound.masked_fill(is_open, sign * math.inf) if bound.is_floating_point() else bound


def moved(constant: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A tensor that never changes, copied to a device once: a CUDA graph cannot hold a copy."""
    dtype = dtype or constant.dtype
    if constant.device == device:
        return constant.to(dtype)
    copies = _COPIES.setdefault(constant, {})
    if (device, dtype) not in copies:
        copies[device, dtype] = constant.to(dtype).to(device)  # MPS has no float64
    return copies[device, dtype]  # type: ignore[no-any-return]


def read_bounds(low: Any, high: Any, dtype: torch.dtype) -> tuple[Tensor | None, Tensor | None]:
    """Private CPU copies of both bounds; None for a side that is open everywhere."""
    low, high = _read(low, "low", dtype), _read(high, "high", dtype)
    if low is None or high is None:
        return low, high
    try:
        lows, highs = torch.broadcast_tensors(low, high)
    except RuntimeError:
        message = f"low {list(low.shape)} and high {list(high.shape)} do not broadcast together"
        raise refusal(message, "give both the feature's shape, or use scalars") from None
    if (crossed := lows > highs).any():
        index = tuple(crossed.nonzero()[0].tolist())
        place = f" at index {list(index)}" if index else ""
        message = f"the bounds are crossed{place}: low {lows[index]:g} > high {highs[index]:g}"
        raise refusal(message, "swap low and high")
    return low, high


def _read(value: Any, side: str, dtype: torch.dtype) -> Tensor | None:
    if value is None:
        return None
    try:
        # NumPy keeps Python's floats and ints at 64 bits, and reads any stride.
        bound = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    except (TypeError, ValueError, RuntimeError):
        bound = None
    if bound is None or bound.is_complex() or not bound.numel():
        hint = "pass a number, or a list, array or tensor of numbers"
        raise refusal(f"{side} is not numeric: {reprlib.repr(value)}", hint)
    bound = bound.detach().cpu()
    if bound.isnan().any():
        raise refusal(f"{side} holds NaN", "use an infinite bound or None for an open side")
    open_end = -math.inf if side == "low" else math.inf
    if dtype.is_floating_point:
        bound = bound.to(dtype, copy=True)
    if (bound == -open_end).any():
        raise refusal(f"{side} is {-open_end}, so no value fits", "swap low and high")
    is_open = bound == open_end
    if is_open.all():
        return None
    if dtype.is_floating_point:
        return bound
    least, most = limits(dtype)
    closed = bound.masked_fill(is_open, 0)
    if closed.is_floating_point() and (closed != closed.round()).any():
        raise refusal(f"{side} of an Integer is not whole", "round it, or use ms.Real")
    if closed.min().item() < least or closed.max().item() > most:
        raise refusal(f"{side} does not fit in {dtype}", "use a wider dtype")
    return closed.to(dtype).masked_fill(is_open, least if side == "low" else most)


def check_broadcast(bound: Tensor | None, side: str, axes: Sequence[Axis]) -> None:
    """Refuse a bound that does not line up with `axes`, counting from the last."""
    if bound is None:
        return
    fits = bound.ndim <= len(axes) and all(
        size == 1 or axis.size in (size, PENDING)
        for size, axis in zip(reversed(bound.shape), reversed(axes))
    )
    if not fits:
        raise refusal(
            f"{side} has shape {list(bound.shape)}, which does not broadcast to "
            f"[{', '.join(map(str, axes))}]",
            "bounds line up with the last axes; a bound per agent has the agent axis first "
            "and then every feature axis, as in [agents, 1]",
        )
