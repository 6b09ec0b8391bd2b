"""Small Python games with the kinds of fault that published envs had. Each takes `faulty=`."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Track:
    """Walkers on a ring of cells. Subclasses change a hook or two."""

    metadata, render_mode, cells, limit = {}, None, 12, 20

    def __init__(self, n=3, faulty=False):
        self.n, self.faulty, self.rng = n, faulty, np.random.default_rng()
        self.possible_agents = [f"walker_{i}" for i in range(n)]

    def observation_space(self, agent):
        return spaces.Box(-99, 99, (2,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents, self.t = self.possible_agents[:], 0
        self.at = dict(zip(self.agents, self.rng.permutation(self.cells).tolist()))
        self.begin(seed)
        return {a: self.see(a) for a in self.agents}, {a: {} for a in self.agents}

    def begin(self, seed):
        pass

    def see(self, agent):
        return np.float32([self.at[agent], 0])

    def move(self, actions):
        for a in self.agents:
            self.at[a] = (self.at[a] + int(actions[a]) - 1) % self.cells

    def flags(self, agent):
        return False, self.t >= self.limit

    def pay(self, agent):
        return self.at[agent] / self.cells

    def step(self, actions):
        self.t += 1
        self.move(actions)
        flags = {a: self.flags(a) for a in self.agents}
        parts = self.see, self.pay, lambda a: flags[a][0], lambda a: flags[a][1], lambda a: {}
        result = tuple({a: part(a) for a in self.agents} for part in parts)
        self.agents = [a for a in self.agents if not any(flags[a])]
        return result


class Ring(Track, ParallelEnv):
    pass


class Rota(Ring):
    """Walkers tire and leave. The engine keeps only the living, but gets a slot for everyone."""

    limit = 80

    def begin(self, seed):
        self.energy = dict(zip(self.agents, self.rng.uniform(40, 90, self.n).tolist()))

    def see(self, agent):
        return np.float32([self.at[agent], self.energy[agent] - self.t])

    def flags(self, agent):
        return self.energy[agent] <= self.t, self.t >= self.limit

    def move(self, actions):
        slots = [actions.get(a, 1) for a in (self.possible_agents if self.faulty else self.agents)]
        super().move(dict(zip(self.agents, slots)))


class Rounds(Ring):
    """Deals anew every five steps, from a generator that it makes then."""

    def begin(self, seed):
        self.base = seed if seed is not None else int(self.rng.integers(1, 2**30))

    def move(self, actions):
        super().move(actions)
        if self.t % 5 == 0:
            seeded = self.base or not self.faulty
            dealer = np.random.default_rng(self.base + self.t) if seeded else self.rng
            self.at = dict(zip(self.agents, dealer.permutation(self.cells).tolist()))


class Census(Ring):
    """`state()` fails once nobody is left."""

    state_space = spaces.Box(0, 99, (1,))

    def state(self):
        return np.float32([max(self.at[a] for a in (self.agents if self.faulty else self.at))])
