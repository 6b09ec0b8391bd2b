"""What the scripts are given beside an env, and what their checkpoints hold of one."""

import copy
import warnings
from functools import partial

import pytest
import torch
from games import ACTION, SEEN, Counter, Drift
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import envs as T

import marlspec as ms
from marlspec.examples import PredatorPrey, mappo, qmix
from marlspec.sequences import Memory
from marlspec.training import evaluate

ppo = partial(mappo.train, frames_per_batch=12, epochs=1, minibatches=1)
mix = partial(qmix.train, frames_per_batch=8, updates=1)


def weights(policy):
    return nn.utils.parameters_to_vector(policy.parameters())


def hunt():
    return PredatorPrey(envs=2, horizon=5)


class Levels(Drift):
    """Shows its level, and keeps it from one episode to the next."""

    def initial(self):
        return super().initial() | {"level": torch.zeros(*self.batch_size, 1, 1)}

    def restart(self, state):
        return self.initial() | {"level": state["level"]}

    def transition(self, state, action):
        step = super().transition(state, action)
        return ms.Step(state | step.state, state["level"].expand(-1, 3, 1))

    def observe(self, state):
        return state["x"] + state["level"]


def level(value):
    return {"level": torch.full((4, 1, 1), float(value))}


def stacked(env):
    frames = T.TransformedEnv(env, T.CatFrames(2, dim=-1, in_keys=[SEEN]))
    return T.TransformedEnv(frames, T.VecNormV2([SEEN], decay=0.9), auto_unwrap=False)


class OwnDraws(Drift):
    def _set_seed(self, seed):
        self.generator = torch.Generator().manual_seed(seed)

    def initial(self):
        return {"x": torch.randn(*self.shape_of("team"), 2, generator=self.generator)}


WRAPPED = {
    "own generator": lambda: (env := OwnDraws(), env.set_seed(0))[0],
    "nested": lambda: stacked(Drift()),
    "validated": lambda: ms.validated(stacked(ms.validated(Drift()))),
    "serial": lambda: T.SerialEnv(2, lambda: stacked(Drift(envs=None))),
    "own state": lambda: stacked(Counter()),
    "old norm": lambda: T.TransformedEnv(Drift(), T.VecNorm([SEEN])),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", WRAPPED)
def test_a_resumed_run_is_the_one_that_was_not_stopped(name, tmp_path):
    def train(iterations, file):
        return ppo(WRAPPED[name](), iterations, checkpoint=tmp_path / file, checkpoint_every=1)[0]

    whole = train(3, "whole.pt")
    train(1, "stopped.pt")
    assert weights(train(3, "stopped.pt")).equal(weights(whole))


def test_a_checkpoint_says_what_it_cannot_hold(tmp_path):
    with pytest.warns(UserWarning, match="cannot hold all of Counter"):
        ppo(Counter(), 1, checkpoint=tmp_path / "a.pt")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the checkpoint")
        ppo(Drift(), 1, checkpoint=tmp_path / "c.pt")


class Bonus(T.Transform):
    size = 0.0

    def _step(self, tensordict, after):
        return after.set(("team", "reward"), after["team", "reward"] + self.size)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make", [Drift, Counter])
def test_a_checkpoint_holds_what_a_curriculum_set_on_a_transform_or_an_env(tmp_path, make):
    def run(iterations):
        def harder(*_):
            bonus.size += 1
            base.level = getattr(base, "level", 0) + 1

        env = T.TransformedEnv(base := make(envs=4), bonus := Bonus())
        ppo(env, iterations, checkpoint=tmp_path / "run.pt", callback=harder)
        return bonus.size, base.level

    assert [run(1), run(2), run(3)] == [(1, 1), (2, 2), (3, 3)]


@pytest.mark.parametrize("wrap", [lambda env: env, ms.validated, stacked])
def test_an_env_with_a_memory_resumes_from_its_state_dict(wrap):
    size = wrap(Drift()).observation_spec[SEEN].shape[-1]
    memory = Memory(Drift.layout, "team", 4, cell="gru", in_key=SEEN, input_size=size)
    head = TensorDictModule(
        nn.Sequential(nn.Linear(4, 2), nn.Tanh()), [("team", "memory")], [ACTION]
    )
    policy = TensorDictSequential(memory, head)
    env, resumed = (memory.attach(wrap(Drift())) for _ in range(2))
    batches = env.collect(policy, 4)
    last, saved = next(batches)[..., -1], copy.deepcopy(env.state_dict())
    resumed.reset()
    resumed.load_state_dict(saved)
    assert next(resumed.collect(policy, 4, after=last))[SEEN].equal(next(batches)[SEEN])
    resumed.load_state_dict(env.transform.state_dict())
    with pytest.raises(ms.SpecError, match="only its transforms"):
        next(resumed.collect(policy, 4, after=last))
    next(resumed.collect(policy, 4))


@pytest.mark.parametrize("option", [{"lr": 1e-5}, {"gamma": 0.1}, {"seed": 5}])
@pytest.mark.parametrize("script", [ppo, mix])
def test_a_resumed_run_uses_a_new_option(script, option, tmp_path):
    def resumed(file, **changed):
        script(hunt(), iterations=1, checkpoint=tmp_path / file)
        return weights(script(hunt(), iterations=2, checkpoint=tmp_path / file, **changed)[0])

    assert not resumed("a.pt").equal(resumed("b.pt", **option))


def test_a_resumed_run_refuses_what_it_cannot_use(tmp_path):
    resume = partial(mix, hunt(), iterations=2, checkpoint=tmp_path / "run.pt")
    own, _ = resume(iterations=1)
    other, _ = mix(hunt(), iterations=1, seed=1)
    for name, value in {"reward_weights": {"reward": 2}, "group": "prey", "policy": other}.items():
        with pytest.raises(ms.SpecError, match=name):
            resume(**{name: value})
    assert len(resume(policy=own, frames_per_batch=2)[1]) == 2
    with pytest.warns(UserWarning, match="past iterations=1"):
        resume(iterations=1)


@pytest.mark.parametrize("script", [ppo, mix])
def test_a_run_starts_from_a_policy_and_leaves_it_as_it_is(script):
    first, _ = script(hunt(), iterations=1)
    before = weights(first).clone()
    second, _ = script(hunt(), iterations=1, seed=1, lr=1e-9, policy=first)
    torch.testing.assert_close(weights(second), before)
    assert weights(first).equal(before)
    with pytest.raises(ms.SpecError, match="do not fit"):
        script(PredatorPrey(envs=2, prey=4), iterations=1, policy=first)


@pytest.mark.parametrize("script", [ppo, mix])
def test_a_fixed_policy_plays_only_its_group_and_does_not_learn(script):
    def still(td):
        td["predators", "action"] = torch.full(td["predators"].shape, 99)  # not its group
        return td.set(("prey", "action"), torch.zeros(td["prey"].shape, dtype=torch.int64))

    policy, _ = script(hunt(), iterations=1, fixed={"prey": still})
    assert not hunt().rollout(3, policy)["prey", "action"].any()
    both, _ = ppo(hunt(), 1)
    before = weights(both).clone()
    script(hunt(), iterations=1, fixed={"prey": both})
    assert weights(both).equal(before)
    for bad in ({"pray": still}, {"prey": still, "predators": still}, {"prey": 3}):
        with pytest.raises(ms.SpecError, match="fixed"):
            script(hunt(), iterations=1, fixed=bad)


@pytest.mark.parametrize("wrap", [lambda env: env, ms.validated, stacked])
@pytest.mark.filterwarnings("ignore")
def test_an_assigned_state_is_trained_on_before_between_and_after_checkpoints(wrap, tmp_path):
    def train(iterations):
        env = Levels()
        env.reset(state=level(7))

        def raise_level(done, policy):
            evaluate(env, episodes=4, seed=0) if done == 3 else None
            (wrapped if wrap is not stacked else env).assign_state(level(done))

        return ppo(
            wrapped := wrap(env), iterations, callback=raise_level, checkpoint=tmp_path / "run.pt"
        )[1]

    train(2)
    assert train(5) == [7, 1, 2, 3, 4]


def test_a_callback_that_plays_another_librarys_env_is_followed_by_a_reset():
    env, seen = T.SerialEnv(2, lambda: Drift(envs=None)), []

    def networks(wiring):
        actor, critic = mappo.mlps(wiring)
        actor.register_forward_pre_hook(lambda _, given: seen.append(given[0][SEEN].clone()))
        return actor, critic

    ppo(env, 2, frames_per_batch=2, networks=networks, callback=lambda *_: env.rollout(2))
    assert (seen[-1] - seen[-2]).abs().max() > 0.1  # more than one step can move
