"""Between nested tensordicts, specs or dicts, and flat dicts."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from tensordict import LazyStackedTensorDict, is_tensor_collection
from tensordict.utils import is_non_tensor
from torch import Tensor
from torchrl.data import Composite

from marlspec.layout.leaves import member
from marlspec.problems import Key


def flatten(data: Any, splits: Mapping[Key, int] | None = None, prefix: Key = ()) -> dict[Key, Any]:
    """The entries of a tensordict or a `Composite`, under tuple keys.

    At each key in `splits`, it is taken apart along that axis, into members "#0", "#1" and so on.
    """
    dim = splits.get(prefix) if splits else None
    if dim is not None and dim < data.ndim:
        children = {member(i): part for i, part in enumerate(data.unbind(dim))}
    else:
        children = dict(items_of(data))
    flat = {}
    for name, child in children.items():
        if type(child) is not Tensor and is_branch(child):
            flat.update(flatten(child, splits, (*prefix, name)))
        elif child is not None:
            flat[(*prefix, name)] = child
    return flat


def items_of(data: Any) -> Iterable[tuple[Any, Any]]:
    """As `data.items()`, which fails on a lazy stack whose members differ in shape."""
    if isinstance(data, LazyStackedTensorDict):
        return [(name, _stacked(data, name)) for name in data.keys()]
    return data.items()  # type: ignore[no-any-return]


def is_branch(entry: Any) -> bool:
    holds_tensors = is_tensor_collection(entry) and not is_non_tensor(entry)
    return holds_tensors or isinstance(entry, Composite)


def _stacked(data: LazyStackedTensorDict, name: str) -> Any:
    """An entry of a lazy stack; a list where its members differ in shape."""
    try:
        return data.get(name)
    except RuntimeError:
        return [part.get(name) for part in data.tensordicts]


def nest(values: Mapping[Key, Any], paths: Mapping[Key, Key] | None = None) -> dict[str, Any]:
    """The nested dict that flat `values` spell out, or that `paths` do for their keys."""
    root: dict[str, Any] = {}
    for key in values if paths is None else paths:
        match key if paths is None else paths[key]:
            case (name,):
                root[name] = values[key]
            case (*parents, name):
                node = root
                for parent in parents:
                    node = node.setdefault(parent, {})
                node[name] = values[key]
    return root
