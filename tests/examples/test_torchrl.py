"""The examples under each of TorchRL's ways to run an env."""

from functools import partial

import pytest
import torch
from strategies import assert_same
from tensordict import TensorDict
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.envs import (
    Compose,
    InitTracker,
    ParallelEnv,
    RewardSum,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    check_env_specs,
)

import marlspec as ms
from marlspec._compat.tensordicts import entries, is_plain, unchecked
from marlspec.examples import FuelMarket, PredatorPrey, Swarm, TicTacToe

EXAMPLES = [FuelMarket, partial(FuelMarket, continuous=True), Swarm, PredatorPrey, TicTacToe]
each_example = pytest.mark.parametrize("make", EXAMPLES)


@each_example
@pytest.mark.parametrize("envs", [None, 1, 5, (2, 3)])
def test_check_env_specs_and_every_break_mode(make, envs):
    env = make(envs=envs, horizon=8)
    check_env_specs(env)
    env.layout.validate(first := env.rollout(20))
    assert not first["next", "done"][..., :-1, :].any()
    env.layout.validate(every := env.rollout(20, break_when_all_done=True))
    assert every["next", "done"][..., -1, :].all() and every.shape[-1] <= 8
    env.layout.validate(nonstop := env.rollout(20, break_when_any_done=False))
    assert nonstop.shape[-1] == 20


@each_example
@pytest.mark.parametrize("mode", [{"break_when_any_done": False}, {"break_when_all_done": True}])
def test_tracking_equals_torchrls_transforms(make, mode):
    transforms = Compose(RewardSum(), StepCounter(), InitTracker())
    runs = []
    for env in (
        make(envs=6, horizon=9, track=True),
        ms.validated(TransformedEnv(make(envs=6, horizon=9), transforms)),
    ):
        env.set_seed(0)
        torch.manual_seed(0)
        runs.append(env.rollout(25, **mode).exclude("_step"))
    assert_same(*runs)


@each_example
def test_serial_env_and_collector(make):
    one = make(envs=None, horizon=5)
    serial = SerialEnv(2, partial(make, envs=None, horizon=5))
    data = serial.rollout(12, ms.RandomPolicy(one), break_when_any_done=False)
    one.layout.validate(data)
    env = make(envs=4, horizon=5)
    batch = next(iter(Collector(env, ms.RandomPolicy(env), frames_per_batch=48)))
    env.layout.validate(batch)
    assert data.shape == (2, 12) and batch.shape == (4, 12)


def test_trajectories_stay_whole_when_agents_die():
    env = PredatorPrey(envs=8)
    env.set_seed(0)
    torch.manual_seed(0)
    batch = next(iter(Collector(env, ms.RandomPolicy(env), frames_per_batch=8 * 60)))
    done, ids = batch["next", "done"][..., 0], batch["collector", "traj_ids"]
    died = (batch["prey", "alive"] & ~batch["next", "prey", "alive"]).flatten(2).any(-1)
    assert (died & ~done).any()
    assert torch.equal(ids[:, 1:] != ids[:, :-1], done[:, :-1])


@pytest.mark.slow
@pytest.mark.parametrize("make", [PredatorPrey, TicTacToe])
def test_spawned_parallel_env_and_multi_process_collector(make):
    make = partial(make, envs=4, horizon=5)
    layout = make().layout
    policy = ms.RandomPolicy(layout)
    env = ParallelEnv(2, make, mp_start_method="spawn")
    try:
        layout.validate(data := env.rollout(12, policy, break_when_any_done=False))
    finally:
        env.close()
    collector = MultiSyncCollector([make] * 2, policy, frames_per_batch=96, cat_results="stack")
    try:
        layout.validate(batch := next(iter(collector)))
    finally:
        collector.shutdown()
    assert data.shape == batch.shape == (2, 4, 12)
    assert (batch[0] != batch[1]).exclude("collector").any()


def test_an_unchecked_tensordict_is_an_ordinary_one():
    made = unchecked({"x": torch.ones(2)}, torch.Size([2]), torch.device("cpu"))
    usual = TensorDict({"x": torch.ones(2)}, [2], device="cpu")
    for name, value in vars(usual).items():
        assert name == "_tensordict" or getattr(made, name) == value
    assert is_plain(made) and list(entries(made)) == ["x"]
    assert not is_plain(made.clone().lock_()) and not is_plain(made.refine_names("env"))


@pytest.mark.slow
def test_a_local_class_reaches_spawned_workers():
    class Local(Swarm):
        def initial(self):
            return {name: value * 0 for name, value in super().initial().items()}

    env = ParallelEnv(2, Local, mp_start_method="spawn")
    try:
        assert not env.reset()["agents", "observation"].any()
    finally:
        env.close()
