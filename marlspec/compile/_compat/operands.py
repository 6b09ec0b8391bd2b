"""The checks that eager kernels make on their operands' values, as operations that can be traced.

A compiled kernel given a wild index or a zero divisor wraps it, or aborts the whole process. So
each such operand is checked, and replaced by a harmless one for the rest of the step.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
Check = Callable[[Tensor, str], None]

_DIVISIONS = {
    getattr(aten, name + suffix)
    for name in ("div", "floor_divide", "fmod", "remainder")
    for suffix in ("", "_")
}
# These give places in their first operand, as their last result.
_PLACES = {aten.argmax, aten.argmin, aten.sort, aten.topk, aten.max, aten.min, aten.multinomial}
_COPIES = {aten.clone, aten._unsafe_view, aten.repeat}


class SafeOperands:
    """Calls operators, and tells `check` what would have made one raise."""

    def __init__(self, check: Check) -> None:
        self.check = check
        self._limits: dict[int, tuple[Tensor, int]] = {}  # indices known to lie in [0, limit)

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        names = [argument.name for argument in func._schema.arguments]
        values = dict(zip(names, args)) | kwargs
        if func.overloadpacket in (aten._assert_async, aten._functional_assert_async):
            return self.check(values["self"] == 0, values.get("assert_msg", "an assertion failed"))
        values |= self._safe(func.overloadpacket, values)
        result = func(
            *(values[name] for name in names[: len(args)]), **{k: values[k] for k in kwargs}
        )
        self._note_limit(func, values, result)
        return result

    def _safe(self, op: Any, values: dict[str, Any]) -> dict[str, Any]:
        source, index, other = values.get("self"), values.get("index"), values.get("other")
        if op is aten.embedding:
            return {"indices": self._index(values["indices"], len(values["weight"]), False)}
        if op in _DIVISIONS and isinstance(other, Tensor):
            rounds = values.get("rounding_mode") or op not in (aten.div, aten.div_)
            if rounds and not torch.result_type(values["self"], other).is_floating_point:
                self.check(other == 0, "an integer is divided by zero")
                return {"other": other.masked_fill(other == 0, 1)}
        if not isinstance(source, Tensor):
            return {}
        if isinstance(values.get("indices"), list | tuple):
            return {"indices": self._indices(values["indices"], source)}
        if isinstance(index, Tensor):
            size = (
                source.shape[values["dim"]] if "dim" in values and source.ndim else source.numel()
            )
            wraps = "dim" not in values or op in (aten.index_fill, aten.index_fill_)
            return {"index": self._index(index, size, wraps)}
        if "ignore_index" in values:  # a loss's target
            target, classes = values["target"], source.shape[min(source.ndim - 1, 1)]
            is_ignored = target == values["ignore_index"]
            safe = self._index(target.masked_fill(is_ignored, 0), classes, False)
            return {"target": target.where(is_ignored, safe)}
        if op is aten.multinomial:
            total = source.masked_fill(source < 0, torch.nan).sum(-1)
            message = "probabilities to sample from are NaN, infinite, negative or all zero"
            self.check(is_bad := ~((total > 0) & (total < torch.inf)), message)
            return {"self": source.masked_fill(is_bad.unsqueeze(-1), 1)}
        if op in (aten.bernoulli, aten.bernoulli_):
            chance = values.get("p", source if op is aten.bernoulli else None)
            if isinstance(chance, Tensor):
                self.check(~((chance >= 0) & (chance <= 1)), "a probability is outside [0, 1]")
                return {"p" if "p" in values else "self": chance.nan_to_num(0).clamp(0, 1)}
        return {}

    def _indices(self, indices: Sequence[Tensor | None], source: Tensor) -> list[Tensor | None]:
        safe, axis = [], 0
        for index in indices:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            is_kept = index is None or is_mask
            safe.append(index if is_kept else self._index(index, source.shape[axis], True))  # type: ignore[arg-type]
            axis += index.ndim if is_mask else 1  # type: ignore[union-attr]
        return safe

    def _index(self, index: Tensor, size: int, wraps: bool) -> Tensor:
        if self._limits.get(id(index), (index, size + 1))[1] <= size or not index.numel():
            return index
        safe = index.clamp(-size if wraps else 0, size - 1)
        self.check(safe != index, f"an index is outside an axis of size {size}")
        return safe

    def _note_limit(self, func: Any, values: dict[str, Any], result: Any) -> None:
        """An index that is in range by its making needs no check, which would cost a pass."""
        op, source, limit = func.overloadpacket, values.get("self"), None
        if func._schema.is_mutable:
            self._limits.clear()
        elif op in _PLACES and (op not in (aten.max, aten.min) or "dim" in values):
            dim = values.get("dim", None if op in (aten.argmax, aten.argmin) else -1)
            assert isinstance(source, Tensor)
            limit = source.numel() if dim is None or not source.ndim else source.shape[dim]
            result = result if isinstance(result, Tensor) else result[-1]
        elif func is aten.arange.default and isinstance(values["end"], int):
            limit = values["end"]
        elif (
            func is aten.clamp.default and values.get("min") == 0 and values.get("max") is not None
        ):
            limit = int(values["max"]) + 1 if not result.is_floating_point() else None
        elif (func.is_view or op in _COPIES) and id(source) in self._limits:
            is_same = isinstance(result, Tensor) and result.dtype is source.dtype  # type: ignore[union-attr]
            limit = self._limits[id(source)][1] if is_same else None
        if limit is not None:
            self._limits[id(result)] = result, limit
