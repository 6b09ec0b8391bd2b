"""One game twice: as a NumPy original for PettingZoo, and as a port whose parts a test can vary."""

import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv

import marlspec as ms

LENGTH, DIG, HORIZON = 6, 3, 12


class Original(ParallelEnv):
    """Miners walk a tunnel. Digging at the ore pays, and tires a miner, which nobody can see."""

    def __init__(self, slip=0.0, noise=0.0):
        self.metadata, self.render_mode = {}, None
        self.possible_agents, self.slip, self.noise = ["miner_0", "miner_1"], slip, noise
        self.random = np.random.default_rng(0)

    def observation_space(self, agent):
        return spaces.Box(-np.inf, np.inf, (2,))

    def action_space(self, agent):
        return spaces.Discrete(4)

    def views(self):
        return {a: np.float32([self.x[i], self.ore]) for i, a in enumerate(self.possible_agents)}

    def reset(self, seed=None, options=None):
        self.random = self.random if seed is None else np.random.default_rng(seed)
        self.agents, self.clock, self.tired = list(self.possible_agents), 0, [0, 0]
        self.x, self.ore = self.random.choice(LENGTH, 2, False), self.random.integers(LENGTH)
        return self.views(), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.clock += 1
        rewards = {}
        for i, agent in enumerate(self.agents):
            digs = actions[agent] == DIG and self.x[i] == self.ore and not self.tired[i]
            self.tired[i] = 3 if digs else max(self.tired[i] - 1, 0)
            rewards[agent] = digs + self.noise * self.random.normal()
            if self.random.random() >= self.slip:
                self.x[i] = np.clip(self.x[i] + [0, -1, 1, 0][actions[agent]], 0, LENGTH - 1)
        flags = [dict.fromkeys(self.agents, x) for x in (False, self.clock == HORIZON, {})]
        self.agents = [] if self.clock == HORIZON else self.agents
        return self.views(), rewards, *flags


def state_of(game):
    return {"x": game.x, "ore": game.ore, "tired": game.tired}


class Port(ms.VmapEnv):
    layout = ms.Layout(envs=4, horizon=HORIZON).group(
        "miners", 2, observe={"x": ms.Real(1), "ore": ms.Real(1)}, act=ms.Choice(4)
    )
    slip, noise, rest, pay = 0.0, 0.0, 3, 1.0

    def initial(self):
        x = torch.rand(LENGTH).topk(2).indices
        return {"x": x, "ore": torch.randint(LENGTH, ()), "tired": torch.zeros_like(x)}

    def slips(self):
        return torch.rand(2) < self.slip if self.slip else torch.zeros(2, dtype=torch.bool)

    def transition(self, state, action):
        digs = (action["miners"] == DIG) & (state["x"] == state["ore"]) & (state["tired"] == 0)
        tired = torch.where(digs, self.rest, (state["tired"] - 1).clamp(min=0))
        move = torch.tensor([0, -1, 1, 0])[action["miners"]] * ~self.slips()
        x = (state["x"] + move).clamp(0, LENGTH - 1)
        reward = self.pay * digs[:, None]
        reward = reward + self.noise * torch.randn(2, 1) if self.noise else reward
        return ms.Step(state | {"x": x, "tired": tired}, {"miners": reward})

    def observe(self, state):
        return {
            "miners": {"x": state["x"][:, None].float(), "ore": state["ore"].float().expand(2, 1)}
        }


def varied(base=Port, **parts):
    return type("Port", (base,), parts)
