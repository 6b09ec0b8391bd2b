"""A port that pays the team, against an original that pays each agent who is present."""

import gymnasium
import numpy as np
import pytest
import torch
from pettingzoo import ParallelEnv

import marlspec as ms


class Team(ParallelEnv):
    """Everyone present gets the same reward. One agent dies at step 2, and the other at step 5."""

    metadata, possible_agents, lives = {"name": "team"}, ["a_0", "a_1"], (2, 5)

    def observation_space(self, agent):
        return gymnasium.spaces.Box(0, 9, (1,))

    def action_space(self, agent):
        return gymnasium.spaces.Discrete(2)

    def each(self, value):
        return dict.fromkeys(self.agents, value)

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, list(self.possible_agents)
        return self.each(np.zeros(1, np.float32)), self.each({})

    def step(self, actions):
        self.t += 1
        dead = {a: self.t >= self.lives[int(a[-1])] for a in self.agents}
        reward = self.each(float(sum(actions[a] for a in self.agents)))
        result = self.each(np.float32([self.t])), reward, dead, self.each(False), self.each({})
        self.agents = [a for a in self.agents if not dead[a]]
        return result


class TeamPort(ms.VmapEnv):
    layout = (
        ms.Layout(envs=4)
        .group("a", 2, observe=ms.Real(1), act=ms.Choice(2), reward=None, mortal=True)
        .shared(reward=ms.Real(1))
    )
    lives = (2, 5)

    def initial(self):
        return {"t": torch.zeros(())}

    def transition(self, state, action):
        reward = (
            (action["a"] * (state["t"] < torch.tensor(self.lives))).sum(0, keepdim=True).float()
        )
        return ms.Step({"t": state["t"] + 1}, reward=reward, terminated=state["t"] + 1 >= 5)

    def observe(self, state):
        alive = (state["t"] < torch.tensor(self.lives))[:, None]
        return {"a": {"observation": state["t"].expand(2, 1), "alive": alive}}


@pytest.mark.slow
def test_compare_pairs_a_team_reward_with_the_agents_that_are_present():
    report = ms.compare(TeamPort, Team, state_of=lambda env: {"t": env.t}, seconds=3)
    assert [problem.message for problem in report.errors] == []
