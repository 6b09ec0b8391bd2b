"""Between the nested dicts that hooks exchange and flat `{key: tensor}` dicts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor

from marlspec.layout.leaves import Leaf
from marlspec.problems import Key, Problem, dotted


class Shorthand:
    """Where a tensor may stand for a dict: wherever just one of `leaves` lies beneath."""

    def __init__(self, leaves: Iterable[Leaf] = ()) -> None:
        self.beneath: dict[Key, list[Key]] = defaultdict(list)
        for leaf in leaves:
            path = leaf.key
            if leaf.kind == "info":  # given as info=, so without that part of its key
                at = int(bool(leaf.group))
                path = path[:at] + path[at + 1 :]
            for depth in range(len(path) + 1):
                self.beneath[path[:depth]].append(leaf.key)
        self.beneath = dict(self.beneath)

    def read(self, value: Any, into: dict[Key, Any], path: Key = ()) -> dict[Key, Any]:
        """Add everything in `value` to `into`, under full keys."""
        if type(value) is dict or (
            not isinstance(value, Tensor) and isinstance(value, Mapping | TensorDictBase)
        ):
            for name, child in value.items():
                self.read(child, into, path + (name if type(name) is tuple else (name,)))
        elif value is not None:
            keys = self.beneath.get(path)
            if keys is None:
                into[path or ("(bare value)",)] = value
            elif len(keys) == 1:
                into[keys[0]] = value
            else:
                names = ", ".join(dotted(key[len(path) :]) for key in keys)
                message = f"one value was given for {len(keys)} features"
                problem = Problem("missing_key", message, path or None, f"give a dict of {names}")
                into.update(dict.fromkeys(keys, problem))
        return into


def nest(values: Mapping[Key, Any]) -> dict[str, Any]:
    """The nested dict that flat `values` spell out."""
    root: dict[str, Any] = {}
    for key, value in values.items():
        node = root
        for name in key[:-1]:
            node = node.setdefault(name, {})
        node[key[-1]] = value
    return root


def own(values: Mapping[Key, Tensor]) -> dict[Key, Tensor]:
    """Copies that nobody else holds, without gradients."""
    return {k: (v.detach() if v.requires_grad else v).clone() for k, v in values.items()}
