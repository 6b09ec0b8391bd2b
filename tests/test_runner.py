"""The runner, and the checker's decisions by what a thing is rather than by its name."""

import torch
from cases.small import Plain, errors
from games import Drift
from torchrl.data import Binary
from torchrl.envs import Transform, TransformedEnv

import marlspec as ms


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
