"""Small PettingZoo envs, to be subclassed with one change each."""

import numpy as np
import pytest

pettingzoo = pytest.importorskip("pettingzoo")
spaces = pytest.importorskip("gymnasium.spaces")


class Tanks(pettingzoo.ParallelEnv):
    """Each agent fills its own tank for five steps."""

    metadata = {"name": "tanks"}
    possible_agents = ["tank_0", "tank_1", "tank_2"]
    views, choices = spaces.Box(0, 20, (1,)), spaces.Discrete(3)

    def __init__(self, render_mode=None):
        self.rng, self.render_mode = np.random.default_rng(), render_mode

    def observation_space(self, agent):
        return self.views

    def action_space(self, agent):
        return self.choices

    def view(self, i):
        return self.level[i].copy()

    def seen(self, agents):
        return {agent: self.view(self.possible_agents.index(agent)) for agent in agents}

    def roster(self):
        return list(self.possible_agents)

    def fill(self, actions):
        for agent in self.agents:
            self.level[self.possible_agents.index(agent)] += actions[agent]

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.t, self.level = 0, self.rng.random((3, 1), np.float32) + (options or {}).get("up", 0)
        self.agents = self.roster()
        return self.seen(self.agents), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.fill(actions)
        self.t += 1
        staying = self.roster()
        names = [a for a in self.possible_agents if a in self.agents or a in staying]
        self.agents = staying if self.t < 5 else []
        rewards = {a: float(self.level[self.possible_agents.index(a), 0]) for a in names}
        terminated = {agent: agent not in staying for agent in names}
        truncated = {agent: agent in staying and self.t == 5 for agent in names}
        return self.seen(names), rewards, terminated, truncated, {agent: {} for agent in names}

    def render(self):
        return np.full((2, 4, 3), self.t, np.uint8)


class Shifts(Tanks):
    """The first agent leaves at step 3, and the last joins at step 2."""

    def roster(self):
        return self.possible_agents[self.t >= 3 : 2 + (self.t >= 2)]


class Nim(pettingzoo.AECEnv):
    """Two players take one to three stones in turn; whoever takes the last one wins."""

    metadata = {"name": "nim"}
    possible_agents = ["player_0", "player_1"]
    views = spaces.Dict(observation=spaces.Box(0, 9, (1,)), action_mask=spaces.MultiBinary(3))
    choices = spaces.Discrete(3, start=1)

    def observation_space(self, agent):
        return self.views

    def action_space(self, agent):
        return self.choices

    def observe(self, agent):
        legal = (np.arange(3) < self.stones) & (agent == self.agent_selection)
        return {"observation": np.float32([self.stones]), "action_mask": legal.astype(np.int8)}

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.stones = list(self.possible_agents), "player_0", 9
        self.state = {}  # it hides the method, as in PettingZoo's own tutorial
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys(self.agents, 0) for _ in range(4)
        )
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        assert 1 <= action <= min(self.stones, 3)
        self.stones -= action
        self.agent_selection = other = self.agents[mover == "player_0"]
        if not self.stones:
            self.rewards, self.terminations = {mover: 1, other: -1}, {mover: True, other: True}
        self._cumulative_rewards[mover] = 0
        self._accumulate_rewards()
