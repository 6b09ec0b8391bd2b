"""An env that moves onto `ms.Env` with its hooks unchanged plays as it did."""

import pytest
import torch
from habits import layout_of
from layout.test_any_specs import SpecsOnly
from tensordict import TensorDict
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase, TicTacToeEnv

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


class Respawn(EnvBase):
    """No group. Agent i is done after i + 1 steps, and restarts alone."""

    def __init__(self):
        super().__init__(batch_size=[2])
        self.observation_spec = Composite(age=Unbounded((2, 3, 1)), shape=[2])
        self.action_spec, self.reward_spec = Categorical(2, (2, 3)), Unbounded((2, 3, 1))
        self.done_spec, self.age = Categorical(2, (2, 3, 1), dtype=torch.bool), torch.zeros(2, 3, 1)

    def _reset(self, tensordict, **kwargs):
        given = TensorDict(batch_size=[2]) if tensordict is None else tensordict.clone()
        self.age = self.age * ~given.get("_reset", torch.tensor(True))
        return given.set("age", self.age)

    def _step(self, tensordict):
        self.age = self.age + 1
        done = self.age > torch.arange(3).view(3, 1)
        return TensorDict({"age": self.age, "reward": self.age, "done": done}, [2])

    def _set_seed(self, seed):
        pass


def test_a_root_flag_for_each_agent_reaches_the_reset_as_it_is():
    ages = moved(Respawn()).rollout(4, break_when_any_done=False)["age"]
    assert ages[0, :, :, 0].T.tolist() == [[0, 0, 0, 0], [0, 1, 0, 1], [0, 1, 2, 0]]


def test_an_observed_alive_does_not_change_when_episodes_end():
    layout = layout_of(root=False)
    plain = SpecsOnly(
        **{
            x: dict(getattr(layout.resize(envs=4).build(), x).items())
            for x in ("observation", "done")
        }
    )
    assert ms.Layout.from_env(plain).leaves["a", "alive"].kind == "observation"


def test_undeclared_text_is_refused():
    class Talking(ms.Env):
        layout = ms.Layout(2).shared(ms.Real(1))

        def _reset(self, tensordict=None, **kwargs):
            return TensorDict({"observation": torch.zeros(2, 1), "says": "hello"}, [2])

        _step = _reset

    with pytest.raises(ms.SpecError, match="says: this key is not declared"):
        Talking().reset()
