import numpy as np
import pytest
import torch

import marlspec as ms
from marlspec.cli import main

gym = pytest.importorskip("gymnasium", "1.1")
from marlspec.interop.gymnasium import from_gymnasium  # noqa: E402


class Boats(gym.Env):
    def __init__(self, boats=3):
        self.observation_space = gym.spaces.Tuple([gym.spaces.Box(-99, 99, (1,))] * boats)
        self.action_space = gym.spaces.Tuple([gym.spaces.Discrete(3)] * boats)

    def draw(self):
        return self.np_random.normal(size=len(self.action_space))

    def seen(self):
        return tuple(np.float32([place]) for place in self.places)

    def paid(self):
        return list(-abs(self.places))

    def sunk(self):
        return False

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.places, self.time = self.draw(), 0
        return self.seen(), {}

    def step(self, actions):
        self.places = self.places + 0.3 * (np.array(actions) - 1)
        self.time += 1
        return self.seen(), self.paid(), self.sunk(), self.time == 4, {}


def test_the_first_row_is_the_env_itself_under_the_same_seed():
    env = from_gymnasium(Boats, envs=2)
    env.set_seed(4)
    row, own = env.rollout(4)[0], Boats()
    own.reset(seed=4)
    for step in row:
        seen, paid, _, cut, _ = own.step(step["agent", "action"].tolist())
        assert step["next", "agent", "observation"].tolist() == [x.tolist() for x in seen]
        assert step["next", "agent", "reward"].flatten().tolist() == pytest.approx(paid)
        assert step["next", "truncated"].item() == cut


def test_one_reward_is_everyones_and_an_agents_own_flag_ends_it_alone():
    class Team(Boats):
        def paid(self):
            return 2.0

        def sunk(self):
            return [self.time >= 2, False, False]

    after = from_gymnasium(Team).rollout(4)["next", "agent"][0]
    assert after["alive"][:3, :, 0].T.tolist() == [[1, 0, 0], [1, 1, 1], [1, 1, 1]]
    assert after["reward"][..., 0].T.tolist() == [[2, 2, 0, 0], [2] * 4, [2] * 4]


def test_a_reward_may_have_several_objectives():
    class Objectives(Boats):
        reward_space = gym.spaces.Box(-99, 99, (2,))

        def paid(self):
            return [np.float32([place, self.time]) for place in self.places]

    reward = from_gymnasium(Objectives).rollout(2)["next", "agent", "reward"]
    assert reward.shape == (1, 2, 3, 2) and torch.equal(reward[0, :, 0, 1], torch.tensor([1.0, 2]))
    assert ms.diagnose(Objectives, only=["outputs", "gymnasium", "facts"]).problems == []


def test_an_env_of_one_agent_is_refused_with_the_fix():
    with pytest.raises(ms.SpecError, match="GymWrapper"):
        ms.diagnose(lambda: gym.make("CartPole-v1"))


def test_the_checker_takes_one_as_it_is():
    report = ms.diagnose(Boats, sizes={"boats": 3}, steps=20)
    assert report.problems == [] and {"gymnasium", "routing", "resets"} <= set(report.ran)


def test_the_command_line_takes_one(capsys):
    assert main(["check", "test_gymnasium:Boats", "--only", "specs,outputs"]) == 0
    assert "checks run: 2" in capsys.readouterr().out


class ShortOfRewards(Boats):
    def paid(self):
        return super().paid()[1:]


class UsesGlobals(Boats):
    def reset(self, seed=None, options=None):
        if seed is not None:
            np.random.seed(seed)
        return super().reset(seed)

    def draw(self):
        return np.random.normal(size=3)


class AvoidsLastCells(Boats):
    cells = ()

    def draw(self):
        cells = []
        while len(cells) < 3:
            if (cell := int(self.np_random.integers(9))) not in (*cells, *self.cells):
                cells.append(cell)
        self.cells = tuple(cells)
        return np.array(cells, float)


class ForgetsItsSeed(Boats):
    def reset(self, seed=None, options=None):
        self.np_random = np.random.default_rng(seed)
        return super().reset()


class FlagsByName(Boats):
    def sunk(self):
        return {"agent_0": False, "agent_1": False, "agent_2": False}


class FlagsInLists(Boats):
    def sunk(self):
        return [[False]] * 3


class MasksOnlyInSteps(Boats):
    def step(self, actions):
        return *super().step(actions)[:4], {"action_mask": np.ones((3, 3), np.int8)}


@pytest.mark.parametrize(
    ("env", "code", "words"),
    [
        (FlagsByName, "broken_protocol", "a dict as its terminated"),
        (FlagsInLists, "broken_protocol", "a list as an agent's flag"),
        (MasksOnlyInSteps, "broken_protocol", "that of reset() has not"),
        (ShortOfRewards, "broken_protocol", "2 values as its rewards, for 3 agents"),
        (ForgetsItsSeed, "seed_ignored", "not the same play after them"),
        (UsesGlobals, "shared_state", "global generator"),
        (AvoidsLastCells, "episode_leak", "self.cells[0] outlasts the reset"),
    ],
)
def test_a_fault_is_named(env, code, words):
    (problem,) = ms.diagnose(env, only="seeding", steps=8).problems
    assert problem.code == code and words in problem.message


@pytest.mark.parametrize(
    ("space", "mask", "first"),
    [
        (gym.spaces.Discrete(3, start=1), np.int8([0, 0, 1]), 3),
        (gym.spaces.MultiDiscrete([2, 3]), (np.int8([0, 1]), np.int8([0, 0, 1])), [1, 2]),
    ],
)
def test_an_agent_that_has_left_is_given_its_first_legal_option(space, mask, first):
    class Masked(Boats):
        def __init__(self):
            super().__init__()
            self.action_space = gym.spaces.Tuple([space] * 3)

        def reset(self, seed=None, options=None):
            return super().reset(seed)[0], {"action_mask": [mask] * 3}

        def step(self, actions):
            self.given = actions
            return self.seen(), [0] * 3, [True, False, False], False, {"action_mask": [mask] * 3}

    (env := from_gymnasium(Masked)).rollout(3)
    assert np.array_equal(env.games[0].env.given[0], first)


def test_a_step_after_a_load_is_refused_until_the_games_are_reset():
    used, fresh = (from_gymnasium(Boats, envs=2) for _ in range(2))
    start = used.reset()
    fresh.load_state_dict(used.state_dict())
    with pytest.raises(ms.SpecError, match="call reset"):
        fresh.rand_step(start)
    assert fresh.rollout(4)["next", "truncated"][:, -1].all()


def test_play_goes_on_past_an_ignored_bound_and_names_a_leak_from_a_class_default():
    class Rich(Boats):
        purse = 0

        def seen(self):
            return tuple(x + 1000 for x in super().seen())

        def paid(self):
            self.purse += 1
            return [self.purse] * 3

    (problem,) = ms.diagnose(Rich, only="resets", ignore="out_of_range").problems
    assert problem.code == "episode_leak" and "self.purse outlasts" in problem.message
