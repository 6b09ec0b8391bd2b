"""QMIX from TorchRL's parts. Run `python -m marlspec.examples.qmix` to train the predators."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import EnvBase, ExplorationType, exploration_type
from torchrl.modules import MLP, QMixer
from torchrl.objectives import QMixerLoss, SoftUpdate

import marlspec as ms
from marlspec.examples import PredatorPrey
from marlspec.examples._progress import run_script
from marlspec.layout.axes import whole
from marlspec.layout.rewards import RewardWeights
from marlspec.layout.validation.rules import align
from marlspec.problems import bad_argument
from marlspec.sequences.memory import memories, with_memory
from marlspec.training import Wiring
from marlspec.training.checkpoints import from_plain, to_plain
from marlspec.training.given import fixed_policies, start_from
from marlspec.training.reading import read_env, steps_of
from marlspec.training.run import Callback, Run

Networks = Callable[[Wiring], tuple[nn.Module, nn.Module]]
KEPT_BATCHES, MINIBATCH_FRAMES, LEAST_EXPLORATION = 50, 256, 0.05


def mlps(wiring: Wiring) -> tuple[nn.Module, nn.Module]:
    """A Q-network that a group's agents share, and a mixer that reads the state.

    Args:
        wiring: The group's `Wiring`.

    Returns:
        The Q-network and the mixer.
    """
    sizes: dict[str, Any] = {"num_cells": [64, 64], "activation_class": nn.ReLU}
    values = MLP(wiring.input_width, wiring.output_width, **sizes)
    mixing = QMixer((wiring.state_width,), 32, wiring.agents, "cpu")
    return wiring.q_network(values), wiring.mixer(mixing)


class Policy(nn.Module):
    """One group is greedy, or epsilon-greedy when exploring. The rest are fixed, or random."""

    def __init__(
        self, wiring: Wiring, q_network: nn.Module, fixed: Iterable[nn.Module] = ()
    ) -> None:
        super().__init__()
        self.q_network, self.random = q_network, ms.RandomPolicy(wiring.layout)
        self.fixed = nn.ModuleList(fixed)
        self.agents, self.action, self.epsilon = wiring.agents, wiring.keys.action, 1.0

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        random = self.random(tensordict)[self.action]
        for policy in (*self.fixed, self.q_network):
            tensordict = policy(tensordict)
        if exploration_type() in (ExplorationType.RANDOM, None):
            explores = (
                torch.rand(*tensordict.shape, self.agents, device=random.device) < self.epsilon
            )
            tensordict[self.action] = random.where(align(explores, random), tensordict[self.action])
        return tensordict


class Replay(ReplayBuffer):
    """A replay buffer whose checkpoint is plain tensors, so that loading one runs no code."""

    def __init__(self, size: int, batch_size: int, device: Any) -> None:
        super().__init__(storage=LazyTensorStorage(size, device=device), batch_size=batch_size)

    def state_dict(self) -> dict[str, Any]:
        return {"rows": to_plain(self[:]), "written": self.write_count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        rows = from_plain(state["rows"])
        if len(rows) != self.storage.max_size:  # not full yet, or saved with another size
            oldest_first = torch.arange(len(rows)).roll(-state["written"])
            self.extend(rows[oldest_first[-self.storage.max_size :]])
            return
        self.extend(rows)
        if again := state["written"] % len(rows):  # brings the writer back to where it was
            self.extend(rows[:again])


def train(
    env: EnvBase | None = None,
    group: str | None = None,
    iterations: int = 100,
    seed: int = 0,
    *,
    frames_per_batch: int | None = None,
    lr: float = 1e-3,
    gamma: float = 0.9,
    updates: int = 25,
    device: Any = None,
    networks: Networks = mlps,
    reward_weights: RewardWeights | None = None,
    logger: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: int = 10,
    policy: nn.Module | str | os.PathLike[str] | None = None,
    fixed: Mapping[Any, Any] | None = None,
    callback: Callback | None = None,
) -> tuple[Any, list[float]]:
    """Train one group, whose agents make one choice each, while the others are fixed or random.

    Args:
        env: Any multi-agent TorchRL env; `PredatorPrey` by default.
        group: The group to train; "predators" if the env has those, or else its first.
        iterations: The number of batches, counting those of a run that is resumed. Exploration
            falls over the first half of them.
        seed: Seeds the networks, the env and the exploration.
        frames_per_batch: The steps in a batch, over all envs; 20 for each env by default.
        lr: Adam's learning rate.
        gamma: The discount.
        updates: The number of updates after each batch.
        device: Where the env and the networks run; the env's own device by default.
        networks: Makes the Q-network and the mixer from the group's `Wiring`.
        reward_weights: As for `Wiring`.
        logger: A TorchRL logger, which gets the rewards, the episodes' returns and the loss.
        checkpoint: A file to save the run to, and to resume it from if it exists.
        checkpoint_every: The number of iterations between checkpoints.
        policy: A policy that this function returned, or a checkpoint's path, to start from.
        fixed: A policy or a checkpoint's path for any other group, or for an agent of one.
        callback: Called after each iteration, with the number done and the policy. It may
            evaluate the policy, or call `env.assign_state`.

    Returns:
        The policy, and the group's training reward per step at each iteration.

    Raises:
        SpecError: If the group cannot be trained, or the checkpoint does not fit.
    """
    torch.manual_seed(seed)
    env, layout = read_env(PredatorPrey(envs=32, device=device) if env is None else env, device)
    if group is None:
        group = "predators" if "predators" in layout.groups else next(iter(layout.groups))
    wiring, updates = Wiring(layout, group, reward_weights), whole(updates, "updates")
    q_network, mixer = (network.to(env.device) for network in networks(wiring))
    if policy is not None:
        start_from(policy, {group: q_network}, layout)
    ms.check_policy(q_network, layout)
    space = "one_hot" if layout.tensors[wiring.keys.action].one_hot else "categorical"
    loss = wiring.configure(QMixerLoss(q_network, mixer, action_space=space, delay_value=True))
    loss.make_value_estimator(gamma=gamma)
    optimizer, target = torch.optim.Adam(loss.parameters(), lr), SoftUpdate(loss, tau=0.02)

    device = env.device
    others = fixed_policies(layout, fixed, lambda x: networks(Wiring(layout, x))[0].to(device))
    if any(x.group == group for x in others):
        hint = "leave it out of fixed=; to fix only some of its agents, use mappo"
        raise bad_argument(f"QMIX trains all agents of {group!r}, so none can be fixed", hint)
    joint = Policy(wiring, q_network, others)
    env, steps = with_memory(env, joint), steps_of(env, frames_per_batch, 20)
    # A memory is replayed along time, so each env's steps are stored together.
    row = (steps,) if memories(q_network) else ()
    length = steps if row else 1
    size = KEPT_BATCHES * env.batch_size.numel() * steps // length
    buffer = Replay(size, max(MINIBATCH_FRAMES // length, 1), env.device or "cpu")
    parts = {"loss": loss, "optimizer": optimizer, "buffer": buffer}
    # The buffer holds this group's rewards, weighted, in rows of this length.
    weights = {".".join(key): x.tolist() for key, x in wiring.rewards.weights.items()}
    settled: dict[str, Any] = {"group": group, "reward_weights": weights}
    settled |= {"frames_per_batch": steps * env.batch_size.numel()} if row else {}
    start = None if policy is None else q_network
    run = Run(env, [wiring], parts, seed, logger, checkpoint, checkpoint_every, settled, start)
    loss.value_estimator.gamma.fill_(gamma)  # a checkpoint holds its own

    def explore(tensordict: TensorDictBase) -> TensorDictBase:
        joint.epsilon = max(1 - 2 * len(run.curve) / iterations, LEAST_EXPLORATION)
        return joint(tensordict)

    for batch in run.batches(explore, steps, iterations, "QMIX", callback, joint):
        read = wiring.prepare(batch).select(*loss.in_keys, strict=False)
        buffer.extend(read.reshape(-1, *row))
        for _ in range(updates):
            minibatch = buffer.sample()
            error = wiring.total_loss(loss(minibatch), minibatch)
            optimizer.zero_grad()
            error.backward()
            nn.utils.clip_grad_norm_(loss.parameters(), 10.0)
            optimizer.step()
            target.step()
        run.log(f"{group}/loss", error.item())
    joint.epsilon = LEAST_EXPLORATION
    return joint, run.curve


if __name__ == "__main__":
    run_script(train, __doc__)
