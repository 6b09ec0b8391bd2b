"""A call happens whole or not at all, and what an env carries can be copied and saved."""

import copy
import pickle

import pytest
import torch
from games import ACTION, SEEN, Counter, Drift, Shifts, push
from strategies import assert_same
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.envs import ActionDiscretizer, EnvBase, TransformedEnv

import marlspec as ms

MASKED = ms.Layout(envs=4).group("team", 3, observe=ms.Real(2), act=ms.Choice(9, masked=True))


class Levels(Drift):
    def restart(self, state):
        return {"x": state["x"] + 100}


class OneOption(Drift):
    def move(self, x, push):
        return x

    def observe(self, state):
        masks = {"action_mask": (torch.arange(9) == 4).expand(4, 3, 9)}
        return {"team": {"observation": state["x"], **(masks if self.layout == MASKED else {})}}


def test_a_refused_step_changes_neither_the_state_nor_the_draws():
    class InPlace(Drift):
        scale = 1.0

        def move(self, x, push):
            return x.add_(self.scale * torch.randn_like(x))

    env = InPlace()
    env.set_seed(0)
    env.reset()
    untouched, env.scale = copy.deepcopy(env), torch.nan
    with pytest.raises(ms.SpecError, match="NaN"):
        env.step(push(env))
    env.scale = 1.0
    assert_same(env.step(push(env)), untouched.step(push(env)))


def test_a_failed_automatic_reset_loses_no_step():
    class Unreadable(Drift):
        def restart(self, state):
            raise OSError("the next level cannot be read")

    env = Unreadable(horizon=1)
    data = env.reset().update(push(env))
    with pytest.raises(OSError):
        env.step_and_maybe_reset(data)
    assert torch.equal(data["next"][SEEN], env.state["x"])
    torch.testing.assert_close(data["next"][SEEN], data[SEEN] + 0.1)


def test_a_refused_reset_does_not_use_up_the_seed():
    env, twin = Levels(), Levels()
    for each in (env, twin):
        each.reset()
        each.set_seed(0)
    with pytest.raises(ms.SpecError):
        env.reset(state={"x": torch.full((4, 3, 2), torch.nan)})
    assert_same(first := env.reset(), twin.reset())
    assert first[SEEN].max() < 50


def test_a_network_in_the_transition_leaves_no_graph_in_the_state():
    class Learned(Drift):
        def __init__(self):
            super().__init__()
            self.model = torch.nn.Linear(2, 2)

        def move(self, x, push):
            return self.model(x).tanh() + push

    env = Learned()
    env.rollout(3)
    assert torch.equal(copy.deepcopy(env).state["x"], env.state["x"])


def test_the_state_can_be_replaced_between_steps():
    env = Drift()
    with pytest.raises(ms.SpecError, match="no state to replace"):
        env.assign_state({})
    env.reset()
    env.assign_state({"x": torch.zeros(4, 3, 2)})
    assert (env.step(push(env))["next"][SEEN] == 0.1).all()
    with pytest.raises(ms.SpecError, match="env axis is missing"):
        env.assign_state({"x": torch.zeros(3, 2)})


def test_a_shallow_copy_steps_itself():
    class Heavy(Drift):
        weight = 1.0

        def move(self, x, push):
            return torch.full_like(x, self.weight)

    original = Heavy()
    before = original.reset()[SEEN]
    twin = copy.copy(original)
    twin.weight = 2.0
    assert (twin.step(push(twin))["next"][SEEN] == 2).all()
    assert torch.equal(original.state["x"], before)


@pytest.mark.parametrize("cls", [Drift, Counter])
def test_no_private_name_is_taken_from_a_subclass(cls):
    class Bare(EnvBase):
        _step = _reset = _set_seed = None

    env = cls()
    env.rollout(2)
    added = set(dir(env)) - set(dir(Bare()))
    assert not [name for name in added if name.startswith("_") and not name.startswith("__")]


def test_a_step_from_a_mixin_is_validated():
    class Broken:
        def _step(self, tensordict):
            return super()._step(tensordict).set(("team", "reward"), self.total / 0)

    class Mixed(Broken, Counter):
        pass

    with pytest.raises(ms.SpecError, match=r"team\.reward.*Mixed\._step"):
        TransformedEnv(Mixed(preflight=False)).rollout(2)


def test_each_instance_samples_for_its_own_layout():
    masked = OneOption(layout=MASKED)
    for env in (masked, TransformedEnv(masked), pickle.loads(pickle.dumps(masked))):
        assert (env.rollout(3)[ACTION] == 4).all()
    assert isinstance(masked, OneOption) and OneOption.rand_action is EnvBase.rand_action
    env = TransformedEnv(OneOption(), ActionDiscretizer(5, ACTION, ("team", "choice")))
    assert env.rollout(3)["team", "choice"].max() < 5


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("cls", [Drift, Counter])
def test_a_collector_loads_its_own_checkpoint(cls):
    def collector():
        policy = TensorDictModule(torch.nn.Tanh(), [SEEN], [ACTION])
        return Collector(cls(), policy, frames_per_batch=12, total_frames=-1)

    first, second = collector(), collector()
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert second.state_dict()["frames"] == 12
    cls.layout.validate(next(iter(second)))


def test_the_state_dict_of_a_ported_env_holds_its_clock():
    saved, env = Counter(), Counter()
    saved.rollout(4)
    env.load_state_dict(saved.state_dict())
    assert env.step(push(env))["next", "truncated"].all()
    env.load_state_dict({"total": torch.ones(3, 2, 1)})  # format 1 held only the buffers
    assert (env.total == 1).all()


def in_format_1(env):
    saved = env.get_extra_state()
    memory = {key: value for key, value in saved["memory"].items() if key[-1] != "alive"}
    del saved["groups"]
    return {"_extra_state": saved | {"format": 1, "memory": memory}}


@pytest.mark.parametrize("save", [Drift.state_dict, in_format_1])
@pytest.mark.parametrize("sizes", [{"team": 5}, {"envs": 2}])
def test_a_state_of_other_sizes_is_refused(save, sizes):
    saved, env = Drift(**sizes), Drift()
    saved.reset()
    before = env.reset()[SEEN]
    with pytest.raises(ms.SpecError) as caught:
        env.load_state_dict(save(saved))
    assert caught.value.problems[0].code == "bad_state"
    assert torch.equal(env.state["x"], before)


def test_format_1_opens_without_its_alive_flags():
    saved, env = Shifts(), Shifts()
    saved.rollout(1)
    env.load_state_dict(in_format_1(saved))
    seen = env.step(push(env, 0))["next", "crew", "observation"]
    assert seen[0, 0].squeeze(-1).tolist() == [3, 2, 1]


def test_history_and_return_start_anew_at_a_birth():
    data = Shifts(track="episode_reward").rollout(6)
    assert data["crew", "observation"][0, 4].squeeze(-1).tolist() == [[5, 4, 3], [5, 0, 0]]
    returns = data["next", "crew", "episode_reward"][0].squeeze(-1).T
    assert returns.tolist() == [[1, 2, 3, 4, 5, 6], [1, 2, 2, 0, 1, 2]]


class Trails(ms.FunctionalEnv):
    """An observation one longer at each step. Env `i` ends after `2 + 3 * i` steps."""

    layout = ms.Layout(envs=2).group("team", 3, observe=ms.Real("time=?"), act=ms.Choice(2))

    def initial(self):
        return {"t": torch.zeros(*self.batch_size, 1)}

    def transition(self, state, action):
        t = state["t"] + 1
        ends = 2 + 3 * torch.arange(t.numel()).view_as(t)
        return ms.Step({"t": t}, torch.zeros(*self.shape_of("team"), 1), terminated=t >= ends)

    def observe(self, state):
        trails = [[torch.ones(int(t) + 1)] * 3 for t in state["t"].flatten()]
        return {"team": trails if self.batch_size else trails[0]}


@pytest.mark.parametrize("envs", [None, 1, 2])
def test_both_paths_agree_on_an_axis_that_grows(envs):
    runs = []
    for step in (Trails.step_and_maybe_reset, EnvBase.step_and_maybe_reset):
        env = Trails(envs=envs)
        data, seen = env.reset(), []
        for _ in range(12):
            stepped, data = step(env, data.update(push(env, 0)))
            seen += [stepped, data.copy()]
        runs.append(seen)
    for fast, generic in zip(*runs):
        assert_same(fast, generic)


def test_an_axis_that_grows_runs_until_all_are_done():
    data = Trails().rollout(9, break_when_any_done=False, break_when_all_done=True)
    lengths = [step["next"][SEEN][:, 0].sum(-1).tolist() for step in data.unbind(-1)]
    assert lengths == [[2, 2], [3, 3], [3, 4], [3, 5], [3, 6]]


def test_a_layout_set_after_building_is_refused():
    env = Drift()
    env.layout = env.layout.resize(horizon=2)
    with pytest.raises(ms.SpecError, match="replaced after"):
        env.reset()


def test_collect_never_goes_on_from_an_observation_that_is_out_of_date():
    env = Drift()
    batches = env.collect(lambda td: td.update(push(env)), steps=2)
    env.set_seed(0)
    first = next(batches)
    env.set_seed(0)
    assert_same(next(batches), first)
    env.assign_state({"x": torch.full((4, 3, 2), -50.0)})
    batch = next(batches)
    assert (batch[SEEN][:, 0] == -50).all()
    torch.testing.assert_close(batch["next"][SEEN], batch[SEEN] + 0.1)
