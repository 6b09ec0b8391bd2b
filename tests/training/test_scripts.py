"""The training scripts: other people's envs, their options, logs and checkpoints."""

import math
from functools import partial

import pytest
import torch
from envs.test_ragged import Growing
from torch import nn
from torchrl.envs import Compose, PendulumEnv, RewardSum, SerialEnv, StepCounter, TransformedEnv
from torchrl.record import CSVLogger
from training_envs import ONE, Ones, Shifts, team

import marlspec as ms
from marlspec.examples import FuelMarket, PredatorPrey, Swarm, TicTacToe, mappo, qmix
from marlspec.sequences import Memory
from marlspec.training.reading import read_env

quick_mappo = partial(mappo.train, frames_per_batch=8, epochs=1, minibatches=2)
quick_qmix = partial(qmix.train, frames_per_batch=8, updates=1)


def serial():
    return SerialEnv(2, lambda: Shifts(ms.Choice(3), envs=None))


def vmas():
    pytest.importorskip("vmas")
    from torchrl.envs import VmasEnv

    return VmasEnv("navigation", num_envs=2, continuous_actions=False, max_steps=5)


def pettingzoo(**options):
    spread = pytest.importorskip("mpe2.simple_spread_v4")
    from torchrl.envs import PettingZooWrapper

    return PettingZooWrapper(spread.parallel_env(max_cycles=5), **options)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("env", [FuelMarket, PredatorPrey, TicTacToe])
def test_mappo_trains_any_example(env):
    _, curve = quick_mappo(env(envs=2), iterations=2)
    assert len(curve) == 2 and all(map(math.isfinite, curve))


def test_qmix_trains_a_mortal_group():
    policy, _ = quick_qmix(PredatorPrey(envs=2), "prey", iterations=1)
    assert not ms.check_policy(policy, PredatorPrey(envs=2)).errors


def test_a_transforms_records_are_not_observations():
    env = TransformedEnv(Swarm(envs=2), Compose(RewardSum(), StepCounter(9)))
    assert read_env(env)[1] == Swarm(envs=2).layout


@pytest.mark.slow
def test_pettingzoos_listed_agents_are_alive_and_bootstrap_when_cut():
    from marlspec.training import Wiring

    env, layout = read_env(pettingzoo(use_mask=True))
    batch = Wiring(layout, "agent").prepare(env.rollout(5))
    assert batch["agent", "alive"].all() and batch["next", "agent", "truncated"][-1].all()
    assert not batch["next", "agent", "terminated"].any()


def test_mappo_reads_an_unbounded_axis_through_structured_inputs():
    class Pool(nn.Linear):
        def forward(self, seen):
            rows = super().forward(seen["observation"])
            return (rows * seen["observation_mask"].unsqueeze(-1)).sum(-2)

    def networks(wiring):
        actor = wiring.actor(Pool(2, wiring.output_width), inputs="structured")
        return actor, wiring.critic(Pool(2, 1), inputs="structured")

    _, curve = quick_mappo(Growing("time=? 2"), 2, frames_per_batch=9, networks=networks)
    assert len(curve) == 2 and all(map(math.isfinite, curve))


def recurrent(wiring):
    def torso(name):
        return Memory(wiring.layout, "team", 2, name=name)

    actor = wiring.actor(torso("acting"), nn.Linear(2, wiring.output_width))
    return actor, wiring.critic(torso("judging"), nn.Linear(2, 1))


def recurrent_q(wiring):
    memory = Memory(wiring.layout, "team", 2)
    return wiring.q_network(memory, nn.Linear(2, 3)), qmix.mlps(wiring)[1]


class Crash:
    """A logger that stops the run in its third iteration."""

    def log_scalar(self, name, value, step):
        if step > 16:
            raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("train", "make"),
    [
        (quick_mappo, Shifts),
        (quick_qmix, partial(Shifts, ms.Choice(3))),
        slow(partial(quick_mappo, networks=recurrent), Shifts),
        slow(partial(quick_qmix, networks=recurrent_q), partial(Shifts, ms.Choice(3))),
        *(
            slow(train, make)
            for train in (quick_mappo, quick_qmix)
            for make in (serial, vmas, partial(pettingzoo, use_mask=True, return_state=True))
        ),
    ],
)
def test_a_resumed_run_ends_with_the_same_weights(train, make, tmp_path, monkeypatch):
    monkeypatch.setattr(qmix, "KEPT_BATCHES", 2)  # so that the buffer is overwritten
    train = partial(train, iterations=4, checkpoint_every=1)
    whole, curve = train(make(), checkpoint=tmp_path / "whole.pt")
    with pytest.raises(KeyboardInterrupt):
        train(make(), checkpoint=tmp_path / "cut.pt", logger=Crash())
    resumed, same = train(make(), checkpoint=tmp_path / "cut.pt")
    assert same == curve and len(curve) == 4
    assert all(map(torch.equal, whole.parameters(), resumed.parameters()))


def test_a_full_replay_buffer_goes_on_writing_where_it_was():
    first, second = (qmix.Replay(4, 1, "cpu") for _ in range(2))
    rows = Shifts().rollout(4).reshape(-1)
    first.extend(rows[:3]), first.extend(rows[3:6])
    second.load_state_dict(first.state_dict())
    first.extend(rows[6:7]), second.extend(rows[6:7])
    assert (first[:] == second[:]).all()


def test_mappos_critic_reads_the_shared_state():
    env = Ones(team().shared(observe={"state": ONE}))
    critic, step = mappo.Learner(env.layout, "team").critic, env.reset()
    usual = critic(step.copy())["team", "state_value"]
    assert (critic(step.set("state", torch.zeros(2, 1)))["team", "state_value"] != usual).all()


def test_each_reward_is_logged(tmp_path):
    env = Ones(team(reward={"task": ONE, "fuel": ONE}).shared(reward=ONE))
    logger = CSVLogger("run", str(tmp_path))
    _, curve = quick_mappo(env, 1, logger=logger, reward_weights={"fuel": -0.5})
    names = {path.stem for path in tmp_path.rglob("*.csv")}
    assert curve == [1.5] and names >= {"team.task", "team.fuel", "reward", "loss"}


def test_what_cannot_be_trained_or_resumed_is_refused(tmp_path):
    (other := tmp_path / "notes.pt").write_text("not a checkpoint")
    for env, options, reason in (
        (Shifts(), {"checkpoint": other}, "not a checkpoint of this env"),
        (Shifts(), {"frames_per_batch": 7}, "frames_per_batch=8"),
        (Ones(team().shared(act=ms.Choice(2))), {}, "shared action"),
        (PendulumEnv(), {}, "no group"),
        (Shifts(), {"iterations": 0}, "iterations"),
        (Swarm, {}, "instance"),
    ):
        with pytest.raises(ms.SpecError, match=reason):
            quick_mappo(env, **options)
    assert other.read_text() == "not a checkpoint"
