"""The checker decides by what a thing is, rather than by its name."""

import pytest
import torch
from cases.small import Plain, errors
from games import Drift
from tensordict import TensorDict
from torchrl.data import Binary, Bounded, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase, Transform, TransformedEnv

import marlspec as ms
from marlspec.layout.validation.foreign import EnvSpecs


def test_a_transform_is_checked_whatever_its_name():
    class TimerBonus(Transform):
        def _step(self, tensordict, after):
            after["team", "reward"] = after["team", "reward"] - after["team", "reward"].mean(0)
            return after

    found = errors(lambda: TransformedEnv(Plain(), TimerBonus()), steps=4)
    assert [problem.code for problem in found] == ["envs_mixed"]


def test_an_observed_flag_is_no_action_mask():
    class Sensors(Plain):
        def view_specs(self):
            flags = Binary(3, (*self.agents, 3), dtype=torch.bool)
            return super().view_specs() | {"valid_sensors": flags}

        def views(self):
            return super().views() | {"valid_sensors": self.x[..., :1] < torch.arange(3) / 9}

    assert ms.diagnose(Sensors, steps=4).problems == []


def test_a_declared_observation_is_no_info():
    class Market(Drift):
        layout = ms.Layout(envs=4, horizon=2).group(
            "team", 3, observe={"market": {"info": ms.Real(2)}}, act=ms.Real(2, low=-1, high=1)
        )

        def observe(self, state):
            return {"team": {"market": {"info": state["x"] - state["x"].mean(0)}}}

    assert [problem.code for problem in errors(Market)] == ["envs_mixed"]


class RockPaperScissors(EnvBase):
    """Each player sees what the other threw, as three flags that are all clear at the start."""

    def __init__(self, name):
        super().__init__(batch_size=[4])
        self.name, shape = name, (4, 2)

        def of_players(**specs):
            return Composite(players=Composite(specs, shape=shape), shape=[4])

        self.observation_spec = of_players(**{name: Binary(3, (*shape, 3), dtype=torch.bool)})
        self.action_spec = of_players(action=Categorical(3, shape))
        self.reward_spec = of_players(reward=Unbounded((*shape, 1)))

    def _set_seed(self, seed):
        pass

    def _pack(self, **values):
        done = torch.zeros(4, 1, dtype=torch.bool)
        return TensorDict(players=TensorDict(values, [4, 2]), done=done, batch_size=[4])

    def _reset(self, tensordict, **options):
        return self._pack(**{self.name: torch.zeros(4, 2, 3, dtype=torch.bool)})

    def _step(self, tensordict):
        own = tensordict["players", "action"]
        other = own.flip(-1)
        reward = ((own - other + 1) % 3 - 1).float().unsqueeze(-1)
        return self._pack(reward=reward, **{self.name: torch.eye(3, dtype=torch.bool)[other]})


@pytest.mark.parametrize("name", ["opponent_move", "last_action", "valid_move"])
def test_flags_in_the_shape_of_a_mask_are_an_observation_whatever_their_name(name):
    assert errors(lambda: RockPaperScissors(name), steps=4) == []
    assert ms.validated(RockPaperScissors(name)).rollout(5).shape == (4, 5)


def test_an_empty_mask_under_its_own_key_is_still_an_error():
    assert [p.code for p in errors(lambda: RockPaperScissors("action_mask"))] == ["empty_mask"]


def test_a_bounded_spec_may_have_an_empty_axis():
    """As a list of the other agents has, when an agent is alone."""
    env = Plain()
    shape = (*env.batch_size, 0, 3)
    env.observation_spec = env.observation_spec.clone().set("others", Bounded(-1, 1, shape))
    assert EnvSpecs(env).leaves["others",].shape == shape
