"""A score that shows progress in self-play, where the players' mean return is always zero."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cloudpickle
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase, ParallelEnv, SerialEnv

from marlspec.envs.preflight import keeping_random_state
from marlspec.envs.random_policy import RandomPolicy
from marlspec.layout.validation.rules import align
from marlspec.layout.wrappers import base_envs, innermost, load_whole_state
from marlspec.training.evaluation import evaluate
from marlspec.training.wiring import Wiring

EPISODES = 64  # about as many steps as a batch has, and enough to show a trend


def cancels(paid: Tensor) -> bool:
    """Whether the agents' rewards, `[..., agent, 1]`, sum to zero at every step."""
    return bool((paid.sum(-2).abs() <= 1e-4 * paid.abs().sum(-2)).all())


@contextmanager
def _copy_of(env: EnvBase) -> Iterator[EnvBase]:
    """Copying a `ParallelEnv` would close it, so a `SerialEnv` of new workers takes its place."""
    if not isinstance(base := innermost(env), ParallelEnv):
        trial = copy.deepcopy(env)
        for part in (trial, *base_envs(trial)):
            part.is_closed = True  # or its __del__ closes what it shares with the env
        yield trial
        return
    # Pickled as for a process, so that each worker has its own copy of what a closure holds.
    makers = [cloudpickle.loads(cloudpickle.dumps(make)) for make in base.create_env_fn]
    twin = SerialEnv(
        len(makers), makers, create_env_kwargs=base.create_env_kwargs, device=base.device
    )
    try:
        load_whole_state(twin, base.state_dict())
        yield copy.deepcopy(env, {id(base): twin})
    finally:
        threads = torch.get_num_threads()
        twin.close(raise_if_closed=False)
        torch.set_num_threads(threads)  # closing adds one for each worker


def return_against_random(env: EnvBase, wiring: Wiring, policy: Any, seed: int) -> float:
    """The policy plays one seat of the group in each env, and the other seats are random.

    It plays a copy of the env, so the running episodes go on.
    """
    envs, random = env.batch_size.numel(), RandomPolicy(wiring.layout)
    seats = (torch.arange(envs, device="cpu") + seed) % wiring.agents
    is_own = torch.nn.functional.one_hot(seats, wiring.agents).bool().view(*env.batch_size, -1)

    def mixed(td: TensorDictBase) -> TensorDictBase:
        others, td = random(td.copy()), policy(td)
        for key in wiring.keys.actions:
            td[key] = td[key].where(align(is_own.to(td[key].device), td[key]), others[key])
        return td

    with keeping_random_state(), _copy_of(env) as trial:
        weights = {key: x.tolist() for key, x in wiring.rewards.weights.items()}
        result = evaluate(trial, mixed, EPISODES, seed=seed, reward_weights=weights)
    returns = result.returns[wiring.group].view(-1, envs, wiring.agents)
    return float(returns[:, is_own.view(envs, -1)].mean())
