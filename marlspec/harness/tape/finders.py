"""Finds the operation at fault on a tape. Each finder returns None rather than guess."""

from __future__ import annotations

import linecache
import re
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from marlspec._compat.tracing import storage_id
from marlspec.harness.tape.tape import Op, Tape, Value, ancestors, origin
from marlspec.layout.leaves import Leaf

_MOVES = {
    *("clone", "_to_copy", "copy_", "detach", "alias", "view", "_unsafe_view", "reshape", "cat"),
    *("stack", "slice", "select", "permute", "transpose", "expand", "squeeze", "unsqueeze"),
}


def first_with(value: Value, is_bad: Callable[[Tensor], object]) -> Op | None:
    return origin(value, lambda op, i, data: bool(is_bad(data)))


def wrong_value(code: str, value: Value, leaf: Leaf) -> Op | None:
    """The operation at which an output first had the fault that `code` names."""
    got = value.data
    if code == "non_finite":
        if got.isnan().any():  # an infinity on the way may be meant, as in a masked softmax
            op = first_with(value, lambda data: data.isnan().any())
            return _division_behind(op) or op
        return first_with(value, lambda data: data.isinf().any())
    if code == "wrong_dtype":
        return first_with(value, lambda data: data.dtype == got.dtype)
    if code == "swapped_axes":
        first, second = (n for n, m in zip(got.shape, leaf.shape) if n != m)
        return first_with(value, lambda data: _comes_before(first, second, data.shape))
    if got.shape != leaf.shape:
        return first_with(value, lambda data: data.shape == got.shape)
    return None


def _division_behind(op: Op | None) -> Op | None:
    """The division by zero whose infinity this operation turned into NaN."""
    for value in op.inputs if op else ():
        made = first_with(value, lambda data: data.isinf().any())
        if made and made.name in ("div", "div_", "reciprocal"):
            return made
    return None


def lone_match(values: Sequence[Value]) -> Op | None:
    """A bare `squeeze()` after `nonzero()`, which loses an axis when exactly one thing matches."""
    for op in ancestors(values):
        source = op.inputs[0].source if op.name == "squeeze" else None
        if source and source.name == "nonzero" and len(op.inputs[0].data) == 1:
            return None if op.options.get("dim") is not None else op
    return None


def fixed_count(value: Value, sizes: Collection[tuple[int, int, int]]) -> Op | None:
    """A division or product by a constant that equals an axis's size before it was resized."""
    numbers = {x for _, old, _ in sizes if old > 2 for x in (old, 1 / old, old - 1)} - {1}
    scalings = (op for op in ancestors([value]) if op.name in ("div", "div_", "mul", "mul_"))
    fixed = {op.location: op for op in scalings if numbers.intersection(op.numbers)}
    return fixed.popitem()[1] if len(fixed) == 1 else None


def _comes_before(first: int, second: int, shape: Sequence[int]) -> bool:
    return first in shape and second in shape[shape.index(first) + 1 :]


def computing_op(value: Value, number: Tensor) -> Op | None:
    """The operation that computed a number in a value, skipping those that only moved it."""
    op, blamed = value.source, None
    while op is not None:
        blamed = op if op.location else blamed
        holders = [x for x in op.inputs if (x.data == number).any()]
        if op.name not in _MOVES or len({x.source for x in holders}) != 1:
            break
        op = holders[0].source
    return blamed


def writing_op(tape: Tape, victim: Tensor) -> Op | None:
    """The first operation of the last call that wrote over `victim`."""
    for op in tape.ops:
        for target in op.written if op.call == tape.call else ():
            if storage_id(target) == storage_id(victim) and _overlap(target, victim):
                return op
    return None


def _overlap(a: Tensor, b: Tensor) -> bool:
    cells = torch.arange(a.untyped_storage().nbytes() // a.element_size())
    held = [cells.as_strided(t.shape, t.stride(), t.storage_offset()) for t in (a, b)]
    return bool(torch.isin(*held).any())


def size_mistake(
    suspects: Sequence[Value], reference: Tape, sizes: Collection[tuple[int, int, int]]
) -> Op | None:
    """The operation that made values go wrong at other sizes than those of `reference`.

    Each of `sizes` is an axis's position, its size in `reference`, and its size now.
    """
    ranks: dict[object, set[int]] = {}
    for op in reference.ops:
        if op.outputs:
            ranks.setdefault((op.location, op.name), set()).add(op.outputs[0].ndim)
    for op in sorted(ancestors(suspects), key=lambda op: op.index):
        usual = ranks.get((op.location, op.name), ())
        if op.name.startswith("squeeze") and usual and op.outputs[0].ndim not in usual:
            return op

    def is_stale(data: Tensor) -> bool:
        shape = data.shape
        return any(shape[at : at + 1] == (old,) and new not in shape for at, old, new in sizes)

    for value in suspects:
        made = first_with(value, is_stale)
        if made and any(_is_hard_coded(made, at, old) for at, old, _ in sizes):
            return made
    return _dropped_axis(suspects) or _over_envs(suspects, sizes)


def _is_hard_coded(op: Op, axis: int, size: int) -> bool:
    """Whether the op has the size as a constant. Past the env axis, only a literal counts."""
    line = linecache.getline(*op.location) if op.location else ""
    is_literal = re.search(rf"\b{size}\b", line)
    return size in op.options.get("size", ()) and bool(axis == 0 or is_literal)


def _over_envs(suspects: Sequence[Value], sizes: Collection[tuple[int, int, int]]) -> Op | None:
    """The first reduction along the env axis."""
    envs = [new for at, _, new in sizes if at == 0 and new > 1]
    for op in sorted(ancestors(suspects), key=lambda op: op.index) if envs else ():
        is_reduction = "keepdim" in op.options and op.outputs
        if is_reduction and op.inputs[0].data.shape[:1] == (envs[0],) != op.outputs[0].shape[:1]:
            return op
    return None


def _dropped_axis(operands: Sequence[Value]) -> Op | None:
    """A reduction that, with `keepdim`, would have let these operands broadcast."""
    shapes = [value.data.shape for value in operands]
    if _broadcast(shapes):
        return None
    for i, value in enumerate(operands):
        op = first_with(value, lambda data, shape=shapes[i]: data.shape == shape)  # type: ignore[misc]
        if op and op.options.get("keepdim") is False and op.options.get("dim") is not None:
            kept = op.inputs[0].data.sum(op.options["dim"], keepdim=True).shape
            if _broadcast([*shapes[:i], kept, *shapes[i + 1 :]]):
                return op
    return None


def _broadcast(shapes: Sequence[torch.Size]) -> bool:
    columns = range(1, 1 + max(map(len, shapes), default=0))
    return all(len({s[-i] for s in shapes if len(s) >= i} - {1}) <= 1 for i in columns)
