"""TorchRL's losses against targets worked out by hand, across a death, a birth and a cut."""

import pytest
import torch
from torch import nn
from torchrl import objectives
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import QMixer, VDNMixer
from torchrl.objectives.value import GAE
from training_envs import PUSH, Ones, Shifts, team

import marlspec as ms
from marlspec.sequences import Memory
from marlspec.training import Wiring

pytestmark = pytest.mark.filterwarnings("ignore:No target network", "ignore:.*reduction='none'")
both = pytest.mark.parametrize("recurrent", [False, True], ids=["plain", "memory"])

CHOICE, GAMMA = ms.Choice(3), 0.5
EACH = {"reduction": "none", "loss_function": "l2"}
# Nine steps: an episode of six and the start of the next, as [time, agent].
T = torch.tensor([0, 1, 2, 3, 4, 5, 0, 1, 2.0])[:, None]
ALIVE = torch.tensor([[1] * 9, [1, 1, 0, 0, 1, 1, 1, 1, 0]]).T.bool()
# Agent 1's last action before it is away also gets the rewards of steps 2 and 3, discounted.
LATER = torch.zeros(9, 2).index_put((torch.tensor([1, 7]), torch.tensor(1)), torch.tensor(2.5))
LATER[7, 1] = 3 / 2 + (3 + 4 / 2 + 4) / 2 / 4  # the batch ends, so the mean stands for the rest
GOES_ON = torch.tensor([[1] * 9, [1, 0, 0, 0, 1, 1, 1, 0, 0]]).T


class Worth(nn.Module):
    """Ten times the step's number, plus `pull` times the action. An ensemble cannot redraw it."""

    def __init__(self, pull=0.0, options=None):
        super().__init__()
        self.pull, self.options, self.unused = pull, options, nn.Parameter(torch.zeros(1))

    def forward(self, x):
        value = 10 * x[..., :1] + self.pull * x[..., 2:].sum(-1, keepdim=True) + 0 * self.unused
        return value + torch.arange(self.options) if self.options else value


class Setup:
    def __init__(self, act, recurrent):
        self.env = Shifts(act)
        self.wiring = Wiring(self.env.layout, "team")
        self.keys, self.torso = self.wiring.keys, []
        if recurrent:
            self.torso = [Memory(self.env.layout, "team", 2, cell="gru")]
            self.env = self.torso[0].attach(self.env)

    def network(self, outputs=None):
        return *self.torso, nn.Linear(2, outputs or self.wiring.output_width)

    def collect(self, policy):
        with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
            return self.wiring.prepare(self.env.rollout(9, policy, break_when_any_done=False))

    def fit(self, loss):
        self.wiring.configure(loss).make_value_estimator(gamma=GAMMA)
        return loss


def stepped(network, frames, key):
    """What acting gives: one step from each frame's stored memory."""
    with torch.no_grad():
        return network(frames.clone())[key]


def target(next_value):
    return T + 1 + LATER + GAMMA * GOES_ON * next_value


def assert_living_equal(got, expected):
    got, expected = torch.broadcast_tensors(got.detach(), expected)
    torch.testing.assert_close(got[..., ALIVE], expected[..., ALIVE], atol=1e-3, rtol=1e-4)


@both
@pytest.mark.parametrize("kind", ["ClipPPOLoss", "A2CLoss"])
def test_policy_gradients(kind, recurrent):
    setup = Setup(PUSH, recurrent)
    wiring, keys = setup.wiring, setup.keys
    actor, critic = wiring.actor(*setup.network()), wiring.critic(*setup.network(1))
    batch = setup.collect(lambda td: critic(actor(td)))
    value, ahead = (stepped(critic, x, keys.value)[..., 0] for x in (batch, batch["next"]))
    with torch.no_grad():
        wiring.configure(GAE(gamma=GAMMA, lmbda=0, value_network=critic))(batch)
    loss = getattr(objectives, kind)(actor, critic, reduction="none", loss_critic_type="l2")
    losses, advantage = wiring.configure(loss)(batch), target(ahead) - value
    assert_living_equal(losses["loss_critic"], advantage**2)
    weight = batch[keys.log_prob] if kind == "A2CLoss" else 1
    assert_living_equal(losses["loss_objective"], -weight * advantage)


@both
@pytest.mark.parametrize("double", [False, True])
def test_dqn(double, recurrent):
    setup = Setup(CHOICE, recurrent)
    network, chosen = setup.wiring.q_network(*setup.network()), setup.keys.chosen_action_value
    batch = setup.collect(network)
    expected = batch[chosen][..., 0] - target(stepped(network, batch["next"], chosen)[..., 0])
    loss = objectives.DQNLoss(network, action_space="categorical", double_dqn=double, **EACH)
    assert_living_equal(setup.fit(loss)(batch)["loss"], expected**2)


@pytest.mark.parametrize("order", ["flattened", "shuffled"])
def test_frames_out_of_sequence_go_on_from_their_stored_memory(order):
    setup = Setup(CHOICE, True)
    network = setup.wiring.q_network(*setup.network())
    loss = setup.fit(objectives.DQNLoss(network, action_space="categorical", **EACH))
    batch = setup.collect(network)
    chosen = torch.randperm(18) if order == "shuffled" else torch.arange(18)
    expected = loss(batch.copy())["loss"].flatten(0, 1)[chosen]
    torch.testing.assert_close(loss(batch.reshape(-1)[chosen])["loss"], expected)


@both
def test_qmix_leaves_the_dead_out_of_values_and_rewards(recurrent):
    setup = Setup(CHOICE, recurrent)
    wiring, chosen = setup.wiring, setup.keys.chosen_action_value
    network = wiring.q_network(*setup.network())
    batch = setup.collect(network)
    now, ahead = (
        (stepped(network, x, chosen) * x["team", "alive"]).sum((-1, -2))
        for x in (batch, batch["next"])
    )
    mixer = wiring.mixer(VDNMixer(2, "cpu"))
    loss = setup.fit(objectives.QMixerLoss(network, mixer, action_space="categorical"))
    expected = (now - (T[:, 0] + 1) - GAMMA * ahead).square().mean()
    torch.testing.assert_close(wiring.total_loss(loss(batch), batch), expected)
    padded = ms.SequencePlan(4, 4).split(batch)
    with pytest.raises(ms.SpecError, match="sampler"):
        wiring.total_loss(loss(padded), padded)


@both
@pytest.mark.parametrize("kind", ["DDPG", "TD3"])
def test_deterministic_actor_critics(kind, recurrent):
    setup = Setup(PUSH, recurrent)
    actor, critic = setup.wiring.actor(*setup.network()), setup.wiring.q_critic(Worth(pull=3))
    batch, action = setup.collect(actor), setup.keys.action
    ahead = 10 * (T + 1) + 3 * stepped(actor, batch["next"], action).sum(-1)
    expected = (10 * T + 3 * batch[action].sum(-1) - target(ahead)) ** 2
    if kind == "DDPG":
        got = setup.fit(objectives.DDPGLoss(actor, critic, **EACH))(batch)["loss_value"]
    else:
        loss = objectives.TD3Loss(actor, critic, bounds=(-1, 1), policy_noise=0, **EACH)
        got = setup.fit(loss)(batch)["loss_qvalue"] / 2
    assert_living_equal(got, expected)


@both
@pytest.mark.parametrize("act", [PUSH, {"push": PUSH, "say": ms.Real(1)}], ids=["one", "two"])
def test_sac(act, recurrent):
    setup = Setup(act, recurrent)
    wiring = setup.wiring
    actor = wiring.actor(*setup.network())
    loss = objectives.SACLoss(actor, wiring.q_critic(Worth()), alpha_init=1e-9, **EACH)
    batch = setup.collect(actor)
    losses = setup.fit(loss)(batch)
    assert_living_equal(losses["loss_qvalue"] / 2, (10 * T - target(10 * (T + 1))) ** 2)
    assert loss.target_entropy == -wiring.action_width
    assert wiring.total_loss(losses, batch).isfinite()


@both
def test_discrete_sac(recurrent):
    setup = Setup(CHOICE, recurrent)
    actor, values = setup.wiring.actor(*setup.network()), setup.wiring.q_network(Worth(options=3))
    batch = setup.collect(actor)
    chance = stepped(actor, batch["next"], ("team", "parameters")).softmax(-1)
    ahead = 10 * (T + 1) + (chance * (torch.arange(3) - chance.log())).sum(-1)
    loss = objectives.DiscreteSACLoss(
        actor, values, action_space="categorical", num_actions=3, **EACH
    )
    expected = (10 * T + batch["team", "action"] - target(ahead)) ** 2
    assert_living_equal(setup.fit(loss)(batch)["loss_qvalue"] / 2, expected)


def test_discrete_sac_has_finite_gradients_under_a_mask():
    env = Ones(team(ms.Choice(3, masked=True)))
    wiring = Wiring(env.layout, "team")
    actor, values = wiring.actor(nn.Linear(2, 3)), wiring.q_network(nn.Linear(2, 3))
    options = {"action_space": "categorical", "num_actions": 3, "alpha_init": 5.0}
    loss = wiring.configure(objectives.DiscreteSACLoss(actor, values, **options))
    batch = wiring.prepare(env.rollout(3))
    batch["team", "action"].zero_()
    for frames in (batch, batch["next"]):
        frames["team", "action_mask"][..., 2] = False
    wiring.total_loss(loss(batch), batch).backward()
    assert all(weight.grad.isfinite().all() for weight in loss.parameters())


def test_a_recurrent_q_critic_needs_vmap_off():
    setup = Setup(PUSH, False)
    wiring = setup.wiring
    memory = Memory(wiring.layout, "team", 2, in_key=("team", "critic_inputs"), input_size=4)
    actor, critic = wiring.actor(*setup.network()), wiring.q_critic(memory, nn.Linear(2, 1))
    with pytest.raises(ms.SpecError, match="deactivate_vmap=True"):
        wiring.configure(objectives.SACLoss(actor, critic))
    setup.env = memory.attach(setup.env)
    batch = setup.collect(lambda td: critic(actor(td)))
    loss = setup.fit(objectives.SACLoss(actor, critic, deactivate_vmap=True, **EACH))
    assert wiring.total_loss(loss(batch), batch).isfinite()


@pytest.mark.parametrize(
    "act",
    [
        ms.Choice(3, dtype=torch.int32, masked=True),
        ms.Choice(3, one_hot=True, dtype=torch.bool, masked=True),
        ms.Choice(3, one_hot=True, dtype=torch.float32),
        ms.Choice(3, 1),
    ],
    ids=repr,
)
def test_q_learning_takes_each_encoding_and_breaks_ties(act):
    env = Ones(team(act))
    wiring, space = Wiring(env.layout, "team"), "one_hot" if act.one_hot else "categorical"
    head = nn.Linear(2, 3)
    nn.init.zeros_(head.weight), nn.init.constant_(head.bias, 4)
    network = wiring.q_network(head)
    with torch.no_grad():
        batch = wiring.prepare(env.rollout(2, network))  # the env refuses any other form
    loss = wiring.configure(objectives.DQNLoss(network, action_space=space))
    loss.make_value_estimator(gamma=GAMMA)
    assert loss(batch.copy())["loss"] == (4 - 1 - 2) ** 2
    if act.axes:  # TorchRL 0.11's QMixerLoss cannot index by a slot axis
        return
    mixer = wiring.mixer(QMixer((wiring.state_width,), 4, 3, "cpu"))
    loss = wiring.configure(objectives.QMixerLoss(network, mixer, action_space=space))
    assert loss(batch)["loss"].isfinite()


def test_losses_that_would_learn_wrongly_are_refused():
    wiring = Setup(CHOICE, False).wiring
    actor, values = wiring.actor(nn.Linear(2, 3)), wiring.q_network(nn.Linear(2, 3))
    with pytest.raises(ms.SpecError, match="continuous actions"):
        wiring.configure(objectives.DDPGLoss(actor, wiring.q_critic(Worth())))
    with pytest.raises(ms.SpecError, match='action_space="categorical"'):
        wiring.configure(objectives.DQNLoss(values, action_space="one_hot"))
    narrow = Setup(ms.Choice(3, dtype=torch.uint8), False).wiring
    with pytest.raises(ms.SpecError, match="drop dtype"):
        narrow.configure(objectives.DQNLoss(values, action_space="categorical"))


def test_td3_gets_a_central_critic_as_its_hint_says():
    env = Ones(team().shared(observe={"state": ms.Real(3)}))
    wiring = Wiring(env.layout, "team")
    actor, critic = wiring.actor(nn.Linear(2, 4)), wiring.q_critic(nn.Linear(7, 1), central=True)
    with pytest.raises(ms.SpecError, match=r"actor\.in_keys"):
        wiring.configure(objectives.TD3Loss(actor, critic, bounds=(-1, 1)))
    actor.in_keys = [*actor.in_keys, "state"]
    loss = wiring.configure(objectives.TD3Loss(actor, critic, bounds=(-1, 1)))
    assert loss(wiring.prepare(env.rollout(2)))["loss_qvalue"].isfinite()


def test_a_critic_whose_memory_was_not_collected_is_refused():
    setup = Setup(PUSH, True)
    critic = setup.wiring.critic(*setup.network(1))
    gae = setup.wiring.configure(GAE(gamma=GAMMA, lmbda=0, value_network=critic))
    with pytest.raises(ms.SpecError, match="run the critic"):
        gae(setup.collect(None))
