"""Small games outside torch: one of objects, one of arrays, and one of turns."""

import gymnasium as gym
import numpy as np
import pettingzoo


class Boat:
    def __init__(self, place):
        self.place, self.speed = place, 0.3


class Boats(gym.Env):
    """An object for each agent, and one entry for each in every tuple."""

    def __init__(self, boats=3):
        self.observation_space = gym.spaces.Tuple([gym.spaces.Box(-99, 99, (2,))] * boats)
        self.action_space = gym.spaces.Tuple([gym.spaces.Discrete(3)] * boats)

    def launch(self):
        self.boats = [Boat(self.np_random.normal()) for _ in self.action_space]

    def view(self, boat):
        return np.float32([boat.place, self.buoy - boat.place])

    def pay(self, boat):
        return -abs(boat.place - self.buoy)

    def row(self, actions):
        for boat, action in zip(self.boats, actions):
            boat.place += boat.speed * (int(action) - 1)
        self.time += 1

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.buoy, self.time = self.np_random.normal(), 0
        self.launch()
        return tuple(map(self.view, self.boats)), {}

    def step(self, actions):
        self.row(actions)
        rewards = [self.pay(boat) for boat in self.boats]
        return tuple(map(self.view, self.boats)), rewards, False, self.time == 8, {}


class Rafts(Boats):
    """The same game, with all places in one array."""

    def launch(self):
        self.places = self.np_random.normal(size=len(self.action_space))
        self.boats = range(len(self.places))

    def view(self, raft):
        return np.float32([self.places[raft], self.buoy - self.places[raft]])

    def pay(self, raft):
        return -abs(self.places[raft] - self.buoy)

    def row(self, actions):
        self.places = self.places + 0.3 * (np.array(actions) - 1)
        self.time += 1


class Claims(pettingzoo.AECEnv):
    """Three players claim cells in turn. Each sees its own as 1, and the others' as -1."""

    metadata = {"name": "claims"}
    cells = 9

    def __init__(self):
        self.possible_agents = [f"player_{i}" for i in range(3)]
        board, mask = gym.spaces.Box(-1, 1, (self.cells,)), gym.spaces.MultiBinary(self.cells)
        self.seen = gym.spaces.Dict({"observation": board, "action_mask": mask})
        self.moves = gym.spaces.Discrete(self.cells)

    def observation_space(self, agent):
        return self.seen

    def action_space(self, agent):
        return self.moves

    def reset(self, seed=None, options=None):
        self.agents, self.owners = self.possible_agents[:], np.full(self.cells, -1)
        self.shown = self.owners.copy()
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos, self.agent_selection = {agent: {} for agent in self.agents}, self.agents[0]

    def observe(self, agent):
        seat = self.possible_agents.index(agent)
        return self.view_from(seat)

    def view_from(self, seat):
        board = np.where(self.shown == seat, 1, np.where(self.shown < 0, 0, -1))
        return {"observation": np.float32(board), "action_mask": np.int8(self.owners < 0)}

    def claim(self, cell, seat):
        self.owners[cell] = seat
        self.shown = self.owners.copy()

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        seat = self.possible_agents.index(mover)
        self.claim(action, seat)
        self.rewards = {agent: float(action) * (agent == mover) for agent in self.agents}
        self.terminations = dict.fromkeys(self.agents, bool((self.owners >= 0).all()))
        self._cumulative_rewards[mover] = 0
        self._accumulate_rewards()
        self.agent_selection = self.possible_agents[(seat + 1) % 3]
        return None
