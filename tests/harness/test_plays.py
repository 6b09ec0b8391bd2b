"""Faults that wait for a late step or an earlier episode, and the lines that are given for them."""

import inspect
import itertools

import pytest
import torch
from cases.small import Plain
from games import Drift

import marlspec as ms
from marlspec.examples import TicTacToe
from marlspec.harness.plays.result import SUMS, condensed
from marlspec.proof.regions import sets_of_ones


def line_of(function, offset):
    return __file__, inspect.getsourcelines(function)[1] + offset


def test_long_play_goes_past_the_usual_limit_of_an_episode():
    class Ages(Drift):
        layout = ms.Layout(envs=4).group("team", 1, observe=ms.Real(1, 0, 250), act=ms.Real(1))

        def initial(self):
            return {"x": torch.zeros(*self.shape_of("team"), 1)}

        def move(self, x, push):
            return x + 1

    (problem,) = ms.diagnose(Ages, only="long_play").errors
    assert problem.code == "out_of_range" and "step 251" in problem.context


def test_long_play_goes_through_many_episodes():
    class Tires(Plain):
        episodes = 0

        def restart(self, chosen):
            self.episodes += 1
            super().restart(chosen)

        def views(self):
            return {"observation": self.x / (self.episodes < 30)}

    assert [p.code for p in ms.diagnose(Tires, only="long_play").errors] == ["non_finite"]


def test_a_leak_names_the_attribute_that_survived_and_not_a_bystander():
    class Coasts(Plain):
        def __init__(self):
            super().__init__()
            self.calls, self.speed = 0, torch.zeros_like(self.x)

        def _step(self, tensordict):
            self.calls += 1
            self.speed = self.speed + 0.01 * tensordict["team", "action"].unsqueeze(-1)
            self.x = self.x + self.speed
            return super()._step(tensordict)

    (problem,) = ms.diagnose(Coasts, only="resets").errors
    assert problem.code == "episode_leak" and "self.speed outlasts the reset" in problem.message


class GuidedPlay(ms.VmapEnv):
    layout = ms.Layout(envs=4, horizon=5).group(
        "team", 3, observe=ms.Real(2), act=ms.Choice(2, masked=True)
    )

    def initial(self):
        return {"x": torch.rand(*self.shape_of("team"), 2)}

    def transition(self, state, action):
        x = state["x"] + action["team"][:, None]
        return ms.Step({"x": x}, reward={"team": -x.norm(dim=-1, keepdim=True)})

    def observe(self, state):
        x = torch.cat([state["x"][:, :1], -state["x"][:, 1:]], -1)
        return {"team": {"observation": x, "action_mask": state["x"] > -1}}


class Branches(GuidedPlay):
    def observe(self, state):
        if state["x"].sum() > 0:
            return super().observe(state)


class Places(GuidedPlay):
    def initial(self):
        free = torch.ones(9, dtype=torch.bool)
        free[torch.rand(9).topk(3).indices] = False
        return super().initial() | {"free": free}


@pytest.mark.parametrize(
    ("env", "line"),
    [(Branches, line_of(Branches.observe, 1)), (Places, line_of(Places.initial, 2))],
)
def test_the_line_that_the_envs_own_error_gives_is_kept(env, line):
    (problem,) = ms.diagnose(env).errors
    assert (problem.code, problem.location) == ("untraceable", line)


def test_a_vmap_env_that_calls_cat_is_proved():
    assert ms.prove(GuidedPlay).proved


@pytest.mark.parametrize("seed", [1, 2, 9])
def test_a_forced_last_move_is_not_taken_for_a_reset_in_the_step(seed):
    report = ms.diagnose(TicTacToe, seed=seed, only="endings")
    assert report.problems == [] and report.ran == ["endings"]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_a_condensed_picture_shows_a_changed_pixel_and_a_moved_one(dtype):
    pictures = torch.zeros(3, 84, 84, 3, dtype=dtype)
    pictures[1, 40, 40, 0] = pictures[2, 40, 41, 0] = 1
    blank, dot, moved = sums = condensed(pictures, 1)
    assert sums.shape == (3, SUMS) and (blank != dot).sum() == 1 and (dot != moved).any()


@pytest.mark.parametrize(("count", "most"), [(1, 1), (2, 3), (3, 4), (21, 8)])
def test_few_sets_of_ones_cover_every_pair_of_sizes(count, most):
    sets = sets_of_ones(names := [f"n{i}" for i in range(count)])
    assert len(sets) <= most and tuple(names) in sets
    for a, b in itertools.permutations(names, 2):
        assert any(a in ones and b not in ones for ones in sets)
