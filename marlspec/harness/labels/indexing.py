"""The labels that a read or a write by index gives.

An index that varies might have chosen any place along its axis, so all those places count. If they
belong to several envs, only the chosen place counts, and the result is unsure.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch

from marlspec._compat.tracing import Operation
from marlspec.harness.labels.store import (
    ENV_BITS,
    UNSURE,
    VARIES,
    Labels,
    LabelStore,
    across,
    is_mixed,
    values_of,
)

Doubt = Callable[[str], None]  # is told why the labels may lack a dependence
SIZED_BY_VALUES = "a tensor's shape depends on the envs' values"
_AMONG_ENVS = "an index chooses among several envs' values"


class _Choice(NamedTuple):
    """The elements that an operation's indices choose.

    Attributes:
        places: Their positions in the flattened tensor, in the shape that a read would have.
        indices: The labels of the indices, which broadcast against `places`.
        varied: The axes whose integer indices are no constants.
        masks: The labels of any boolean indices, which broadcast against the tensor.
    """

    places: Any
    indices: Labels
    varied: list[int]
    masks: Labels


def _choice(operation: Operation, store: LabelStore) -> _Choice:
    given = operation.arguments
    shape = tuple(given["self"].shape)
    cells = np.arange(np.prod(shape, dtype=int)).reshape(shape or (1,))
    masks = np.zeros((), np.int64)
    if operation.name.startswith(("gather", "scatter")):
        axis, labels = given["dim"] % cells.ndim, store.of(given["index"])
        grid: list[Any] = list(np.indices(labels.shape or (1,), sparse=True))
        grid[axis] = values_of(given["index"])
        return _Choice(cells[tuple(grid)], labels, [axis] * bool(labels.any()), masks)
    if "index" in given:
        indices = [None] * (given["dim"] % cells.ndim) + [given["index"].reshape(-1)]
    else:
        indices = given["indices"] if "indices" in given else [given["mask"].expand(shape)]
    numbers: list[Any] = []  # for each axis, a slice or an array
    each, varied = [], []
    for index in indices:
        labels = store.of(index)
        if index is None:
            numbers.append(slice(None))
        elif index.dtype in (torch.bool, torch.uint8):
            numbers += (found := values_of(index).nonzero())
            each.append(np.full(len(found[0]), VARIES * labels.any()))
            masks = masks | labels.reshape(*labels.shape, *(1,) * (cells.ndim - len(numbers)))
        else:
            varied += [len(numbers)] * bool(labels.any())
            numbers.append(values_of(index))
            each.append(labels)
    # NumPy decides where the indexed axes go, so the labels are indexed in the same way.
    joined = reduce(np.bitwise_or, each)
    first = next(i for i, x in enumerate(numbers) if not isinstance(x, slice))
    table = joined.reshape([joined.size if i == first else 1 for i in range(cells.ndim)])
    keys: list[Any] = [x if isinstance(x, slice) else np.zeros_like(joined) for x in numbers]
    keys[first] = np.arange(joined.size).reshape(joined.shape)
    return _Choice(cells[tuple(numbers)], table[tuple(keys)], varied, masks)


def _unmixed(labels: Labels) -> Labels:
    return np.where(is_mixed(labels), VARIES, labels)


def _spans_envs(store: LabelStore, labels: Labels, axes: list[int]) -> bool:
    if not (axes and labels.any()):
        return False
    is_long = any(store.may_span_envs(labels.shape[axis]) for axis in axes)
    return is_long or bool(is_mixed(across(labels, axes)).any())


def read(operation: Operation, store: LabelStore, doubt: Doubt) -> Labels:
    choice, source = _choice(operation, store), np.atleast_1d(store.of(operation.inputs[0]))
    if (choice.masks & ENV_BITS).any():
        doubt(SIZED_BY_VALUES)
        if not operation.inputs[0].is_floating_point():  # the envs' numbers, to tell them apart by
            source = np.where(source & ENV_BITS, source, UNSURE)
    if _spans_envs(store, _unmixed(source), choice.varied):
        doubt(_AMONG_ENVS)
        return source.ravel()[choice.places] | _unmixed(choice.indices) | UNSURE  # type: ignore[no-any-return]
    possible = np.broadcast_to(across(source, choice.varied), source.shape)
    return possible.ravel()[choice.places] | choice.indices  # type: ignore[no-any-return]


def write(operation: Operation, store: LabelStore, doubt: Doubt) -> Labels:
    given, choice = operation.arguments, _choice(operation, store)
    old, places = np.atleast_1d(store.of(given["self"])).copy(), choice.places
    values = store.of(next(given[x] for x in ("values", "src", "source", "value") if x in given))
    if "mask" in given:
        values = values.ravel()[: places.size]
    elif operation.name.startswith("scatter") and values.ndim:
        values = values[tuple(map(slice, places.shape))]
    values = values.reshape(values.shape[max(values.ndim - places.ndim, 0) :])

    def scattered(indices: Labels) -> Labels:
        new = np.zeros(old.size, np.int64)
        np.bitwise_or.at(new, places, np.broadcast_to(values | indices, places.shape))
        return new.reshape(old.shape)

    new = scattered(choice.indices)
    if _spans_envs(store, _unmixed(old) | _unmixed(new), choice.varied):
        doubt(_AMONG_ENVS)
        new = scattered(_unmixed(choice.indices)) | VARIES | UNSURE
    else:
        new = across(new, choice.varied)
    adds = given.get("accumulate") or given.get("reduce") or "_add" in operation.name
    if not (adds or choice.varied or choice.masks.any()):
        old.reshape(-1)[places] = 0
    if choice.masks.any() and len(given.get("indices", ())) == 1 and values.ndim < places.ndim:
        # The same values would go wherever the mask were True. With one row chosen, they may be
        # that row's own, squeezed.
        new = new | np.where(choice.masks, values * (is_mixed(values) | (len(places) != 1)), 0)
    elif choice.masks.any() and (values & ENV_BITS).any():
        doubt(SIZED_BY_VALUES)
    return old | new | choice.masks
