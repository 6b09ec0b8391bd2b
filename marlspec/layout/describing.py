"""A layout as plain data, in the layout file's format."""

from __future__ import annotations

import json
import math
import warnings
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.data import NonTensor

from marlspec.layout.axes import Axis, dtype_name
from marlspec.layout.entries import KEYWORDS, as_keyword
from marlspec.layout.features import Choice, Feature, Flag, Integer, Real
from marlspec.layout.groups import Entry, Group
from marlspec.layout.leaves import OBSERVED
from marlspec.layout.nesting import Branch
from marlspec.layout.schema import FORMAT, USUAL_REWARD
from marlspec.problems import Key, dotted, refusal


def describe_layout(
    envs: Any,
    horizon: int | None,
    groups: Sequence[Group],
    entries: Sequence[Entry],
    branches: Sequence[Branch],
) -> dict[str, Any]:
    """Entries go under their keywords where those can say them, and otherwise under "leaves"."""
    for entry in entries:
        for feature in entry.features.values():
            _refuse_unknown_spec(feature, entry.key)
    by_name, leaves = {group.name: group for group in groups}, []
    owners: dict[str | None, dict[str, Any]] = {None: {}}
    for group in groups:
        owners[group.name] = {"agents": list(group.names or ()) or group.size}
        if group.key != (group.name,):
            owners[group.name]["key"] = _describe_key(group.key)
        if group.turns:
            owners[group.name]["turns"] = True
    actions = {entry.key for entry in entries if entry.kind == "action"}
    for (owner, kind), run in groupby(entries, lambda entry: (entry.group, entry.kind)):
        own = list(run)
        is_apart = kind not in OBSERVED or actions.isdisjoint(entry.key for entry in own)
        if is_apart and (argument := as_keyword(own, by_name.get(owner or ""))) is not None:
            owners[owner][KEYWORDS[kind]] = _describe(argument)
            continue
        for entry in own:
            if owner and entry.key == by_name[owner].turn:  # `turns` declares it
                continue
            leaf = {"key": _describe_key(entry.key), "kind": kind, "group": owner}
            leaves.append(_given(leaf | {"feature": _describe(entry.feature)}))
    shared = owners.pop(None)
    for described in owners.values():
        if described.setdefault("reward", None) == USUAL_REWARD:
            del described["reward"]
    flags = shared.pop("flags", False)
    composites = list(map(_describe_branch, branches))
    top = {"format": FORMAT, "envs": list(envs) if isinstance(envs, tuple) else envs}
    top |= {"horizon": horizon} | ({} if flags is True else {"flags": flags})
    rest = {"shared": shared, "leaves": leaves, "composites": composites}
    return top | {"groups": owners} | {name: part for name, part in rest.items() if part}


def _describe_branch(branch: Branch) -> dict[str, Any]:
    if branch.data_cls not in (None, TensorDict):
        message = f"{dotted(branch.key)}: a layout file holds no code, so it leaves out the class"
        warnings.warn(f"{message} {branch.data_cls.__name__}", stacklevel=2)
    key, shape = _describe_key(branch.key), _describe_shape(branch.axes)
    data_cls = "TensorDict" if branch.data_cls is TensorDict else None
    return _given({"key": key, "shape": shape, "spec": branch.spec, "data_cls": data_cls})


def _refuse_unknown_spec(feature: Feature, key: Key) -> None:
    is_plain = type(feature.given) is NonTensor and not any(x.variable for x in feature.axes)
    if feature.given is not None and not is_plain:
        hint = "declare it with ms.Real and its kin, or keep the layout in Python or in a pickle"
        raise refusal(f"a layout file cannot hold this {feature!r}", hint, key, "bad_file")


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _describe_key(key: Key) -> str | list[str]:
    return key[0] if len(key) == 1 else list(key)


def _describe_shape(axes: Sequence[Axis]) -> int | str:
    shape = " ".join(map(str, axes))
    return int(shape) if shape.isdigit() and shape != "0" else shape


def _describe(node: Any) -> Any:
    if isinstance(node, dict):
        return {name: _describe(child) for name, child in node.items()}
    if isinstance(node, tuple):
        return list(map(_describe, node))
    if not isinstance(node, Feature):
        return node
    return _describe_feature(node) if node.given is None else _describe_non_tensor(node)


def _describe_non_tensor(feature: Feature) -> dict[str, Any]:
    spec: Any = feature.given
    example = spec.example_data
    try:
        example = json.loads(json.dumps(example, allow_nan=False))
    except (TypeError, ValueError):
        message = f"a layout file leaves out a NonTensor's example_data of {type(example)}"
        warnings.warn(
            f"{message}, since it holds only text, numbers, lists and dicts", stacklevel=2
        )
        example = None
    batched = getattr(spec, "batched", False) or None
    shape = _describe_shape(feature.axes)
    return _given({"type": "non_tensor", "shape": shape, "example": example, "batched": batched})


def _describe_feature(feature: Feature) -> dict[str, Any]:
    kind = next(x for x in (Real, Integer, Flag, Choice) if isinstance(feature, x))
    usual = {Real: torch.float32, Flag: torch.bool}.get(kind, torch.int64)
    return _given(
        {
            "type": kind.__name__.lower(),
            "n": list(feature.n) if isinstance(feature.n, tuple) else feature.n,
            "shape": _describe_shape(feature.axes) if feature.axes or not feature.n else None,
            "low": _describe_bound(feature.low),
            "high": _describe_bound(feature.high),
            "dtype": None if feature.dtype is usual else dtype_name(feature.dtype),
            "one_hot": feature.one_hot or None,
            "masked": feature.masked or None,
            "history": feature.history,
            "spec": feature.spec,
        }
    )


def _describe_bound(bound: Tensor | None) -> Any:
    if bound is None or bound.ndim:
        return bound if bound is None else list(map(_describe_bound, bound))
    number = bound.item()
    if math.isinf(number):
        return str(number)  # JSON has no infinity
    if bound.dtype is torch.float32:  # 0.1, not 0.10000000149011612, if that reads back the same
        short = float(str(bound.numpy()))
        return short if torch.tensor(short, dtype=torch.float32, device="cpu") == bound else number
    return number
