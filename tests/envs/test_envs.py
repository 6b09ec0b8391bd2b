"""What the two base classes promise, and the wording of their refusals."""

import copy
import io
import math
import pickle
import threading

import pytest
import torch
from strategies import assert_same
from tensordict import TensorDict
from torchrl.envs import ActionDiscretizer, TransformedEnv

import marlspec as ms
from marlspec.examples import FuelMarket, PredatorPrey, Swarm, TicTacToe

ACTION, OBSERVATION = ("agents", "action"), ("agents", "observation")
LAYOUT = ms.Layout(envs=2, horizon=4).group(
    "agents", 5, observe=ms.Real("asset=13", 0, 9), act=ms.Choice(3)
)


class Scripted(ms.Env):
    """Returns whatever `change` makes of a correct step."""

    layout = LAYOUT

    def __init__(self, change=None, **options):
        super().__init__(**options)
        self.change = change or (lambda out: None)
        self.buffer = torch.zeros(*self.shape_of("agents"), 13)

    def _reset(self, tensordict, **kwargs):
        self.buffer[self.reset_mask(tensordict)] = 0
        return self.pack(self.buffer)

    def _step(self, tensordict):
        self.buffer += 1
        tensordict[ACTION].zero_()
        out = {OBSERVATION: self.buffer, ("agents", "reward"): self.buffer[..., :1]}
        self.change(out)
        return out


def problems_of(call, *args):
    with pytest.raises(ms.SpecError) as error:
        call(*args)
    return error.value.problems


def seeded_rollout(env, steps=12, seed=0):
    env.set_seed(seed)
    torch.manual_seed(0)
    return env.rollout(steps, break_when_any_done=False)


def test_the_message_for_a_missing_env_axis():
    class Market(FuelMarket):
        def observe(self, state):
            seen = super().observe(state)["traders"]
            return {"traders": {**seen, "prices": seen["prices"][0]}}

    with pytest.raises(ms.SpecError) as error:
        Market().reset()
    assert str(error.value) == (
        "traders.prices: the env axis is missing (returned by Market.observe, reset)\n"
        "  expected  float32[env=2, agent=5, asset=13]\n"
        "  got       float32[5, 13]\n"
        "  hint      if every env shares this value, use .expand(2, 5, 13)"
    )
    assert pickle.loads(pickle.dumps(error.value)).problems == error.value.problems


def holding(value, index):
    tensor = torch.ones(2, 5, 13)
    tensor[index] = value
    return tensor


REWARD = ("agents", "reward")
OUTPUTS = [
    (OBSERVATION, torch.ones(2, 13), "missing_agent_axis", ".unsqueeze(1).expand(2, 5, 13)"),
    (OBSERVATION, torch.ones(13), "missing_env_axis", "env and agent axes"),
    (REWARD, torch.ones(5, 2, 1), "swapped_axes", "the env and agent axes are swapped"),
    (REWARD, torch.ones(2, 5), "missing_trailing_one", ".unsqueeze(-1)"),
    (OBSERVATION, torch.ones(1, 2, 5, 13), "extra_axis", "extra leading axis"),
    (OBSERVATION, torch.ones(2, 5, 12), "wrong_shape", "axis asset has size 12, not 13"),
    (OBSERVATION, torch.ones(2, 5, 13).double(), "wrong_dtype", ".to(torch.float32)"),
    (OBSERVATION, torch.ones(2, 5, 13, device="meta"), "wrong_device", "on meta, not cpu"),
    (OBSERVATION, torch.ones(2, 5, 13).numpy(), "not_a_tensor", "torch.as_tensor"),
    (OBSERVATION, holding(9.5, (1, 3, 7)), "out_of_range", "9.0] at env 1, agent 3, asset 7"),
    (OBSERVATION, holding(math.nan, (0, 4)), "non_finite", "agent 4, asset 0, and in 12 more"),
    (REWARD, torch.full((2, 5, 1), -math.inf), "non_finite", "-inf"),
    (REWARD, None, "missing_key", "missing"),
    (("terminated",), torch.ones(2, 5, 1).bool(), "extra_axis", ".any(-2)"),
    (("agents", "done"), torch.ones(2, 5, 1).bool(), "unknown_key", "declare it with flags="),
]  # fmt: skip


@pytest.mark.parametrize("wrap", [lambda env: env, TransformedEnv])
@pytest.mark.parametrize(("key", "value", "code", "words"), OUTPUTS)
def test_a_bad_output_is_named_before_reset_returns(key, value, code, words, wrap):
    (problem,) = problems_of(wrap(Scripted(lambda out: out.update({key: value}))).reset)
    assert (problem.code, problem.key) == (code, key)
    assert words in str(problem)
    assert problem.context == "returned by Scripted._step, step 1"


def test_all_problems_come_at_once_and_a_misspelling_is_one():
    def change(out):
        out["agents", "rewrad"] = out.pop(REWARD)
        out[OBSERVATION] = -out[OBSERVATION]

    misspelt, negative = problems_of(Scripted(change).reset)
    assert misspelt.hint == "did you mean 'agents.reward'?"
    assert negative.code == "out_of_range"


def test_one_tensor_cannot_stand_for_two_features():
    class Market(FuelMarket):
        def observe(self, state):
            return {"traders": torch.ones(2, 5, 13)}

    (problem,) = problems_of(Market().reset)
    assert problem.hint == "give a dict of prices, date"


@pytest.mark.parametrize(("level", "count"), [("full", 2), ("shapes", 1), ("off", 0)])
def test_validation_levels(level, count):
    faults = {OBSERVATION: holding(math.nan, 0), REWARD: torch.ones(2, 5, 1).double()}
    env = Scripted(lambda out: out.update(faults), validate=level)
    if count:
        assert len(problems_of(env.reset)) == count
    else:
        assert env.rollout(2)["next"][OBSERVATION].isnan().any()


@pytest.mark.parametrize("step", ["step", "step_and_maybe_reset"])
@pytest.mark.parametrize(
    ("action", "code"),
    [
        (torch.zeros(4, 3, 5, dtype=torch.int64), "wrong_encoding"),
        (torch.zeros(4, 3), "wrong_dtype"),
        (torch.full((4, 3), 5), "out_of_range"),
        (torch.full((4, 3), 2), "illegal_action"),
        (None, "missing_key"),
    ],
)
def test_a_refused_action_leaves_the_env_as_it_was(action, code, step):
    env, key = PredatorPrey(envs=4), ("predators", "action")
    data = env.rand_action(env.reset(state={"predators": torch.zeros(4, 3, 2, dtype=torch.int64)}))
    untouched = copy.deepcopy(env)
    bad = data.exclude(key) if action is None else data.clone().set(key, action)
    (problem,) = problems_of(getattr(env, step), bad)
    assert (problem.code, problem.key) == (code, key)
    assert problem.context == "given to PredatorPrey, step 1"
    assert_same(env.step(data.clone()), untouched.step(data.clone()))


def test_an_index_is_refused_for_a_one_hot_action():
    env = Scripted(
        layout=ms.Layout(2).group("agents", 5, observe=ms.Real(13), act=ms.Choice(3, one_hot=True))
    )
    data = env.reset().set(ACTION, torch.zeros(2, 5, dtype=torch.int64))
    assert "indices where one-hot" in problems_of(env.step, data)[0].message


def test_outputs_and_actions_are_never_overwritten():
    data = Scripted().rollout(
        6, lambda td: td.set(ACTION, torch.ones(2, 5).long()), break_when_any_done=False
    )
    assert data["next"][OBSERVATION][0, :, 0, 0].tolist() == [1, 2, 3, 4, 1, 2]
    assert data["next", "truncated"][0, :, 0].tolist() == [0, 0, 0, 1, 0, 0]
    assert (data[ACTION] == 1).all()


@pytest.mark.parametrize(
    "share",
    [
        lambda buffer: buffer,
        lambda buffer: buffer[:],
        lambda buffer: buffer.detach(),
        lambda buffer: buffer.data,
        lambda buffer: torch.from_numpy(buffer.numpy()),
        lambda buffer: torch.from_dlpack(buffer),
        lambda buffer: buffer + 0,
    ],
)
def test_a_large_output_is_copied_however_it_is_shared(share):
    env = Scripted(lambda out: out.update({OBSERVATION: share(out[OBSERVATION])}), envs=100)
    assert env.rollout(4)["next"][OBSERVATION][0, :, 0, 0].tolist() == [1, 2, 3, 4]


def test_done_is_derived_or_checked():
    yes = torch.tensor([[True], [False]])
    env = Scripted(lambda out: out.update(done=yes))
    assert torch.equal(env.rollout(1)["next", "terminated"][:, 0], yes)
    env = Scripted(lambda out: out.update(done=yes, terminated=~yes))
    assert problems_of(env.reset)[0].code == "done_mismatch"


def test_a_mask_may_be_empty_only_when_the_episode_is_over():
    class NoPass(TicTacToe):
        def _step(self, tensordict):
            out = super()._step(tensordict)
            out["players", "action_mask"] &= ~self.when(out)[..., None]
            return out

    NoPass.when = lambda self, out: out["terminated"]
    assert NoPass().rollout(20, break_when_all_done=True)["next", "done"][:, -1].all()
    NoPass.when = lambda self, out: ~out["terminated"]
    assert problems_of(NoPass().reset)[0].code == "empty_mask"


def test_a_seed_repeats_whatever_else_draws():
    def observations(noise):
        env = Swarm(envs=3, horizon=2)
        env.set_seed(5)

        def policy(td):
            torch.rand(noise)
            return td.set(ACTION, torch.zeros(3, 5, 2))

        return env.rollout(6, policy, break_when_any_done=False)[OBSERVATION]

    first = observations(0)
    assert torch.equal(first, observations(100))
    assert not torch.equal(first[:, 0], first[:, 2])


def test_unseeded_envs_differ_and_leave_the_global_stream():
    torch.manual_seed(0)
    before = torch.get_rng_state()
    first = Swarm(envs=5)
    second = copy.deepcopy(first)
    assert not torch.equal(first.reset()[OBSERVATION], second.reset()[OBSERVATION])
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("copyable", [True, False])
def test_preflight_keeps_the_seeded_trajectory(copyable):
    class Simulated(Scripted):
        def _set_seed(self, seed):
            self.rng = torch.Generator().manual_seed(seed)
            self.handle = None if copyable else threading.Lock()

        def _reset(self, tensordict, **kwargs):
            self.buffer = torch.rand(2, 5, 13, generator=self.rng) + torch.rand(13)
            return self.pack(self.buffer)

    assert_same(seeded_rollout(Simulated()), seeded_rollout(Simulated(preflight=False)))


class Swapping(Swarm):
    def observe(self, state):
        return {"agents": super().observe(state)["agents"].transpose(0, 1)}


def test_another_env_count_exposes_what_equal_sizes_hide():
    class Centring(Swarm):
        def observe(self, state):
            return super().observe({**state, "pos": (state["pos"] - state["pos"].mean(1)) / 2})

    (problem,) = problems_of(Swapping(envs=5).reset)
    assert problem.code == "swapped_axes"
    assert "envs=5 hides it" in problem.context
    assert problems_of(Centring(envs=5).reset)[0].code == "size_dependent"
    assert Swapping(envs=5, preflight=False).reset().batch_size == (5,)


def test_another_count_is_tried_when_envs_was_positional():
    class Positional(Swapping):
        def __init__(self, envs):
            super().__init__(envs=envs)

    assert problems_of(Positional(5).reset)[0].code == "swapped_axes"


def test_preflight_says_when_it_cannot_try_another_count():
    class Fixed(Swapping):
        def __init__(self, count):
            super().__init__(envs=count)

    with pytest.warns(UserWarning, match="takes no envs= keyword"):
        Fixed(5).reset()


@pytest.mark.parametrize("envs", [3, 3000])
def test_a_partial_reset_leaves_the_others_bit_for_bit(envs):
    env = Swarm(envs=envs)
    data = env.step_mdp(env.rand_step(env.reset()))
    before, seen, chosen = env.state, data[OBSERVATION], torch.arange(envs) == 1
    for request in (data.clone(), TensorDict(batch_size=envs)):
        after = env.reset(request.set("_reset", chosen[:, None]))
        assert torch.equal(after[OBSERVATION][~chosen], seen[~chosen])
        assert torch.equal(env.state["vel"][~chosen], before["vel"][~chosen])
        assert not env.state["vel"][chosen].any()
        assert not after[OBSERVATION][chosen, :, 2:].any()


def test_state_is_saved_and_restored():
    env = PredatorPrey(envs=4, horizon=3, track=True)
    data = env.step_mdp(env.rand_step(env.reset()))
    file = io.BytesIO()
    torch.save(env.state_dict(), file)
    other = PredatorPrey(envs=4, horizon=3, track=True)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))

    def go_on(env):
        torch.manual_seed(0)
        return env.rollout(8, tensordict=data.clone(), auto_reset=False, break_when_any_done=False)

    assert_same(go_on(env), go_on(other))
    with pytest.raises(ms.SpecError, match="same layout"):
        PredatorPrey(envs=6, track=True).load_state_dict(env.state_dict())


def test_to_moves_the_state():
    class Switch(ms.FunctionalEnv):
        layout = ms.Layout(2).group("g", 3, observe=ms.Flag(1), act=ms.Flag(1), reward=None)

        def initial(self):
            return {"on": torch.ones(*self.shape_of("g"), 1, dtype=torch.bool, device=self.device)}

        def transition(self, state, action):
            return ms.Step({"on": state["on"] ^ action["g"]})

        def observe(self, state):
            return state["on"]

    env = Switch()
    data = env.rollout(2)[:, 0].exclude("next")
    moved = env.to("meta").step(data.to("meta"))
    assert env.state["on"].is_meta and moved["next", "done"].is_meta


def test_a_curriculum_outlives_episodes_until_reseeded():
    class Levels(Swarm):
        def initial(self):
            return {**super().initial(), "level": torch.zeros(self.batch_size)}

        def restart(self, state):
            return {**self.initial(), "level": state["level"] + 1}

        def transition(self, state, action):
            step = super().transition(state, action)
            first = torch.arange(3)[:, None] == 0
            return step._replace(state=state | step.state, terminated=first)

    env = Levels(envs=3, horizon=2)
    seeded_rollout(env, steps=5)
    assert env.state["level"].tolist() == [4, 2, 2]
    seeded_rollout(env, steps=1)
    assert env.state["level"].tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (lambda state: {"pos": state["pos"]}, "missing_key"),
        (lambda state: {**state, "vel": state["vel"][0]}, "missing_env_axis"),
        (lambda state: {**state, "vel": 0.0}, "not_a_tensor"),
    ],
)
def test_the_state_keeps_its_form(change, code):
    class Forgetful(Swarm):
        def transition(self, state, action):
            return ms.Step(change(state), torch.zeros(32, 5, 1))

    (problem,) = problems_of(Forgetful().reset)
    assert (problem.code, problem.key) == (code, ("vel",))
    assert problem.context == "the state returned by Forgetful.transition, step 1"


def test_info_is_zero_at_reset_and_required_at_a_step():
    class Informed(Swarm):
        layout = Swarm.layout.shared(info={"day": ms.Integer(1, low=1)})
        day = torch.full((32, 1), 7)

        def transition(self, state, action):
            return super().transition(state, action)._replace(info={"day": self.day})

    data = Informed().rollout(1)
    assert (data["info", "day"].max(), data["next", "info", "day"].min()) == (1, 7)
    Informed.day = None
    assert problems_of(Informed().reset)[0].key == ("info", "day")


def test_transforms_may_change_unmasked_actions():
    transform = ActionDiscretizer(3, action_key=ACTION, out_action_key=("agents", "bin"))
    assert TransformedEnv(Swarm(), transform).rollout(2)["agents", "bin"].dtype is torch.int64


def test_non_tensor_entries_pass_through_a_partial_reset():
    env = PredatorPrey(envs=16)
    env.set_seed(0)
    data = env.reset().set_non_tensor("note", "kept")
    for _ in range(20):
        _, data = env.step_and_maybe_reset(env.rand_action(data))
    assert data.get_non_tensor("note") == "kept"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Swarm(agent=3), "did you mean 'agents'"),
        (lambda: Swarm(4), "needs a Layout"),
        (lambda: Swarm(validate="shape"), "did you mean 'shapes'"),
        (lambda: Swarm(track="is_int"), "did you mean 'is_init'"),
        (lambda: Swarm().rand_step(), "call reset"),
        (lambda: Swarm().step(Swarm().rollout(2)), r"is \[32, 2\], and the env's is \[32\]"),
        (lambda: Swarm().reset(TensorDict(batch_size=3)), r"is \[3\], and the env's is \[32\]"),
        (lambda: Swarm().reset(state={"poss": torch.zeros(32, 5, 2)}), "did you mean 'pos'"),
        (lambda: FuelMarket(torch.ones(5)), r"\[day, asset\]"),
    ],
)
def test_a_wrong_call_says_what_to_do(call, message):
    with pytest.raises(ms.SpecError, match=message):
        call()
