"""The shape of each Composite that holds a layout's leaves, and of its tensordict."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase, is_tensorclass
from torch import Tensor

from marlspec.layout.axes import Axis
from marlspec.layout.groups import Group
from marlspec.layout.leaves import SPECS, Leaf, member, public
from marlspec.problems import Key, dotted, refusal

Sizes = tuple[int, ...]


@dataclass(frozen=True)
class Branch:
    """A Composite whose axes, after the env's, are declared. `spec` is None for all five specs.

    `data_cls` is TorchRL's: the class of the tensordict, which may be a tensorclass.
    """

    key: Key
    axes: tuple[Axis, ...]
    spec: str | None = None
    data_cls: type | None = None


class Nesting:
    """A Composite has the agent axis if it is a group's, or in one, and holds only agents' leaves.

    Attributes:
        leaves: Every leaf of the layout.
        groups: Every group, by key.
        tensorclasses: The classes of the entries that are not plain tensordicts, by key.
        unlike: The groups whose agents differ, by key.
        lazy: Those of them whose tensors cannot be stacked.
    """

    def __init__(
        self,
        batch_size: torch.Size,
        groups: Sequence[Group],
        leaves: Sequence[Leaf],
        declared: Mapping[tuple[str | None, Key], Sizes],
        classes: Mapping[tuple[str | None, Key], Any] = {},
    ) -> None:
        self.batch_size, self.declared, self.classes = batch_size, declared, classes
        self.tensorclasses = {key: x for (_, key), x in classes.items() if is_tensorclass(x)}
        self.leaves, self.groups = leaves, {group.key: group for group in groups}
        self._beneath: dict[Key, list[Leaf]] = defaultdict(list)
        forms = defaultdict(list)
        by_name = {group.name: group for group in groups}
        for leaf in leaves:
            key = public(leaf.key)
            for depth in range(len(key)):
                self._beneath[key[:depth]].append(leaf)
            if leaf.agent is not None:
                forms[by_name[leaf.group or ""], leaf.spec, key].append((leaf.shape, leaf.dtype))
        self.unlike = {group.key: group for group, *_ in forms}
        self.lazy = {g.key for (g, *_), x in forms.items() if len(set(x)) > 1}
        self._usual = {key: self._usual_sizes(key) for key in self._beneath}

    def group_of(self, key: Key) -> Group | None:
        """The group whose Composite this key names, or lies in."""
        return next(filter(None, (self.groups.get(key[: i + 1]) for i in range(len(key)))), None)

    def _usual_sizes(self, key: Key) -> Sizes:
        group = self.group_of(key)
        is_agents = group and all(leaf.group == group.name for leaf in self._beneath.get(key, ()))
        return (group.size,) if group and is_agents else ()

    def sizes(self, key: Key, spec: str) -> Sizes:
        """A Composite's sizes after the env's, in one of the five specs."""
        own = self.declared.get((spec, key), self.declared.get((None, key)))
        return self.default_sizes(key, spec) if own is None else own

    def data_cls(self, key: Key, spec: str) -> Any:
        return self.classes.get((spec, key), self.classes.get((None, key)))

    def default_sizes(self, key: Key, spec: str) -> Sizes:
        return max(self._usual.get(key, ()), self.sizes(key[:-1], spec), key=len) if key else ()

    def shape(self, key: Key) -> torch.Size:
        """A tensordict's batch size: that of its Composite, in the first spec that suits it all."""
        leaves = self._beneath.get(key, ()) if key else ()
        for spec in dict.fromkeys(x for x in SPECS for leaf in leaves if leaf.spec == x):
            sizes = self.sizes(key, spec)
            if not self.declared or all(self._starts_with(leaf, sizes) for leaf in leaves):
                return torch.Size((*self.batch_size, *sizes))
        return self.batch_size

    def _starts_with(self, leaf: Leaf, sizes: Sizes) -> bool:
        own = tuple(leaf.shape[len(self.batch_size) :])
        if leaf.agent is not None and (group := self.group_of(leaf.key)):
            own = (group.size, *own)
        return own[: len(sizes)] == sizes

    def check(self) -> None:
        """Refuse a Composite that cannot hold what lies in it."""
        for spec, key in self.declared:
            if spec is None and key not in self._beneath:
                hint = "check the key; for an empty Composite, name its spec="
                raise refusal("no leaf lies in this Composite", hint, key)
        for key in self._beneath if self.declared else ():
            for leaf in self._beneath[key]:
                sizes, outer = self.sizes(key, leaf.spec), self.sizes(key[:-1], leaf.spec)
                if not self._starts_with(leaf, sizes) or sizes[: len(outer)] != outer:
                    message = f"a Composite of {[*self.batch_size, *sizes]} does not fit "
                    message += f"{dotted(leaf.key)}, {leaf}, and the Composites around it"
                    raise refusal(message, "give it axes that its leaves start with", key)
        for key, group in self.unlike.items():
            if self.shape(key)[len(self.batch_size) :] != (group.size,):
                message = (
                    "unlike agents are stacked along the agent axis, which this Composite lacks"
                )
                raise refusal(message, "move its per-env entries out of the group", key)

    def tensordict(
        self, values: Mapping[Key, Any], batch: torch.Size, device: torch.device | None
    ) -> TensorDictBase:
        """Flat values, which start with `batch`, nested and with unlike agents stacked."""
        rank = len(self.batch_size)

        def build(key: Key, held: Mapping[Key, Any], is_member: bool) -> TensorDictBase:
            if key in self.unlike and not is_member:
                parts = [build(key, own, True) for own in members(held, self.unlike[key].size)]
                if key in self.lazy:
                    return LazyStackedTensorDict(*parts, stack_dim=len(batch))
                return torch.stack(parts, len(batch))  # type: ignore[arg-type]
            data = TensorDict({}, (*batch, *self.shape(key)[rank + is_member :]), device=device)
            for name in dict.fromkeys(path[0] for path in held):
                inner = {path[1:]: x for path, x in held.items() if path[0] == name}
                data.set(name, inner[()] if () in inner else build((*key, name), inner, is_member))
            return (
                self.tensorclasses[key].from_tensordict(data) if key in self.tensorclasses else data
            )

        def members(held: Mapping[Key, Tensor], size: int) -> list[dict[Key, Any]]:
            each: dict[str, dict[Key, Any]] = {member(i): {} for i in range(size)}
            for path, value in held.items():
                if path[0] in each:
                    each[path[0]][path[1:]] = value
                else:
                    for own, part in zip(each.values(), value.unbind(len(batch))):
                        own[path] = part
            return list(each.values())

        return build((), values, False)
