"""Random actions that respect masks and stay moderate on open sides."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import TensorSpec
from torchrl.envs import EnvBase

from marlspec.layout.bounds import limits
from marlspec.layout.flat import flatten
from marlspec.layout.layout import Layout
from marlspec.layout.leaves import Leaf
from marlspec.layout.shorthand import IrregularShorthand
from marlspec.layout.specs import Device, closed_bounds, leaf_spec
from marlspec.problems import Key, refusal


class RandomPolicy:
    """Uniform legal actions, for collectors and batched envs, which sample past masks.

    Args:
        source: A layout, or any TorchRL env.

    Raises:
        SpecError: When called on a tensordict that lacks an action's mask.

    Examples:
        >>> from marlspec.examples import PredatorPrey
        >>> env = PredatorPrey(envs=2)
        >>> env.rollout(3, RandomPolicy(env), break_when_any_done=False).batch_size
        torch.Size([2, 3])
    """

    def __init__(self, source: Layout | EnvBase) -> None:
        layout = source if isinstance(source, Layout) else Layout.from_env(source)
        self.actions = [x.under(()) for x in layout.all_leaves if x.kind == "action"]
        self.nesting, self.specs = layout.nesting, dict[Any, TensorSpec]()
        is_unlike = any(leaf.agent is not None for leaf in self.actions)
        self.unlike = IrregularShorthand(layout.resize(envs=None).nesting) if is_unlike else None

    def __call__(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self.fill(tensordict, {}, tensordict.device)

    def fill(
        self, data: TensorDictBase, masks: Mapping[Key, Tensor], device: Device
    ) -> TensorDictBase:
        """Write the actions into `data`. `masks` serve where it holds none."""
        if device is None:
            device = next((v.device for v in flatten(data).values() if isinstance(v, Tensor)), None)
        batch, rank = data.batch_size, len(self.nesting.batch_size)
        given = self.unlike.read(data.exclude("next"), {}) if self.unlike else data
        drawn = {}
        for leaf in self.actions:
            legal = given.get(leaf.mask, masks.get(leaf.mask)) if leaf.mask else None
            drawn[leaf.key] = self._draw(leaf, legal, batch, device)
        if self.unlike:
            return data.update(self.nesting.tensordict(drawn, batch, data.device))
        for key, value in drawn.items():
            for prefix in (key[:depth] for depth in range(1, len(key))):
                if data.get(prefix, None) is None:
                    data[prefix] = TensorDict({}, (*batch, *self.nesting.shape(prefix)[rank:]))
            data.set(key, value)
        return data

    def _draw(self, leaf: Leaf, legal: Tensor | None, batch: torch.Size, device: Device) -> Any:
        if not leaf.n:
            return self._spec(leaf, device).rand(batch)
        if leaf.mask:
            if legal is None:
                hint = "pass the tensordict that reset() or the last step returned"
                raise refusal("the mask is missing", hint, leaf.mask, "missing_key")
            return leaf.encode(_any_of(leaf.slots(legal)))
        if isinstance(leaf.n, tuple):
            slots = (*batch, *leaf.shape[:-1])
            return leaf.encode(
                torch.stack([torch.randint(n, slots, device=device) for n in leaf.n], -1)
            )
        shape = leaf.shape[:-1] if leaf.one_hot else leaf.shape
        return leaf.encode(torch.randint(leaf.n, (*batch, *shape), device=device))

    def _spec(self, leaf: Leaf, device: Device) -> TensorSpec:
        """Kept for each device, so that a step copies nothing from the host."""
        if (leaf.key, device) not in self.specs:
            self.specs[leaf.key, device] = leaf_spec(narrowed(leaf)).to(device or "cpu")
        return self.specs[leaf.key, device]


def _any_of(legal: Tensor) -> Tensor:
    """One legal option per slot; option 0 where a finished env has none, which crashes TorchRL."""
    return torch.rand(legal.shape, device=legal.device).masked_fill_(~legal, -1).argmax(-1)


def needs_own_sampler(leaf: Leaf) -> bool:
    """Whether the action's spec would sample it illegally, hugely or slowly."""
    return bool(leaf.mask) or isinstance(leaf.n, tuple) or narrowed(leaf) is not leaf


def narrowed(leaf: Leaf) -> Leaf:
    """Open sides closed near the other side or zero: the spec would sample around 1e38."""
    if leaf.written_as and leaf.written_as.given is not None:
        return leaf
    is_float = leaf.dtype.is_floating_point
    if leaf.n or leaf.dtype is torch.bool or (is_float and leaf.low is None and leaf.high is None):
        is_infinite = leaf.written_as and (leaf.written_as.spec or "").startswith("Bounded")
        return replace(leaf, written_as=None) if is_float and is_infinite else leaf
    (least, most), reach = limits(leaf.dtype), 1 if is_float else 9
    low, high = torch.broadcast_tensors(*closed_bounds(leaf))
    if (not is_float and most < 2**16) or not ((low == least) | (high == most)).any():
        return leaf
    near_low = torch.where(low == least, high.clamp(max=0) - reach, low)
    near_high = torch.where(high == most, low.clamp(min=0) + reach, high)
    return replace(leaf, low=near_low, high=near_high, written_as=None)
