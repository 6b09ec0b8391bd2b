"""MAPPO from TorchRL's parts. Run `python -m marlspec.examples.mappo` to train Swarm."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torchrl.envs import EnvBase
from torchrl.modules import MLP
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

import marlspec as ms
from marlspec.examples import Swarm
from marlspec.examples._progress import run_script
from marlspec.layout.axes import whole
from marlspec.layout.rewards import RewardWeights
from marlspec.problems import bad_argument
from marlspec.sequences.attached import MemoryEnv
from marlspec.sequences.memory import memories, with_memory
from marlspec.training import Wiring
from marlspec.training.given import fixed_policies, learning_groups, start_from
from marlspec.training.presence import LEFT_OUT
from marlspec.training.reading import read_env, steps_of
from marlspec.training.run import Callback, Run

Networks = Callable[[Wiring], tuple[nn.Module, nn.Module]]


class CentralMLP(nn.Module):
    """An MLP on an agent's inputs and the state, which is not copied for each agent."""

    def __init__(self, input_width: int, state_width: int) -> None:
        super().__init__()
        self.widths = [input_width, state_width]
        self.first = nn.Linear(input_width + state_width, 64)
        self.rest = nn.Sequential(nn.Tanh(), MLP(64, 1, num_cells=[64]))

    def forward(self, inputs: Tensor, state: Tensor) -> Tensor:
        for_inputs, for_state = self.first.weight.split(self.widths, -1)
        common = nn.functional.linear(state, for_state, self.first.bias).unsqueeze(-2)
        return self.rest(nn.functional.linear(inputs, for_inputs) + common)  # type: ignore[no-any-return]


def mlps(wiring: Wiring) -> tuple[nn.Module, nn.Module]:
    """An actor that a group's agents share, and a critic that reads the state too.

    Args:
        wiring: The group's `Wiring`.

    Returns:
        The actor and the critic.
    """
    actor = MLP(wiring.input_width, wiring.output_width, num_cells=[64, 64])
    critic = TensorDictModule(
        CentralMLP(wiring.input_width, wiring.state_width),
        [wiring.keys.under("inputs"), "state_inputs"],
        [wiring.keys.value],
    )
    return wiring.actor(actor), wiring.critic(wiring.state(), critic)


class Learner:
    """One group's actor, its critic, and their update."""

    def __init__(
        self,
        layout: ms.Layout,
        group: str,
        *,
        networks: Networks = mlps,
        reward_weights: RewardWeights | None = None,
        lr: float = 2e-3,
        gamma: float = 0.95,
        entropy: float = 1e-3,
        epochs: int = 4,
        minibatches: int = 4,
        device: Any = None,
    ) -> None:
        self.wiring = wiring = Wiring(layout, group, reward_weights)
        self.actor, self.critic = (network.to(device) for network in networks(wiring))
        self.epochs, self.minibatches = epochs, minibatches
        self.loss = wiring.configure(ClipPPOLoss(self.actor, self.critic, entropy_coeff=entropy))
        self.gae = wiring.configure(
            GAE(gamma=gamma, lmbda=0.9, value_network=self.critic, vectorized=False, device=device)
        )
        self.networks = nn.ModuleList([self.actor, self.critic])
        self.optimizer = torch.optim.Adam(self.loss.parameters(), lr)

    def update(self, collected: TensorDictBase) -> float:
        """Learn from one `[env, time]` batch, and return the last minibatch's loss."""
        with torch.no_grad():
            batch = self.wiring.normalize_advantage(self.gae(self.wiring.prepare(collected)))
        # A memory is replayed along time, so each env's steps stay together.
        rows = batch.reshape(-1, batch.shape[-1]) if memories(self.networks) else batch.reshape(-1)
        if (left_out := rows.get(self.wiring.keys.under(LEFT_OUT), None)) is not None:
            counts = ~left_out.flatten(1).all(1)  # most steps of a backlog are left out
            rows = rows[counts] if counts.any() else rows
        for _ in range(self.epochs):
            for chosen in torch.randperm(len(rows)).chunk(self.minibatches):
                minibatch = rows[chosen]
                loss = self.wiring.total_loss(self.loss(minibatch), minibatch)
                self.optimizer.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(self.loss.parameters(), 1.0)
                self.optimizer.step()
        return loss.item()


def train(
    env: EnvBase | None = None,
    iterations: int = 40,
    seed: int = 0,
    *,
    frames_per_batch: int | None = None,
    lr: float = 2e-3,
    gamma: float = 0.95,
    entropy: float = 1e-3,
    epochs: int = 4,
    minibatches: int = 4,
    device: Any = None,
    networks: Networks = mlps,
    reward_weights: RewardWeights | None = None,
    logger: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: int = 10,
    compile: bool = False,
    policy: nn.Module | str | os.PathLike[str] | None = None,
    fixed: Mapping[Any, Any] | None = None,
    callback: Callback | None = None,
) -> tuple[Any, list[float]]:
    """Train every group that acts and is not fixed.

    Args:
        env: Any multi-agent TorchRL env; `Swarm` by default.
        iterations: The number of batches, counting those of a run that is resumed.
        seed: Seeds the networks, the env and the exploration.
        frames_per_batch: The steps in a batch, over all envs; 50 for each env by default.
        lr: Adam's learning rate.
        gamma: The discount.
        entropy: The weight of the entropy bonus. Self-play needs more, or it tries too few games.
        epochs: The number of passes over each batch.
        minibatches: The number of updates in each pass.
        device: Where the env and the networks run; the env's own device by default.
        networks: Makes a group's actor and critic from its `Wiring`.
        reward_weights: As for `Wiring`.
        logger: A TorchRL logger, which gets the rewards, the episodes' returns and the loss.
        checkpoint: A file to save the run to, and to resume it from if it exists.
        checkpoint_every: The number of iterations between checkpoints.
        compile: Whether to compile a `FunctionalEnv` with the policy, to collect faster.
        policy: A policy that this function returned, or a checkpoint's path, to start from.
        fixed: A policy or a checkpoint's path for each group or agent that does not learn, by
            its name.
        callback: Called after each iteration, with the number done and the policy. It may
            evaluate the policy, or call `env.assign_state`.

    Returns:
        The joint policy, and the first group's training reward per step at each iteration.
        Where its agents' rewards sum to zero, that is one agent's return against random ones.

    Raises:
        SpecError: If the env has something that cannot be trained, or the checkpoint does not fit.
    """
    torch.manual_seed(seed)
    env, layout = read_env(Swarm(envs=64, device=device) if env is None else env, device)
    for leaf in layout.tensors.values():
        if leaf.kind == "action" and leaf.group is None:
            hint = "move it to a group of one agent"
            raise bad_argument("no agent takes this shared action", hint, leaf.key)
    options: dict[str, Any] = {"networks": networks, "reward_weights": reward_weights}
    options.update(lr=lr, gamma=gamma, entropy=entropy, device=env.device)
    options.update(epochs=whole(epochs, "epochs"), minibatches=whole(minibatches, "minibatches"))
    others = fixed_policies(
        layout, fixed, lambda x: networks(Wiring(layout, x))[0].to(options["device"])
    )
    groups = learning_groups(layout, others)
    learners = {group: Learner(layout, group, **options) for group in groups}
    actors = {group: learner.actor for group, learner in learners.items()}
    if policy is not None:
        start_from(policy, actors, layout)
    learning = TensorDictSequential(*actors.values())
    ms.check_policy(learning, layout)
    joint = TensorDictSequential(*actors.values(), *others)

    # A critic's memory must be collected too, unless it is the actor's.
    critics = [x.critic for x in learners.values() if {*memories(x.critic)} - {*memories(x.actor)}]
    collecting = TensorDictSequential(joint, *critics) if critics else joint
    env = with_memory(env, collecting)
    if compile:
        if not isinstance(env, ms.Env | MemoryEnv):
            message = f"a {type(env).__name__} cannot be compiled with its policy"
            raise bad_argument(message, "use a FunctionalEnv with no transform")
        env.compile(policy=collecting)
    parts: dict[str, Any] = {}
    for group, learner in learners.items():
        parts |= {f"{group}.networks": learner.networks, f"{group}.optimizer": learner.optimizer}
    wirings, start = [x.wiring for x in learners.values()], None if policy is None else learning
    seats = sorted((x.group, int(x.seats.nonzero())) for x in others if not x.is_whole)
    settled = {"groups": groups, "fixed": seats}
    run = Run(env, wirings, parts, seed, logger, checkpoint, checkpoint_every, settled, start)
    steps = steps_of(env, frames_per_batch, 50)
    for batch in run.batches(collecting, steps, iterations, "MAPPO", callback, joint):
        for group, learner in learners.items():
            joined = run.backlog.joined(batch, learner.wiring, gamma)
            run.log(f"{group}/loss", learner.update(joined))
    return joint, run.curve


if __name__ == "__main__":
    run_script(train, __doc__)
