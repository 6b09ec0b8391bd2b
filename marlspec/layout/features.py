"""The four kinds of feature. A feature knows only its own axes, not envs or agents."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marlspec.layout.axes import PENDING, Axis, Shape, parse_shape, whole
from marlspec.layout.bounds import check_broadcast, read_bounds
from marlspec.problems import refusal

MAX_CHOICES = 2**24
MAX_SLOTS = 4096
MAX_HISTORY = 4096
FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Feature:
    """What `Real`, `Integer`, `Flag` and `Choice` share. Immutable and comparable."""

    axes: tuple[Axis, ...]
    dtype: torch.dtype
    history: int | None = None
    low: Tensor | None = None
    high: Tensor | None = None
    n: int | tuple[int, ...] | str | None = None
    one_hot: bool = False
    masked: bool = False

    def _describe(
        self, shape: Shape, dtype: Any, allowed: Sequence[torch.dtype], history: int | None
    ) -> None:
        if not any(dtype is known for known in allowed):
            message = f"a {type(self).__name__} cannot have dtype {dtype!r}"
            raise refusal(message, f"use one of {', '.join(map(str, allowed))}")
        if history is not None:
            history = whole(history, "history", MAX_HISTORY)
        vars(self).update(axes=parse_shape(shape), dtype=dtype, history=history)

    def _bound(self, low: Any, high: Any) -> None:
        if type(low) is int and type(high) is int and low > high > 0 and len(self.axes) == 1:
            shape = f"({self.axes[0].size}, {low}, {high})"
            hint = (
                f"swap low and high; or, if these are sizes, write the shape as one tuple: {shape}"
            )
            raise refusal(f"the bounds are crossed: low {low} > high {high}", hint)
        low, high = read_bounds(low, high, self.dtype)
        for side, bound in (("low", low), ("high", high)):
            check_broadcast(bound, side, (Axis("agent", PENDING), *self.axes))
        vars(self).update(low=low, high=high)

    def _identity(self) -> tuple[Any, ...]:
        bounds = [
            b if b is None else (b.shape, *b.flatten().tolist()) for b in (self.low, self.high)
        ]
        own = (self.axes, self.dtype, self.history, self.n, self.one_hot, self.masked)
        return (type(self), *own, *bounds)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Feature) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        parts = [repr(self.n)] if self.n else []
        parts.append(repr(" ".join(map(str, self.axes))))
        for name in ("low", "high", "one_hot", "masked", "history"):
            value = getattr(self, name)
            if value is not None and value is not False:
                shown = value.tolist() if isinstance(value, Tensor) else value
                parts.append(f"{name}={reprlib.repr(shown)}")
        if self.dtype not in (torch.float32, torch.int64, torch.bool):
            parts.append(f"dtype={self.dtype}")
        return f"{type(self).__name__}({', '.join(parts)})"


class Real(Feature):
    """Finite floating-point values, between `low` and `high` where those are given.

    Bounds broadcast from the last axis, so a 1-D bound is per feature, never per agent.

    Args:
        shape: The feature's own axes: an int, a tuple, or a string such as `"asset=13 2"`.
        low: A number, list, array or tensor; None leaves the side open.
        high: The same, for the upper side.
        dtype: A floating-point dtype.
        history: How many of the latest frames an observation stacks.

    Raises:
        SpecError: If the shape cannot be read, or the bounds are crossed or do not fit it.

    Examples:
        >>> Real("asset=3", low=0, high=[1, 2, 4])
        Real('asset=3', low=0.0, high=[1.0, 2.0, 4.0])
    """

    def __init__(
        self,
        shape: Shape,
        low: Any = None,
        high: Any = None,
        dtype: torch.dtype = torch.float32,
        *,
        history: int | None = None,
    ) -> None:
        self._describe(shape, dtype, FLOATS, history)
        self._bound(low, high)

    @classmethod
    def from_data(
        cls,
        data: Any,
        shape: Shape | None = None,
        dtype: torch.dtype = torch.float32,
        *,
        history: int | None = None,
    ) -> Real:
        """Take each element's bounds from samples, which run along the first axis.

        Args:
            data: Finite numbers, shaped `[samples, ...]`.
            shape: The feature's own axes, which it may name. Every axis before them holds samples.
            dtype: A floating-point dtype.
            history: How many of the latest frames an observation stacks.

        Returns:
            A feature whose bounds are the least and greatest samples.

        Raises:
            SpecError: If there are no samples, or some are not finite.

        Examples:
            >>> Real.from_data([[1, 20], [3, 10]], "asset=2")
            Real('asset=2', low=[1.0, 10.0], high=[3.0, 20.0])
        """
        hint = "pass finite numbers, shaped [samples, ...]"
        try:
            data = data if isinstance(data, Tensor) else torch.from_numpy(np.array(data))
        except (TypeError, ValueError, RuntimeError) as error:
            raise refusal(f"the samples are not a table of numbers: {error}", hint) from None
        if not data.ndim or not data.numel():
            raise refusal(f"there are no samples in shape {list(data.shape)}", hint)
        if not (finite := data.isfinite()).all():
            index = (~finite).nonzero()[0].tolist()
            raise refusal(f"the samples hold NaN or infinity at index {index}", hint)
        data = data[:, None] if data.ndim == 1 else data
        axes = parse_shape(tuple(data.shape[1:]) if shape is None else shape)
        if len(axes) >= data.ndim:
            raise refusal(f"shape {list(data.shape)} leaves no axis for the samples", hint)
        samples = data.flatten(0, data.ndim - len(axes) - 1)
        return cls(axes, samples.amin(0), samples.amax(0), dtype, history=history)  # type: ignore[arg-type]


class Integer(Feature):
    """Whole numbers such as counts, dates and pixels. Both bounds are inclusive.

    Args:
        shape: The feature's own axes, as for `Real`.
        low: A whole number, or a list, array or tensor of them; None leaves the side open.
        high: The same, for the upper side.
        dtype: A signed integer dtype, or `torch.uint8`.
        history: How many of the latest frames an observation stacks.

    Raises:
        SpecError: If a bound is not whole, or does not fit the shape or the dtype.

    Examples:
        >>> Integer((8, 8), dtype=torch.uint8, history=4)
        Integer('8 8', history=4, dtype=torch.uint8)
    """

    def __init__(
        self,
        shape: Shape,
        low: Any = None,
        high: Any = None,
        dtype: torch.dtype = torch.int64,
        *,
        history: int | None = None,
    ) -> None:
        self._describe(shape, dtype, INTEGERS, history)
        self._bound(low, high)


class Flag(Feature):
    """Booleans.

    Args:
        shape: The feature's own axes, as for `Real`.
        history: How many of the latest frames an observation stacks.

    Raises:
        SpecError: If the shape cannot be read.
    """

    def __init__(self, shape: Shape, *, history: int | None = None) -> None:
        self._describe(shape, torch.bool, [torch.bool], history)


def most_choices(dtype: torch.dtype, one_hot: bool) -> int:
    """How many options a choice can tell apart."""
    if one_hot:
        return MAX_CHOICES
    return min(MAX_CHOICES, 2 if dtype is torch.bool else torch.iinfo(dtype).max + 1)


class Choice(Feature):
    """One of `n` options in each slot of `shape`.

    Args:
        n: The number of options; a list with a number for each slot of the last axis; or the
            name of an axis or a group, for as many options as that has.
        shape: The axes of the slots, as for `Real`. By default there is one slot.
        one_hot: Whether values are one-hot vectors rather than indices.
        masked: Whether an action has an observed mask of its legal options. If `n` names a padded
            axis, an env that returns no mask gets that of the padding.
        dtype: An integer or boolean dtype, or a floating-point one if `one_hot`.
        history: How many of the latest frames an observation stacks.

    Raises:
        SpecError: If `n` does not fit the shape or the dtype.

    Examples:
        >>> Choice([3, 5])
        Choice((3, 5), '2')
    """

    def __init__(
        self,
        n: int | Sequence[int] | str,
        shape: Shape = (),
        one_hot: bool = False,
        masked: bool = False,
        *,
        dtype: torch.dtype = torch.int64,
        history: int | None = None,
    ) -> None:
        if not (isinstance(one_hot, bool) and isinstance(masked, bool)):
            raise refusal("one_hot and masked must be True or False", "pass them by keyword")
        self._describe(shape, dtype, (*INTEGERS, torch.bool, *(FLOATS * one_hot)), history)
        most = most_choices(dtype, one_hot)
        sizes = n.tolist() if isinstance(n, Tensor | np.ndarray) else n
        if isinstance(sizes, list | tuple):
            slots = whole(len(sizes), "the number of slots", MAX_SLOTS)
            sizes = tuple(whole(size, "the number of choices", most) for size in sizes)
            axes = self.axes or (Axis(None, slots),)
            if axes[-1].size != slots or axes[-1].padded:
                message = f"{slots} slot sizes do not fit the last axis, {axes[-1]}"
                raise refusal(message, f"end the shape with an axis of {slots}, or leave it out")
            vars(self).update(axes=axes)
        elif isinstance(sizes, str):
            if not sizes.isidentifier():
                hint = 'pass an int, or a bare name such as "order" that a shape gives a size'
                raise refusal(f"cannot read the number of choices {reprlib.repr(sizes)}", hint)
        else:
            sizes = whole(sizes, "the number of choices", most)
        vars(self).update(n=sizes, one_hot=one_hot, masked=masked)
