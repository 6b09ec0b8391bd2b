"""`env.compile()`: whole graphs, the same data as eager mode, and the same faults."""

import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import assert_same, layouts, of_kind

import marlspec as ms
from marlspec.envs.exchange import nest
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


@pytest.mark.slow
@settings(max_examples=8)
@given(layouts(variable=False), st.sampled_from([1, 4]))
def test_any_layout_compiles_whole(layout, check_every):
    from strategies import Noise

    source = Noise(layout)
    source.reset()
    state = source.state
    reward = {leaf.key: torch.zeros(leaf.shape) for leaf in of_kind(layout, "reward")}
    first = (torch.arange(layout.batch_size.numel()) == 0).view(*layout.batch_size, 1)

    class Still(Noise):
        def initial(self):
            return state

        def transition(self, state, action):
            return ms.Step(state, nest(reward), first)

    compiled = Still(layout, preflight=False).compile(check_every=check_every, **TRACED)
    assert_same(rollout(compiled, 6), rollout(Still(layout, preflight=False), 6))


class Decaying(Swarm):
    """Env 2 earns NaN from its fifth step, and later episodes start out of range if asked."""

    offset = 0.0

    def initial(self):
        return {**super().initial(), "fuel": torch.tensor([99.0, 99.0, 4.5])}

    def restart(self, state):
        fresh = self.initial()
        return {**fresh, "vel": fresh["vel"] + self.offset}

    def transition(self, state, action):
        step, fuel = super().transition(state, action), state["fuel"] - 1
        reward = fuel.log()[:, None, None].expand(3, 5, 1)
        return ms.Step({**step.state, "fuel": fuel}, reward)


def test_a_fault_is_diagnosed_as_in_eager_mode():
    for horizon, offset in ((None, 0.0), (2, 3.0)):
        errors = []
        for env in (
            Decaying(envs=3, horizon=horizon),
            Decaying(envs=3, horizon=horizon).compile(**TRACED),
        ):
            env.offset = offset
            with pytest.raises(ms.SpecError) as error:
                rollout(env)
            errors.append(error.value.problems)
        assert errors[0] == errors[1]


@pytest.mark.parametrize(
    "options", [{"check_every": 100}, {"cuda_graph": True}, {"check_every": 8}]
)
def test_a_deferred_fault_keeps_its_key_and_step(options):
    env = Decaying(envs=3).compile(**options, **TRACED)
    data = env.reset()
    with pytest.raises(ms.SpecError, match=r"agents\.reward: .*NaN.*step 5\)"):
        if options.get("check_every") == 8:
            for _ in range(8):
                _, data = env.step_and_maybe_reset(env.rand_action(data))
        else:
            rollout(env)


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
        *env._run.state.values(),
        *env._run.memory.values(),
    ]
    assert len({value.untyped_storage().data_ptr() for value in held}) == len(held)
