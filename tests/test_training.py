import math

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torchrl.objectives import ClipPPOLoss, DQNLoss
from torchrl.objectives.value import GAE

import marlspec as ms
from marlspec.examples import FuelMarket, PredatorPrey, Swarm, TicTacToe, mappo, qmix
from marlspec.sequences import Memory
from marlspec.training import Wiring

ACTIONS = {
    "index": ms.Choice(3, masked=True),
    "slots": ms.Choice(3, "4 2", masked=True),
    "sizes": ms.Choice([2, 5], masked=True),
    "one-hot": ms.Choice([2, 5], one_hot=True),
    "box": ms.Real(2, low=[0, -3], high=[1, 7]),
    "free": ms.Real((2, 2)),
    "floor": ms.Real(2, low=1),
    "ceiling": ms.Real((), high=-1),
    "flags": ms.Flag(3),
    "mixed": {
        "move": ms.Choice(4, masked=True),
        "say": {"tone": ms.Real(2, 0, 1), "on": ms.Flag(1)},
    },
}


@pytest.mark.parametrize("name", ACTIONS)
def test_the_actor_is_legal_and_its_log_probability_is_joint(name):
    seen = {"x": ms.Real("2 3"), "kind": ms.Choice(4), "near": ms.Real("other<=3 2")}
    layout = ms.Layout(2).group("team", 3, observe=seen, act=ACTIONS[name])
    wiring = Wiring(layout, "team")
    assert wiring.input_width == 6 + 4 + 6 + 3
    assert not ms.check_policy(wiring.actor(nn.Linear(19, wiring.output_width)), layout).problems


@pytest.mark.parametrize("bound", [{"low": 1}, {"high": -1}])
def test_an_action_on_its_one_bound_has_a_finite_log_probability(bound):
    layout = ms.Layout(None).group("team", 1, observe=ms.Real(2), act=ms.Real(1, **bound))
    team = TensorDict(observation=torch.tensor([[-40.0, 0]]), batch_size=[1])
    acted = Wiring(layout, "team").actor(nn.Identity())(TensorDict(team=team))["team"]
    assert acted["action"].abs() == 1 and acted["action_log_prob"].isfinite()


def test_a_masked_joint_log_probability_by_hand():
    layout = ms.Layout(None).group(
        "team", 1, observe=ms.Real(1), act=ms.Choice([2, 5], masked=True)
    )
    actor = Wiring(layout, "team").actor(nn.ConstantPad1d((0, 6), 0.0))
    mask = torch.tensor([[1, 1, 1, 0, 1, 0, 1]]).bool()
    data = TensorDict(
        team=TensorDict(observation=torch.zeros(1, 1), action_mask=mask, batch_size=[1])
    )
    assert actor(data)["team", "action_log_prob"].item() == pytest.approx(math.log(1 / 2 / 3))


class Scripted(ms.FunctionalEnv):
    """Agent 1 dies in the second step, and the episode is cut after the fourth."""

    layout = ms.Layout(1, horizon=4).group(
        "team", 2, observe=ms.Real(1), act=ms.Choice(2), mortal=True
    )

    def initial(self):
        return {"t": torch.zeros(1, 2, 1)}

    def transition(self, state, action):
        return ms.Step({"t": state["t"] + 1}, state["t"] + 1)

    def observe(self, state):
        alive = state["t"] < torch.tensor([[9], [2]])
        return {"team": {"observation": 10 * state["t"], "alive": alive}}


def test_returns_end_at_a_death_and_bootstrap_at_a_truncation():
    wiring = Wiring(Scripted.layout, "team")
    gae = wiring.configure(GAE(gamma=0.5, lmbda=1, value_network=wiring.critic(nn.Identity())))
    batch = gae(wiring.prepare(Scripted().rollout(5, break_when_any_done=False)))
    targets = batch[wiring.keys.value_target][0, ..., 0]
    # The survivor earns 1, 2, 3, 4 and is then worth 40; the next episode must not count.
    assert targets[:4, 0].tolist() == pytest.approx([5.75, 9.5, 15, 24])
    assert targets[:2, 1].tolist() == pytest.approx([2, 2])
    assert batch["next", "team", "truncated"][0, 3, :, 0].tolist() == [True, False]


def ppo(reduction):
    wiring = Wiring(Scripted.layout, "team")
    actor, critic = wiring.actor(nn.Linear(1, 2)), wiring.critic(nn.Linear(1, 1))
    loss = wiring.configure(ClipPPOLoss(actor, critic, reduction=reduction))
    with torch.no_grad():
        batch = wiring.prepare(Scripted().rollout(4, actor))
        wiring.configure(GAE(gamma=0.9, lmbda=0.9, value_network=critic))(batch)
    return wiring, loss, batch


def test_the_dead_add_no_loss():
    wiring, loss, batch = ppo("none")
    usual = wiring.total_loss(loss(batch), batch)
    for key in (wiring.keys.advantage, wiring.keys.value_target):
        batch[key][0, 2:, 1] = 1e6
    assert wiring.total_loss(loss(batch), batch) == usual
    batch[wiring.keys.advantage][0, 1, 1] = 1e6
    assert wiring.total_loss(loss(batch), batch) != usual


def test_a_loss_that_has_averaged_the_dead_in_is_refused():
    wiring, loss, batch = ppo("mean")
    with pytest.raises(ms.SpecError, match="reduction"):
        wiring.total_loss(loss(batch), batch)


def test_a_team_reward_reaches_each_agent_and_independent_q_learning_runs():
    class Team(Scripted):
        layout = (
            ms.Layout(1)
            .group("team", 2, observe=ms.Real(1), act=ms.Choice(2), reward=None, mortal=True)
            .shared(reward=ms.Real(1))
        )

        def transition(self, state, action):
            return super().transition(state, action)._replace(reward=torch.full((1, 1), 3.0))

    wiring = Wiring(Team.layout, "team")
    batch = wiring.prepare(Team().rollout(2))
    assert batch["next", "team", "reward"].flatten().tolist() == [3] * 4
    assert batch["next", "team_reward"].flatten().tolist() == [3] * 2
    loss = DQNLoss(
        wiring.q_network(nn.Linear(1, 2)),
        action_space="categorical",
        delay_value=False,
        reduction="none",
    )
    assert wiring.total_loss(wiring.configure(loss)(batch), batch).isfinite()


def test_recurrent_ppo_is_refused_at_sizes_that_do_not_fit_and_runs_at_those_that_do():
    with pytest.raises(ms.SpecError, match="32 frames does not hold whole sequences of 128"):
        ms.SequencePlan(length=128, minibatch_frames=32)
    plan, env = ms.SequencePlan(length=128, minibatch_frames=256), PredatorPrey(envs=2)
    wiring = Wiring(env.layout, "prey")
    memory = Memory(env.layout, "prey", 8, in_key=("prey", "inputs"), input_size=wiring.input_width)
    actor, critic = wiring.actor(memory, nn.Linear(8, 5)), wiring.critic(nn.Linear(15, 1))
    others = ms.RandomPolicy(env)
    with torch.no_grad():
        batch = memory.attach(env).rollout(
            150, lambda td: actor(others(td)), break_when_any_done=False
        )
        batch = wiring.configure(GAE(gamma=0.9, lmbda=0.9, value_network=critic))(
            wiring.prepare(batch)
        )
    loss = wiring.configure(ClipPPOLoss(actor, critic, reduction="none"))
    for minibatch in plan.minibatches(batch):
        losses = loss(minibatch)
        wiring.total_loss(losses, minibatch).backward()
        real = minibatch["mask"]
        # Before any update the ratio is 1, if the replay matches what was acted.
        advantage = minibatch[wiring.keys.advantage][real].flatten()
        torch.testing.assert_close(
            losses["loss_objective"][real].flatten(), -advantage, atol=1e-4, rtol=1e-4
        )
    assert memory.core.lstm.weight_hh_l0.grad.any()


@pytest.mark.parametrize("env", [FuelMarket, PredatorPrey, TicTacToe])
def test_the_mappo_script_trains_any_example(env):
    _, curve = mappo.train(env(envs=2), iterations=2)
    assert len(curve) == 2 and all(map(math.isfinite, curve))


def test_the_qmix_script_trains_a_mortal_group():
    policy, _ = qmix.train(PredatorPrey(envs=2), "prey", iterations=1)
    assert not ms.check_policy(policy, PredatorPrey(envs=2)).errors


def test_gae_gets_the_right_values_from_a_recurrent_critic():
    env = Swarm(envs=3, horizon=4)
    wiring = Wiring(env.layout, "agents")
    memory = Memory(env.layout, "agents", 8, in_key=("agents", "inputs"), input_size=4)
    actor, critic = wiring.actor(memory, nn.Linear(8, 4)), wiring.critic(memory, nn.Linear(8, 1))
    gae = wiring.configure(GAE(gamma=0.9, lmbda=0.9, value_network=critic))
    with torch.no_grad():
        batch = wiring.prepare(memory.attach(env).rollout(10, actor, break_when_any_done=False))
        stepwise = [critic(part.clone())[wiring.keys.value] for part in (batch, batch["next"])]
        batch = gae(batch)
    torch.testing.assert_close(
        [part[wiring.keys.value] for part in (batch, batch["next"])], stepwise
    )
