"""Looking into a rollout: a tracked state, `replay`, `render(state=)`; and a layout as source."""

import copy
import pickle

import pytest
import torch
import torchrl
from games import Counter
from hypothesis import given, settings
from strategies import layouts
from torchrl.envs import StepCounter, TransformedEnv, check_env_specs

import marlspec as ms
from marlspec.cli import main
from marlspec.examples import Foraging, PredatorPrey, Swarm, VmapSwarm
from marlspec.layout.source import as_python


def nonstop(env, policy=None):
    env.set_seed(0)
    return env.rollout(9, policy, break_when_any_done=False)


def assert_replays(env, data):
    for frame in data.reshape(-1)[::5]:
        step = env.replay(frame["game_state"], frame)
        torch.testing.assert_close(step.state, frame["next", "game_state"].to_dict())


@pytest.mark.parametrize("make", [Swarm, VmapSwarm, Foraging])
@pytest.mark.parametrize("envs", [4, (2, 4), None])
def test_every_step_of_a_rollout_can_be_played_again(make, envs):
    env = make(envs=envs, horizon=4, track="game_state")
    assert_replays(env, nonstop(env))


@pytest.mark.parametrize("fused", [False, True])
def test_so_can_a_compiled_one(fused):
    if fused and torchrl.__version__.startswith("0.11."):
        pytest.skip("its bounded specs read their values to sample, and cannot be traced")
    env, policy = VmapSwarm(envs=4, horizon=4, track="game_state"), ms.RandomPolicy(Swarm.layout)
    env.compile(backend="eager", **({"policy": policy} if fused else {}))
    data = nonstop(env, policy)
    assert_replays(env, data)
    assert data["game_state", "vel"][:, 4].eq(0).all()  # the state after a reset


def test_tracking_changes_nothing_else_and_survives_copies():
    env = PredatorPrey(envs=4, track=["game_state", "step_count"])
    check_env_specs(TransformedEnv(copy.deepcopy(env), StepCounter(step_count_key="clock")))
    assert "game_state" not in PredatorPrey(track=True).reset().keys()
    data = pickle.loads(pickle.dumps(env)).reset()
    assert set(data["game_state"].keys()) == set(PredatorPrey().initial())
    report = ms.diagnose(Swarm, kwargs={"track": "game_state", "horizon": 3}, only="alike")
    assert report.problems == [] and report.facts["alike"].holds


@pytest.mark.slow
def test_a_tracked_env_can_be_proved():
    assert ms.prove(Swarm, kwargs={"track": "game_state"}).proved


def test_a_tracked_state_is_a_copy_and_can_be_drawn():
    env = PredatorPrey(envs=4, track="game_state")
    data = env.reset()
    assert env.render(state=data[2]["game_state"]).equal(env.render(2))
    before = env.state
    data["game_state"].zero_()
    torch.testing.assert_close(env.state, before)


def test_replay_leaves_the_env_alone_and_refuses_a_batch():
    env = Swarm(envs=4, track="game_state")
    data, before = nonstop(env), env.state
    env.replay(data[0, 0]["game_state"], {"agents": torch.ones(5, 2)})
    torch.testing.assert_close(env.state, before)
    with pytest.raises(ms.SpecError, match=r"data\[env, step\]"):
        env.replay(data[:, 0]["game_state"], data[0, 0])
    with pytest.raises(ms.SpecError, match="keeps its own state"):
        Counter(track="game_state")


def test_a_layout_tells_the_sizes_that_resize_takes():
    assert Foraging.layout.sizes == {"envs": 32, "agents": 3, "food": 2}
    features = {"a": ms.Real("item<=4"), "b": ms.Real("time=?")}
    layout = ms.Layout((2, 3)).group("team", 2, observe=features, act=None)
    assert layout.sizes == {"envs": (2, 3), "team": 2, "item": 4}
    assert layout.resize(**layout.sizes) == layout


@settings(max_examples=30)
@given(layouts())
def test_a_layouts_source_builds_it(layout):
    exec(as_python(layout.to_dict()), names := {})
    assert names["layout"] == layout


def test_the_command_prints_source(capsys):
    assert main(["show", "marlspec.examples:PredatorPrey", "--python"]) == 0
    exec(capsys.readouterr().out, names := {})
    assert names["layout"] == PredatorPrey.layout
