"""Nested tensordicts and specs as flat dicts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensordict import LazyStackedTensorDict, is_tensor_collection
from tensordict.utils import is_non_tensor
from torch import Tensor
from torchrl.data import Composite

from marlspec.problems import Key


def flatten(data: Any, splits: Mapping[Key, int] | None = None, prefix: Key = ()) -> dict[Key, Any]:
    """The entries of a tensordict or a `Composite`, under tuple keys.

    At each key in `splits`, it is taken apart along that axis, into members "#0", "#1" and so on.
    """
    dim = splits.get(prefix) if splits else None
    if dim is not None and dim < data.ndim:
        children = {f"#{i}": member for i, member in enumerate(data.unbind(dim))}
    elif isinstance(data, LazyStackedTensorDict):
        children = {name: _stacked(data, name) for name in data.keys()}
    else:
        children = dict(data.items())
    flat = {}
    for name, child in children.items():
        if type(child) is not Tensor and _is_branch(child):
            flat.update(flatten(child, splits, (*prefix, name)))
        elif child is not None:
            flat[(*prefix, name)] = child
    return flat


def _is_branch(entry: Any) -> bool:
    holds_tensors = is_tensor_collection(entry) and not is_non_tensor(entry)
    return holds_tensors or isinstance(entry, Composite)


def _stacked(data: LazyStackedTensorDict, name: str) -> Any:
    """An entry of a lazy stack; a list where its members differ in shape."""
    try:
        return data.get(name)
    except RuntimeError:
        return [member.get(name) for member in data.tensordicts]
