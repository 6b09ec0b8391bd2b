"""Padding and absent agents, however TorchRL marks them."""

from functools import partial

import pytest
import torch
from games import Drift
from tensordict import pad_sequence
from torch import nn
from torchrl import envs as T
from torchrl.collectors.utils import split_trajectories
from torchrl.objectives.value import GAE

import marlspec as ms
from marlspec.training import Wiring
from marlspec.training.reading import read_env

REWARD = ("next", "team", "reward")


def with_ids(batch):
    ends = batch["next", "done"].squeeze(-1).long()
    ids = ends.cumsum(1) - ends + 2 * torch.arange(4)[:, None]
    return split_trajectories(batch.copy().set(("collector", "traj_ids"), ids), prefix="collector")


def by_pad_sequence(batch):
    return pad_sequence([*batch[:, :6], *batch[:, 6:]], return_mask=True)


@pytest.mark.parametrize("pad", [split_trajectories, with_ids, by_pad_sequence])
def test_padding_counts_for_nothing_and_passes_no_advantage_back(pad):
    wiring, batch = Wiring(Drift.layout, "team"), Drift().rollout(10, break_when_any_done=False)
    gae = wiring.configure(GAE(gamma=0.9, lmbda=0.9, value_network=wiring.critic(nn.Linear(2, 1))))
    for key in (REWARD, ("team", "advantage")):
        means = [wiring.mean(gae(wiring.prepare(x))[key], x) for x in (batch, pad(batch))]
        torch.testing.assert_close(*means)


def shifts():
    zoo = pytest.importorskip("zoo")

    class Leaving(zoo.Tanks):
        def roster(self):
            return self.possible_agents[self.t >= 2 :]

    return T.PettingZooWrapper(Leaving(), use_mask=True, done_on_any=False)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda make: make(),
        lambda make: ms.validated(T.TransformedEnv(make(), T.StepCounter())),
        partial(T.SerialEnv, 2),
        lambda make: T.SerialEnv(2, lambda: ms.validated(make())),
        partial(T.ParallelEnv, 1),
    ],
)
def test_a_pettingzoo_wrappers_absent_agents_are_dead_under_any_wrapper(wrap):
    assert read_env(wrap(shifts))[1].keys("tank").alive == ("tank", "alive")


def test_wiring_reads_that_wrappers_own_marks():
    env = shifts()
    batch = env.rollout(4, break_when_any_done=False)
    listed = batch["tank", "mask"]
    wiring = Wiring(ms.Layout.from_env(env), "tank")
    assert not listed.all() and wiring.mean(listed.float(), batch) == 1
    assert wiring.mean(listed[3:].float(), batch[3:]) == 1


def test_an_observation_called_mask_marks_nothing():
    class Masked(Drift):
        layout = Drift.layout.shared(observe={"mask": ms.Flag(1)})

        def observe(self, state):
            return {"team": state["x"], "mask": torch.zeros(4, 1, dtype=torch.bool)}

    batch = Masked().rollout(3)
    torch.testing.assert_close(
        Wiring(Masked.layout, "team").mean(batch[REWARD], batch), batch[REWARD].mean()
    )
