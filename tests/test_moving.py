"""An env that moves onto `ms.Env` with its hooks unchanged plays as it did."""

import pytest
import torch
from torchrl.envs import TicTacToeEnv

import marlspec as ms

mocks = pytest.importorskip("torchrl.testing.mocking_classes")
ENVS = {
    "inputs": mocks.ContinuousActionVecMockEnv,
    "rewards in Composites": TicTacToeEnv,
    "agents that are reset one by one": mocks.NestedCountingEnv,
    "a Composite for each agent": lambda: mocks.MultiAgentCountingEnv(3),
    "unbounded flags": mocks.EnvWithScalarAction,
}


def moved(original):
    class Moved(ms.Env):
        layout, own_random_stream = ms.Layout.from_env(original), False

        def _reset(self, tensordict, **kwargs):
            return original._reset(tensordict, **kwargs)

        def _step(self, tensordict):
            return original._step(tensordict)

        def _set_seed(self, seed):
            original._set_seed(seed)

    return Moved(preflight=False)


@pytest.mark.filterwarnings("ignore:agents. group_map names it")
@pytest.mark.parametrize("make", ENVS.values(), ids=ENVS)
def test_the_same_seed_gives_the_same_rollout(make):
    rollouts = []
    for env in (make(), moved(make())):
        env.set_seed(0)
        torch.manual_seed(0)
        rollouts.append(env.rollout(30, ms.RandomPolicy(env), break_when_any_done=False))
    before, after = rollouts
    assert set(before.keys(True, True)) == set(after.keys(True, True))
    assert (before == after).all()
