"""Between flat `{key: tensor}` dicts and TensorDicts, along a structure worked out once."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from marlspec._compat.tensordicts import batch_size_of, entries, unchecked
from marlspec.envs.env_mask import EnvMask
from marlspec.layout.leaves import Leaf
from marlspec.layout.nesting import Nesting
from marlspec.layout.shorthand import Shorthand
from marlspec.problems import Key


class Tree:
    """The nesting of some leaves. `dropped` keys do not go on to the next step."""

    def __init__(
        self,
        leaves: Collection[Leaf],
        nesting: Nesting | None,
        dropped: Collection[Key] = (),
        prefix: Key = (),
    ) -> None:
        self.batch_size, depth = nesting.shape(prefix) if nesting else torch.Size(), len(prefix)
        self.keys = [(leaf.key[depth], leaf.key) for leaf in leaves if len(leaf.key) == depth + 1]
        self.skipped = {name for name, _ in self.keys}
        self.skipped.update(key[depth] for key in dropped if len(key) == depth + 1)
        self.branches: dict[str, Tree] = {}
        keys = (*(leaf.key for leaf in leaves), *dropped)
        for name in dict.fromkeys(key[depth] for key in keys if len(key) > depth + 1):
            below = [leaf for leaf in leaves if leaf.key[depth] == name]
            gone = [key for key in dropped if key[depth] == name]
            self.branches[name] = Tree(below, nesting, gone, (*prefix, name))
        self.filled: dict[str, Tree] = {
            name: tree for name, tree in self.branches.items() if tree.keys or tree.filled
        }

    def build(self, values: Mapping[Key, Tensor], device: torch.device | None) -> TensorDict:
        data = {}
        for name, tree in self.filled.items():
            data[name] = tree.build(values, device)
        for name, key in self.keys:
            data[name] = values[key]
        return unchecked(data, self.batch_size, device)

    def read(self, source: Any, into: dict[Key, Any]) -> dict[Key, Any]:
        """Add whichever of the leaves `source` holds to `into`."""
        data = entries(source) if type(source) is TensorDict else source
        for name, key in self.keys:
            if (value := data.get(name, None)) is not None:
                into[key] = value
        for name, tree in self.filled.items():
            child = data.get(name, None)
            if type(child) is TensorDict or isinstance(child, TensorDictBase):
                tree.read(child, into)
        return into

    def carry(
        self,
        source: Any,
        values: Mapping[Key, Tensor],
        cleared: EnvMask | None,
        device: torch.device | None,
    ) -> TensorDict:
        """The next step's input: `values`, and the other entries of `source`.

        As in TorchRL, a partial reset zeroes those other entries in the `cleared` envs.
        """
        data = {}
        is_plain = type(source) is TensorDict
        for name, value in (entries(source) if is_plain else source).items():
            if name in self.skipped:
                continue
            if name in self.branches:
                child = self.branches[name].carry(value, values, cleared, device)
                if entries(child):
                    data[name] = child
            elif isinstance(value, Tensor):
                data[name] = cleared.clear(value) if cleared else value
            elif type(value) is TensorDict:
                data[name] = _BARE.carry(value, values, cleared, device)
            elif cleared and isinstance(value, TensorDictBase) and not value.is_empty():
                data[name] = value.apply(cleared.clear)
            else:
                data[name] = value.copy()
        for name, tree in self.filled.items():
            if name not in data:
                data[name] = tree.build(values, device)
        for name, key in self.keys:
            data[name] = values[key]
        return unchecked(data, batch_size_of(source) if is_plain else source.batch_size, device)


_BARE = Tree((), None)


class IrregularTree(Tree):
    """For unlike agents, entries that are not tensors, and those that a step may lack."""

    def __init__(self, leaves: Collection[Leaf], nesting: Nesting, shorthand: Shorthand) -> None:
        self.nesting, self.shorthand, self.batch_size = nesting, shorthand, nesting.batch_size
        self.wanted = dict.fromkeys(leaf.key for leaf in leaves)

    def build(self, values: Mapping[Key, Tensor], device: torch.device | None) -> TensorDict:
        held = {key: values[key] for key in self.wanted if key in values}
        return self.nesting.tensordict(held, self.batch_size, device)

    def read(self, source: Any, into: dict[Key, Any]) -> dict[Key, Any]:
        for name in dict.fromkeys(key[0] for key in self.wanted):
            if (child := source.get(name, None)) is not None:
                found = self.shorthand.read(child, {}, (name,))
                into.update((key, value) for key, value in found.items() if key in self.wanted)
        return into


def loose_tensordict(nested: Any, nesting: Nesting, device: torch.device, key: Key = ()) -> Any:
    """A TensorDict of values that may be wrong, so that marlspec, not tensordict, says how."""
    if not isinstance(nested, dict):
        return nested
    data = {name: loose_tensordict(x, nesting, device, (*key, name)) for name, x in nested.items()}
    is_stack = any(key[: len(group)] == group for group in nesting.unlike)
    return unchecked(data, nesting.batch_size if is_stack else nesting.shape(key), device)
