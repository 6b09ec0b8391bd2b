"""QMIX from TorchRL's parts. Run `python -m marlspec.examples.qmix` to train the predators."""

from __future__ import annotations

from typing import Any

import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.modules import EGreedyModule, MultiAgentMLP, QMixer
from torchrl.objectives import QMixerLoss, SoftUpdate

import marlspec as ms
from marlspec.examples import PredatorPrey
from marlspec.examples._progress import rounds, run_script
from marlspec.training import Wiring


def train(
    env: ms.Env | None = None, group: str = "predators", iterations: int = 100, seed: int = 0
) -> tuple[Any, list[float]]:
    """Train one group while the others act at random. Returns the policy and reward per step."""
    torch.manual_seed(seed)
    env = PredatorPrey(envs=32) if env is None else env
    env.set_seed(seed)
    wiring = Wiring(env.layout, group)
    keys, frames = wiring.keys, 20 * env.batch_size.numel()
    q_network = wiring.q_network(
        MultiAgentMLP(
            wiring.input_width,
            wiring.output_width,
            wiring.agents,
            centralized=False,
            share_params=True,
            num_cells=[64, 64],
            activation_class=torch.nn.ReLU,
        )
    )
    ms.check_policy(q_network, env)
    mixing = QMixer((wiring.state_width,), 32, wiring.agents, env.device)
    reads = [(group, "chosen_action_value"), "state_inputs"]
    mixer = TensorDictSequential(
        wiring.state(), TensorDictModule(mixing, reads, ["chosen_action_value"])
    )
    space = "one_hot" if env.layout.leaves[keys.action].one_hot else "categorical"
    loss = wiring.configure(QMixerLoss(q_network, mixer, action_space=space, delay_value=True))
    loss.make_value_estimator(gamma=0.9)
    optimizer, target = torch.optim.Adam(loss.parameters(), 1e-3), SoftUpdate(loss, tau=0.02)
    explore = EGreedyModule(
        env.full_action_spec,
        eps_end=0.05,
        annealing_num_steps=iterations * frames // 2,
        action_key=keys.action,
        action_mask_key=keys.action_mask,
    )
    others = ms.RandomPolicy(env)

    def policy(tensordict: Any) -> Any:
        return explore(q_network(others(tensordict)))

    buffer, curve = ReplayBuffer(storage=LazyTensorStorage(50 * frames), batch_size=256), []
    collector = Collector(env, policy, frames_per_batch=frames, total_frames=iterations * frames)
    for batch in rounds(collector, iterations, "QMIX"):
        curve.append(batch["next"][keys.reward].mean().item())
        buffer.extend(wiring.prepare(batch).reshape(-1))
        for _ in range(25):
            optimizer.zero_grad()
            loss(buffer.sample())["loss"].backward()
            torch.nn.utils.clip_grad_norm_(loss.parameters(), 10.0)
            optimizer.step()
            target.step()
        explore.step(frames)
    collector.shutdown()
    return policy, curve


if __name__ == "__main__":
    run_script(train, __doc__)
