"""One game with deaths, births, per-agent flags and a `Memory`, played in every way there is."""

import io
import itertools
import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import StepCounter, TransformedEnv

import marlspec as ms
from marlspec.sequences import Memory

ENVS, STEPS = 3, 10
SHOWN = ("observation", "alive", "reward", "done", "terminated", "truncated", "memory_hidden")


def game(lives, births, horizon):
    class Game(ms.FunctionalEnv):
        """Agent `a` of env `e` is alive from step `births[a]`, for `lives[e][a]` steps."""

        layout = ms.Layout(ENVS, horizon).group(
            "team", 2, observe=ms.Real(1), act=ms.Real(1, -1, 1), mortal=True, flags=True
        )

        def initial(self):
            return self.restart({"episode": torch.zeros(ENVS, 1, 1)})

        def restart(self, state):
            episode = state["episode"] + 1
            return {"episode": episode, "t": 0 * episode, "x": episode.repeat(1, 2, 1).sin()}

        def alive(self, state):
            age = state["t"] - torch.tensor(births)[:, None]
            return (age >= 0) & (age < torch.tensor(lives)[..., None])

        def transition(self, state, action):
            new = state | {"t": state["t"] + 1, "x": state["x"] + action["team"]}
            reward = new["x"] * self.alive(state)
            return ms.Step(new, reward, terminated=~self.alive(new).any(1))

        def observe(self, state):
            return {"team": {"observation": state["x"], "alive": self.alive(state)}}

    return Game


def stepping(env, policy, data, count):
    for _ in range(count):
        yield (stepped := env.step(policy(data)))
        data = env.maybe_reset(env.step_mdp(stepped))


def by_step(make, policy):
    return torch.stack(list(stepping(env := make(), policy, env.reset(), STEPS)), 1)


def by_step_and_maybe_reset(make, policy):
    data, steps = (env := make()).reset(), []
    for _ in range(STEPS):
        stepped, data = env.step_and_maybe_reset(policy(data))
        steps.append(stepped)
    return torch.stack(steps, 1)


def in_two_batches(env, policy):
    return torch.cat(list(itertools.islice(env.collect(policy, STEPS // 2), 2)), 1)


def across_a_save(make, policy):
    first = next((env := make()).collect(policy, STEPS // 2))
    torch.save(env.state_dict(), file := io.BytesIO())
    (resumed := make()).load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    return torch.cat([first, next(resumed.collect(policy, STEPS // 2, first[..., -1]))], 1)


def nonstop(env, policy):
    return env.rollout(STEPS, policy, break_when_any_done=False)


def by_collector(make, policy):
    return next(iter(Collector(make(), policy, frames_per_batch=ENVS * STEPS)))


def compiled_step(make, policy):
    (env := make()).base_env.compile(backend="eager")
    return nonstop(env, policy)


WAYS = {
    "step_and_maybe_reset": by_step_and_maybe_reset,
    "rollout": lambda make, policy: nonstop(make(), policy),
    "until any is done": lambda make, policy: make().rollout(STEPS, policy),
    "until all are done": lambda make, policy: make().rollout(
        STEPS, policy, break_when_any_done=False, break_when_all_done=True
    ),
    "Collector": by_collector,
    "collect": lambda make, policy: in_two_batches(make(), policy),
    "not attached": lambda make, policy: in_two_batches(make(attach=False), policy),
    "transformed": lambda make, policy: in_two_batches(make(StepCounter()), policy),
    "validated": lambda make, policy: nonstop(ms.validated(make()), policy),
    "saved and loaded": across_a_save,
    "compiled with its policy": lambda make, policy: in_two_batches(
        make().compile(policy=policy, backend="eager"), policy
    ),
}
LIVES = st.lists(st.tuples(st.integers(1, 6), st.integers(1, 6)), min_size=ENVS, max_size=ENVS)


@torch.no_grad()
def check(ways, lives, birth, horizon, cell):
    torch.manual_seed(0)
    cls = game(lives, [0, birth], horizon)
    memory, head = (
        Memory(cls.layout, "team", 3, cell=cell),
        nn.Sequential(nn.Linear(3, 1), nn.Tanh()),
    )
    policy = TensorDictSequential(
        memory, TensorDictModule(head, [("team", "memory")], [("team", "action")])
    )

    def make(transform=None, attach=True):
        env = cls(track=() if attach else "is_init")
        env = env if transform is None else TransformedEnv(env, transform)
        return memory.attach(env) if attach else env

    expected = by_step(make, policy)
    assert expected["next", "done"].any() and not expected["next", "team", "alive"].all()
    for name, way in ways.items():
        got = way(make, policy)
        assert got.shape[1] == STEPS or name.startswith("until"), name
        right, real = expected[:, : got.shape[1]], torch.ones(got.shape, dtype=torch.bool)
        if name == "until all are done":
            real = got["collector", "mask"]
            assert got["next", "done"][real].sum() == ENVS
            assert not got["next", "team", "reward"][~real].any()
        for key in [("next", "done"), ("team", "action"), *(("next", "team", x) for x in SHOWN)]:
            torch.testing.assert_close(got[key][real], right[key][real], msg=f"{name}: {key}")


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=int(os.environ.get("MARLSPEC_EXAMPLES", 3)))
@given(LIVES, st.integers(0, 2), st.integers(6, 8), st.sampled_from(["gru", "lstm"]))
def test_every_way_gives_the_same_episodes(lives, birth, horizon, cell):
    check(WAYS, lives, birth, horizon, cell)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_so_does_a_compiled_step():
    check({"compiled step": compiled_step}, [(1, 3), (6, 2), (4, 6)], 1, 6, "gru")
