"""An agent's training reward: the weighted sum of its own rewards and the shared ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marlspec.layout.bounds import moved
from marlspec.layout.habits import refuse_habits
from marlspec.layout.layout import Layout
from marlspec.layout.leaves import Leaf, public
from marlspec.problems import Key, bad_argument, did_you_mean, dotted

RewardWeights = Mapping[Any, float | Sequence[float]]


class Rewards:
    """The rewards that reach one group, and their weights.

    Args:
        layout: The env's layout.
        group: The group's name.
        weights: Weights by the reward's name or whole key. It may name other groups' rewards.

    Raises:
        SpecError: If a name is no reward's or is ambiguous, or a weight does not fit.
    """

    def __init__(self, layout: Layout, group: str, weights: RewardWeights | None = None) -> None:
        self.layout, self.group, self.keys = layout, group, layout.keys(group)
        declared = [leaf for leaf in layout.tensors.values() if leaf.kind == "reward"]
        self.leaves = [leaf for leaf in declared if leaf.group in (group, None)]
        for leaf in self.leaves:
            if leaf.agent is not None:
                refuse_habits(layout, "a sum of rewards", "unlike", under=public(leaf.key))
        self.weights: dict[Key, Tensor] = {}
        if not isinstance(weights, Mapping | None):
            hint = 'pass a dict such as {"energy": 0.1}'
            raise bad_argument("reward_weights is not a dict", hint)
        for name, weight in (weights or {}).items():
            if not any(name in self._names(leaf) for leaf in declared):
                hint = did_you_mean(name, [self._names(leaf)[-1] for leaf in declared])
                raise bad_argument(f"there is no reward called {name!r}", hint)
            named = [leaf for leaf in self.leaves if name in self._names(leaf)]
            if len(named) > 1:
                hint = f"write its whole key: {' or '.join(repr(leaf.key) for leaf in named)}"
                raise bad_argument(f"two rewards are called {name!r}", hint)
            for leaf in named:
                if leaf.key in self.weights:
                    raise bad_argument("it has two weights", "keep one", leaf.key)
                self.weights[leaf.key] = _read_weight(weight, leaf)

    @property
    def key(self) -> Key:
        """Where a prepared batch holds the sum: a lone, unweighted number keeps its own name."""
        leaf, *others = self._required()
        key = leaf.key if leaf.group else self.keys.under(leaf.key[-1])
        is_taken = key != leaf.key and key in self.layout.tensors
        if (
            others
            or is_taken
            or self.weights
            or leaf.shape[leaf.lead :] != (1,)
            or not leaf.dtype.is_floating_point
        ):
            return self.keys.under("training_reward")
        return key

    def per_agent(self, after: TensorDictBase) -> Tensor:
        """The sum as `[..., agent, 1]`, from what a step holds under "next"."""
        terms = [
            self._weighted(leaf, after) if leaf.group else self._weighted(leaf, after).unsqueeze(-2)
            for leaf in self._required()
        ]
        return (
            sum(terms[1:], terms[0])
            .expand(*after.shape, self.layout.groups[self.group], 1)
            .contiguous()
        )

    def _weighted(self, leaf: Leaf, after: TensorDictBase) -> Tensor:
        reward: Tensor = after[leaf.key]
        reward = reward.to(torch.promote_types(reward.dtype, torch.float32))
        if leaf.key in self.weights:
            reward = reward * moved(self.weights[leaf.key], reward.device, reward.dtype)
        lead = reward.shape[: reward.ndim - len(leaf.axes) + leaf.lead]
        return reward.reshape(*lead, -1).sum(-1, keepdim=True)

    def _names(self, leaf: Leaf) -> tuple[Any, ...]:
        """Its whole key, as a tuple and as text, and its name in its group."""
        inner = self.layout.keys(leaf.group).inner(leaf.key) if leaf.group else leaf.key
        return leaf.key, dotted(leaf.key), dotted(inner)

    def _required(self) -> list[Leaf]:
        if not self.leaves:
            hint = "give the group a reward=, or declare a shared one"
            raise bad_argument("the group has no reward", hint, (self.group,))
        return self.leaves


def _read_weight(weight: Any, leaf: Leaf) -> Tensor:
    own = leaf.shape[leaf.lead :]
    hint = f"give one finite number, or one for each element of {list(own)}"
    error = bad_argument(f"{weight!r} cannot be its weight", hint, leaf.key)
    try:
        values = torch.as_tensor(weight, dtype=torch.float64, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise error from None
    if values.shape not in ((), own) or not values.isfinite().all():
        raise error
    return values
