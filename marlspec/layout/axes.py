"""Named axes, and the little language that shapes are written in."""

from __future__ import annotations

import operator
import re
import reprlib
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from marlspec.layout.formulas import is_formula
from marlspec.problems import refusal

MAX_RANK = 8
MAX_ELEMENTS = 2**32
UNBOUNDED = -1  # TorchRL's mark for an axis of any length
PENDING = 0  # of a bare name or a formula, which is sized elsewhere in the layout

Shape = int | str | Sequence[int | str]

_TOKEN = re.compile(r"(?:([^\W\d]\w*)(?:(<=|=)(\d{1,18}|\?))?|(\d{1,18}))")
_SYNTAX = 'write a shape as 4, (3, 4), "asset=13 2", "allies-1 2*enemies", "time<=50" or "time=?"'


class Axis(NamedTuple):
    """One axis of a tensor. `padded` means that `size` is only an upper limit."""

    name: str | None
    size: int
    role: Literal["env", "time", "agent", "feature"] = "feature"
    padded: bool = False

    @property
    def variable(self) -> bool:
        return self.padded or self.size == UNBOUNDED

    def __str__(self) -> str:
        size = "?" if self.size == UNBOUNDED else str(self.size)
        if self.name is None or self.size == PENDING:
            return self.name or size
        return f"{self.name}{'<=' if self.padded else '='}{size}"


def whole(value: Any, what: str, most: int = MAX_ELEMENTS) -> int:
    """`value` as an int from 1 to `most`."""
    try:
        number = operator.index(None if isinstance(value, bool) else value)  # type: ignore[arg-type]
    except TypeError:
        got = reprlib.repr(value)
        raise refusal(f"{what} must be a whole number, got {got}", "pass an int") from None
    if number < 1:
        raise refusal(f"{what} must be at least 1, got {number}", "pass a positive int")
    if number > most:
        raise refusal(f"{what} is past the limit of {most:,}", "use a smaller number")
    return number


def parse_shape(shape: Shape) -> tuple[Axis, ...]:
    """The axes of a feature's own shape.

    >>> [str(axis) for axis in parse_shape("time<=50 2")]
    ['time<=50', '2']
    """
    parts: Sequence[Any]
    if isinstance(shape, str):
        parts = shape.replace(",", " ").split(maxsplit=MAX_RANK)
    else:
        parts = shape if isinstance(shape, tuple | list) else [shape]
    if len(parts) > MAX_RANK:
        raise refusal(f"a feature has at most {MAX_RANK} axes", "merge some of its axes")
    return tuple(map(_parse_axis, parts))


def _parse_axis(part: Any) -> Axis:
    if isinstance(part, Axis):
        return part
    if part is None or (isinstance(part, int) and part == -1):
        raise refusal(f"an axis cannot have size {part}", f"name a variable axis: {_SYNTAX}")
    if not isinstance(part, str):
        return Axis(None, whole(part, "an axis size"))
    if part == "0":  # only as text, since ms.Real(0, 1) is more likely meant as two bounds
        return Axis(None, 0)
    if is_formula(part):
        return Axis(part, PENDING)
    match = _TOKEN.fullmatch(part)
    if match is None or match.group(2, 3) == ("<=", "?"):
        raise refusal(f"cannot read the axis {reprlib.repr(part)}", _SYNTAX)
    name, sign, size, bare = match.groups()
    if size == "?":
        return Axis(name, UNBOUNDED)
    if not (size or bare):
        return Axis(name, PENDING)
    return Axis(name, whole(int(size or bare), f"the size of axis {part!r}"), padded=sign == "<=")


def env_axes(batch_size: Sequence[int]) -> tuple[Axis, ...]:
    """The leading axes of every tensor: `env`, or `env0`, `env1`... in a multi-axis batch."""
    several = len(batch_size) > 1
    return tuple(Axis(f"env{i}" if several else "env", n, "env") for i, n in enumerate(batch_size))


def signature(dtype: object, axes: Iterable[object]) -> str:
    """A tensor's type as messages print it: `float32[env=2, agent=5, 13]`."""
    return f"{dtype_name(dtype)}[{', '.join(map(str, axes))}]"


def dtype_name(dtype: object) -> str:
    """An entry that is not a tensor has no dtype."""
    return "object" if dtype is None else str(dtype).removeprefix("torch.")
