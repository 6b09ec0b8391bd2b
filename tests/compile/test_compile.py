"""`env.compile()`: whole graphs, the same data as eager mode, and the same faults."""

import pickle

import pytest
import torch
from games import SEEN, Drift
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import assert_same, layouts, scripted

import marlspec as ms
from marlspec.envs.drivers.eager import driver_of
from marlspec.examples import FuelMarket, PredatorPrey, Swarm, TicTacToe

TRACED = {"backend": "aot_eager", "fullgraph": True}  # fullgraph refuses any graph break
ACTION = ("agents", "action")


def rollout(env, steps=14):
    env.set_seed(0)
    torch.manual_seed(0)
    return env.rollout(steps, break_when_any_done=False)


@pytest.mark.parametrize("make", [Swarm, FuelMarket, PredatorPrey])
def test_compiled_equals_eager(make):
    options = {"envs": 6, "horizon": 6, "track": True}
    env = make(**options).compile(**TRACED)
    assert_same(rollout(env), expected := rollout(make(**options)))
    assert_same(rollout(pickle.loads(pickle.dumps(env))), expected)


def test_a_stateful_env_compiles_its_step():
    assert_same(rollout(TicTacToe().compile(**TRACED)), rollout(TicTacToe()))


def play(env):
    """Steps with partial resets, a new seed in mid-episode, and TorchRL's own loop."""
    torch.manual_seed(0)
    data, seen = env.reset(), []
    for t in range(9):
        if t == 3:
            env.set_seed(0)
        stepped, data = env.step_and_maybe_reset(env.rand_action(data))
        seen += [stepped, data.copy()]
    return [*seen, env.rollout(3)]


@pytest.mark.slow
@settings(max_examples=8)
@given(layouts(variable=False), st.sampled_from([1, 4]))
def test_any_layout_plays_the_same_when_compiled(layout, check_every):
    make = scripted(layout)
    compiled = make().compile(check_every=check_every, backend="eager", fullgraph=True)
    for got, expected in zip(play(compiled), play(make()), strict=True):
        assert_same(got, expected)


def test_step_is_compiled_and_follows_an_attribute_of_any_name():
    class Falling(Drift):
        def move(self, x, push):
            return torch.full_like(x, self._planet_gravity)

    env, graphs = Falling(), []
    env.compile(backend=lambda graph, inputs: graphs.append(graph) or graph.forward)
    for env._planet_gravity in (1.0, 5.0):
        assert (env.rollout(2)["next"][SEEN] == env._planet_gravity).all()
    assert graphs


class Decaying(Swarm):
    """Env 2 earns NaN from its fifth step, and later episodes start out of range if asked."""

    offset, ends = 0.0, None

    def initial(self):
        return {**super().initial(), "fuel": torch.tensor([99.0, 99.0, 4.5])}

    def restart(self, state):
        fresh = self.initial()
        return {**fresh, "vel": fresh["vel"] + self.offset}

    def transition(self, state, action):
        step, fuel = super().transition(state, action), state["fuel"] - 1
        reward = fuel.log()[:, None, None].expand(3, 5, 1)
        first_ends = self.ends and (fuel == 99 - self.ends) & (torch.arange(3) == 0)
        return ms.Step({**step.state, "fuel": fuel}, reward, self.ends and first_ends[:, None])


@pytest.mark.parametrize(("horizon", "offset"), [(None, 0.0), (2, 3.0)])
@pytest.mark.parametrize("options", [{}, {"check_every": 100}, {"cuda_graph": True}])
def test_a_fault_is_diagnosed_as_in_eager_mode(options, horizon, offset):
    errors = []
    for env in (Decaying(envs=3), Decaying(envs=3).compile(backend="eager", **options)):
        env.offset, env.ends = offset, horizon
        with pytest.raises(ms.SpecError, match=r"at env \d, agent 0") as error:
            rollout(env)
        errors.append(error.value.problems)
    assert errors[0] == errors[1]


def test_a_deferred_fault_is_raised_within_its_steps():
    env = Decaying(envs=3).compile(check_every=8, backend="eager")
    data = env.reset()
    for _ in range(7):
        _, data = env.step_and_maybe_reset(env.rand_action(data))
    with pytest.raises(ms.SpecError, match=r"agents\.reward: .*NaN at env 2.*step 5\)"):
        env.step_and_maybe_reset(env.rand_action(data))


def test_a_refused_action_leaves_a_compiled_env_as_it_was():
    env, key = PredatorPrey(envs=4).compile(**TRACED), ("prey", "action")
    data = env.rand_action(env.reset())
    before = env.state
    with pytest.raises(ms.SpecError, match="99 is outside"):
        env.step_and_maybe_reset(data.set(key, torch.full((4, 2), 99)))
    torch.testing.assert_close(env.state, before)


@pytest.mark.slow
@pytest.mark.parametrize("cuda_graph", [False, True])
def test_inductor_sees_changed_attributes_and_shares_no_output(cuda_graph):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    env = FuelMarket(envs=6, horizon=20, device=device, track=True)
    env.compile(fullgraph=True, cuda_graph=cuda_graph)
    eager = FuelMarket(envs=6, horizon=20, device=device, track=True)
    for crowding in (0.2, 5.0):
        env.crowding = eager.crowding = crowding
        torch.testing.assert_close(rollout(env).to_dict(), rollout(eager).to_dict())
    stepped, _ = env.step_and_maybe_reset(env.rand_action(env.reset()))
    held = [
        *stepped["next"].values(True, True),
        *driver_of(env).carry.state.values(),
        *driver_of(env).carry.episode.values(),
    ]
    assert len({value.untyped_storage().data_ptr() for value in held}) == len(held)
