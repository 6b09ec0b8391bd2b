"""Made-up but valid inputs for a policy, in a batch of any shape."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.envs import EnvBase

from marlspec.harness.findings import Skip
from marlspec.harness.plays.actions import Actions
from marlspec.harness.resizing import unused_primes
from marlspec.layout.axes import UNBOUNDED, Axis
from marlspec.layout.layout import Layout
from marlspec.layout.leaves import OBSERVED, Leaf
from marlspec.layout.reading import base_of
from marlspec.layout.validation.foreign import EnvSpecs
from marlspec.layout.validation.rules import align
from marlspec.problems import Key

Batch = tuple[Axis, ...]
Values = dict[Key, Tensor]
IS_INIT = ("is_init",)


class Inputs:
    """Makes up a policy's inputs. `observed` and `actions` are the leaves of a single env."""

    def __init__(self, source: Layout | EnvBase, device: torch.device) -> None:
        self.device, self.batch_size = device, tuple(source.batch_size)
        own = source if isinstance(source, Layout) else vars(source).get("layout")
        self.layout = own if isinstance(own, Layout) else vars(base_of(source)).get("layout")
        if isinstance(self.layout, Layout) and self.layout.nesting.unlike:
            raise Skip("inputs cannot be made up for stacked specs that differ")
        leaves: list[Leaf] = []
        self.carried: set[Key] | None = None  # the keys that an env passes on; None for a layout
        if isinstance(source, EnvBase):
            specs = EnvSpecs(source)
            if specs.splits:
                raise Skip("inputs cannot be made up for stacked specs that differ")
            masks = {leaf.key for leaf in specs.of("action_mask")}
            actions = [x if x.mask in masks else replace(x, mask=None) for x in specs.actions]
            leaves = [*specs.leaves.values(), *actions]
            self.groups, self.carried = specs.groups, {*specs.leaves, *specs.inputs}
        if isinstance(own, Layout):  # it knows the names of axes, and which masks go with what
            leaves = [*(x for x in leaves if x.key not in own.tensors), *own.tensors.values()]
            self.groups = own.groups
        leaves = [leaf.under(()) for leaf in leaves]
        self.observed = {x.key: x for x in leaves if x.kind in (*OBSERVED, "flag")}
        self.actions = [x for x in leaves if x.kind == "action"]
        self.rewards = [x for x in leaves if x.kind == "reward"]
        self.spare = unused_primes({n for leaf in leaves for n in leaf.shape})
        self.length = next(self.spare)  # of unbounded axes

    def owner(self, key: Key) -> str | None:
        """The group whose agent axis an entry under this key should have."""
        if key in self.observed:
            return self.observed[key].group
        if isinstance(self.layout, Layout) and (group := self.layout.nesting.group_of(key[:-1])):
            return group.name
        return key[0] if len(key) > 1 and key[0] in self.groups else None

    def draw(
        self, batch: Batch, subseed: int, scale: float = 1, acted: Iterable[Key] = ()
    ) -> Values:
        """Draw inputs. `scale` multiplies unbounded features. `acted` are actions to include."""
        values: Values = {}
        for i, leaf in enumerate(self.observed.values()):
            leaf = self.sized(leaf, batch)
            if leaf.kind == "action_mask":
                coins = Actions(subseed=subseed).choose(
                    replace(leaf, n=None, dtype=torch.bool), {}, i, 0
                )
                one = Actions(subseed=subseed).choose(self._one_option(leaf), {}, i, 1)
                value = (coins | one).to(leaf.dtype)
            elif leaf.kind == "padding":
                lengths = 1 + torch.randint(
                    leaf.shape[-1], (*leaf.shape[:-1], 1), generator=_seeded(subseed)
                )
                value = torch.arange(leaf.shape[-1]) < lengths
            elif leaf.kind == "flag" or leaf.key[-1] == "is_init":
                value = torch.zeros(leaf.shape, dtype=leaf.dtype)
            else:
                value = Actions(subseed=subseed).choose(leaf, {}, i, 0)
                if value.is_floating_point() and leaf.low is None and leaf.high is None:
                    value = value * scale
            values[leaf.key] = value
        for leaf in self.observed.values():
            if leaf.variable and leaf.mask:
                values[leaf.key] = values[leaf.key] * align(values[leaf.mask], values[leaf.key])
        for leaf in self.actions:
            if leaf.key in acted:
                values[leaf.key] = Actions(subseed=subseed).choose(leaf.under(batch), values, 0, 0)
        return {key: value.to(self.device) for key, value in values.items()}

    def sized(self, leaf: Leaf, batch: Batch) -> Leaf:
        axes = (a._replace(size=self.length) if a.size == UNBOUNDED else a for a in leaf.axes)
        return replace(leaf, axes=(*batch, *axes))

    @staticmethod
    def _one_option(mask: Leaf) -> Leaf:
        return replace(mask, one_hot=True, dtype=torch.bool, mask=None)

    def pack(self, values: Values, batch: Batch) -> TensorDict:
        size = [axis.size for axis in batch]
        data = TensorDict(batch_size=size)
        for group, count in self.groups.items():
            key: Key = (group,)
            own: Sequence[int] = (count,)
            if isinstance(self.layout, Layout):
                key = self.layout.key_of(group)
                own = self.layout.nesting.shape(key)[len(self.layout.batch_size) :]
            data[key] = TensorDict(batch_size=[*size, *own])
        for key, value in values.items():
            data.set(key, value.clone())
        return data

    def name(self, shape: Sequence[int], batch: Batch) -> list[Axis]:
        """A tensor's axes, with names where their sizes or their order identify them."""
        leaves = [self.sized(leaf, batch) for leaf in self.observed.values() if leaf.kind != "flag"]
        for leaf in leaves:
            if leaf.shape == tuple(shape):
                return [axis._replace(padded=False) for axis in leaf.axes]
        names: dict[int, set[str | None]] = {}
        for axis in (axis for leaf in leaves for axis in leaf.axes if axis.size > 1):
            names.setdefault(axis.size, set()).add(axis.name)
        return [
            Axis(next(iter(names[n])) if len(names.get(n, ())) == 1 else None, n) for n in shape
        ]


def _seeded(subseed: int) -> torch.Generator:
    return torch.Generator().manual_seed(subseed)
