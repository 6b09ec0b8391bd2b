"""The last modules of a policy, which write actions as the layout declares them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torchrl.modules import ProbabilisticActor

from marlspec.layout.layout import Layout
from marlspec.layout.leaves import Leaf
from marlspec.problems import Key, bad_argument, refusal
from marlspec.training.distribution import unpack, width


class Actor(ProbabilisticActor):
    """Writes each action under its own key, beside the packed sample that losses read."""

    actions: Sequence[Leaf]
    sample_key: Key

    def forward(self, tensordict: TensorDictBase, *args: Any, **kwargs: Any) -> TensorDictBase:
        out = super().forward(tensordict, *args, **kwargs)
        for leaf, value in zip(self.actions, unpack(out.get(self.sample_key), self.actions)):
            out.set(leaf.key, value)
        return out

    def get_dist(self, *args: Any, **kwargs: Any) -> Any:
        """SAC draws from this, and needs the log-probability of a sample before it is rounded.

        `forward` stores that of the rounded action, which is what PPO will work out again.
        """
        distribution = super().get_dist(*args, **kwargs)
        distribution.remembers = True
        return distribution


class Greedy(TensorDictModuleBase):
    """Chooses the legal option of highest value, in the declared dtype and encoding.

    An agent that is dead or has no legal option is worth 0, so it adds nothing to a target or a
    mixer. TorchRL's `QValueModule` makes it worth the lowest float, and breaks no one-hot ties.
    """

    def __init__(self, layout: Layout, group: str) -> None:
        super().__init__()
        keys = layout.keys(group)
        self.action, self.alive = layout.tensors[keys.action], keys.alive
        self.values, self.chosen = keys.action_value, keys.chosen_action_value
        if not isinstance(self.action.n, int) or width(self.action) != self.action.n:
            message = "Q-learning needs one choice per agent"
            raise bad_argument(message, "use ms.Choice(n), or an actor", keys.action)
        self.in_keys = [key for key in (self.values, self.action.mask, self.alive) if key]
        self.out_keys = [keys.action, self.values, self.chosen]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        action, values = self.action, tensordict[self.values]
        if values.shape[-1] != action.n:
            message = f"the network gives {values.shape[-1]} numbers, not {action.n}"
            raise refusal(message, "size it with Wiring.output_width", code="wrong_shape")
        can_act = tensordict[self.alive] if self.alive else None
        if action.mask:
            legal = tensordict[action.mask].reshape(values.shape)
            values = values.masked_fill(~legal, torch.finfo(values.dtype).min)
            has_option = legal.any(-1, keepdim=True)
            can_act = has_option if can_act is None else can_act & has_option
        best = values.argmax(-1, keepdim=True)
        if can_act is not None:
            values = values.masked_fill(~can_act, 0)
        index = best.reshape((*best.shape[:-1], *action.slot_shape[action.lead :]))
        tensordict.set(action.key, action.encode(index))
        return tensordict.set(self.values, values).set(self.chosen, values.gather(-1, best))
