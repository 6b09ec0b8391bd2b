import copy
import math

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.objectives import ClipPPOLoss, DDPGLoss, DQNLoss
from torchrl.objectives.value import GAE
from training_envs import ONE, Ones, Shifts, team

import marlspec as ms
from marlspec.examples import PredatorPrey, Swarm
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
    # The other is paid 3 and 4 after its death, which go to its last action.
    assert targets[:2, 1].tolist() == pytest.approx([1 + 4.5 / 2, 2 + 3 / 2 + 4 / 4])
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


def test_a_loss_that_reduces_its_terms_leaves_out_the_dead():
    wiring, loss, batch = ppo("none")
    each, right = loss(batch)["loss_critic"], wiring.total_loss(loss(batch), batch)
    loss.reduction = "sum"
    alive = batch[wiring.keys.alive].squeeze(-1)
    torch.testing.assert_close(loss(batch)["loss_critic"], each[alive].sum())
    loss.reduction = "mean"
    torch.testing.assert_close(wiring.total_loss(loss(batch), batch), right)
    torch.testing.assert_close(wiring.total_loss(copy.deepcopy(loss)(batch), batch), right)
    assert wiring.keys.alive in loss.in_keys


def test_an_estimator_normalises_over_the_living():
    wiring, _, batch = ppo("none")
    critic = wiring.critic(nn.Linear(1, 1))
    plain, averaging = (
        wiring.configure(GAE(gamma=0.9, lmbda=0.9, value_network=critic, average_gae=x))
        for x in (False, True)
    )
    right = wiring.normalize_advantage(plain(batch.clone()))[wiring.keys.advantage]
    torch.testing.assert_close(averaging(batch.clone())[wiring.keys.advantage], right)


def test_a_term_that_is_called_by_itself_leaves_out_the_dead():
    class Steered(Scripted):
        layout = ms.Layout(envs=1, horizon=4).group(
            "team", 2, observe=ms.Real(1), act=ms.Real(1, -1, 1), mortal=True
        )

    wiring = Wiring(Steered.layout, "team")
    actor = wiring.actor(nn.Linear(1, 2))
    loss = wiring.configure(DDPGLoss(actor, wiring.q_critic(nn.Linear(2, 1)), reduction="none"))
    batch = wiring.prepare(Steered().rollout(4))
    right = wiring.mean(loss.loss_actor(batch.copy())[0], batch)
    loss.reduction = "mean"
    torch.testing.assert_close(loss.loss_actor(batch.copy())[0], right)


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


@pytest.mark.parametrize("name", ["sizes", "box", "floor", "mixed"])
def test_every_way_of_not_exploring_gives_the_same_legal_action(name):
    env = Ones(team(ACTIONS[name]))
    wiring = Wiring(env.layout, "team")
    actor, plays = wiring.actor(nn.Linear(2, wiring.output_width)), []
    for kind in ("DETERMINISTIC", "MEAN", "MODE", "MEDIAN"):
        with torch.no_grad(), set_exploration_type(ExplorationType[kind]):
            plays.append(env.rollout(1, actor).select(*wiring.keys.actions))
    assert all((play == plays[0]).all() for play in plays)


def test_a_bounded_actions_density_is_torchrls():
    from torchrl.modules import TanhNormal

    env = Ones(team(ACTIONS["box"]))
    law = Wiring(env.layout, "team").actor(nn.Linear(2, 4)).get_dist(env.reset())
    normal, actions = law.parts[0].law, law.sample((5,))
    bounds = {"low": torch.tensor([0, -3.0]), "high": torch.tensor([1, 7.0])}
    expected = TanhNormal(normal.loc, normal.scale, **bounds).log_prob(actions)
    torch.testing.assert_close(law.log_prob(actions), expected, atol=1e-3, rtol=1e-3)


REWARDS = team(reward={"task": ms.Real(2), "costs": {"fuel": ONE}, "bonus": ONE}).shared(
    reward={"bonus": ONE}
)


def test_rewards_are_summed_with_their_weights_and_kept():
    weights = {"task": [1, 10], "costs.fuel": -100, ("bonus",): 1000}
    wiring = Wiring(REWARDS, "team", weights)
    after = wiring.prepare(Ones(REWARDS).rollout(2))["next"]
    assert after[wiring.rewards.key].shape == (2, 2, 3, 1)
    assert (after[wiring.rewards.key] == 912).all() and (after["team_reward"] == 912).all()
    assert all((after[leaf.key] == 1).all() for leaf in wiring.rewards.leaves)


@pytest.mark.parametrize(
    ("weights", "reason"),
    [
        ({"tsk": 1}, "did you mean 'task'"),
        ({"bonus": 1}, "two rewards"),
        ({"task": 1, "team.task": 2}, "two weights"),
        ({"task": [1, 2, 3]}, "one for each element"),
        ({"task": math.nan}, "finite"),
        ([1, 2], "not a dict"),
    ],
)
def test_a_weight_that_cannot_be_used_is_refused(weights, reason):
    with pytest.raises(ms.SpecError, match=reason):
        Wiring(REWARDS, "team", weights)


def test_a_shared_reward_does_not_replace_an_observation_of_its_name():
    layout = team(observe={"score": ONE}, reward=None).shared(reward={"score": ONE})
    batch = Ones(layout).rollout(2)
    batch["next", "score"] *= 7
    assert (Wiring(layout, "team").prepare(batch)["next", "team", "score"] == 1).all()


def test_a_birth_starts_a_new_return():
    wiring = Wiring(Shifts().layout, "team")
    critic = wiring.critic(
        nn.Linear(2, 1).apply(lambda m: [w.data.zero_() for w in m.parameters()])
    )
    gae = wiring.configure(GAE(gamma=1, lmbda=1, value_network=critic))
    returns = gae(wiring.prepare(Shifts().rollout(6)))[wiring.keys.value_target][0, :, 1, 0]
    assert returns[[0, 1, 4, 5]].tolist() == pytest.approx([1 + 2 + 3 + 4, 2 + 3 + 4, 5 + 6, 6])


def test_advantages_are_normalised_over_living_agents_and_real_frames():
    wiring = Wiring(Shifts().layout, "team")
    batch = ms.SequencePlan(4, 4).split(Shifts().rollout(6))
    counts = batch["team", "alive"] & batch["mask"][..., None, None]
    batch[wiring.keys.advantage] = torch.randn(counts.shape).masked_fill(~counts, 1e6)
    counted = wiring.normalize_advantage(batch)[wiring.keys.advantage][counts]
    assert [counted.mean(), counted.std(correction=0)] == pytest.approx([0, 1], abs=1e-5)


def test_a_central_critic_reads_the_state_or_else_the_living():
    layout = team().shared(observe={"state": ms.Real(3)})
    step = Ones(layout).reset().set("state", torch.full((2, 3), 7.0))
    read = Wiring(layout, "team").critic(nn.Identity(), central=True)(step)["team", "state_value"]
    assert read[0].tolist() == [[1, 1, 7, 7, 7]] * 3
    step = Shifts().rollout(3)[0, 2]
    read = Wiring(Shifts().layout, "team").critic(nn.Identity(), central=True)(step)
    assert read["team", "state_value"][0, [0, 2, 4, 5]].tolist() == [2, 2, 0, 0]


def test_structured_inputs_keep_their_shapes_masks_and_dtypes():
    class Eyes(nn.Module):
        def forward(self, seen, action=None):
            self.seen, self.action = TensorDict(seen), action
            return seen["map"]["pixels"].float().mean((-1, -2))

    pixels = ms.Integer("3 8 6", dtype=torch.uint8)
    seen = {"map": {"pixels": pixels}, "near": ms.Real("other<=4 2"), "pairs": ms.Real("team 2")}
    layout = team(observe=seen, mortal=True).shared(observe=ms.Real(5))
    wiring, eyes, env = Wiring(layout, "team"), Eyes(), Ones(layout)
    memory = Memory(layout, "team", 4, in_key=("team", "embedding"), input_size=3)
    step = wiring.actor(eyes, memory, inputs="structured")(memory.attach(env).reset())
    assert set(eyes.seen.keys()) == {"map", "near", "near_mask", "pairs", "alive"}
    assert all(value is step["team"][key] for key, value in eyes.seen.items(True, True))
    wiring.q_critic(eyes, inputs="structured", central=True)(step)
    assert eyes.seen["shared", "observation"].shape == (2, 5) and eyes.action.shape == (2, 3, 2)


@pytest.mark.parametrize(
    "key", [("team", "advantage"), ("next", "team", "state_value"), "advantage"]
)
def test_validate_refuses_what_would_broadcast_across_agents(key):
    data = Ones(team()).rollout(4).reshape(-1)
    team().validate(data.set(key, torch.zeros(8, 3, 1)))
    with pytest.raises(ms.SpecError, match=r"unsqueeze\(-1\)"):
        team().validate(data.set(key, torch.zeros(8, 3)))


def test_validate_excuses_a_missing_flag_only_where_nothing_is_truncated():
    data, endless = Ones(team()).rollout(4), team().resize(horizon=None)
    data = data.exclude("truncated", ("next", "truncated"))
    endless.validate(data[:, :3])
    for layout, steps in ((team(), 3), (endless, 4)):
        with pytest.raises(ms.SpecError, match="truncated"):
            layout.validate(data[:, :steps])
