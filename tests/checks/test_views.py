"""Observations that are stale, or from another agent's point of view, in envs with no tape."""

import linecache

import pytest
import torch

import marlspec as ms
from marlspec.examples import TicTacToe

pytest.importorskip("pettingzoo")
from boats import Boats, Claims


class ObservesAsItGoes(Boats):
    def step(self, actions):
        self.row(actions)
        views, rewards = [], []
        for boat in self.boats:
            rewards.append(self.pay(boat))
            self.buoy += 0.1 * boat.place  # its wake
            views.append(self.view(boat))
        return tuple(views), rewards, False, self.time == 8, {}


class ObservesFirst(Boats):
    def step(self, actions):
        views = tuple(map(self.view, self.boats))
        return views, *super().step(actions)[1:]

    def pay(self, boat):
        return boat.place


class ClearsItsNews(Boats):
    def view(self, boat):
        return super().view(boat) + getattr(boat, "news", 0)

    def step(self, actions):
        self.row(actions)
        views = []
        for boat, action in zip(self.boats, actions):
            boat.news = int(action)
            views.append(self.view(boat))
            boat.news = 0
        return tuple(views), [self.pay(boat) for boat in self.boats], False, self.time == 8, {}


class NotesWhoLooks(Boats):
    def look(self):
        return super().view(self.looking)

    def view(self, boat):
        self.looking = boat
        return self.look()


class Foggy(Boats):
    def view(self, boat):
        return super().view(boat) + self.np_random.random(2, "float32")


class MoversView(Claims):
    def observe(self, agent):
        seat = self.possible_agents.index(self.agent_selection)
        return self.view_from(seat)


class OneMoveBehind(Claims):
    def claim(self, cell, seat):
        self.shown = self.owners.copy()
        self.owners[cell] = seat


class PublicBoard(Claims):
    """All see the same: which cells are taken, and in the first whose turn it is."""

    def observe(self, agent):
        seen = self.view_from(-2)
        seen["observation"][0] = self.possible_agents.index(self.agent_selection) / 2
        return seen


class MoversBoard(TicTacToe):
    def _observe(self):
        seen = super()._observe()
        board = (self.board * self.turn).unsqueeze(-2)
        seen["players"]["board"] = torch.cat([board, board], -2)
        return seen


class Showdown(ms.VmapEnv):
    """Each player has a private card, and may raise its own bet. All see the mover's bet."""

    layout = ms.Layout(envs=4, horizon=5).group(
        "players",
        2,
        observe={"card": ms.Real(1), "bets": ms.Real(2), "movers_bet": ms.Real(1)},
        act=ms.Choice(2),
        turns=True,
    )

    def initial(self):
        return {"cards": torch.rand(2, 1), "bets": torch.rand(2), "mover": torch.randint(2, ())}

    def transition(self, state, action):
        new = {"bets": state["bets"] + action["players"], "mover": 1 - state["mover"]}
        return ms.Step(state | new, state["cards"] * action["players"][:, None])

    def cards(self, state):
        return state["cards"]

    def observe(self, state):
        turn = torch.arange(2) == state["mover"]
        bets = {"bets": torch.stack([state["bets"], state["bets"].flip(0)], -1)}
        bets["movers_bet"] = (state["bets"] * turn).sum().expand(2, 1)
        return {"players": bets | {"card": self.cards(state), "turn": turn[:, None]}}


def test_a_private_card_of_the_movers_is_found_and_its_public_bet_is_not():
    class Open(Showdown):
        def cards(self, state):
            return state["cards"].gather(0, state["mover"].expand(2, 1))

    assert [(x.code, x.key) for x in problems(Open)] == [("agents_collapsed", ("players", "card"))]
    assert problems(Showdown) == []


def problems(target):
    return ms.diagnose(target, steps=10, only="views").problems


@pytest.mark.parametrize(
    ("target", "code", "source"),
    [
        (ObservesAsItGoes, "stale_output", "views.append(self.view(boat))"),
        (ObservesFirst, "stale_output", "views = tuple("),
        (MoversView, "agents_collapsed", "index(self.agent_selection)"),
        (MoversBoard, "agents_collapsed", "self.board * self.turn"),
    ],
)
def test_a_wrong_view_is_found_at_its_line(target, code, source):
    (problem,) = problems(target)
    assert (problem.code, problem.severity) == (code, "warning")
    assert source in linecache.getline(*problem.location)


def test_a_board_that_is_one_move_behind():
    (problem,) = problems(OneMoveBehind)
    assert (problem.code, problem.key) == ("stale_output", ("player", "observation"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "target", [Boats, ClearsItsNews, NotesWhoLooks, Foggy, Claims, PublicBoard, TicTacToe]
)
def test_a_correct_view_draws_no_problem(target):
    assert problems(target) == []
