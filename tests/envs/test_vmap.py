"""`VmapEnv`: hooks for one env, and messages in their author's terms."""

import random

import numpy as np
import pytest
import torch
from games import SEEN, Drift
from strategies import assert_same

import marlspec as ms
from marlspec.examples import Swarm, VmapSwarm


class One(ms.VmapEnv):
    layout = Drift.layout

    def initial(self):
        return {"x": torch.randn(*self.shape_of("team"), 2)}

    def move(self, x, push):
        return x + 0.1 * push - 0.1 * x.mean(0)

    def transition(self, state, action):
        x = self.move(state["x"], action["team"])
        return ms.Step({"x": x}, -x.norm(dim=-1, keepdim=True), x.abs().max() > 2, False)

    def observe(self, state):
        return state["x"]


def first_problem(cls):
    with pytest.raises(ms.SpecError) as caught:
        cls().reset()
    return caught.value.problems[0]


def seeded(env):
    env.set_seed(0)
    torch.manual_seed(0)
    return env.rollout(9, break_when_any_done=False)


@pytest.mark.parametrize("envs", [None, 1, 5, (2, 4)])
def test_it_plays_as_the_batched_env_does(envs):
    assert_same(seeded(VmapSwarm(envs=envs, horizon=4)), seeded(Swarm(envs=envs, horizon=4)))


def test_draws_and_ends_differ_between_envs():
    data = seeded(One(envs=50))
    assert len(data[SEEN][:, 0].unique(dim=0)) == 50
    beyond = data["next"][SEEN].abs().amax((-1, -2)) > 2
    assert torch.equal(data["next", "terminated"].squeeze(-1), beyond) and beyond.any()


@pytest.mark.slow
def test_it_is_checked_proved_and_compiled():
    report = ms.diagnose(One)
    assert not report.problems and report.proved
    assert_same(seeded(One().compile(backend="eager", fullgraph=True)), seeded(One()))


@pytest.mark.parametrize(
    ("seen", "code", "got"),
    [
        (lambda x: x.T, "swapped_axes", "float32[2, 3]"),
        (lambda x: x[0], "missing_agent_axis", "float32[2]"),
        (lambda x: 0.5, "not_a_tensor", "float"),
    ],
)
def test_a_message_shows_the_shapes_of_one_env(seen, code, got):
    problem = first_problem(type("Wrong", (One,), {"observe": lambda _, state: seen(state["x"])}))
    assert (problem.code, problem.expected, problem.got) == (code, "float32[agent=3, 2]", got)


def test_a_state_that_changes_form_is_shown_for_one_env():
    class Shrinks(One):
        def move(self, x, push):
            return x[:2]

    assert first_problem(Shrinks).got == "float32[2, 2]"


def test_an_if_on_a_tensor_gets_its_line_and_the_where_to_write():
    class Branches(One):
        def move(self, x, push):
            if x.max() > 1 and not push.sum() < 0:
                x = x / 2
            return x

    problem = first_problem(Branches)
    assert problem.code == "untraceable"
    assert problem.location == (__file__, Branches.move.__code__.co_firstlineno + 1)
    assert problem.hint.endswith("x = torch.where((x.max() > 1) & ~(push.sum() < 0), x / 2, x)")


@pytest.mark.parametrize(
    ("move", "words"),
    [
        (lambda x: x * float(x.max()), "Python number"),
        (lambda x: x * x[x > 0].sum(), "needs plain tensors"),
        (lambda x: torch.zeros(3, 2).add_(x), "needs plain tensors"),
        (lambda x: torch.tensor(x.numpy()), "NumPy"),
    ],
)
def test_what_vmap_cannot_do_is_named(move, words):
    problem = first_problem(type("Wrong", (One,), {"move": lambda self, x, push: move(x)}))
    assert words in problem.message and problem.location[0] == __file__


def test_a_plain_bug_is_raised_as_it_is():
    with pytest.raises(RuntimeError, match="size of tensor"):
        type("Wrong", (One,), {"move": lambda self, x, push: x + torch.ones(7)})().reset()


def test_a_draw_that_every_env_would_share_is_refused():
    class Noisy(One):
        def move(self, x, push):
            return x + torch.rand(())

    class Shared(One):
        def move(self, x, push):
            return x + random.random()

    class Rare(One):
        def move(self, x, push):
            return x + (np.random.rand() < 1e-9)

    class Held(One):
        def __init__(self, **options):
            super().__init__(**options)
            self.rng = np.random.default_rng(0)

        def move(self, x, push):
            return x + self.rng.random()

    class Counting(One):
        day = 0

        def move(self, x, push):
            self.day += 1
            return x + self.day

    Noisy().reset()
    Counting().reset()
    for cls in (Shared, Rare, Held):
        with pytest.raises(ms.SpecError, match="transition uses a number that torch did not draw"):
            cls().reset()
