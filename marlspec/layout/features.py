"""The kinds of feature. A feature knows only its own axes, not envs or agents."""

from __future__ import annotations

import copy
import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchrl.data import NonTensor, TensorSpec

from marlspec.layout.axes import MAX_ELEMENTS, PENDING, UNBOUNDED, Axis, Shape, parse_shape, whole
from marlspec.layout.bounds import check_broadcast, limits, read_bounds
from marlspec.layout.formulas import is_formula
from marlspec.problems import refusal

MAX_CHOICES = 2**24
MAX_SLOTS = 4096
MAX_HISTORY = 4096
FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
# TorchRL adds the ending by the dtype, unless the spec was given another `domain`.
_RANGES = [x + y for x in ("Bounded", "Unbounded") for y in ("", "Continuous", "Discrete")]
_OF_NUMBERS = (*_RANGES, "Binary", "MultiCategorical")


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
    masked: bool | str = False
    spec: str | None = None
    given: TensorSpec | None = None

    def _describe(
        self, shape: Shape, dtype: Any, allowed: Sequence[torch.dtype], history: int | None
    ) -> None:
        if not any(dtype is known for known in allowed):
            message = f"a {type(self).__name__} cannot have dtype {dtype!r}"
            raise refusal(message, f"use one of {', '.join(map(str, allowed))}")
        if history is not None:
            history = whole(history, "history", MAX_HISTORY)
        vars(self).update(axes=parse_shape(shape), dtype=dtype, history=history)

    def _build_as(self, spec: type | str | None, allowed: Sequence[str]) -> None:
        if spec is None:
            return
        name = str(getattr(spec, "__name__", spec))
        if name not in allowed:
            message = f"this {type(self).__name__} cannot be built as {reprlib.repr(name)}"
            names = ", ".join(x for x in allowed if not x.endswith(("Continuous", "Discrete")))
            hint = f"use one of {names or 'its usual classes'}; ms.Choice builds the discrete specs"
            raise refusal(message, hint)
        if self.history:
            message = f"the zeros that stand for frames not yet seen may not fit a {name}"
            raise refusal(message, "drop spec= or history=")
        vars(self).update(spec=name)
        if self.n or self.dtype is torch.bool:
            return
        low, high = self.low, self.high
        from_zero = low is not None and high is not None and not low.any()
        if name.startswith("Unbounded") and not (low is None and high is None):
            raise refusal(f"an {name} has no bounds", "drop low= and high=, or spec=")
        if name == "Binary" and not (from_zero and high is not None and high.eq(1).all()):
            raise refusal("a Binary holds 0 and 1", "pass low=0 and high=1")
        if name == "MultiCategorical" and not (from_zero and self.axes):
            hint = "pass low=0, the last option of each slot as high=, and a shape"
            raise refusal("a MultiCategorical numbers its options from 0", hint)

    @property
    def most_choices(self) -> int:
        """How many options a choice can tell apart. TorchRL's own spec may claim more."""
        if self.spec:
            return MAX_ELEMENTS
        if self.one_hot:
            return MAX_CHOICES
        if self.dtype.is_floating_point:
            return min(MAX_CHOICES, int(2 / torch.finfo(self.dtype).eps))
        return min(MAX_CHOICES, int(limits(self.dtype)[1]) + 1)

    def resized(self, sizes: Mapping[str, int]) -> Feature:
        """The feature with these sizes, for the axes whose size it states."""
        feature = copy.copy(self)
        vars(feature)["axes"] = tuple(
            a._replace(size=sizes[a.name])
            if a.name in sizes and a.name and a.size != PENDING
            else a
            for a in self.axes
        )
        return feature

    def emptied(self) -> Feature:
        """The feature with no element, which is how TorchRL says that one agent lacks it."""
        if self.n or not self.axes or self.given is not None:
            message = "TorchRL gives an agent that lacks a feature an empty one, and this one "
            raise refusal(f"{message}cannot be empty", "put unlike agents in separate groups")
        feature, axes = copy.copy(self), (Axis(None, 0),) * len(self.axes)
        low, high = (b if b is None else b.flatten()[0] for b in (self.low, self.high))
        vars(feature).update(axes=axes, low=low, high=high)
        return feature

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
        own = (self.axes, self.dtype, self.history, self.n, self.one_hot, self.masked, self.spec)
        return (type(self), *own, *bounds)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Feature) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        parts = [repr(self.n)] if self.n else []
        parts.append(repr(" ".join(map(str, self.axes))))
        for name in ("low", "high", "one_hot", "masked", "history", "spec"):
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
        spec: The class of TorchRL spec to build, or its name, if not the usual one.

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
        spec: type | str | None = None,
    ) -> None:
        self._describe(shape, dtype, FLOATS, history)
        self._bound(low, high)
        self._build_as(spec, _OF_NUMBERS)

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
        spec: The class of TorchRL spec to build, or its name, if not the usual one.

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
        spec: type | str | None = None,
    ) -> None:
        self._describe(shape, dtype, INTEGERS, history)
        self._bound(low, high)
        self._build_as(spec, _OF_NUMBERS)


class Flag(Feature):
    """Booleans.

    Args:
        shape: The feature's own axes, as for `Real`.
        history: How many of the latest frames an observation stacks.
        spec: The class of TorchRL spec to build, or its name, if not the usual one.

    Raises:
        SpecError: If the shape cannot be read.
    """

    def __init__(
        self, shape: Shape, *, history: int | None = None, spec: type | str | None = None
    ) -> None:
        self._describe(shape, torch.bool, [torch.bool], history)
        self._build_as(spec, ("Categorical", "Binary", *_RANGES))


class Choice(Feature):
    """One of `n` options in each slot of `shape`.

    Args:
        n: The number of options; a list with a number for each slot of the last axis; the name
            of an axis or a group, for as many options as that has; or a formula such as
            `"enemies+5"`.
        shape: The axes of the slots, as for `Real`. By default there is one slot.
        one_hot: Whether values are one-hot vectors rather than indices.
        masked: Whether an action has an observed mask of its legal options, or the name of the
            declared observation that is its mask. If `n` names a padded axis, an env that
            returns no mask gets that of the padding.
        dtype: That of the indices, or of the one-hot vectors.
        history: How many of the latest frames an observation stacks.
        spec: `Categorical`, to build one with more options than its dtype can hold.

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
        masked: bool | str = False,
        *,
        dtype: torch.dtype = torch.int64,
        history: int | None = None,
        spec: type | str | None = None,
    ) -> None:
        if not (isinstance(one_hot, bool) and isinstance(masked, bool | str)) or masked == "":
            message = "one_hot and masked must be True or False, or for masked a name"
            raise refusal(message, "pass them by keyword")
        self._describe(shape, dtype, (*INTEGERS, torch.bool, *FLOATS), history)
        vars(self).update(n=1, one_hot=one_hot)
        self._build_as(spec, () if one_hot or not isinstance(n, int | str) else ("Categorical",))
        most = self.most_choices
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
            sizes = re.sub(r" ?([-+*]) ?", r"\1", sizes)
            if not is_formula(sizes):
                hint = 'pass an int, a name such as "order" that a shape gives a size, or "order+1"'
                raise refusal(f"cannot read the number of choices {reprlib.repr(n)}", hint)
        else:
            sizes = whole(sizes, "the number of choices", most)
        vars(self).update(n=sizes, masked=masked)


class AsGiven(Feature):
    """A TorchRL spec that no other feature describes, such as `NonTensor`, kept as it came."""

    def __init__(self, spec: TensorSpec, low: Tensor | None, high: Tensor | None) -> None:
        dtype = None if isinstance(spec, NonTensor) else spec.dtype
        axes = tuple(Axis(None, UNBOUNDED if size < 0 else size) for size in spec.shape)
        vars(self).update(axes=axes, dtype=dtype, low=low, high=high, given=spec.to("cpu").clone())

    def _identity(self) -> tuple[Any, ...]:
        """A `NonTensor`'s example says nothing about its values."""
        described = None if isinstance(self.given, NonTensor) else repr(self.given)
        return (*super()._identity(), type(self.given), described)

    def __repr__(self) -> str:
        return f"{type(self.given).__name__}(shape={tuple(axis.size for axis in self.axes)})"
