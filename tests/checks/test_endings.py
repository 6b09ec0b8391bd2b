"""Starts, ends and specs: mistakes from public bug reports, beside their correct versions."""

import linecache

import pytest
import torch
from cases.small import Plain, errors
from games import Drift
from tensordict import TensorClass
from torchrl.data import (
    Binary,
    Bounded,
    Categorical,
    Composite,
    MultiCategorical,
    NonTensor,
    Unbounded,
)
from torchrl.envs import EnvBase

import marlspec as ms
from marlspec.api.arguments import CHECKS
from marlspec.report.causes import by_cause


def up_to(last):
    names = [check.name for check in CHECKS]
    return names[: names.index(last) + 1]


def found(target, last):
    report = ms.diagnose(target, only=up_to(last), ignore="incomplete")
    return [(problem.code, problem.severity) for problem, *_ in by_cause(report.problems)]


class Timed(Plain):
    def flags(self):
        done = super().flags()["done"]
        return {"done": done, "terminated": done.clone(), "truncated": torch.zeros_like(done)}


class SeesTheClock(Timed):
    def views(self):
        time = (self.clock / 8).unsqueeze(1).expand(*self.agents, 1)
        return {"observation": torch.cat([self.x[..., :1], time], -1)}


class Hasty(Plain):
    def _step(self, tensordict):
        out = super()._step(tensordict)
        self.restart(out["done"].squeeze(-1))
        return out.set(("team", "observation"), self.x.clone())


class BlankAtTheEnd(Plain):
    def views(self):
        return {"observation": self.x * ~self.flags()["done"].unsqueeze(-1)}


class Unlucky(Plain):
    def restart(self, chosen):
        super().restart(chosen)
        self.x[chosen & (torch.rand(self.batch_size, generator=self.rng) < 0.01)] = 2.0


class OneWind(Plain):
    def restart(self, chosen):
        super().restart(chosen)
        wind = torch.rand((), generator=self.rng).expand(self.batch_size)
        self.wind = wind.where(chosen, getattr(self, "wind", wind))


@pytest.mark.parametrize(
    ("env", "problems"),
    [
        (Timed, [("time_limit_terminates", "warning")]),
        (Hasty, [("resets_in_step", "warning")]),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (SeesTheClock, []),
                (BlankAtTheEnd, []),
                (lambda: Unlucky(num_envs=1), [("done_after_reset", "error")]),
                (OneWind, [("envs_identical", "warning")]),
            ]
        ),
    ],
)
def test_starts_and_ends(env, problems):
    assert found(env, "endings") == problems


class Board(Plain):
    def __init__(self):
        super().__init__()
        self.full_action_spec = self.nest({"action": MultiCategorical([4, 4], (*self.agents, 2))})

    def view_specs(self):
        return {"action_mask": Binary(4, (*self.agents, 4, 4), dtype=torch.bool)}


class Duel(EnvBase):
    def __init__(self, shape=(), group_map=None):
        super().__init__()
        self.group_map = group_map
        self.observation_spec = Composite(board=Unbounded(5), shape=shape)
        self.full_action_spec = Composite(white=Categorical(3), black=Categorical(3))

    _set_seed = _reset = _step = print


@pytest.mark.parametrize(
    ("env", "code"),
    [
        (Board, "mask_mismatch"),
        (lambda: Duel(group_map={"white": ["white"]}), "group_map"),
        (lambda: Duel(shape=[5]), "wrong_shape"),
    ],
)
def test_a_spec_that_cannot_be_meant(env, code):
    assert found(env, "specs") == [(code, "warning")]


class Weather(TensorClass):
    wind: torch.Tensor


class Chatty(Plain):
    def __init__(self):
        super().__init__(num_envs=1)
        remark = NonTensor(example_data="hello", shape=[1])
        self.full_action_spec = self.full_action_spec.clone().set("remark", remark)
        weather = Composite(wind=Unbounded((1, 1)), shape=[1], data_cls=Weather)
        self.full_observation_spec = self.full_observation_spec.clone().set("weather", weather)

    def pack(self, entries):
        return super().pack(entries).set("weather", Weather(self.clock / 8, batch_size=[1]))


def test_text_actions_and_tensorclasses_are_no_fault():
    assert not errors(Chatty, steps=3)


class Prices(Drift):
    def initial(self):
        return super().initial() | {"price": 1 + torch.rand(*self.shape_of("team"), 1)}

    def transition(self, state, action):
        step = super().transition(state, action)
        return step._replace(state=state | step.state)

    def observe(self, state):
        return {"team": state["x"] * state["price"] / state["price"].max()}


class ThirdOfTheSum(Plain):
    def view_specs(self):
        return {"observation": Bounded(0, 1, (*self.agents, 1))}

    def views(self):
        near = (self.x[..., :1] < 9).float().sum(1, keepdim=True)
        share = near / 3
        return {"observation": share.expand(*self.agents, 1).clone()}


class OneMatch(Plain):
    def restart(self, chosen):
        rows = chosen.nonzero().squeeze()
        self.x[rows] = torch.rand(len(rows), *self.x.shape[1:], generator=self.rng) - 0.5
        self.clock[chosen] = 0


class OverTheGap(Plain):
    def views(self):
        pull = 1 / (self.x.unsqueeze(1) - self.x.unsqueeze(2))
        return {"observation": (pull * (1 - torch.eye(self.agents[1])[..., None])).sum(2)}


class HandsOutItsState(Plain):
    def views(self):
        return {"observation": self.x}


@pytest.mark.parametrize(
    ("env", "code", "line"),
    [
        (Prices, "envs_mixed", ".max()"),
        (ThirdOfTheSum, "out_of_range", "near / 3"),
        (OneMatch, "crash", "nonzero().squeeze()"),
        (OverTheGap, "non_finite", "pull = 1 /"),
        (HandsOutItsState, "output_overwritten", '"observation": self.x}'),
    ],
)
def test_a_fault_gets_its_line(env, code, line):
    sizes = None if env is Prices else {"num_envs": 4, "n_agents": 3}
    only = up_to("resets" if env is Prices else "sizes")
    (problem,) = ms.diagnose(env, sizes=sizes, steps=6, only=only).problems
    assert problem.code == code and line in linecache.getline(*problem.location)
