"""One group's keys, widths, actor and per-agent flags, for TorchRL's own losses."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torchrl.modules import ProbabilisticActor, QValueModule, set_recurrent_mode
from torchrl.objectives import QMixerLoss
from torchrl.objectives.value import ValueEstimatorBase

from marlspec.layout.axes import UNBOUNDED
from marlspec.layout.layout import Layout
from marlspec.layout.leaves import Leaf
from marlspec.problems import Key, refusal
from marlspec.sequences.memory import Memory
from marlspec.training.distribution import Joint, unpack, width
from marlspec.validation.rules import align

T = TypeVar("T")


class _Vector(nn.Module):
    """Features end to end as floats, with index choices one-hot."""

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        super().__init__()
        self.leaves = leaves
        for leaf in leaves:
            if UNBOUNDED in leaf.shape:
                hint = 'write "name<=limit", or encode it with a network of your own'
                raise refusal("it has no fixed width", hint, leaf.key, "bad_argument")
        self.width = sum(width(x) if x.n else x.shape[x.lead :].numel() for x in leaves)

    def forward(self, *values: Tensor) -> Tensor:
        parts = []
        for leaf, value in zip(self.leaves, values):
            lead = value.shape[: value.ndim - len(leaf.axes) + leaf.lead]
            if leaf.n and not leaf.one_hot:
                value = dataclasses.replace(leaf, one_hot=True).encode(value.long())
            parts.append(value.reshape(*lead, -1).float())
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


class Actor(ProbabilisticActor):
    """Writes each action under its own key, beside the packed sample that losses read."""

    actions: Sequence[Leaf]
    sample_key: Key

    def forward(self, tensordict: TensorDictBase, *args: Any, **kwargs: Any) -> TensorDictBase:
        out = super().forward(tensordict, *args, **kwargs)
        for leaf, value in zip(self.actions, unpack(out.get(self.sample_key), self.actions)):
            out.set(leaf.key, value)
        return out


class Wiring:
    """Connects one group to TorchRL. A network maps `[..., agent, input_width]` to its outputs.

    >>> from marlspec.examples import PredatorPrey
    >>> wiring = Wiring(PredatorPrey.layout, "prey")
    >>> wiring.input_width, wiring.output_width, wiring.state_width
    (15, 5, 30)
    """

    def __init__(self, layout: Layout, group: str) -> None:
        self.layout, self.group, self.keys = layout, group, layout.keys(group)
        self.agents = layout.groups[group]
        self._actions = [layout.leaves[key] for key in self.keys.actions]
        self._sample = self.keys.action if len(self._actions) == 1 else (group, "packed_action")

    def _vector(self, keys: Sequence[Key]) -> _Vector:
        leaves = [self.layout.leaves[key] for key in keys]
        return _Vector([*leaves, *(self.layout.leaves[x.mask] for x in leaves if x.mask)])

    @property
    def input_width(self) -> int:
        """The length of one agent's observations, flattened."""
        return self._vector(self.keys.observations).width

    @property
    def state_width(self) -> int:
        """The length of the shared observations, or else of all the group's."""
        return self._vector(self.keys.shared).width or self.agents * self.input_width

    @property
    def output_width(self) -> int:
        """The logits, means and scales of one agent's actions."""
        return sum(map(width, self._actions))

    def inputs(self) -> TensorDictModule:
        """Writes `(group, "inputs")`, of `input_width`."""
        vector = self._vector(self.keys.observations)
        return TensorDictModule(vector, [x.key for x in vector.leaves], [(self.group, "inputs")])

    def state(self) -> TensorDictModule:
        """Writes "state_inputs", of `state_width`, for a mixer or a central critic."""
        vector = self._vector(self.keys.shared or self.keys.observations)
        module = vector if self.keys.shared else _Pooled(vector)
        return TensorDictModule(module, [x.key for x in vector.leaves], ["state_inputs"])

    def _network(self, parts: Sequence[nn.Module], out_key: Key) -> TensorDictSequential:
        """Plain modules are chained; a TensorDict module, such as a `Memory`, keeps its keys."""
        chain = [self.inputs()]
        for i, part in enumerate(parts):
            written = out_key if i == len(parts) - 1 else (self.group, f"{out_key[-1]}_hidden{i}")
            keyed = hasattr(part, "out_keys")
            chain.append(
                part if keyed else TensorDictModule(part, chain[-1].out_keys[:1], [written])
            )
        return TensorDictSequential(*chain)

    def actor(self, *network: nn.Module) -> ProbabilisticActor:
        """A stochastic policy within the masks and bounds, from a network of `output_width`."""
        parameters = (self.group, "parameters")
        masks = {f"mask{i}": leaf.mask for i, leaf in enumerate(self._actions) if leaf.mask}
        actor = Actor(
            self._network(network, parameters),
            in_keys={"parameters": parameters, **masks},
            out_keys=[self._sample],
            distribution_class=Joint,
            distribution_kwargs={"actions": self._actions},
            return_log_prob=True,
            log_prob_key=self.keys.log_prob,
        )
        actor.actions, actor.sample_key = self._actions, self._sample
        actor.out_keys = list(dict.fromkeys([*actor.out_keys, *self.keys.actions]))
        return actor

    def critic(self, *network: nn.Module) -> TensorDictSequential:
        """A value for each agent, from a network with one output."""
        return self._network(network, self.keys.value)

    def q_network(self, *network: nn.Module) -> TensorDictSequential:
        """A greedy policy within the mask, from a network with one output per option."""
        action, values = self.layout.leaves[self.keys.action], (self.group, "action_value")
        if not isinstance(action.n, int) or width(action) != action.n:
            message = "Q-learning needs one choice per agent"
            raise refusal(message, "use ms.Choice(n), or an actor", action.key, "bad_argument")
        greedy = QValueModule(
            "one_hot" if action.one_hot else "categorical",
            action_value_key=values,
            action_mask_key=action.mask,
            out_keys=[action.key, values, (self.group, "chosen_action_value")],
        )
        return TensorDictSequential(*self._network(network, values), greedy)

    def configure(self, module: T) -> T:
        """Set the keys of a loss or a value estimator to those that `prepare` writes."""
        keys, group = self.keys, self.group
        names = {"action": self._sample, "action_value": (group, "action_value")}
        if isinstance(module, QMixerLoss):
            names |= {"local_value": (group, "chosen_action_value"), "reward": ("team_reward",)}
        else:
            is_q = hasattr(getattr(module, "tensor_keys", None), "action_value")
            names |= {
                "reward": (group, keys.reward[-1]) if len(keys.reward) == 1 else keys.reward,
                "done": keys.done,
                "terminated": keys.terminated,
                "value": (group, "chosen_action_value") if is_q else keys.value,
                "state_action_value": (group, "state_action_value"),
                "advantage": keys.advantage,
                "value_target": keys.value_target,
                "sample_log_prob": keys.log_prob,
                "log_prob": keys.log_prob,
            }
        if not hasattr(module, "set_keys"):
            message = f"expected a TorchRL loss or value estimator, got {type(module).__name__}"
            raise refusal(message, "pass one of those", code="bad_argument")
        loss: Any = module
        critic = getattr(module, "value_network", None)
        if isinstance(module, ValueEstimatorBase) and _remembers(critic):
            # In step mode it would clear the memory at each episode's second step too.
            loss.forward, loss.deactivate_vmap = set_recurrent_mode(True)(loss.forward), True
        loss.set_keys(
            **{name: key for name, key in names.items() if hasattr(loss.tensor_keys, name)}
        )
        return module

    def prepare(self, batch: TensorDictBase) -> TensorDictBase:
        """A collected batch, with per-agent flags and "team_reward" added under "next".

        A death ends that agent's returns; a truncation lets the living bootstrap. The team
        reward is the shared one, or else the mean of the agents'.
        """
        keys, batch = self.keys, batch.copy()
        after = batch["next"]
        shape = (*batch.shape, self.agents, 1)
        terminated, done = (
            after[flag].unsqueeze(-2).expand(shape) for flag in ("terminated", "done")
        )
        if keys.alive:
            terminated = terminated | ~after[keys.alive] | ~batch[keys.alive]
        after[keys.terminated], after[keys.truncated] = terminated.clone(), done & ~terminated
        after[keys.done] = done | terminated
        reward = after[keys.reward]
        if self.layout.leaves[keys.reward].group is None:
            after["team_reward"] = reward
            after[self.group, keys.reward[-1]] = (
                reward.unsqueeze(-2).expand(*shape[:-1], -1).clone()
            )
        else:
            shared = [
                x.key for x in self.layout.leaves.values() if x.kind == "reward" and not x.group
            ]
            after["team_reward"] = after[shared[0]] if shared else reward.mean(-2)
        return batch

    def total_loss(self, losses: TensorDictBase, batch: TensorDictBase) -> Tensor:
        """The sum of a loss's terms, each averaged over living agents and real frames.

        Build the loss with `reduction="none"`, so that the dead and the padding can be left out.
        """
        frames = batch.get(("collector", "mask"), None)
        alive = batch[self.keys.alive].squeeze(-1) if self.keys.alive else None
        terms = []
        for name, loss in losses.items():
            if not name.startswith("loss"):
                continue
            if not loss.ndim and (alive is not None or frames is not None):
                message = f"{name} is already averaged over dead agents or padding"
                raise refusal(message, 'build the loss with reduction="none"', code="bad_argument")
            counts = torch.ones_like(loss, dtype=torch.bool)
            for mask in (frames, alive):
                if mask is not None and loss.shape[: mask.ndim] == mask.shape:
                    counts = counts & align(mask, loss)
            terms.append(loss.masked_fill(~counts, 0).sum() / counts.sum().clamp(min=1))
        return torch.stack(terms).sum()


def _remembers(network: Any) -> bool:
    return isinstance(network, nn.Module) and any(isinstance(m, Memory) for m in network.modules())


class _Pooled(nn.Module):
    """Every agent's vector, end to end."""

    def __init__(self, vector: _Vector) -> None:
        super().__init__()
        self.vector = vector

    def forward(self, *values: Tensor) -> Tensor:
        return self.vector(*values).flatten(-2)  # type: ignore[no-any-return]
