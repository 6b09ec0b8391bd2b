"""Transforms that give a layout's tensors the keys and shapes that BenchMARL reads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Binary, Composite, Unbounded
from torchrl.envs import Transform

from marlspec.layout.leaves import Leaf
from marlspec.layout.rewards import Rewards
from marlspec.problems import Key, dotted

COMPONENTS = "reward_components"


class AsFloats(Transform):
    """An observation as floats, and as one vector if `flatten` is set."""

    def __init__(self, leaf: Leaf, flatten: bool) -> None:
        super().__init__(in_keys=[leaf.key], out_keys=[leaf.key])
        self.rank, own = len(leaf.axes) - leaf.lead, leaf.shape[leaf.lead :]
        self.own = (own.numel(),) if flatten or not own else own

    def _apply_transform(self, value: Tensor) -> Tensor:
        return value.reshape(*value.shape[: value.ndim - self.rank], *self.own).float()

    def _reset(self, tensordict: Any, fresh: Any) -> Any:
        return self._call(fresh)

    def transform_observation_spec(self, spec: Composite) -> Composite:
        old = spec[self.in_keys[0]]
        shape = (*old.shape[: len(old.shape) - self.rank], *self.own)
        spec[self.in_keys[0]] = Unbounded(shape, dtype=torch.float32, device=old.device)
        return spec


class AllLegal(Transform):
    """A mask for an action that has none. If one group has a mask, BenchMARL reads one for all."""

    def __init__(self, action: Leaf, key: Key) -> None:
        super().__init__()
        self.key, self.options = key, action.mask_shape[-1]

    def _call(self, data: TensorDictBase) -> TensorDictBase:
        shape = (*data[self.key[0]].shape, self.options)
        return data.set(self.key, torch.ones(shape, dtype=torch.bool, device=data.device))

    def _reset(self, tensordict: Any, fresh: Any) -> Any:
        return self._call(fresh)

    def transform_observation_spec(self, spec: Composite) -> Composite:
        shape = (*spec[self.key[0]].shape, self.options)
        spec[self.key] = Binary(shape=shape, dtype=torch.bool, device=spec.device)
        return spec


class FreeWhileWaiting(Transform):
    """BenchMARL cannot sample from the empty mask that a waiting agent may have."""

    def __init__(self, mask: Leaf) -> None:
        super().__init__()
        self.mask = mask

    def _call(self, data: TensorDictBase) -> TensorDictBase:
        return data.set(self.mask.key, data[self.mask.key] | (data[self.mask.turn] == 0))

    def _reset(self, tensordict: Any, fresh: Any) -> Any:
        return self._call(fresh)


class SummedRewards(Transform):
    """Each group's training reward under its key "reward", with the components set aside.

    No reward stays at the root, where BenchMARL's QMIX would take it in place of the group's.
    """

    def __init__(self, rewards: Sequence[Rewards]) -> None:
        super().__init__()
        self.rewards = rewards
        self.components = list(dict.fromkeys(x.key for each in rewards for x in each.leaves))

    def _step(self, tensordict: TensorDictBase, after: TensorDictBase) -> TensorDictBase:
        sums = {each.group: each.per_agent(after).float() for each in self.rewards}
        for key in self.components:
            after[COMPONENTS, dotted(key)] = after.pop(key)
        for group, total in sums.items():
            after[group, "reward"] = total
        return after

    def transform_reward_spec(self, spec: Composite) -> Composite:
        summed = Composite(shape=spec.shape, device=spec.device)
        for key in self.components:
            summed[COMPONENTS, dotted(key)] = spec[key].clone()
        for each in self.rewards:
            shape = (*spec.shape, each.layout.groups[each.group])
            summed[each.group] = Composite(reward=Unbounded((*shape, 1)), shape=shape)
        return summed
