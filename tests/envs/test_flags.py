"""Each agent's own flags, and groups in other places, through everything that plays an env."""

import pickle

import pytest
import torch
from habits import HABITS, Candles, layout_of
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl import collectors
from torchrl.envs import SerialEnv, StepCounter, TransformedEnv, check_env_specs
from torchrl.modules import set_recurrent_mode

import marlspec as ms
from marlspec.examples import mappo, qmix
from marlspec.sequences import Memory
from marlspec.training import Wiring, evaluate

each_habit = pytest.mark.parametrize("layout", HABITS.values(), ids=HABITS)
# The last agent's wax before each of ten steps, in an even env and an odd one.
WAX = [[4, 3, 2, 1, 4, 3, 2, 1, 4, 3], [5, 4, 3, 2, 1, 5, 4, 3, 2, 1]]


def waiting(layout):
    keys = layout.keys("a")
    return TensorDictModule(lambda x: x.squeeze(-1).long() * 0, [keys.observation], [keys.action])


def assert_plays_candles(batch, layout):
    keys = layout.keys("a")
    wax, left = batch[keys.observation], batch["next", keys.observation]
    assert wax[..., 2, 0].tolist() == WAX
    assert batch[keys.done].bool().view_as(wax).equal(wax == 0)
    for key in (keys.done, keys.terminated):
        assert batch["next", key].bool().view_as(left).equal(left == 0)
    for key in keys.shared:
        assert batch[key].equal(wax.sum(-2))
    layout.validate(batch)


@each_habit
def test_a_death_restarts_nothing_in_any_loop(layout):
    env = Candles(layout)
    check_env_specs(env)
    assert_plays_candles(env.rollout(10, break_when_any_done=False), layout)
    assert_plays_candles(env.rollout(10, callback=lambda *_: 0, break_when_any_done=False), layout)
    assert_plays_candles(ms.validated(env).rollout(10, break_when_any_done=False), layout)
    stream = pickle.loads(pickle.dumps(env)).collect(steps=2)
    assert_plays_candles(torch.cat([next(stream) for _ in range(5)], -1), layout)
    if layout is not HABITS["integers"]:  # TorchRL's collector takes only boolean flags
        batches = collectors.Collector(env, ms.RandomPolicy(env), frames_per_batch=20)
        assert_plays_candles(next(iter(batches)), layout)
    assert env.rollout(10).shape == (2, 4)
    assert env.rollout(10, break_when_any_done=False, break_when_all_done=True).shape == (2, 5)


@each_habit
def test_compiled_steps_and_rollouts(layout):
    policy = waiting(layout)
    env = Candles(layout).compile(policy=policy, backend="aot_eager")
    batch = env.rollout(10, policy, break_when_any_done=False)
    assert_plays_candles(batch, layout)
    eager = Candles(layout).rollout(10, policy, break_when_any_done=False)
    assert set(batch.keys(True, True)) == set(eager.keys(True, True))
    assert_plays_candles(env.rollout(10, break_when_any_done=False), layout)


@pytest.mark.slow
def test_the_native_loop_with_the_agents_flags_alone():
    layout = HABITS["agents alone, with a state"]
    policy = waiting(layout)
    env = Candles(layout).compile(policy=policy)
    assert_plays_candles(env.rollout(10, policy, break_when_any_done=False), layout)


@each_habit
def test_the_horizon_truncates_the_living(layout):
    keys = layout.keys("a")
    last = Candles(layout, horizon=3).rollout(3)["next"][0, -1]
    assert last[keys.terminated].flatten().bool().tolist() == [True, True, False]
    assert last[keys.truncated].flatten().bool().tolist() == [False, False, True]
    assert last[keys.done].all()


@each_habit
def test_returns_and_training_flags(layout):
    env, wiring = Candles(layout), Wiring(layout, "a")
    result = evaluate(env, episodes=4)
    assert result.lengths.tolist() == [4, 5, 4, 5]
    assert result.returns["a"][:2].tolist() == [[1, 3, 6], [3, 6, 10]]
    after = wiring.prepare(env.rollout(10, break_when_any_done=False))["next"]
    assert after[wiring.keys.terminated].equal(after[wiring.keys.observation] == 0)
    assert after[wiring.keys.done].equal(after[wiring.keys.terminated])


@each_habit
@pytest.mark.parametrize("script", [mappo, qmix])
def test_the_scripts_train(layout, script):
    _, curve = script.train(Candles(layout), iterations=2, frames_per_batch=20)
    assert len(curve) == 2 and all(x > 0 for x in curve)


@each_habit
@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_memory_lasts_an_episode_and_replays(layout, compiles):
    wiring, memory = Wiring(layout, "a"), Memory(layout, "a", 4)
    actor = wiring.actor(memory, nn.Linear(4, 2))
    env = memory.attach(Candles(layout))
    if compiles:
        env.compile(policy=actor, backend="aot_eager")
    batch = next(env.collect(actor, 10))
    assert_plays_candles(batch, layout)
    starts = torch.tensor(WAX) == torch.tensor([[4], [5]])
    assert batch["is_init"].squeeze(-1).equal(starts)
    assert (batch[memory.state_keys[0]][:, :, 2] == 0).flatten(2).all(-1).equal(starts)
    with set_recurrent_mode(True):
        again = memory(batch.clone())
    torch.testing.assert_close(again[memory.out_keys[0]], batch[memory.out_keys[0]])


@each_habit
def test_a_saved_state_goes_on(layout):
    env, other = Candles(layout), Candles(layout)
    last = next(env.collect(steps=3))[..., -1]
    other.load_state_dict(env.state_dict())
    wax = next(other.collect(steps=7, after=last))[layout.keys("a").observation]
    assert wax[..., 2, 0].tolist() == [row[3:] for row in WAX]


@pytest.mark.slow
@each_habit
def test_the_checker_raises_no_false_alarm(layout):
    class Lit(Candles):
        def initial(self):
            return {"wax": torch.randint(2, 6, (*self.shape_of("a"), 1)).float()}

        def transition(self, state, action):
            while isinstance(action, dict):
                (action,) = action.values()
            return super().transition({"wax": state["wax"] - action.unsqueeze(-1)}, action)

    Lit.layout = layout
    # These two are no false alarms: TorchRL's own collectors and losses fail on such flags.
    expected = {
        HABITS["integers"]: {"wrong_dtype"},
        HABITS["no trailing one"]: {"missing_trailing_one"},
    }
    assert {problem.code for problem in ms.diagnose(Lit).problems} == expected.get(layout, set())
    assert ms.prove(Lit).proved


def test_torchrls_wrappers_follow_the_root_flags():
    layout = HABITS["both"]
    wrapped = TransformedEnv(Candles(layout), StepCounter())
    assert_plays_candles(wrapped.rollout(10, break_when_any_done=False), layout)
    batch = SerialEnv(2, lambda: Candles(envs=None)).rollout(10, break_when_any_done=False)
    assert batch["a", "observation"][..., 2, 0].tolist() == [WAX[0]] * 2


def test_a_wrapper_that_would_restart_single_agents_is_refused():
    env = TransformedEnv(Candles(HABITS["agents alone"]), StepCounter())
    with pytest.raises(ms.SpecError, match=r"a\._reset: .*only some of an env's agents"):
        env.rollout(10, break_when_any_done=False)


def test_a_wrapper_that_would_keep_the_last_episodes_state_is_refused():
    layout = layout_of(root=False, mortal=False).shared(observe={"state": ms.Real(1)})
    batch = Candles(layout).rollout(10, break_when_any_done=False)
    assert batch["state"].equal(batch["a", "observation"].sum(-2))
    with pytest.raises(ms.SpecError, match=r"state: .*still that of the last episode"):
        TransformedEnv(Candles(layout), StepCounter()).rollout(10, break_when_any_done=False)


class Written(ms.Env):
    """Returns the flags that it is given."""

    def __init__(self, flags, **options):
        super().__init__(**options)
        self.flags = flags

    def _reset(self, tensordict, **kwargs):
        return self.pack(self.observed())

    def observed(self):
        seen = {"observation": torch.zeros(3, 1)}
        if self.layout.keys("a").alive:
            seen["alive"] = torch.tensor([[False], [True], [True]])
        return {"a": seen}

    def _step(self, tensordict):
        out = self.pack(self.observed(), reward=torch.zeros(3, 1))
        for key, flag in self.flags.items():
            out[key] = torch.tensor(flag).bool().unsqueeze(-1)
        return out


A_DONE, A_ENDED = ("a", "done"), ("a", "terminated")


@pytest.mark.parametrize(
    ("flags", "options", "message"),
    [
        ({A_DONE: [1, 0, 0], A_ENDED: [0, 0, 0]}, {}, r"a\.done: done is not .* at agent 0"),
        ({"done": 1, A_DONE: [1, 0, 1]}, {}, r"a\.done: the agent's episode is over.* agent 1"),
        ({"truncated": 1, A_DONE: [0, 0, 0]}, {}, "episode is over"),
        ({A_DONE: [1, 1, 1]}, {}, "every agent is done, but the env is not"),
        ({A_DONE: [0, 0, 0]}, {"mortal": True}, r"the agent is dead.* agent 0"),
        ({A_DONE: [0, 0, 0]}, {"own": False}, r"a\.done: this key is not declared"),
    ],
)
def test_written_flags_are_validated(flags, options, message):
    layout = layout_of(envs=None, **{"mortal": False} | options)
    with pytest.raises(ms.SpecError, match=message):
        Written(flags, layout=layout).rollout(2)


def test_written_flags_are_completed():
    layout = layout_of(envs=None, mortal=False).resize(horizon=2)
    after = Written({A_ENDED: [0, 1, 0]}, layout=layout).rollout(5)["next", "a"]
    assert after["done"].squeeze(-1).int().tolist() == [[0, 1, 0], [1, 1, 1]]
    assert after["truncated"].squeeze(-1).int().tolist() == [[0, 0, 0], [1, 0, 1]]


def test_agents_that_end_apart_need_root_flags_under_a_horizon():
    layout = layout_of(root=False, envs=None, mortal=False)
    assert (
        len(Written({A_DONE: [0, 1, 0]}, layout=layout).rollout(3, break_when_any_done=False)) == 3
    )
    with pytest.raises(ms.SpecError, match="only some agents are done"):
        Written({A_DONE: [0, 1, 0]}, layout=layout, horizon=9).rollout(3)


def test_an_agent_that_stays_done_counts_in_no_loss():
    layout = layout_of(envs=None, mortal=False)
    batch = Written({A_ENDED: [0, 1, 0]}, layout=layout).rollout(3)
    values = torch.tensor([1.0, 8, 1]).expand(3, 3)
    assert Wiring(layout, "a").mean(values, batch) == 2  # agent 1 counts at its last step alone


def test_a_layout_with_no_flags_makes_no_env():
    with pytest.raises(ms.SpecError, match="no flags"):
        Candles(layout_of(root=False, own=False))


def test_vmap_with_the_agents_flags_alone():
    class One(ms.VmapEnv):
        def initial(self):
            return {"wax": 2.0 + torch.arange(3).view(3, 1)}

        def transition(self, state, action):
            wax = (state["wax"] - 1).clamp(min=0)
            return ms.Step({"wax": wax}, wax, (wax == 0).all())

        observe = Candles.observe

    for name in ("agents alone", "no trailing one"):
        batch = One(HABITS[name]).rollout(10, break_when_any_done=False)
        assert batch["a", "observation"][..., 2, 0].tolist() == [WAX[0]] * 2


def test_a_bare_done_at_the_horizon_is_a_truncation():
    layout = layout_of(envs=None, mortal=False).resize(horizon=1)
    after = Written({A_DONE: [1, 1, 1]}, layout=layout).rollout(1)["next", "a"]
    assert after["truncated"].all() and not after["terminated"].any()


@pytest.mark.parametrize("name", ["both", "agents alone"])
def test_flags_follow_an_assigned_state(name):
    env = Candles(HABITS[name])
    next(stream := env.collect(steps=2))
    env.assign_state({"wax": torch.tensor([5.0, 0, 5]).view(1, 3, 1).repeat(2, 1, 1)})
    assert next(stream)["a", "done"][:, 0, :, 0].tolist() == [[False, True, False]] * 2


def test_facts_tell_nested_groups_apart():
    class Teams(ms.FunctionalEnv):
        layout = ms.Layout(4, 5)
        for name, size in (("a", 2), ("b", 3)):
            layout = layout.group(name, size, observe=ms.Real(1), act=None, key=("teams", name))
        layout = layout.shared(act=ms.Choice(2))

        def initial(self):
            return {name: torch.ones(*self.shape_of(name), 1) for name in "ab"}

        def transition(self, state, action):
            return ms.Step(state, {"teams": {"a": state["a"], "b": -state["b"]}})

        def observe(self, state):
            return {"teams": state}

    facts = ms.diagnose(Teams, only="facts").facts
    assert [facts[f"cooperative{x}"].holds for x in ("", ":a", ":b")] == [False, True, True]
