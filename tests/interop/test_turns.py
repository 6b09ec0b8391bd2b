"""Turn-based PettingZoo games keep their masks and their keys, and no action is cast."""

import numpy as np
import pytest
import torch
from training_envs import Ones, team
from zoo import pettingzoo, spaces

import marlspec as ms
from marlspec.interop.pettingzoo import from_parallel_env, to_parallel_env


class Turns(pettingzoo.AECEnv):
    """White and black move in turn. Only the mover's info holds a mask, which allows option 2."""

    metadata, render_mode, possible_agents = {"name": "turns"}, None, ["white", "black"]
    seen, moves, masked = spaces.Box(0, 9, (1,)), spaces.Discrete(3), ("white", "black")

    def observation_space(self, agent):
        return self.seen

    def action_space(self, agent):
        return self.moves

    def observe(self, agent):
        return np.float32([self.time]) if agent == self.agent_selection else None

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys(self.agents, 0) for _ in range(4)
        )
        self.choose()

    def step(self, action):
        if self.truncations[self.agent_selection]:
            return self._was_dead_step(action)
        self.time += 1
        self.truncations = dict.fromkeys(self.agents, self.time == 8)
        self.choose()

    def choose(self):
        self.agent_selection, self.infos = self.agents[self.time % 2], {a: {} for a in self.agents}
        if self.agent_selection in self.masked:
            self.infos[self.agent_selection]["action_mask"] = np.int8([0, 0, 1])


def played(**changes):
    return from_parallel_env(type("Changed", (Turns,), changes), envs=4).rollout(8)


def moves_of(batch, player):
    return set(batch[player, "action"][batch[player, "turn"].squeeze(-1)].tolist())


def test_the_movers_mask_binds_each_player_that_has_one():
    assert moves_of(played(), "black") == {2}
    assert moves_of(played(masked=["white"]), "black") == {0, 1, 2}
    with pytest.raises(ms.SpecError, match="held no mask at the first reset"):
        played(masked=["black"])


@pytest.mark.parametrize("name", ["turn", "alive", "reward", "action", "done", "info"])
def test_an_observation_may_have_any_name(name):
    space = spaces.Dict({"board": spaces.Box(0, 9, (1,)), name: spaces.Box(0, 9, (1,))})
    batch = played(seen=space, observe=lambda env, _: dict.fromkeys(space, np.float32([7])))
    assert batch["white", "turn"][0].flatten().tolist() == [1, 0] * 4
    seen = batch["white"].flatten_keys()
    assert sum(name in key and bool((value == 7).all()) for key, value in seen.items()) == 1


def test_a_space_that_holds_nothing_is_refused_by_name():
    with pytest.raises(ms.SpecError, match=r"white\.observation"):
        played(seen=spaces.Box(0, 1, (0,)))


@pytest.mark.parametrize(
    ("feature", "action"),
    [
        (ms.Integer(1, 0, 100, dtype=torch.uint8), [300]),
        (ms.Integer(1, dtype=torch.uint8), [-1]),
        (ms.Flag(1), [2]),
        (ms.Choice(3, dtype=torch.int8), 257),
        (ms.Choice(3, one_hot=True), 1.5),
        (ms.Choice(3, one_hot=True), 3),
        (ms.Choice([2, 3], 2, one_hot=True), [2, 0]),
    ],
)
def test_an_exported_env_refuses_an_action_that_it_would_have_to_change(feature, action):
    env = to_parallel_env(Ones(team(feature).resize(envs=None)))
    env.reset()
    with pytest.raises(ms.SpecError, match="action space lacks"):
        env.step(dict.fromkeys(env.agents, np.array(action)))
