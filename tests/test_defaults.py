"""Under default settings, each of these gives the right result, or is refused with its reason."""

import copy
import random
import threading
import time
import zipfile

import gymnasium
import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import (
    ExplorationType,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    VecNormV2,
    set_exploration_type,
)
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

import marlspec as ms
from marlspec.cli import main
from marlspec.examples import PredatorPrey, mappo
from marlspec.interop.gymnasium import from_gymnasium
from marlspec.sequences import Memory
from marlspec.training import Wiring, evaluate

pytestmark = pytest.mark.filterwarnings("ignore")


OBS, ACTION, REWARD = ("a", "observation"), ("a", "action"), ("a", "reward")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)


def refused(reason):
    return pytest.raises(ms.SpecError, match=reason)


def exit_status(*words):
    return main([str(word) for word in words])


def layout(envs=4, horizon=20, **features):
    features = {"observe": ms.Real(1), "act": ms.Real(1, -1, 1)} | features
    return ms.Layout(envs, horizon).group("a", 3, **features)


class Walk(ms.FunctionalEnv):
    layout = layout()

    def initial(self):
        return {"x": torch.randn(*self.shape_of("a"), 1)}

    def transition(self, state, action):
        x = state["x"] + action["a"]
        return ms.Step({"x": x}, reward=-x.abs())

    def observe(self, state):
        return state["x"]


class Line(ms.FunctionalEnv):
    layout = layout(horizon=5, observe=ms.Integer(1), act=ms.Choice(5))

    def initial(self):
        return {"x": torch.randint(5, (*self.shape_of("a"), 1))}

    def transition(self, state, action):
        x = state["x"] + action["a"].unsqueeze(-1) - 2
        return ms.Step({"x": x}, reward=-x.abs().float())

    def observe(self, state):
        return state["x"]


def still(td):
    return td.set(ACTION, torch.zeros_like(td[OBS][..., :1]))


def seeded_env(env, seed=0):
    env.set_seed(seed)
    return env


def recurrent_policy(of=Walk.layout):
    memory, head = Memory(of, "a", 4, cell="gru"), nn.Sequential(nn.Linear(4, 1), nn.Tanh())
    return memory, TensorDictSequential(memory, TensorDictModule(head, [("a", "memory")], [ACTION]))


@torch.no_grad()
@pytest.mark.parametrize(
    "play",
    [
        lambda env, policy: env.rollout(3, policy),
        lambda env, policy: next(TransformedEnv(env, StepCounter()).collect(policy, 3)),
    ],
)
def test_a_memory_that_the_env_drops_is_refused(play):
    with refused("memory.attach"):
        play(Walk(track="is_init"), recurrent_policy()[1])


class Race(ms.FunctionalEnv):
    """Env i ends after 1 + 3i steps, and pays 1 in all, at its last step."""

    layout = layout()

    def initial(self):
        return {"left": (1 + 3 * torch.arange(self.batch_size[0])).view(-1, 1, 1).repeat(1, 3, 1)}

    def transition(self, state, action):
        left = state["left"] - 1
        return ms.Step({"left": left}, reward=(left == 0).float(), terminated=left[:, 0] <= 0)

    def observe(self, state):
        return state["left"].float()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda env: env,
        lambda env: ms.validated(TransformedEnv(env, StepCounter())),
        lambda env: recurrent_policy()[0].attach(env),
    ],
)
def test_a_rollout_until_all_are_done_pays_the_last_reward_once(wrap):
    data = wrap(Race()).rollout(20, break_when_any_done=False, break_when_all_done=True)
    assert data["next"][REWARD].sum(1)[:, 0, 0].tolist() == [1, 1, 1, 1]
    assert data["collector", "mask"].sum(1).tolist() == [1, 4, 7, 10]


def test_torchrls_own_loop_for_that_is_refused():
    with refused("ms.validated"):
        TransformedEnv(Race(), StepCounter()).rollout(20, break_when_all_done=True)


def test_record_keeps_a_file_that_is_no_recording(tmp_path):
    (source := tmp_path / "my_env.py").write_text("print('a day of work')\n")
    with refused("does not open as a recording"):
        ms.record(Line, source)
    assert source.read_bytes()[:20] == b"print('a day of work"


def test_show_save_keeps_a_file_that_is_no_layout(tmp_path):
    (config := tmp_path / "config.yaml").write_text("lr: 0.001\nepochs: 10\n")
    exit_status("show", "marlspec.examples:Swarm", "--save", config)
    assert config.read_text().startswith("lr: 0.001")


def paying(amount, dtype, horizon=5):
    class Paying(Walk):
        layout = layout(2, horizon, act=ms.Choice(2), reward=ms.Real(1, dtype=dtype))

        def transition(self, state, action):
            return ms.Step(state, reward=(amount * action["a"].unsqueeze(-1)).to(dtype))

    return Paying


class Counter(ms.Env):
    """As in docs/envs.md."""

    layout = layout(observe=ms.Integer(1), act=ms.Choice(2))

    def __init__(self, **options):
        super().__init__(**options)
        self.total = torch.zeros(*self.shape_of("a"), 1, dtype=torch.int64)

    def _reset(self, tensordict, **kwargs):
        self.total[self.reset_mask(tensordict)] = 0
        return self.pack(self.total)

    def _step(self, tensordict):
        self.total += tensordict[ACTION].unsqueeze(-1)
        return self.pack(self.total, reward=self.total.float())


def push(td):
    return td.set(ACTION, torch.ones(td["a"].shape, dtype=torch.int64))


class Clock(gymnasium.Env):
    """Two agents see a random number plus the time. Agent 0 may be truncated early."""

    observation_space = gymnasium.spaces.Tuple([gymnasium.spaces.Box(0, 1e7, (1,))] * 2)
    action_space = gymnasium.spaces.Tuple([gymnasium.spaces.Discrete(2)] * 2)

    def __init__(self, cut=99):
        self.cut = cut

    def seen(self):
        return (np.float32([self.x + self.t]),) * 2

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.x = 0, int(self.np_random.integers(10**6))
        return self.seen(), {}

    def step(self, action):
        self.t += 1
        return self.seen(), [1.0, 1.0], [self.t >= 5] * 2, [self.t >= self.cut, False], {}


def test_an_env_that_loads_a_state_dict_goes_on_as_the_saved_one():
    saved, resumed = Counter(), Counter()
    step = push(saved.step_mdp(saved.rollout(10, push)[:, -1]))
    resumed.load_state_dict(saved.state_dict())
    assert resumed.step(step)["next"][REWARD].unique().tolist() == [11]


def test_a_resumed_run_keeps_a_plain_attribute_that_a_curriculum_changed(tmp_path):
    class Scaled(Walk):
        def __init__(self, **options):
            super().__init__(**options)
            self.scale = 1.0

        def transition(self, state, action):
            step = super().transition(state, action)
            return step._replace(reward=self.scale * step.reward)

    def curve(file, iterations):
        env = Scaled(envs=2, horizon=4)

        def harder(done, policy):
            env.scale *= 10

        options = {"frames_per_batch": 8, "checkpoint": tmp_path / file, "callback": harder}
        return mappo.train(env, iterations, **options)[1]

    curve("stopped.pt", 1)
    assert curve("stopped.pt", 2) == curve("whole.pt", 2)


NINES = torch.full((4, 3, 1), 9.0)


def test_a_state_assigned_to_a_transformed_env_is_played_from():
    env = TransformedEnv(Walk(), StepCounter())
    start = env.reset()
    env.assign_state({"x": NINES})
    torch.testing.assert_close(env.step(still(start))["next"][OBS], NINES)


@pytest.mark.parametrize("cell", ["gru", "lstm"])
def test_a_birth_by_assignment_clears_the_memory(cell):
    class Mortal(ms.FunctionalEnv):
        layout = layout(2, mortal=True)

        def initial(self):
            return {"life": torch.tensor([4.0, 99, 99]).view(3, 1).repeat(*self.batch_size, 1, 1)}

        def transition(self, state, action):
            return ms.Step({"life": state["life"] - 1}, reward=0 * state["life"])

        def observe(self, state):
            return {"a": {"observation": state["life"], "alive": state["life"] > 0}}

    memory = Memory(Mortal.layout, "a", 4, cell=cell)
    env = memory.attach(Mortal())
    batches = env.collect(lambda td: still(memory(td)), 4)
    assert not next(batches)["next", "a", "alive"][0, -1, 0]
    env.assign_state({"life": torch.full((2, 3, 1), 50.0)})
    assert next(batches)["a", "memory_hidden"][0, 0, 0].abs().max() == 0


class OneWalk(ms.VmapEnv):
    layout = layout(32, 3)
    initial, observe, transition = Walk.initial, Walk.observe, Walk.transition


def test_envs_under_vmap_do_not_share_a_numpy_draw():
    class Drawn(OneWalk):
        def initial(self):
            return {"x": torch.tensor(np.random.rand(3, 1), dtype=torch.float32)}

    with refused("initial uses a number"):
        Drawn().reset()


def test_envs_under_vmap_do_not_share_a_numpy_draw_in_restart():
    class Restarting(OneWalk):
        def restart(self, state):
            return {"x": torch.full((3, 1), np.random.rand())}

    with refused("restart uses a number"):
        Restarting().reset()


class Waiting(Walk):
    def transition(self, state, action):
        time.sleep(0.002)  # as any call that lets go of the GIL
        return ms.Step({"x": torch.randn_like(state["x"])}, reward=state["x"])


def test_seeded_envs_repeat_when_two_threads_step_them():
    def play(seed, into):
        into[seed] = seeded_env(Waiting(preflight=False), seed).rollout(20)[OBS]

    alone, together = {}, {}
    play(0, alone), play(1, alone)
    threads = [threading.Thread(target=play, args=(seed, together)) for seed in (0, 1)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    for seed in together:
        torch.testing.assert_close(together[seed], alone[seed])


def test_unseeded_copies_of_a_used_env_differ():
    env = Walk()
    env.rollout(1)  # or check_env_specs
    first, second = SerialEnv(2, lambda: copy.deepcopy(env)).reset()[OBS]
    assert not first.equal(second)


def test_neighbouring_seeds_give_other_imported_envs():
    env = from_gymnasium(Clock, envs=8)
    starts = [
        set(seeded_env(env, x).reset()["agent", "observation"][:, 0, 0].tolist()) for x in (0, 1)
    ]
    assert len(starts[0] & starts[1]) == 0


class Spending(Walk):
    layout = layout(act=ms.Real(1, low=0))

    def transition(self, state, action):
        return ms.Step(state, reward=-action["a"])


def test_random_actions_with_one_open_side_are_moderate():
    with refused("RandomPolicy"):
        next(iter(Collector(Spending(), None, frames_per_batch=8)))
    assert Spending().rollout(3)[ACTION].max() <= 1


def after_waiting(env, act=still):
    """What env 1 shows after env 0 alone has taken three steps."""
    td = env.reset()
    for _ in range(3):
        stepped = env.step(act(td).set("_step", torch.arange(4) == 0))
        td = env.step_mdp(stepped)
    return stepped["next"][1]


def test_an_env_that_waits_keeps_its_own_state():
    env = Counter()
    after_waiting(env, push)
    assert env.total[:, 0, 0].tolist() == [3, 0, 0, 0]


def test_a_wait_that_cannot_be_undone_is_refused_unless_the_step_reads_the_mask():
    class Timed(Counter):
        day = 0

        def _step(self, tensordict):
            self.day += 1
            return super()._step(tensordict)

    class Heeding(Timed):
        def _step(self, tensordict):
            tensordict[ACTION] = tensordict[ACTION] * tensordict.get("_step", torch.tensor(1)).view(
                -1, 1
            )
            return super()._step(tensordict)

    with refused("self.day"):
        after_waiting(Timed(), push)
    after_waiting(env := Heeding(), push)
    assert env.total[:, 0, 0].tolist() == [3, 0, 0, 0]


def prey_batch():
    env = seeded_env(PredatorPrey())
    wiring, others = Wiring(env.layout, "prey"), ms.RandomPolicy(env)
    actor = wiring.actor(nn.Linear(wiring.input_width, wiring.output_width))
    critic = wiring.critic(nn.Linear(wiring.input_width, 1))
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        batch = env.rollout(60, lambda td: actor(others(td)), break_when_any_done=False)
    return wiring, actor, critic, wiring.prepare(batch)


def estimated(wiring, critic, batch, **options):
    with torch.no_grad():
        gae = GAE(gamma=0.95, lmbda=0.9, value_network=critic, **options)
        return wiring.configure(gae)(batch.clone())


def test_a_configured_loss_with_the_default_reduction_leaves_out_the_dead():
    wiring, actor, critic, batch = prey_batch()
    batch = estimated(wiring, critic, batch)
    each = wiring.configure(ClipPPOLoss(actor, critic, reduction="none"))(batch)["loss_critic"]
    got = wiring.configure(ClipPPOLoss(actor, critic))(batch)["loss_critic"]
    torch.testing.assert_close(got, wiring.mean(each, batch))


def test_advantages_are_normalised_over_the_living():
    wiring, actor, critic, batch = prey_batch()
    batch = estimated(wiring, critic, batch)

    def objective(batch, **options):
        loss = wiring.configure(ClipPPOLoss(actor, critic, reduction="none", **options))
        return wiring.mean(loss(batch)["loss_objective"], batch)

    right = objective(wiring.normalize_advantage(batch.clone()))
    got = objective(batch, normalize_advantage=True)
    torch.testing.assert_close(got, right, atol=1e-3, rtol=0)


def test_an_imported_agent_that_is_truncated_early_still_bootstraps():
    env = from_gymnasium(lambda: Clock(cut=2))
    with refused("flags=True"):
        env.rollout(4)
    env = from_gymnasium(lambda: Clock(cut=2), flags=True)
    batch = (wiring := Wiring(env.layout, "agent")).prepare(next(env.collect(steps=7)))
    assert batch["next", "agent", "done"][0, :, 0, 0].tolist() == [0, 1, 1, 1, 1, 0, 1]
    assert batch["next", "agent", "terminated"][0, :, 0, 0].tolist() == [0, 0, 1, 1, 1, 0, 0]
    assert wiring.mean(batch["next", "agent", "reward"], batch) == 1  # only its own steps count


def test_evaluate_leaves_a_normaliser_as_it_was():
    env = seeded_env(TransformedEnv(Walk(), VecNormV2([OBS], reduce_batch_dims=True)))
    env.rollout(20)

    def score():
        policy = lambda td: td.set(ACTION, (-td[OBS]).clamp(-1, 1))  # noqa: E731
        return evaluate(env, policy, episodes=32, seed=0).returns["a"].mean().item()

    assert score() == pytest.approx(score(), rel=1e-4)


def test_a_tracked_return_in_half_precision_is_the_sum_of_its_rewards():
    data = paying(1, torch.bfloat16, horizon=300)(track=True).rollout(300, push)
    assert data["next", "a", "episode_reward"][0, -1, 0].item() == 300


def test_the_sampler_never_joins_two_envs():
    batch = Walk(horizon=100).rollout(10)
    with refused("flatten"):
        sampler = ms.SequencePlan(length=8, minibatch_frames=256).sampler()
        buffer = TensorDictReplayBuffer(
            storage=LazyTensorStorage(40), sampler=sampler, batch_size=256
        )
        buffer.extend(batch.reshape(-1))
        buffer.sample()


def test_a_policy_that_scales_its_input_in_place_leaves_the_last_step_whole():
    def policy(td):
        td[OBS].div_(10)
        return still(td)

    env = Walk()
    with refused("in place"):
        next(env.collect(policy, 3))
    with refused("in place"):
        env.rollout(3, policy)
    with refused("in place"):
        next(iter(Collector(env, policy, frames_per_batch=12, trust_policy=True)))


def test_replay_uses_the_table_of_the_env_that_took_the_step():
    class Priced(Walk):
        def __init__(self, **options):
            super().__init__(**options)
            self.register_buffer("price", 1.0 + torch.arange(self.batch_size[0]).view(-1, 1, 1))

        def transition(self, state, action):
            step = super().transition(state, action)
            return step._replace(reward=self.price * step.reward)

    env = Priced(track="game_state")
    frame = env.rollout(3)[3, 2]
    with refused("index="):
        env.replay(frame["game_state"], frame)
    assert env.replay(frame["game_state"], frame, index=3).reward.equal(frame["next"][REWARD])


def test_replay_leaves_the_buffers_alone():
    class Counting(Walk):
        def __init__(self, **options):
            super().__init__(**options)
            self.register_buffer("day", torch.zeros(()))

        def transition(self, state, action):
            self.day += 1
            return super().transition(state, action)

    env = Counting(track="game_state")
    frame = env.rollout(3)[0, 0]
    env.replay(frame["game_state"], frame)
    assert env.day.item() == 3


def test_a_foreign_zip_is_refused_with_its_cause(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "table.npz", "w") as archive:
        archive.writestr("header", "name,price")
    with pytest.raises(ms.SpecError):
        ms.compare(Line, path)


def test_an_error_quotes_the_layout_file_as_it_is_now(tmp_path):
    def message(kind):
        text = f"format: 1\nenvs: 2\nshared:\n  observe: {{type: {kind}, shape: 1}}\n"
        (path := tmp_path / "layout.yaml").write_text(text)
        with pytest.raises(ms.SpecError) as caught:
            ms.Layout.load(path)
        return str(caught.value)

    assert "{type: float," in message("float")
    assert "{type: double," in message("double")  # it still quotes the first version
