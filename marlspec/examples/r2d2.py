"""R2D2's agent and loss, sized from a layout (Kapturowski et al., 2019). It holds no trainer."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torchrl.data import Composite, Unbounded
from torchrl.envs import EnvBase, Transform, TransformedEnv
from torchrl.modules import MLP, ConvNet, set_recurrent_mode

import marlspec as ms
from marlspec.layout.habits import refuse_habits
from marlspec.layout.rewards import Rewards, RewardWeights
from marlspec.problems import bad_argument
from marlspec.sequences import Memory
from marlspec.training.credit import credit_of
from marlspec.training.policies import Greedy

EPSILON = 1e-3


class LastStep(Transform):
    """Observes each agent's last reward and one-hot last action; zeros at a start or a birth."""

    def __init__(
        self,
        layout: ms.Layout,
        group: str,
        actions: int,
        reward_weights: RewardWeights | None = None,
    ) -> None:
        super().__init__()
        self.rewards = Rewards(layout, group, reward_weights)
        self.keys, self.key = layout.keys(group), (group, "last_step")
        self.one_hot, self.width = layout.tensors[self.keys.action].one_hot, 1 + actions

    def transform_observation_spec(self, spec: Composite) -> Composite:
        shape = (*spec[self.keys.group].shape, self.width)
        spec[self.key] = Unbounded(shape, device=spec.device)
        return spec

    def _reset(self, tensordict: TensorDictBase, fresh: TensorDictBase) -> TensorDictBase:
        return fresh.set(
            self.key, torch.zeros(*fresh[self.keys.group].shape, self.width, device=fresh.device)
        )

    def _step(self, tensordict: TensorDictBase, after: TensorDictBase) -> TensorDictBase:
        action = tensordict[self.keys.action]
        if not self.one_hot:
            action = nn.functional.one_hot(action.long(), self.width - 1)
        last = torch.cat([self.rewards.per_agent(after), action], -1).float()
        return after.set(self.key, last * tensordict[self.keys.alive] if self.keys.alive else last)


def per_agent(value: Tensor, shape: torch.Size) -> Tensor:
    """A `[..., 1]` team value or a `[..., agent, 1]` one, as `[..., agent]`."""
    return value.reshape(*shape[:-1], -1).expand(shape)


class Torso(nn.Module):
    """Convolutions for `[height, width]` or `[height, width, channel]` pixels, or else an MLP."""

    def __init__(
        self, shape: torch.Size, history: int, pixels: bool, conv: bool, width: int
    ) -> None:
        super().__init__()
        self.scale = 1 / 255 if pixels else 1.0
        frame = shape[bool(history) :]
        self.image = (history or 1, *frame[:2], frame[2:].numel()) if conv else None
        features = shape.numel()
        if self.image:
            frames, rows, columns, channels = self.image
            large = min(rows, columns) >= 36  # the least that the Atari network takes
            sizes = {"kernel_sizes": [8, 4, 3], "strides": [4, 2, 1]} if large else {"paddings": 1}
            self.conv = ConvNet(
                frames * channels, num_cells=[32, 64, 64], activation_class=nn.ReLU, **sizes
            )
            features = self.conv(torch.zeros(1, frames * channels, rows, columns)).shape[-1]
        self.mlp = MLP(
            features,
            width,
            depth=int(not conv),
            num_cells=width,
            activation_class=nn.ReLU,
            activate_last_layer=True,
        )

    def forward(self, observation: Tensor, last_step: Tensor) -> Tensor:
        x = observation.reshape(*last_step.shape[:-1], -1).float() * self.scale
        if self.image:
            x = self.conv(x.unflatten(-1, self.image).movedim(-1, -3).flatten(-4, -3))
        return torch.cat([self.mlp(x), last_step], -1)


class Dueling(nn.Module):
    def __init__(self, inputs: int, width: int, actions: int) -> None:
        super().__init__()
        self.value = MLP(inputs, 1, num_cells=[width], activation_class=nn.ReLU)
        self.advantage = MLP(inputs, actions, num_cells=[width], activation_class=nn.ReLU)

    def forward(self, x: Tensor) -> Tensor:
        advantage = self.advantage(x)
        return self.value(x) + advantage - advantage.mean(-1, keepdim=True)


class Agent(TensorDictSequential):
    """Torso, LSTM and dueling heads, shared by a group with one observation and one choice.

    Call it on single steps of `agent.attach(env)`, and `unroll` it on `[..., time]` batches.

    Args:
        layout: The env's layout.
        group: The group's name.
        width: The width of the torso's output, the LSTM and the heads.
        conv: Whether the torso is convolutional; by default, it is for uint8 images.
        recurrent: Whether there is an LSTM.
        reward_weights: Weights of the group's own rewards and the shared ones, as in `Wiring`.

    Raises:
        SpecError: Unless each agent has one choice, and one observation of fixed shape.

    Examples:
        >>> layout = ms.Layout(2).group("team", 1, observe=ms.Real(6, history=4), act=ms.Choice(37))
        >>> Agent(layout, "team").memory.input_size
        550
    """

    def __init__(
        self,
        layout: ms.Layout,
        group: str,
        width: int = 512,
        conv: bool | None = None,
        recurrent: bool = True,
        reward_weights: RewardWeights | None = None,
    ) -> None:
        refuse_habits(layout, "this example", "unlike", "own_endings", "nested", "no_agent_axis")
        keys = layout.keys(group)
        seen, action = layout.tensors[keys.observation], layout.tensors[keys.action]
        if (
            not isinstance(action.n, int)
            or len(action.axes) != action.lead + action.one_hot
            or seen.variable
        ):
            message = "R2D2 needs one choice per agent, and an observation of fixed shape"
            raise ms.SpecError([ms.Problem("bad_argument", message, (group,), "use ms.Choice(n)")])
        shape, pixels = seen.shape[seen.lead :], seen.dtype is torch.uint8
        conv = pixels and len(shape) - bool(seen.history) in (2, 3) if conv is None else conv
        torso, inputs = Torso(shape, seen.history or 0, pixels, conv, width), width + 1 + action.n
        embedded, values = (group, "embedding"), (group, "action_value")
        parts = [TensorDictModule(torso, [keys.observation, (group, "last_step")], [embedded])]
        if recurrent:
            parts.append(Memory(layout, group, width, in_key=embedded, input_size=inputs))
        heads = Dueling(width if recurrent else inputs, width, action.n)
        parts.append(TensorDictModule(heads, parts[-1].out_keys[:1], [values]))
        super().__init__(*parts, Greedy(layout, group))
        self.reward_weights, self.rewards = reward_weights, Rewards(layout, group, reward_weights)
        self.layout, self.group, self.recurrent, self.actions = layout, group, recurrent, action.n

    @property
    def memory(self) -> Memory | None:
        return self.module[1] if self.recurrent else None

    def attach(self, env: EnvBase) -> TransformedEnv:
        """Give an env the extra inputs that the agent needs.

        Args:
            env: A TorchRL env that has the group.

        Returns:
            The env with the memory, and each agent's last reward and action.
        """
        wrapped = TransformedEnv(env) if self.memory is None else self.memory.attach(env)
        last_step = LastStep(self.layout, self.group, self.actions, self.reward_weights)
        return wrapped.append_transform(last_step)

    def unroll(self, batch: TensorDictBase, burn_in: int = 0) -> Tensor:
        """Run the agent along sequences.

        Args:
            batch: Steps of the attached env, with time as the last batch axis.
            burn_in: The first steps, which only warm the memory up.

        Returns:
            Q-values, `[..., time, agent, action]`, for the steps after the burn-in.
        """
        data = batch.select(*self.in_keys, strict=False)
        rest = data[..., burn_in:].clone()
        if burn_in and self.memory is not None:
            with torch.no_grad(), set_recurrent_mode(False):
                states = data[..., 0].select(*self.memory.state_keys, strict=False)
                for step in self.module[0](data[..., :burn_in]).unbind(-1):
                    states = self.memory(step.update(states))["next"]
            starts = rest[..., 0]["is_init"].squeeze(-1)
            rest[..., 0] = states.masked_fill(starts, 0)
        with set_recurrent_mode(True):
            return self(rest)[self.group, "action_value"]  # type: ignore[no-any-return]


def rescale(value: Tensor) -> Tensor:
    return value.sign() * ((value.abs() + 1).sqrt() - 1) + EPSILON * value


def unscale(value: Tensor) -> Tensor:
    """The inverse of `rescale`, in a form that does not cancel in float32."""
    lifted = value.abs() + 1 + EPSILON
    return value.sign() * ((2 * lifted / ((1 + 4 * EPSILON * lifted).sqrt() + 1)).square() - 1)


def loss(
    agent: Agent,
    target: Agent,
    batch: TensorDictBase,
    burn_in: int = 0,
    n_step: int = 5,
    gamma: float = 0.997,
) -> tuple[Tensor, Tensor]:
    """Each sequence's n-step double-Q loss, and its priority, for a `[sequence, time]` batch.

    A return stops at a termination or a death. Where the sequence ends or the episode is cut, it
    bootstraps from the last step in hand, and that step itself has no target.

    Args:
        agent: The agent that learns.
        target: Its copy, which values the actions that `agent` picks.
        batch: Sequences, as `SequencePlan.split` gives.
        burn_in: The first steps, which take no gradient and no loss.
        n_step: The most rewards in a return before it bootstraps.
        gamma: The discount.

    Returns:
        The losses and the priorities, each `[sequence]`.
    """
    keys, q = agent.layout.keys(agent.group), agent.unroll(batch, burn_in)
    data, shape = batch[:, burn_in:], q.shape[:-1]

    def read(*key: str) -> Tensor:
        return per_agent(data[key], shape)

    action = data[keys.action]
    action = action.long().argmax(-1) if action.ndim == q.ndim else action.long()
    real = (
        read("mask")
        if "mask" in data.keys()
        else torch.ones(shape, dtype=torch.bool, device=q.device)
    )
    ends, reward = read("next", "terminated"), agent.rewards.per_agent(data["next"])
    if keys.turn:
        raise bad_argument("R2D2 would take each wait for a move", "train it with PPO", keys.turn)
    if credit := credit_of(agent.layout, agent.group, data):
        reward = credit.rewards(reward, gamma)[0]
    reward = reward.squeeze(-1)
    if keys.alive:
        real, ends = real & read(*keys.alive), ends | ~read("next", *keys.alive)
    with torch.no_grad():
        legal = (
            q if keys.action_mask is None else q.masked_fill(~data[keys.action_mask], -torch.inf)
        )
        best = legal.argmax(-1, keepdim=True)
        value = unscale(target.unroll(batch, burn_in).gather(-1, best).squeeze(-1))
        goes_on = _next(real) & ~read("next", "done")
        known, returns = real & (ends | goes_on), value
        for _ in range(n_step):  # each pass looks one step further, where there is one
            ahead = reward + gamma * _next(returns).masked_fill(ends, 0)
            returns = torch.where(known, ahead, value)
    error = (rescale(returns) - q.gather(-1, action.unsqueeze(-1)).squeeze(-1)) * known
    size, count = error.detach().abs().flatten(1), known.flatten(1).sum(1).clamp(min=1)
    return 0.5 * error.square().flatten(1).sum(1), 0.9 * size.amax(1) + 0.1 * size.sum(1) / count


def _next(values: Tensor) -> Tensor:
    """Each step's successor along time, and zero after the last."""
    return torch.cat([values[:, 1:], torch.zeros_like(values[:, :1])], 1)
