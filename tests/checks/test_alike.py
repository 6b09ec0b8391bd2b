"""The fact `alike` in every kind of env: its verdict, the agent that differs, and the line."""

import enum
import itertools
import linecache

import numpy as np
import pytest
import torch

import marlspec as ms
from marlspec.examples import TicTacToe
from marlspec.testing import EnvTests

pytest.importorskip("pettingzoo")
from boats import Boat, Boats, Claims, Rafts

BOATS = {"boats": 3}


def alike(target, sizes=None):
    return ms.diagnose(target, sizes=sizes, steps=10, only="alike").facts["alike"]


def line_of(fact):
    return linecache.getline(*fact.location)


class Walkers(ms.FunctionalEnv):
    layout = ms.Layout(envs=4, horizon=4).group(
        "team", 3, observe=ms.Real(2), act=ms.Real(2, -1, 1)
    )

    def initial(self):
        return {"x": torch.randn(*self.shape_of("team"), 2)}

    def places(self, state):
        return state["x"]

    def transition(self, state, action):
        state = self.moved(state, action["team"])
        return ms.Step(state, reward={"team": -self.places(state).norm(dim=-1, keepdim=True)})

    def moved(self, state, push):
        return {"x": state["x"] + push}

    def observe(self, state):
        return {"team": self.places(state)}


class Delayed(Walkers):
    def initial(self):
        return super().initial() | {"due": torch.zeros(*self.shape_of("team"), 2)}

    def moved(self, state, push):
        return {"x": state["x"] + state["due"], "due": push}


class SelfFirst(Walkers):
    layout = ms.Layout(envs=4, horizon=4).group(
        "team", 3, observe=ms.Real("team 2"), act=ms.Real(2, -1, 1)
    )

    def observe(self, state):
        count = self.shape_of("team")[-1]
        order = torch.where(torch.eye(count).bool(), -1, torch.arange(count)).argsort(-1)
        return {"team": state["x"][..., order, :]}


class Flattened(Walkers):
    def initial(self):
        return {"x": super().initial()["x"].flatten(-2)}

    def places(self, state):
        return state["x"].unflatten(-1, (-1, 2))

    def moved(self, state, push):
        return {"x": state["x"] + push.flatten(-2)}


class FlattenedByFeature(Flattened):
    def places(self, state):
        return state["x"].unflatten(-1, (2, -1)).mT

    def moved(self, state, push):
        return {"x": state["x"] + push.mT.flatten(-2)}


class FlattenedAfterAGoal(Walkers):
    def initial(self):
        return {"x": torch.randn(*self.batch_size, 2 + 2 * self.shape_of("team")[-1])}

    def places(self, state):
        return state["x"][..., 2:].unflatten(-1, (-1, 2)) - state["x"][..., None, :2]

    def moved(self, state, push):
        return {"x": state["x"] + torch.nn.functional.pad(push.flatten(-2), (2, 0))}


class NoiseInALoop(Walkers):
    def moved(self, state, push):
        gusts = [torch.randn_like(own) for own in push.unbind(-2)]
        return {"x": state["x"] + push + torch.stack(gusts, -2)}


class BoatsByName(Boats):
    def launch(self):
        super().launch()
        self.logs = {boat: [] for boat in self.boats}
        self.harbours = {i: self.np_random.normal() for i in range(len(self.boats))}

    def pay(self, boat):
        self.logs[boat].append(boat.place)
        return self.harbours[self.boats.index(boat)] - sum(self.logs[boat])


class Waypoints(Walkers):
    """There are as many as agents, and all make for the first."""

    def initial(self):
        return super().initial() | {"stops": torch.randn(*self.shape_of("team"), 2)}

    def places(self, state):
        return state["x"] - state["stops"][..., :1, :]

    def moved(self, state, push):
        return state | super().moved(state, push)


class Queue(Walkers):
    def initial(self):
        return super().initial() | {"queue": torch.rand(self.shape_of("team")).argsort(-1)}

    def moved(self, state, push):
        is_served = state["queue"][..., :1] == torch.arange(push.shape[-2])
        return {
            "x": state["x"] + push * is_served.unsqueeze(-1),
            "queue": state["queue"].roll(1, -1),
        }


Heading = enum.IntEnum("Heading", {"WEST": 0, "STILL": 1, "EAST": 2})


class OddStores(Rafts):
    """Rows of an array by index, unsigned integers, and members of an enumeration."""

    def launch(self):
        super().launch()
        count = len(self.places)
        self.cargo = self.np_random.integers(99, size=(count, 2)).astype(np.uint16)
        self.holds = list(self.cargo)
        self.headings = [Heading(x) for x in self.np_random.integers(3, size=count)]

    def pay(self, raft):
        return float(self.holds[raft][0]) * float(self.cargo[raft, 1]) + self.headings[raft]


class KeysByName(Claims):
    def reset(self, seed=None, options=None):
        super().reset()
        luck = np.random.default_rng(seed)
        self.keys = {agent for agent in self.agents if luck.random() < 0.5}
        self.debts = {(a, b): luck.random() for a in self.agents for b in self.agents}

    def step(self, action):
        mover = self.agent_selection
        super().step(action)
        if action is not None:
            self.rewards[mover] += (mover in self.keys) + self.debts[mover, self.agent_selection]


TORCH = [
    Waypoints,
    Queue,
    Delayed,
    SelfFirst,
    Flattened,
    FlattenedByFeature,
    FlattenedAfterAGoal,
    NoiseInALoop,
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "sizes"),
    [
        *((game, None) for game in (*TORCH, TicTacToe, Claims, KeysByName, Boats, Rafts)),
        *((game, BOATS) for game in (Boats, Rafts, BoatsByName, OddStores)),
    ],
)
def test_agents_that_are_alike_are_found_so(target, sizes):
    fact = alike(target, sizes)
    assert fact.holds, fact.message


class FirstPays(Boats):
    def pay(self, boat):
        return -abs(self.boats[0].place - boat.place)


class StaleVariable(Boats):
    def row(self, actions):
        for boat in self.boats:
            boat.place *= 0.9
        for other, action in zip(self.boats, actions):
            other.place += (int(action) - 1) * np.tanh(boat.place)
        self.time += 1


class FirstRaftPays(Rafts):
    def pay(self, raft):
        return -abs(self.places[0] - self.places[raft])


class FastFirst(Boats):
    def launch(self):
        super().launch()
        self.boats[0].speed = 0.5


class NeverPlaced(Boats):
    def launch(self):
        super().launch()
        self.boats[-1].place = 0.0


class FlatLeader(Flattened):
    def moved(self, state, push):
        return super().moved(state, push + push[..., :1, :])


@pytest.mark.parametrize(
    ("target", "words", "source"),
    [
        (FirstPays, "agent 0 stands apart: agent 4 gets another reward", "self.boats[0].place"),
        (StaleVariable, "agent 4 stands apart", "np.tanh(boat.place)"),
        (FirstRaftPays, "agent 0 stands apart", "self.places[0]"),
        (FastFirst, "agent 0 stands apart in the attribute speed", "speed = 0.5"),
        (NeverPlaced, "agent 4 stands apart: at every start place is the same", "place = 0.0"),
        (FlatLeader, "agent 0 stands apart", "push[..., :1, :]"),
    ],
)
def test_a_difference_comes_with_its_agent_its_kind_and_its_line(target, words, source):
    fact = alike(target, BOATS if issubclass(target, Boats) else None)
    assert fact.holds is False and words in fact.message
    assert source in line_of(fact)


def test_an_agent_of_a_tensor_that_is_never_placed():
    class Unplaced(Walkers):
        def initial(self):
            x = super().initial()["x"]
            return {"x": x * (torch.arange(x.shape[-2]) != 1).unsqueeze(-1)}

    assert alike(Unplaced).message.startswith("agent 1 stands apart: at every start x")


def test_a_game_of_turns_must_look_the_same_from_each_seat():
    class OneSided(Claims):
        def observe(self, agent):
            return self.view_from(self.possible_agents.index(self.possible_agents[0]))

    fact = alike(OneSided)
    assert fact.holds is False and "possible_agents[0]" in line_of(fact)


class Gusts(Boats):
    def row(self, actions):
        super().row(actions)
        for boat in self.boats:
            boat.place += self.np_random.normal()


class HiddenTides(Rafts):
    def launch(self):
        super().launch()
        self.tides = itertools.cycle(self.np_random.normal(size=len(self.places)).tolist())

    def pay(self, raft):
        return next(self.tides)


class PortAndStarboard(Boats):
    def __init__(self):
        super().__init__(2)

    def launch(self):
        self.port, self.starboard = Boat(self.np_random.normal()), Boat(self.np_random.normal())

    @property
    def boats(self):
        return self.port, self.starboard


class FixedCourses(Rafts):
    def launch(self):
        super().launch()
        self.places = np.arange(len(self.places)) + 0.5
        self.goals = -self.places

    def pay(self, raft):
        return -abs(self.places[raft] - self.goals[raft])


class TurnsByCount(Claims):
    def claim(self, cell, seat):
        super().claim(cell, (self.owners >= 0).sum() % 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "reason"),
    [
        (Gusts, "random numbers"),
        (HiddenTides, "tides may hold"),
        (PortAndStarboard, "sizes="),
        (FixedCourses, "fixed places"),
        (TurnsByCount, "the current player"),
    ],
)
def test_what_cannot_be_renumbered_is_not_tried_rather_than_denied(target, reason):
    fact = alike(target, None if target in (PortAndStarboard, TurnsByCount) else BOATS)
    assert fact.holds is None and reason in fact.message


def test_chance_hides_no_difference_that_it_has_no_part_in():
    class WindyBuoy(FirstPays):
        def row(self, actions):
            super().row(actions)
            self.buoy += self.np_random.normal()

    assert alike(WindyBuoy, BOATS).holds is False


def test_renumbering_leaves_what_an_env_shares_with_its_class():
    class Grid(Rafts):
        start = np.arange(3.0)

        def launch(self):
            self.places, self.boats = self.start, range(3)

    alike(Grid)
    assert Grid.start.tolist() == [0, 1, 2]


def test_the_last_line_and_the_summary_of_pytest_say_that_agents_are_not_alike():
    class Tests(EnvTests):
        env, sizes, steps, only = FirstPays, BOATS, 10, ("facts", "alike")

    *lines, last = str(Tests._report()).splitlines()
    assert last.endswith("the agents are not alike")
    assert 'to keep what holds: promises = ["deterministic"]' in lines
    with pytest.warns(UserWarning, match=r"not alike: .*agent 0 stands apart.*test_alike.py:\d+"):
        Tests().test_alike()


def teams(reward, noise=0.0):
    """Three groups, whose sizes are all set by one keyword."""

    class Teams(ms.FunctionalEnv):
        def __init__(self, envs=4, size=3):
            layout = ms.Layout(envs, horizon=3)
            for name in "abc":
                layout = layout.group(name, size, observe=ms.Real(1), act=ms.Real(1, -1, 1))
            super().__init__(layout)

        def initial(self):
            return {name: torch.rand(*self.shape_of(name), 1) for name in "abc"}

        def transition(self, state, action):
            state = {k: x + action[k] + noise * torch.randn_like(x) for k, x in state.items()}
            return ms.Step(state, {name: reward(state, name) for name in "abc"})

        def observe(self, state):
            return state

    return ms.diagnose(Teams, sizes={"envs": 4, "size": 3}, only="alike").facts


def test_groups_of_one_size_are_renumbered_one_at_a_time():
    facts = teams(lambda state, name: state[name] - state["a"])
    assert facts["alike:a"].holds is not True


def test_noise_in_groups_of_one_size_does_not_make_their_agents_unlike():
    facts = teams(lambda state, name: state[name], noise=0.1)
    assert False not in [facts[f"alike:{name}"].holds for name in "abc"]
