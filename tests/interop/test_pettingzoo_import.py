import numpy as np
import pytest
import torch
from zoo import Nim, Shifts, Tanks, spaces

import marlspec as ms
from marlspec.cli import main
from marlspec.interop.pettingzoo import from_parallel_env, layout_of
from marlspec.testing import EnvTests


def test_each_row_is_the_env_itself_under_its_own_seed():
    env = from_parallel_env(Tanks, envs=(2, 2))
    env.set_seed(7)
    data = env.rollout(12, break_when_any_done=False)
    env.layout.validate(data)
    assert data["next", "truncated"].sum() == 8 and not data["next", "terminated"].any()
    own, row = Tanks(), data[1, 0]
    own.reset(seed=int(np.random.SeedSequence(7).generate_state(4)[2]))
    for step in row:
        seen, rewards, *_ = own.step(dict(zip(own.agents, step["tank", "action"].tolist())))
        assert step["next", "tank", "observation"].tolist() == [x.tolist() for x in seen.values()]
        assert step["next", "tank", "reward"].flatten().tolist() == list(rewards.values())
        if not own.agents:
            own.reset()


def test_agents_leave_and_join():
    after = from_parallel_env(Shifts).rollout(9)["next", "tank"][0]
    assert after["alive"][..., 0].T.tolist() == [[1, 1, 0, 0, 0], [1] * 5, [0, 1, 1, 1, 1]]
    for name in ("observation", "reward"):  # the one that leaves still gets its last
        assert (after[name][..., 0].T > 0).tolist() == [[1, 1, 1, 0, 0], [1] * 5, [0, 1, 1, 1, 1]]


def test_turns_are_played_one_move_a_step():
    data = from_parallel_env(Nim, envs=3).rollout(9, break_when_all_done=True)
    turns, ends = data["player", "turn"][0, :3, :, 0], data["next", "terminated"][:, -1]
    assert turns.tolist() == [[1, 0], [0, 1], [1, 0]] and ends.all()
    assert data["next", "player", "reward"].sum(1).abs().eq(1).all()


class Nested(Tanks):
    views = spaces.Dict(
        move=Tanks.views,
        action_mask=spaces.Dict(
            move=spaces.MultiBinary(3),
            say=spaces.Tuple([spaces.MultiBinary(2), spaces.MultiBinary(3)]),
        ),
    )
    choices = spaces.Dict(
        move=Tanks.choices,
        say=spaces.MultiDiscrete([2, 3]),
        aim=spaces.Tuple([spaces.Box(0, 1, (2,)), spaces.MultiBinary(2)]),
    )

    def view(self, i):
        masks = {"move": np.int8([0, 1, 1]), "say": (np.int8([0, 1]), np.int8([0, 0, 1]))}
        return {"move": super().view(i), "action_mask": masks}

    def fill(self, actions):
        assert all(self.choices.contains(action) for action in actions.values())
        assert all(a["move"] and a["say"].tolist() == [1, 2] for a in actions.values())

    def state(self):
        return self.level[:, 0]


def test_nested_spaces_keep_their_masks_and_the_state_is_observed():
    data = from_parallel_env(Nested, envs=2).rollout(5)
    assert data["tank", "action_mask", "say"][0, 0, 0].tolist() == [0, 1, 0, 0, 1]
    assert torch.equal(data["state"], data["tank", "observation", "move"][..., 0])
    assert ("state",) not in from_parallel_env(Nested, state=False).layout.leaves
    assert layout_of(Nested()).leaves["tank", "action", "move"].mask


def test_a_mask_in_the_info_is_used():
    class Masked(Tanks):
        def reset(self, seed=None, options=None):
            seen, infos = super().reset(seed, options)
            return seen, {agent: {"action_mask": np.int8([0, 0, 1])} for agent in infos}

    env = from_parallel_env(Masked, envs=2)
    assert env.rand_action(env.reset())["tank", "action"].eq(2).all()


def test_options_and_pictures_pass_through():
    env = from_parallel_env(lambda: Tanks("rgb_array"), envs=2)
    assert env.reset(up=4)["tank", "observation"].min() >= 4
    env.rollout(3)
    assert env.renders and env.render(1).eq(3).all() and not from_parallel_env(Tanks).renders


@pytest.mark.parametrize("make", [Tanks(), dict, lambda env=Tanks(): env])  # noqa: B008
def test_what_builds_no_new_env_is_refused(make):
    with pytest.raises(ms.SpecError) as caught:
        from_parallel_env(make, envs=2)
    assert caught.value.problems[0].code == "bad_argument"


class Reuses(Tanks):
    def view(self, i):
        return self.level[i]


class Overflows(Tanks):
    views = spaces.Box(0, 3, (1,))


class Scalar(Tanks):
    def view(self, i):
        return self.level[i, 0]


class Rounds(Tanks):
    views = spaces.Box(0, 20, (1,), np.int64)


class Forgets(Tanks):
    def step(self, actions):
        seen, rewards, *rest = super().step(actions)
        return seen, {agent: r for agent, r in rewards.items() if r > 1}, *rest


class ByPosition(Tanks):
    def fill(self, actions):
        self.level[:, 0] += np.array(list(actions.values())) * self.rng.random()


class Revives(Tanks):
    def roster(self):
        return self.possible_agents[self.t == 2 :]


class OldInterface(Tanks):
    def step(self, actions):
        return super().step(actions)[:4]


class NeverPays(Nim):
    def step(self, action):
        super().step(action)
        self.rewards = dict.fromkeys(self.agents, 1)


@pytest.mark.parametrize(
    ("target", "codes"),
    [
        (Tanks(), []),
        pytest.param(Shifts, [], marks=pytest.mark.slow),
        pytest.param(Nim, [], marks=pytest.mark.slow),
        (Reuses, ["output_overwritten"]),
        pytest.param(Overflows, ["out_of_range"], marks=pytest.mark.slow),
        (Scalar, ["wrong_shape"]),
        (Rounds, ["out_of_range"]),
        (Forgets, ["missing_key"]),
        (ByPosition, ["order_dependent"]),
        pytest.param(Revives, ["broken_protocol"], marks=pytest.mark.slow),
        (OldInterface, ["broken_protocol"]),
        pytest.param(NeverPays, ["broken_protocol"], marks=pytest.mark.slow),
    ],
)
def test_the_checker_takes_an_env_as_it_is(target, codes):
    report = ms.diagnose(target, steps=10)
    assert [problem.code for problem in report.errors] == codes
    assert codes or ("pettingzoo" in report.ran and not report.problems)


def test_the_command_line_takes_one(capsys):
    assert main(["show", "zoo:Nim"]) == 0 and "action_mask" in capsys.readouterr().out


def test_a_reserved_group_name_is_changed():
    class Collectors(Tanks):
        possible_agents = ["collector_0", "collector_1"]

    assert layout_of(Collectors()).group_map == {"collector_group": Collectors.possible_agents}


@pytest.mark.slow
def test_an_env_is_checked_at_other_sizes():
    class Sized(Tanks):
        def __init__(self, wells):
            super().__init__()
            self.views = spaces.Box(0, 20, (wells,))

        def view(self, i):
            return self.level[i].repeat(self.views.shape[0])

    report = ms.diagnose(Sized, sizes={"wells": 3}, steps=10)
    assert not report.problems and {"sizes", "pettingzoo", "actions"} <= set(report.ran)


@pytest.mark.slow
def test_env_tests_take_one():
    class Suite(EnvTests):
        env, steps = ByPosition, 10

    with pytest.raises(pytest.fail.Exception, match="order_dependent"):
        Suite().test_pettingzoo()


def test_a_game_of_turns_has_true_facts_and_no_advice_about_envs():
    report = ms.diagnose(Nim, only=["facts", "routing", "resets"], steps=10)
    assert report.facts["zero_sum"].holds and report.facts["cooperative"].holds is False
    assert list(report.skipped) == ["routing"] and "three agents" in report.skipped["routing"]


def test_a_game_of_turns_is_the_same_whoever_begins():
    fact = ms.diagnose(Nim, only="alike", steps=10).facts["alike"]
    assert fact.holds, fact.message


def test_flags_of_any_dtype_are_in_a_multi_binary_space():
    class Flags(Tanks):
        views = spaces.MultiBinary(2)

        def view(self, i):
            return np.int64([self.level[i, 0] > 1, 1])

    assert ms.diagnose(Flags, only="pettingzoo").problems == []


def test_a_reward_may_have_several_objectives():
    class Objectives(Tanks):
        def reward_space(self, agent):
            return spaces.Box(0, 20, (2,))

        def step(self, actions):
            seen, rewards, *rest = super().step(actions)
            return seen, {a: np.float32([r, self.t]) for a, r in rewards.items()}, *rest

    reward = from_parallel_env(Objectives).rollout(2)["next", "tank", "reward"]
    assert reward[0, :, 0, 1].tolist() == [1, 2]
    assert ms.diagnose(Objectives, only=["outputs", "pettingzoo"]).problems == []


def test_layout_of_needs_only_the_spaces():
    class Game:
        possible_agents = ["a_0", "a_1"]

        def observation_space(self, agent):
            return spaces.Box(-1, 1, (2,))

        def action_space(self, agent):
            return spaces.Discrete(3)

    assert dict(layout_of(Game()).groups) == {"a": 2}
