"""One group's networks, rewards and per-agent flags, for TorchRL's own losses."""

from __future__ import annotations

import warnings
from functools import partial
from typing import Any, TypeVar

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torchrl.data import Composite, Unbounded
from torchrl.modules import ProbabilisticActor
from torchrl.objectives.value import ValueEstimatorBase

from marlspec.layout.axes import UNBOUNDED
from marlspec.layout.habits import refuse_habits
from marlspec.layout.layout import Layout
from marlspec.layout.rewards import Rewards, RewardWeights
from marlspec.layout.specs import leaf_spec
from marlspec.layout.validation.rules import align
from marlspec.problems import bad_argument, dotted
from marlspec.sequences.padding import pad_transitions
from marlspec.training.averaging import Averages
from marlspec.training.credit import DISCOUNT, STEP_REWARD, credit_of
from marlspec.training.distribution import Joint, width
from marlspec.training.inputs import Vector
from marlspec.training.losses import (
    PER_TEAM,
    TEAM_DONE,
    TEAM_REWARD,
    TEAM_TERMINATED,
    configure,
    gamma_of,
    is_off_policy,
)
from marlspec.training.networks import Inputs, chain_network, flat_inputs, state_of, with_masks
from marlspec.training.policies import Actor, Greedy
from marlspec.training.presence import agent_flags, living, real_frames

T = TypeVar("T")


class Wiring:
    """Connects one group to TorchRL's networks, losses and value estimators.

    A network is one or more modules, applied in order. With `inputs="flat"` the first gets
    `[..., agent, input_width]`. With `inputs="structured"` it gets a dict of the group's
    observations in their declared shapes and dtypes, with their padding masks and `alive`.

    Args:
        layout: The env's layout.
        group: The group's name.
        reward_weights: Weights by a reward's name or whole key; 1 for any that is not named.
            An agent's training reward is the weighted sum of its own rewards and the shared ones.

    Raises:
        SpecError: If the group or a weighted reward is not in the layout.

    Examples:
        >>> from marlspec.examples import PredatorPrey
        >>> wiring = Wiring(PredatorPrey.layout, "prey")
        >>> wiring.input_width, wiring.output_width, wiring.state_width
        (15, 5, 30)
    """

    def __init__(
        self, layout: Layout, group: str, reward_weights: RewardWeights | None = None
    ) -> None:
        self.layout, self.group, self.keys = layout, group, layout.keys(group)
        refuse_habits(layout, "one group's networks", "unlike", under=self.keys.prefix)
        for leaf in (x for x in layout.all_leaves if x.group == group and not x.is_tensor):
            if leaf.kind == "action":
                refuse_habits(layout, "a network", "non_tensor", under=leaf.key)
            if leaf.kind == "observation":
                message = f"{dotted(leaf.key)} is not a tensor, so the networks do not read it"
                warnings.warn(f"{message}; declare it as info, or encode it", stacklevel=2)
        self.agents, self.rewards = layout.groups[group], Rewards(layout, group, reward_weights)
        self._discounting: Any = None  # the loss or estimator whose gamma `prepare` uses
        self._actions = [layout.tensors[key] for key in self.keys.actions]
        self._chain = partial(chain_network, layout, self.keys)
        self._sample = (
            self.keys.action if len(self._actions) == 1 else self.keys.under("packed_action")
        )

    @property
    def input_width(self) -> int:
        """The length of one agent's observations, flattened."""
        return Vector(with_masks(self.layout, self.keys.observations)).width

    @property
    def state_width(self) -> int:
        """The length of the shared observations, or else of all the group's."""
        return (
            Vector(with_masks(self.layout, self.keys.shared)).width
            or self.agents * self.input_width
        )

    @property
    def output_width(self) -> int:
        """The number of logits, means and scales of one agent's actions."""
        return sum(map(width, self._actions))

    @property
    def action_width(self) -> int:
        """The length of one agent's actions, flattened."""
        return sum(leaf.shape[leaf.lead :].numel() for leaf in self._actions)

    def inputs(self) -> TensorDictModule:
        """Flatten each agent's observations.

        Returns:
            A module that writes `(group, "inputs")`, of `input_width`.
        """
        return flat_inputs(self.layout, self.keys)

    def state(self) -> TensorDictModule:
        """Flatten the state that a central critic or a mixer reads.

        Returns:
            A module that writes "state_inputs", of `state_width`.
        """
        state = state_of(self.layout, self.keys)
        return TensorDictModule(state, state.keys, ["state_inputs"])

    def actor(self, *network: nn.Module, inputs: Inputs = "flat") -> ProbabilisticActor:
        """A stochastic policy that keeps to the masks and bounds.

        Args:
            *network: Modules that end in `[..., agent, output_width]`.
            inputs: What the first module gets.

        Returns:
            An actor that writes each action, and one joint log-probability per agent.

        Raises:
            SpecError: If the group has no action, or one that has no distribution.
        """
        if not self._actions:
            raise bad_argument("the group has no action", "give it act=", (self.group,))
        parameters = self.keys.under("parameters")
        masks = {f"mask{i}": leaf.mask for i, leaf in enumerate(self._actions) if leaf.mask}
        widths = list(map(width, self._actions))
        actor = Actor(
            self._chain(network, parameters, inputs),
            in_keys={"parameters": parameters, **masks},
            out_keys=[self._sample],
            distribution_class=Joint,
            distribution_kwargs={"actions": self._actions, "widths": widths},
            return_log_prob=True,
            log_prob_key=self.keys.log_prob,
        )
        actor.actions, actor.sample_key = self._actions, self._sample
        actor.out_keys = list(dict.fromkeys([*actor.out_keys, *self.keys.actions]))
        # Set afterwards, because TorchRL's constructor drops the group's agent axis from a spec.
        for depth in range(1, len(self.keys.prefix)):
            actor.spec[self.keys.prefix[:depth]] = Composite()
        actor.spec[self.keys.prefix] = self._sample_spec()
        return actor

    def critic(
        self, *network: nn.Module, inputs: Inputs = "flat", central: bool = False
    ) -> TensorDictSequential:
        """A value for each agent.

        Args:
            *network: Modules that end in `[..., agent, 1]`.
            inputs: What the first module gets.
            central: Whether it gets the state too. Flat inputs are then `input_width +
                state_width` long; structured ones hold the shared observations under "shared".

        Returns:
            A module that writes `keys.value`.
        """
        return self._chain(network, self.keys.value, inputs, central)

    def q_critic(
        self, *network: nn.Module, inputs: Inputs = "flat", central: bool = False
    ) -> TensorDictSequential:
        """A value for each agent's continuous action, as SAC, DDPG and TD3 need.

        Args:
            *network: Modules that end in `[..., agent, 1]`.
            inputs: What the first module gets. Flat inputs are `action_width` longer than a
                critic's; structured ones are followed by the action as a second argument.
            central: Whether it gets the state too, as in `critic`.

        Returns:
            A module that writes `keys.state_action_value`.
        """
        return self._chain(network, self.keys.state_action_value, inputs, central, self._sample)

    def q_network(self, *network: nn.Module, inputs: Inputs = "flat") -> TensorDictSequential:
        """A greedy policy that keeps to the mask.

        Args:
            *network: Modules that end in one value for each option.
            inputs: What the first module gets.

        Returns:
            A module that writes the action, `keys.action_value` and `keys.chosen_action_value`.

        Raises:
            SpecError: Unless each agent makes exactly one choice.
        """
        greedy = Greedy(self.layout, self.group)
        return TensorDictSequential(*self._chain(network, self.keys.action_value, inputs), greedy)

    def mixer(self, network: nn.Module) -> TensorDictSequential:
        """The team's value, as `QMixerLoss` needs.

        Args:
            network: One of TorchRL's mixers, or a module of the chosen values,
                `[..., agent, 1]`, and the state, `[..., state_width]`.

        Returns:
            A module that writes "chosen_action_value" at the root.
        """
        values, total = self.keys.chosen_action_value, ["chosen_action_value"]
        if not getattr(network, "needs_state", True):
            return TensorDictSequential(TensorDictModule(network, [values], total))
        state = self.state()
        return TensorDictSequential(
            state, TensorDictModule(network, [values, *state.out_keys], total)
        )

    def configure(self, module: T) -> T:
        """Set the keys of a loss or a value estimator to those that `prepare` writes.

        Its own averages and normalisations then leave out dead agents and padded frames.

        Args:
            module: A TorchRL loss or value estimator.

        Returns:
            The same module.

        Raises:
            SpecError: If it cannot take this group's actions or networks.
        """
        configure(module, self.layout, self.group, self._sample, self.rewards.key)
        if isinstance(module, ValueEstimatorBase) or is_off_policy(module):
            self._discounting = module
        return module

    def prepare(self, batch: TensorDictBase) -> TensorDictBase:
        """Add what losses read under "next": per-agent flags and the training rewards.

        A death ends that agent's return, a birth starts another, and a truncation lets the
        living bootstrap, unless they wait. What an agent is paid while it is dead or waits is
        added to the reward of its last action, discounted by the gamma of the loss or estimator
        that was configured last. Unbounded axes are padded.

        Args:
            batch: Collected steps, in their order along the last batch axis.

        Returns:
            A shallow copy with `keys.done`, `keys.terminated`, `keys.truncated`, `rewards.key`
            and "team_reward" under "next".

        Raises:
            SpecError: If the batch holds no "next", or no reward reaches the group.
        """
        if not isinstance(batch, TensorDictBase) or "next" not in batch.keys():
            hint = "pass a rollout or a collector's batch"
            raise bad_argument('expected a tensordict with "next"', hint)
        unbounded = [leaf.key for leaf in self.layout.tensors.values() if UNBOUNDED in leaf.shape]
        keys, batch = self.keys, pad_transitions(batch, unbounded) if unbounded else batch.copy()
        after, alive = batch["next"], living(batch, self.layout, self.group)
        done, terminated = agent_flags(after, self.layout, self.group)
        if alive is not None and (stays := living(after, self.layout, self.group)) is not None:
            # An env with per-agent flags, as PettingZoo's are, also drops the agents it truncates.
            cut = after.get(keys.truncated, torch.zeros_like(alive)).bool().view_as(alive)
            terminated = terminated | ~alive | (~stays & ~cut)
        if keys.turn:  # a critic is not trained on waits, so it has no value to bootstrap from
            terminated = terminated | (done & ~after[keys.turn])
        if (real := real_frames(batch, self.layout)) is not None and batch.ndim:
            # Or an advantage would flow back from the padding, into a trajectory that was cut off.
            goes_on = torch.cat([real[..., 1:], real[..., -1:]], -1)
            done = done | align(real & ~goes_on, done)
        after[keys.terminated], after[keys.truncated] = terminated, done & ~terminated
        after[keys.done] = done | terminated
        if not self.layout.endings.is_usual:
            after[TEAM_DONE], after[TEAM_TERMINATED] = done.all(-2), terminated.all(-2)
        paid = self.rewards.per_agent(after)
        if self.rewards.key in self.layout.tensors:  # an earlier call may have replaced it by sums
            paid = after.get(keys.under(STEP_REWARD), paid)
        after[TEAM_REWARD], after[self.rewards.key] = paid.mean(-2), paid
        if credit := credit_of(self.layout, self.group, batch):
            gamma = 1.0 if (own := gamma_of(self._discounting)) is None else own
            after[self.rewards.key], is_late = credit.rewards(paid, gamma)
            after[keys.under(STEP_REWARD)], after[keys.under(DISCOUNT)] = paid, gamma * is_late
            if keys.turn:
                credit.leave_out_cut_moves(batch)
            if keys.turn and is_off_policy(self._discounting):
                credit.from_move_to_move(batch)
        return batch

    def mean(self, values: Tensor, batch: TensorDictBase) -> Tensor:
        """Average over the actions that count: those of agents that are alive and have the turn.

        Args:
            values: A tensor that starts with the batch's axes and the agent axis.
            batch: The steps that it belongs to.

        Returns:
            A scalar, which is 0 if nothing counts.

        Raises:
            SpecError: If there is something to leave out, and `values` lacks those axes.
        """
        return Averages(self.layout, self.group, batch).reduced(values)

    def normalize_advantage(self, batch: TensorDictBase) -> TensorDictBase:
        """Give the advantage mean 0 and deviation 1 over living agents and real frames.

        Args:
            batch: Steps that a value estimator has run on.

        Returns:
            The same batch, with `keys.advantage` replaced.
        """
        averages, key = Averages(self.layout, self.group, batch), self.keys.advantage
        return batch.set(key, averages.standardized(batch[key]))

    def total_loss(self, losses: TensorDictBase, batch: TensorDictBase) -> Tensor:
        """Sum a loss's terms, each averaged over living agents and real frames.

        Args:
            losses: What a configured loss returned.
            batch: What that loss was given.

        Returns:
            The scalar to differentiate.

        Raises:
            SpecError: If a `QMixerLoss` has averaged padding in.
        """
        frames, terms = real_frames(batch, self.layout), []
        averages = Averages(self.layout, self.group, batch)
        for name, loss in losses.items():
            if not name.startswith("loss"):  # how TorchRL tells terms from statistics
                continue
            if PER_TEAM in losses.keys():
                if frames is not None and not frames.all():
                    hint = "draw whole sequences with SequencePlan.sampler(), which pads none"
                    raise bad_argument("QMixerLoss averages padding in", hint)
                terms.append(loss)
            else:  # a scalar has been averaged in the same way by its configured loss
                terms.append(averages.reduced(loss) if loss.ndim else loss)
        return torch.stack(terms).sum()

    def _sample_spec(self) -> Composite:
        """One env's spec of the sample, from which SAC works out its target entropy."""
        if len(self._actions) == 1:
            spec = leaf_spec(self._actions[0].under(()))
        else:
            spec = Unbounded((self.agents, self.action_width))
        return Composite({self.keys.inner(self._sample): spec}, shape=(self.agents,))
