"""Reading flat `{key: value}` dicts from what hooks return, and from tensordicts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from tensordict import NonTensorData, NonTensorStack, TensorDictBase
from tensordict.utils import is_non_tensor
from torch import Tensor

from marlspec.layout.flat import is_branch, items_of
from marlspec.layout.leaves import Leaf, member, public
from marlspec.layout.nesting import Nesting
from marlspec.problems import Key, Problem, dotted


class Shorthand:
    """Where a tensor may stand for a dict: wherever just one of `leaves` lies beneath."""

    def __init__(self, leaves: Iterable[Leaf] = ()) -> None:
        beneath: dict[Key, list[Key]] = defaultdict(list)
        for key, kind in {public(leaf.key): leaf.kind for leaf in leaves}.items():
            path = key
            if kind == "info" and "info" in key:  # given as info=, so without that part of its key
                path = key[: key.index("info")] + key[key.index("info") + 1 :]
            for depth in range(len(path) + 1):
                beneath[path[:depth]].append(key)
        self.sole = {path: keys[0] for path, keys in beneath.items() if len(keys) == 1}
        self.shared = {path: keys for path, keys in beneath.items() if len(keys) > 1}

    def read(self, value: Any, into: dict[Key, Any], path: Key = ()) -> dict[Key, Any]:
        """Add everything in `value` to `into`, under full keys."""
        if type(value) is dict or _is_dict(value):
            for name, child in value.items() if type(value) is dict else items_of(value):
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


class IrregularShorthand(Shorthand):
    """It also reads entries that are not tensors, and a group of unlike agents as a list."""

    def __init__(self, nesting: Nesting, leaves: Iterable[Leaf] = ()) -> None:
        super().__init__(leaves)
        self.nesting, self.rank = nesting, len(nesting.batch_size)
        self.objects = {x.key: x for x in nesting.leaves if not x.is_tensor}
        # The number of axes that each agent's own tensor has after the batch's.
        self.unlike = {
            public(x.key): len(x.frame().axes) - x.lead
            for x in nesting.leaves
            if x.agent is not None
        }
        self.alike = {
            x.key: x
            for x in nesting.leaves
            if x.group and x.agent is None and self._unlike_group(x.key)
        }

    def _unlike_group(self, key: Key) -> Any:
        group = self.nesting.group_of(key)
        return group if group and group.key in self.nesting.unlike else None

    def read(self, value: Any, into: dict[Key, Any], path: Key = ()) -> dict[Key, Any]:
        each: dict[Key, dict[int, Any]] = defaultdict(dict)
        self._read(value, path, None, into, each)
        for key, parts in each.items():
            group = self._unlike_group(key)
            if key in self.alike and key not in self.unlike:
                into[key] = _stacked(parts, self.alike[key], group.size)
                continue
            for agent, part in parts.items():
                into[(*group.key, member(agent), *group.inner(key))] = part
        return into

    def _read(
        self, value: Any, path: Key, agent: int | None, into: dict[Key, Any], each: dict[Key, Any]
    ) -> None:
        """What belongs to one `agent` of a group of unlike ones goes to `each`, under its key."""
        key = self.sole.get(path, path)
        is_dict = _is_dict(value)
        if key in self.objects and (path == key or not (is_dict or value is None)):
            into[key] = _as_non_tensor(value, self.objects[key])
            return
        group = self._unlike_group(key) if agent is None and public(key) == key else None
        if group and (parts := self._by_agent(value, key, path == group.key)) is not None:
            if len(parts) != group.size:
                message = f"there are values for {len(parts)} agents, not {group.size}"
                into[key] = Problem("wrong_shape", message, key, "give a list with one for each")
            for i, part in enumerate(parts[: group.size]):
                self._read(part, path, i, into, each)
        elif is_dict:
            for name, child in items_of(value):
                inner = path + (name if type(name) is tuple else (name,))
                self._read(child, inner, agent, into, each)
        elif agent is None:
            super().read(value, into, path)
        elif value is not None:
            each[key][agent] = value

    def _by_agent(self, value: Any, key: Key, is_group: bool) -> Any:
        if isinstance(value, list | tuple):
            return value
        if isinstance(value, TensorDictBase) and is_group and value.ndim > self.rank:
            return value.unbind(-1)
        if isinstance(value, Tensor) and key in self.unlike and value.ndim > self.unlike[key]:
            return value.unbind(-self.unlike[key] - 1)
        return None


def _is_dict(value: Any) -> bool:
    if isinstance(value, Tensor) or is_non_tensor(value):
        return False
    return isinstance(value, Mapping) or is_branch(value)


def _stacked(parts: Mapping[int, Any], leaf: Leaf, agents: int) -> Any:
    """One value for each agent as one tensor, with the agent axis before the feature's own."""
    values, own = list(parts.values()), len(leaf.frame().axes) - leaf.lead
    forms = {
        (x.shape, x.dtype) if isinstance(x, Tensor) and x.ndim >= own else None for x in values
    }
    if len(values) == agents and len(forms) == 1 and None not in forms:
        return torch.stack(values, -own - 1)
    message = "the layout has one feature here for all agents, but their values differ in form"
    hint = "give each agent a tensor of the same shape and dtype, or declare a list"
    return Problem("wrong_shape", message, leaf.key, hint, expected=str(leaf))


def _as_non_tensor(value: Any, leaf: Leaf, axis: int = 0) -> Any:
    """A list has one value for each env, and then for each agent. Any other value is shared."""
    if is_non_tensor(value):
        return value
    if axis < leaf.lead and isinstance(value, list) and len(value) == leaf.shape[axis]:
        return NonTensorStack(*(_as_non_tensor(part, leaf, axis + 1) for part in value))
    return NonTensorData(value, batch_size=leaf.shape[axis:])
