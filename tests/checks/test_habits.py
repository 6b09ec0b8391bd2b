"""Ordinary habits of envs, which must draw no false alarm and no wrong hint."""

import pytest
import torch
from cases.small import Plain
from games import HalfTeam
from torchrl.data import Unbounded

import marlspec as ms


def test_an_agent_that_is_never_alive_is_listed_and_not_called_ignored():
    report = ms.diagnose(HalfTeam, only="actions")
    assert report.problems == [] and list(report.skipped) == [
        "actions of a.action for agents [2, 3]"
    ]


class Leduc(ms.VmapEnv):
    """Leduc poker: a hand lasts 1 to 8 moves, and there is no time limit."""

    layout = ms.Layout(envs=8).group(
        "players",
        2,
        observe={
            "card": ms.Choice(3),
            "board": ms.Choice(4),
            "pot": ms.Real(2),
            "turn": ms.Flag(1),
        },
        act=ms.Choice(4, masked=True),  # fold, call, raise, wait
    )

    def initial(self):
        deck, first, zero = torch.randperm(6) // 2, torch.randint(2, ()), torch.tensor(0)
        counts = {"round": zero, "raises": zero, "moves": zero}
        return {
            "cards": deck[:2],
            "board": deck[2],
            "first": first,
            "mover": first,
            "bet": torch.ones(2),
            **counts,
        }

    def transition(self, state, action):
        me = torch.arange(2) == state["mover"]
        move = (action["players"] * me).sum()
        top = state["bet"].max() + (move == 2) * (2 + 2 * state["round"])
        bet = torch.where(me & (move != 0), top, state["bet"])
        closed = (move == 1) & (state["moves"] > 0)
        showdown = closed & (state["round"] == 1)
        strength = state["cards"] + 10 * (state["cards"] == state["board"])
        sign = torch.where(
            move == 0, 1 - 2 * me.long(), (strength - strength.flip(0)).sign() * showdown
        )
        new = state | {
            "bet": bet,
            "round": (state["round"] + closed).clamp(max=1),
            "mover": torch.where(closed, state["first"], 1 - state["mover"]),
            "raises": torch.where(closed, 0, state["raises"] + (move == 2)),
            "moves": torch.where(closed, 0, state["moves"] + 1),
        }
        return ms.Step(
            new, reward={"players": (sign * bet.min())[:, None]}, terminated=showdown | (move == 0)
        )

    def card(self, state):
        return state["cards"]

    def observe(self, state):
        me = torch.arange(2) == state["mover"]
        owes = state["bet"] < state["bet"].flip(0)
        seen = {
            "card": self.card(state),
            "board": torch.where(state["round"] > 0, state["board"], 3).expand(2),
            "pot": torch.stack([state["bet"], state["bet"].flip(0)], -1),
            "turn": me[:, None],
            "action_mask": torch.stack([me & owes, me, me & (state["raises"] < 2), ~me], -1),
        }
        return {"players": seen}


@pytest.mark.parametrize("seed", range(3))
def test_hands_of_varying_length_have_no_time_limit(seed):
    assert ms.diagnose(Leduc, only="endings", seed=seed).problems == []


class Shooters(ms.FunctionalEnv):
    layout = ms.Layout(envs=4, horizon=3).group(
        "a",
        3,
        observe=ms.Real("enemy=2"),
        act=ms.Choice(1 + 2, masked=True),  # wait, or shoot an enemy
    )

    def initial(self):
        return {"gap": torch.rand(*self.shape_of("a"), self.layout.sizes["enemy"])}

    def transition(self, state, action):
        return ms.Step({"gap": state["gap"] * 0.9}, reward={"a": action["a"].unsqueeze(-1).float()})

    def observe(self, state):
        near = state["gap"] < 0.5
        mask = torch.cat([torch.ones_like(near[..., :1]), near], -1)
        return {"a": {"observation": state["gap"], "action_mask": mask}}


def test_hooks_that_read_the_layouts_sizes_can_be_proved():
    assert ms.prove(Shooters).proved


def test_a_float_statistic_named_done_is_no_misplaced_flag():
    env = Plain()
    env.observation_spec = env.observation_spec.clone().set(("stats", "done"), Unbounded((4, 1)))
    assert ms.diagnose(env, only="specs").problems == []


def test_alike_can_fail_in_an_output_of_a_larger_group():
    class Herd(ms.FunctionalEnv):
        layout = (
            ms.Layout(envs=4, horizon=3)
            .group("dogs", 3, observe=ms.Real(1), act=ms.Real(1, -1, 1))
            .group("sheep", 6, observe=ms.Real(1), act=ms.Choice(2))
        )

        def initial(self):
            return {"x": torch.rand(*self.shape_of("dogs"), 1)}

        def transition(self, state, action):
            return ms.Step(
                {"x": state["x"] + action["dogs"]},
                {"dogs": state["x"], "sheep": torch.zeros(*self.shape_of("sheep"), 1)},
            )

        def observe(self, state):
            sheep = torch.zeros(*self.shape_of("sheep"), 1)
            sheep[:, -1] = state["x"][:, 0]  # the last sheep watches the first dog
            return {"dogs": state["x"], "sheep": sheep}

    assert ms.diagnose(Herd, only="alike").facts["alike:dogs"].holds is False


def test_the_hint_names_the_reset_mask_that_torchrl_sends():
    class ReadsNoMask(ms.Env):
        layout = ms.Layout(4, 5, flags=False).group(
            "team", 2, observe=ms.Real(1), act=ms.Real(1, -1, 1), flags=True
        )

        def _reset(self, tensordict, **kwargs):
            self.x = torch.rand(*self.shape_of("team"), 1)
            return self.pack(self.x)

        def _step(self, tensordict):
            self.x = self.x + tensordict["team", "action"]
            return self.pack(self.x, reward=self.x)

    (problem,) = ms.diagnose(ReadsNoMask, only="independence").errors
    assert 'tensordict["team", "_reset"]' in problem.hint
