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
        beneath: dict[Key, list[Key]] = defaultdict(list)
        for leaf in leaves:
            path = leaf.key
            if leaf.kind == "info":  # given as info=, so without that part of its key
                at = int(bool(leaf.group))
                path = path[:at] + path[at + 1 :]
            for depth in range(len(path) + 1):
                beneath[path[:depth]].append(leaf.key)
        self.sole = {path: keys[0] for path, keys in beneath.items() if len(keys) == 1}
        self.shared = {path: keys for path, keys in beneath.items() if len(keys) > 1}

    def read(self, value: Any, into: dict[Key, Any], path: Key = ()) -> dict[Key, Any]:
        """Add everything in `value` to `into`, under full keys."""
        if type(value) is dict or (
            not isinstance(value, Tensor) and isinstance(value, Mapping | TensorDictBase)
        ):
            for name, child in value.items():
                key = path + (name if type(name) is tuple else (name,))
                if type(child) is Tensor and key not in self.shared:  # spares a call
                    into[self.sole.get(key, key)] = child
                else:
                    self.read(child, into, key)
        elif value is not None:
            if (keys := self.shared.get(path)) is None:
                into[self.sole.get(path, path or ("(bare value)",))] = value
            else:
                names = ", ".join(dotted(key[len(path) :]) for key in keys)
                message = f"one value was given for {len(keys)} features"
                problem = Problem("missing_key", message, path or None, f"give a dict of {names}")
                into.update(dict.fromkeys(keys, problem))
        return into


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


def own(values: Mapping[Key, Tensor]) -> dict[Key, Tensor]:
    """Copies that nobody else holds, without gradients."""
    return {k: (v.detach() if v.requires_grad else v).clone() for k, v in values.items()}
