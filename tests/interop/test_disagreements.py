"""Places where marlspec and a library that it uses disagree."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.test import api_test, parallel_api_test

from marlspec.examples import Swarm
from marlspec.interop.gymnasium import from_gymnasium
from marlspec.interop.pettingzoo import from_parallel_env


class Knockout(AECEnv):
    """The first player leaves after one move. As in connect four, only the mover has a mask."""

    metadata, render_mode = {"name": "knockout"}, None
    possible_agents = ["player_0", "player_1", "player_2"]
    seen = spaces.Dict(observation=spaces.Box(0, 9, (1,)), action_mask=spaces.MultiBinary(3))
    moves = spaces.Discrete(3)

    def observation_space(self, agent):
        return self.seen

    def action_space(self, agent):
        return self.moves

    def reset(self, seed=None, options=None):
        self.agents, self.t = self.possible_agents[:], 0
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in "ab")
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in "ab")
        self.infos, self.agent_selection = {a: {} for a in self.agents}, self.agents[0]

    def observe(self, agent):
        mask = [0, 1, 1] if agent == self.agent_selection else [0, 0, 0]
        return {"observation": np.float32([self.t]), "action_mask": np.int8(mask)}

    def step(self, action):
        me = self.agent_selection
        if self.terminations[me] or self.truncations[me]:
            return self._was_dead_step(action)
        self.t += 1
        self.terminations[me] = self.t == 1
        self.truncations = dict.fromkeys(self.agents, self.t == 6)
        self.agent_selection = self.agents[(self.agents.index(me) + 1) % len(self.agents)]
        self._deads_step_first()


class Plain(ParallelEnv):
    """It has no `metadata`, which PettingZoo's own test does not ask for."""

    possible_agents = ["a_0", "a_1"]
    box, two = spaces.Box(0, 9, (1,)), spaces.Discrete(2)

    def observation_space(self, agent):
        return self.box

    def action_space(self, agent):
        return self.two

    def seen(self):
        return {a: self.observation_space(a).high.copy() for a in self.agents}

    def reset(self, seed=None, options=None):
        self.agents = self.possible_agents[:]
        return self.seen(), {a: {} for a in self.agents}

    def step(self, actions):
        seen, agents, self.agents = self.seen(), self.agents, []
        return seen, *(dict.fromkeys(agents, x) for x in (0.0, True, False, {}))


@pytest.mark.filterwarnings("ignore")
def test_the_mover_after_a_knockout_gets_the_mask_that_last_gives():
    api_test(Knockout(), 20)
    env = from_parallel_env(Knockout, envs=None)
    after = env.rand_step(env.reset())["next", "player"]
    told = env.games[0].env.last()[0]["action_mask"]
    assert after["action_mask"][1].int().tolist() == told.tolist()


def test_a_parallel_env_with_no_metadata_can_be_imported():
    parallel_api_test(Plain(), 5)
    assert from_parallel_env(Plain).rollout(1)["next", "terminated"].all()


def test_agents_whose_bounds_are_only_close_keep_their_own():
    class Tiny(Plain):
        metadata = {}

        def observation_space(self, agent):
            return spaces.Box(0, 100_000 if agent == "a_0" else 100_001, (1,), np.int64)

    assert list(from_parallel_env(Tiny).layout.groups) == ["a_0", "a_1"]


def test_an_imported_env_takes_a_numpy_seed_as_other_envs_do():
    class Pair(gymnasium.Env):
        observation_space = action_space = spaces.Tuple([spaces.Discrete(2)] * 2)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            return (0, 0), {}

    seed = np.arange(3)[1]
    Swarm().set_seed(seed)
    env = from_gymnasium(Pair)
    env.set_seed(seed)
    env.reset()
    assert env.games[0].env.np_random_seed == 1
