import importlib
import os
from functools import partial

import pytest
import torch
from strategies import Noise

import marlspec as ms
from marlspec.envs.drivers.eager import driver_of
from marlspec.examples import FuelMarket, PredatorPrey, Swarm, TicTacToe, ray_collect

EXAMPLES = [FuelMarket, partial(FuelMarket, continuous=True), PredatorPrey, Swarm, TicTacToe]


def adapter(name):
    pytest.importorskip(name, exc_type=ImportError)
    return importlib.import_module(f"marlspec.interop.{name}")


@pytest.mark.parametrize("envs", [None, 1])
@pytest.mark.parametrize("make", EXAMPLES)
def test_pettingzoos_own_tests_pass(make, envs):
    export = adapter("pettingzoo").to_parallel_env
    from pettingzoo.test import parallel_api_test, parallel_seed_test

    parallel_api_test(export(make(envs=envs)), num_cycles=110)
    parallel_seed_test(lambda: export(make(envs=envs)))


def test_every_kind_of_feature_is_exported_within_its_space():
    seen = {
        "a": ms.Flag(2),
        "b": {"c": ms.Choice(3), "d": ms.Integer(2, 0, 5), "e": ms.Real("n<=2", 0, 1)},
    }
    act = {"x": ms.Choice([2, 3], masked=True), "y": ms.Choice(3, one_hot=True), "z": ms.Flag(1)}
    layout = ms.Layout(1).group("team", 2, observe=seen, act=act, info={"i": ms.Real(1)})
    env = adapter("pettingzoo").to_parallel_env(Noise(layout))
    for _ in range(5):
        env.reset()
        seen = env.step({agent: env.action_space(agent).sample() for agent in env.agents})[0]
        assert all(env.observation_space(agent).contains(seen[agent]) for agent in seen)


def test_a_layout_is_read_from_spaces():
    pettingzoo = adapter("pettingzoo")
    own = PredatorPrey(envs=None).layout
    read = pettingzoo.layout_of(pettingzoo.to_parallel_env(PredatorPrey(envs=None)))
    assert read.group_map == own.group_map
    forms = [
        {k: (x.shape, x.dtype, x.n) for k, x in it.leaves.items() if x.kind != "alive"}
        for it in (read, own)
    ]
    assert forms[0] == forms[1]


def test_pettingzoo_refusals():
    export = adapter("pettingzoo").to_parallel_env
    with pytest.raises(ms.SpecError, match="envs=1"):
        export(Swarm())
    env = export(Swarm(envs=1, agents=1))
    env.reset()
    for actions, message in (
        ({}, "no action"),
        ({"agents_0": [0.0]}, "size 1, not 2"),
        ({"agents_0": [3.0, 0]}, "outside"),
    ):
        with pytest.raises(ms.SpecError, match=message):
            env.step(actions)


@pytest.mark.slow
def test_two_ray_workers_deliver_valid_batches_and_whole_errors():
    ray = pytest.importorskip("ray")

    class Late(Swarm):
        def transition(self, state, action):
            step = super().transition(state, action)
            return step._replace(reward=step.reward["agents"] / (driver_of(self).carry.steps < 7))

    environment = dict(os.environ)
    for batch in ray_collect.collect(partial(Swarm, envs=3), steps=4, batches=2):
        Swarm.layout.validate(batch)
        assert batch.shape == (2, 3, 4) and ray.nodes()[0]["NodeManagerAddress"] == "127.0.0.1"
        first, second = batch["agents", "observation"][:, :, 0]
        assert not torch.equal(first, second)
    with pytest.raises(ms.SpecError) as caught:
        list(ray_collect.collect(Late, steps=10))
    (problem,) = caught.value.problems
    assert (problem.code, problem.key) == ("non_finite", ("agents", "reward"))
    assert os.environ["HOME"] == environment["HOME"] and not ray.is_initialized()
