"""Follows an agent axis through reshapes, by the stride between its agents."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from torch import Tensor

from marlspec.harness.tape.tape import Op, Tape, Value

_RESHAPES = ("view", "_unsafe_view", "reshape", "_reshape_alias")
# Besides the pointwise ones, these keep the order within each axis that keeps its size.
_ORDERLY = {
    *("clone", "_to_copy", "detach", "alias", "expand", "squeeze", "unsqueeze", "select", "slice"),
    *("permute", "transpose", "t", "unbind", "split", "cat", "stack", "repeat", "sum", "mean"),
}
# For each size of axis in which the agents are merged with something else, the agents' stride.
Merged = dict[int, int]


def scrambles(tape: Tape, agents: int) -> Iterator[tuple[Op, Value]]:
    """Each op that takes one agent's values for another's, with the operand that it misreads.

    `agents` must be a prime that is the size of no other axis.
    """
    merged: dict[Op | None, Merged] = {}
    folded: set[Op | None] = set()
    for op in tape.ops:
        if not (op.outputs and op.inputs):
            continue
        shape, first = op.outputs[0].shape, op.inputs[0]
        known = [merged.get(value.source, {}) for value in op.inputs]
        if op.name in _RESHAPES:
            strides = _strides(first.data.shape, agents, known[0])
            if first.source in folded or (agents + 1 in shape and agents - 1 in shape):
                folded.add(op)  # the usual way to drop a diagonal
            elif strides is not None:
                if not set(_strides(shape, agents, None) or ()) <= set(strides):
                    if _varies(first.data):
                        yield op, first
                else:
                    merged[op] = _merged(shape, agents, strides)
        elif op.is_pointwise or op.name in _ORDERLY:
            if first.source in folded:
                folded.add(op)
            own = merged[op] = _joined(op, agents)
            for value, sizes in zip(op.inputs, known):
                for size in sizes.keys() & set(shape) & set(value.data.shape):
                    if _varies(value.data) and own.setdefault(size, sizes[size]) != sizes[size]:
                        tiled = (v for v, k in zip(op.inputs, known) if k.get(size) == 1)
                        if op.is_pointwise:
                            yield op, next(tiled, value)


def _varies(data: Tensor) -> bool:
    return bool(data.numel()) and bool((data != data.flatten()[0]).any())


def _strides(shape: Sequence[int], agents: int, merged: Merged | None) -> list[int] | None:
    """The stride of each agent axis; None if `merged` is given and leaves one unexplained."""
    strides = []
    for axis, size in enumerate(shape):
        step = math.prod(shape[axis + 1 :])
        if size == agents:
            strides.append(step)
        elif merged is not None and size % agents == 0:
            if size not in merged or size % agents**2 == 0:
                return None
            strides.append(step * merged[size])
    return strides


def _merged(shape: Sequence[int], agents: int, strides: Sequence[int]) -> Merged:
    found = {}
    for axis, size in enumerate(shape):
        step = math.prod(shape[axis + 1 :])
        for stride in strides:
            if size != agents and stride % max(step, 1) == 0 and stride * agents <= step * size:
                found[size] = stride // step
    return found


def _joined(op: Op, agents: int) -> Merged:
    """The merged axis that `cat` or `repeat` makes of agent axes, or of one piece per agent."""
    shape, old = op.outputs[0].shape, op.inputs[0].data.shape
    if op.name not in ("cat", "repeat") or any(v.data.shape != old for v in op.inputs):
        return {}
    found = {}
    for size, was in zip(reversed(shape), reversed(old)):
        if size > was == agents:
            found[size] = 1
        elif size == was * agents and was > 1 and was % agents:
            found[size] = was
    return found
