import inspect
import linecache
import random
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import marlspec as ms
from marlspec.examples import FuelMarket, PredatorPrey, Swarm, TicTacToe


class Varied(Swarm):
    """Swarm, with `shift` added to the positions that it observes."""

    layout = Swarm.layout.resize(envs=5)

    def observe(self, state):
        pos = (state["pos"] + 0 * self.shift(state["pos"])).clamp(-1, 1)
        return {"agents": torch.cat([pos, state["vel"]], -1)}


class NoKeepdim(Varied):
    def shift(self, pos):
        return pos + pos.mean(-2)


class FiveAgents(Varied):
    def shift(self, pos):
        return pos + torch.ones(5, 2)


class SmallTable(Varied):
    def shift(self, pos):
        return torch.zeros(1000, 1, 1)[: pos.shape[0]]


class Squeezes(Varied):
    def shift(self, pos):
        return pos.squeeze().transpose(0, 2).transpose(0, 2)


class IndexesTable(Varied):
    def shift(self, pos):
        return torch.zeros(1000, 1, 1)[torch.arange(pos.shape[0])]


class Distances(Varied):
    def shift(self, pos):
        return torch.cdist(pos, pos).mean(-1, keepdim=True)


class Flattens(Varied):
    def shift(self, pos):
        return pos.transpose(0, 1).reshape(-1, 2).view(pos.shape[1], -1, 2).transpose(0, 1)


class RemembersSizes(Varied):
    def __init__(self, **options):
        super().__init__(**options)
        self.n = self.layout.groups["agents"]
        self.register_buffer("homes", torch.zeros(*self.shape_of("agents"), 2))

    def shift(self, pos):
        return self.homes + torch.arange(self.n)[:, None]


class BranchesOnSize(Varied):
    def shift(self, pos):
        return pos.mean(-2, keepdim=True) if pos.shape[1] > 10 else pos


class Loops(Varied):
    def shift(self, pos):
        return torch.stack([pos[:, i] for i in range(pos.shape[1])], 1)


class UsesNumpy(Varied):
    def shift(self, pos):
        return torch.from_numpy(pos.numpy())


class BranchesOnValues(Varied):
    def shift(self, pos):
        return pos if pos.sum() > 0 else -pos


class Counts(Varied):
    calls = 0

    def shift(self, pos):
        self.calls += 1
        return pos if self.calls < 500 else pos[0, 0, :0]


class Gambles(Varied):
    def shift(self, pos):
        return pos if random.random() > 1e-9 else None


PROVED = [Swarm, FuelMarket, Flattens, RemembersSizes]
PROVED += [
    pytest.param(env, marks=pytest.mark.slow) for env in (PredatorPrey, Distances, BranchesOnSize)
]


@pytest.mark.parametrize("env", PROVED)
def test_what_is_proved_runs_at_any_size(env):
    assert ms.prove(env).proved
    groups = env().layout.groups

    @settings(max_examples=8)
    @given(st.integers(1, 300), st.fixed_dictionaries(dict.fromkeys(groups, st.integers(1, 40))))
    def runs(envs, sizes):
        made = env(envs=envs, preflight=False, **sizes)
        made.layout.validate(made.rollout(2, break_when_any_done=False))

    runs()


@pytest.mark.parametrize(
    ("env", "condition"),
    [
        (NoKeepdim, "works only when envs == agents"),
        (FiveAgents, "works only when agents == 5"),
        (SmallTable, "works only when envs <= 1000"),
        (Squeezes, "works only when envs > 1"),
        (IndexesTable, "with envs=2053"),
    ],
)
def test_a_refutation_gives_the_condition_the_line_and_sizes_that_fail(env, condition):
    with pytest.raises(ms.SpecError, match=condition) as caught:
        ms.prove(env)
    (problem,) = caught.value.problems
    assert linecache.getline(*problem.location) in inspect.getsource(env)
    sizes = {k: int(v) for k, v in (pair.split("=") for pair in problem.reproduce.split(", "))}
    with pytest.raises((RuntimeError, IndexError)):
        env(preflight=False, **sizes).rollout(2)


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        (Loops, r"proved for all counts of envs at agents=5 .*test_proof.py:\d+"),
        (UsesNumpy, r"NumPy at .*test_proof.py:\d+"),
        (BranchesOnValues, r"branches on a tensor's values.*test_proof.py:\d+"),
        (Counts, "changes self.calls"),
        (Gambles, "Python's generator"),
    ],
)
def test_what_cannot_be_traced_is_not_proved(env, reason):
    report = ms.prove(env)
    assert not report.proved and not report.problems
    assert re.search(reason, report.skipped["proof"])


def test_a_state_that_changes_shape_is_refuted():
    class Grows(Swarm):
        def transition(self, state, action):
            step = super().transition(state, action)
            return step._replace(state={**step.state, "vel": step.state["vel"][:, :5]})

    with pytest.raises(ms.SpecError, match="agents <= 5"):
        ms.prove(Grows)


def test_check_includes_the_proof():
    assert ms.check(Swarm, steps=5).proved
    with pytest.raises(ms.SpecError, match="envs <= 1000"):
        ms.check(SmallTable, steps=5)
    assert [p.severity for p in ms.check(FiveAgents, steps=5).problems] == ["warning"]


def test_only_a_functional_env_can_be_proved():
    with pytest.raises(ms.SpecError, match="not a FunctionalEnv"):
        ms.prove(TicTacToe)
