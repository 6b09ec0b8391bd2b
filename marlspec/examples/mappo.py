"""MAPPO from TorchRL's parts. Run `python -m marlspec.examples.mappo` to train Swarm."""

from __future__ import annotations

from typing import Any

import torch
from tensordict.nn import TensorDictSequential
from torchrl.collectors import Collector
from torchrl.modules import MultiAgentMLP
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

import marlspec as ms
from marlspec.examples import Swarm
from marlspec.examples._progress import rounds, run_script
from marlspec.training import Wiring


class Learner:
    """One group's shared actor, its central critic, and their update."""

    def __init__(self, layout: ms.Layout, group: str) -> None:
        self.wiring = wiring = Wiring(layout, group)
        sizes: dict[str, Any] = {
            "n_agents": wiring.agents,
            "share_params": True,
            "num_cells": [64, 64],
        }
        self.actor = wiring.actor(
            MultiAgentMLP(wiring.input_width, wiring.output_width, centralized=False, **sizes)
        )
        critic = wiring.critic(MultiAgentMLP(wiring.input_width, 1, centralized=True, **sizes))
        self.loss = wiring.configure(
            ClipPPOLoss(self.actor, critic, entropy_coeff=1e-3, reduction="none")
        )
        self.gae = wiring.configure(
            GAE(gamma=0.95, lmbda=0.9, value_network=critic, vectorized=False)
        )
        self.optimizer = torch.optim.Adam(self.loss.parameters(), 2e-3)

    def update(self, collected: Any) -> None:
        with torch.no_grad():
            frames = self.gae(self.wiring.prepare(collected)).reshape(-1)
        key = self.wiring.keys.advantage
        frames[key] = (frames[key] - frames[key].mean()) / (frames[key].std() + 1e-8)
        for _ in range(4):
            for rows in torch.randperm(len(frames)).chunk(4):
                minibatch = frames[rows]
                self.optimizer.zero_grad()
                self.wiring.total_loss(self.loss(minibatch), minibatch).backward()
                torch.nn.utils.clip_grad_norm_(self.loss.parameters(), 1.0)
                self.optimizer.step()


def train(
    env: ms.Env | None = None, iterations: int = 40, seed: int = 0
) -> tuple[Any, list[float]]:
    """Train every group. Returns the joint policy, and the first group's reward per step."""
    torch.manual_seed(seed)
    env = Swarm(envs=64, track="is_init") if env is None else env
    env.set_seed(seed)
    learners = [Learner(env.layout, group) for group in env.layout.groups]
    policy = TensorDictSequential(*(learner.actor for learner in learners))
    ms.check_policy(policy, env)
    frames, curve = 50 * env.batch_size.numel(), []
    collector = Collector(env, policy, frames_per_batch=frames, total_frames=iterations * frames)
    for batch in rounds(collector, iterations, "MAPPO"):
        curve.append(batch["next"][learners[0].wiring.keys.reward].mean().item())
        for learner in learners:
            learner.update(batch)
        collector.update_policy_weights_()
    collector.shutdown()
    return policy, curve


if __name__ == "__main__":
    run_script(train, __doc__)
