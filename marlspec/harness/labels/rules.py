"""For each of torch's operations, the labels of its result from those of its operands."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marlspec._compat.tracing import Operation
from marlspec.harness.labels import indexing
from marlspec.harness.labels.indexing import SIZED_BY_VALUES, Doubt
from marlspec.harness.labels.store import (
    ENV_BITS,
    UNSURE,
    VARIES,
    WHOLE_DRAW,
    Labels,
    LabelStore,
    across,
    is_mixed,
    values_of,
)

# The labels broadcast against each result, or have its size. None means that the rule cannot tell.
Rule = Callable[[Operation, LabelStore, Doubt], Labels | None]
_CONSTANT = np.zeros((), np.int64)


def _joined(store: LabelStore, operands: list[Tensor]) -> Labels:
    labelled = [store.writable(x) for x in operands if store.has(x)]
    return reduce(np.bitwise_or, labelled) if labelled else _CONSTANT


def _operands(operation: Operation) -> list[Tensor]:
    out = operation.arguments.get("out")
    return [x for x in operation.inputs if x is not out]


def _is_constant(store: LabelStore, operand: Any, truth: bool) -> Any:
    """Where a tensor or a number is a constant with this truth value."""
    if not isinstance(operand, Tensor):
        return np.bool_(bool(operand) == truth)
    if (labels := store.of(operand)).all():
        return np.False_
    return (labels == 0) & (values_of(operand.bool()) == truth)


def _elementwise(operation: Operation, store: LabelStore, doubt: Doubt) -> Labels:
    return _joined(store, _operands(operation))


def _overwriting(operation: Operation, store: LabelStore, doubt: Doubt) -> Labels:
    """The first operand gives only its shape."""
    return _joined(store, operation.inputs[1:])


def _product(operation: Operation, store: LabelStore, doubt: Doubt) -> Labels:
    """A product with a constant zero is a constant, and so is an `or` with a constant True."""
    given = operation.arguments
    truth = "or" in operation.name and given["self"].dtype is torch.bool
    labels = _elementwise(operation, store, doubt)
    if "or" in operation.name and not truth:
        return labels
    is_settled = _is_constant(store, given["self"], truth) | _is_constant(
        store, given["other"], truth
    )
    return np.where(is_settled, 0, labels) if is_settled.any() else labels


def _where(operation: Operation, store: LabelStore, doubt: Doubt) -> Labels:
    """A condition that varies might choose either side."""
    given = operation.arguments
    names = ("mask", "value", "self") if "mask" in given else ("condition", "self", "other")
    condition, if_true, if_false = (given[name] for name in names)
    # One condition for all envs may only skip work, as `if mask.any():` does.
    is_guard = condition.numel() == 1 and is_mixed(store.of(condition)).all()
    return (
        (store.of(condition) | UNSURE * is_guard)
        | np.where(_is_constant(store, condition, False), 0, store.of(if_true))
        | np.where(_is_constant(store, condition, True), 0, store.of(if_false))
    )


def _moving(operation: Operation, store: LabelStore, doubt: Doubt) -> Labels:
    """The operation itself moves the labels as it moves the values."""
    padding = {"value": 0} if "value" in operation.arguments else {}
    moved = operation.run_mapped(lambda x: torch.from_numpy(store.of(x).copy()), **padding)
    return moved.numpy()  # type: ignore[no-any-return]


def _axes(operation: Operation) -> list[int] | None:
    axes = operation.arguments.get("dim")
    return [axes] if isinstance(axes, int) else axes or None


def _reducing(operation: Operation, store: LabelStore, doubt: Doubt) -> Labels:
    return across(_joined(store, _operands(operation)), _axes(operation))


def _along(operation: Operation, store: LabelStore, doubt: Doubt) -> Labels | None:
    """Along an axis into which the envs are merged, a sort or a running sum may keep them apart."""
    labels = store.of(operation.inputs[0])
    # To sort a random draw is a usual way to shuffle the envs.
    joined = across(labels, _axes(operation) or [-1]) & ~WHOLE_DRAW
    if labels.size == joined.size * np.prod(store.batch):
        return joined
    return _unless_mixing(joined, [labels])


def _unless_mixing(labels: Labels, operands: list[Labels]) -> Labels | None:
    is_new = is_mixed(labels).any() and not any(is_mixed(x).any() for x in operands)
    return None if is_new else labels


def _by_sample(operation: Operation, store: LabelStore, doubt: Doubt) -> Labels | None:
    """Convolutions and their kin keep the first axis apart, and may keep others apart too."""
    first, *others = map(store.of, operation.inputs)
    if first.ndim < 3:
        return None
    labels = across(first, range(1, first.ndim))
    for other in others:  # a kernel is the same for all samples, and a grid or a matrix is not
        is_shared = "conv" in operation.name or len(other) != len(first)
        joined = across(other, range(not is_shared, other.ndim))
        labels = labels | joined.reshape(-1, *(1,) * (first.ndim - 1))
    return _unless_mixing(labels, [first, *others])


def _matrix_product(operation: Operation, store: LabelStore, doubt: Doubt) -> Labels:
    *added, left, right = _operands(operation)

    def reaching(labels: Labels, factor: Tensor) -> Labels:
        """`[..., row, column]` from `[..., row, k]` labels and a `[..., k, column]` factor."""
        if not (is_zero := _is_constant(store, factor, False)).any():
            return across(labels, [-1])
        counts = (~is_zero).astype(np.float32)
        return reduce(np.bitwise_or, (x * ((labels == x) @ counts > 0) for x in np.unique(labels)))

    if "dist" in operation.name:
        columns = across(store.of(right), [-1]).swapaxes(-1, -2)
        return across(store.of(left), [-1]) | columns
    columns = reaching(store.of(right.mT), left.mT).swapaxes(-1, -2)
    return reaching(store.of(left), right) | columns | _joined(store, added)


def _lookup(operation: Operation, store: LabelStore, doubt: Doubt) -> Labels | None:
    """Each element is compared with a row of a table, or with all of it."""
    values, table = map(store.of, operation.inputs[:2])
    if operation.name == "searchsorted":
        values, table = table, values
        return _unless_mixing(values | across(table, [-1]), [values, table])
    return _unless_mixing(values | across(table).item(), [values, table])


def _nonzero(operation: Operation, store: LabelStore, doubt: Doubt) -> Labels:
    """Positions are no env's values: they may rightly be compared with every env's number."""
    labels = store.of(operation.inputs[0])
    if (labels & ENV_BITS).any():
        doubt(SIZED_BY_VALUES)
    return _CONSTANT | (VARIES | UNSURE) * labels.any()


def _drawing(operation: Operation, store: LabelStore, doubt: Doubt) -> Labels:
    if operation.name in ("multinomial", "_sample_dirichlet"):
        return across(store.of(operation.inputs[0]), [-1]) | VARIES
    is_blind = operation.name.endswith(("_", "_like"))
    return (_overwriting if is_blind else _elementwise)(operation, store, doubt) | VARIES


_NAMES: dict[Rule, str] = {
    _elementwise: "clone _to_copy lift_fresh_copy floor_divide rsub complex polar __xor__ __ixor__",
    _overwriting: "copy fill zero",
    _product: "mul logical_and bitwise_and __and__ __iand__ logical_or bitwise_or __or__ __ior__",
    _where: "where masked_fill",
    _moving: "cat stack repeat roll flip constant_pad_nd tril triu",
    _reducing: "linalg_cross median nanmedian kthvalue mode _is_all_true _is_any_true",
    _along: "cumsum cumprod cummax cummin logcumsumexp sort topk _softmax _log_softmax",
    _matrix_product: "mm bmm addmm baddbmm _cdist_forward _euclidean_dist",
    _lookup: "bucketize searchsorted isin",
    _nonzero: "nonzero",
    _by_sample: """convolution grid_sampler_2d grid_sampler_3d max_pool2d_with_indices avg_pool2d
        max_pool3d_with_indices avg_pool3d linalg_inv_ex _linalg_solve_ex linalg_cholesky_ex
        linalg_solve_triangular        _linalg_det""",
    indexing.read: "index _unsafe_index gather index_select masked_select",
    indexing.write: """index_put _index_put_impl scatter scatter_add scatter_reduce index_add
        index_copy index_fill index_reduce masked_scatter""",
}
_RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}


def rule_for(operation: Operation) -> Rule | None:
    name = operation.name
    if operation.is_random and "attention" not in name:  # which is random only with dropout
        return _drawing
    if rule := _RULES.get(name, _RULES.get(name.removesuffix("_"))):
        return rule
    if name.endswith("_like") or name.startswith("new_"):
        return _overwriting
    return _elementwise if operation.is_pointwise else _reducing if operation.is_reduction else None
