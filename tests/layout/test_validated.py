"""`ms.validated`: any TorchRL env, unchanged, but checked at every step."""

import pickle

import pytest
import torch
from games import ACTION, SEEN
from strategies import assert_same
from tensordict import TensorDict
from torchrl.collectors import Collector
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import (
    EnvBase,
    ParallelEnv,
    PendulumEnv,
    RewardSum,
    SerialEnv,
    TransformedEnv,
    transforms,
)

import marlspec as ms
from marlspec.examples import PredatorPrey


class Plain(EnvBase):
    """Written with TorchRL alone. `change` spoils the output of step 3."""

    def __init__(self, change=None):
        super().__init__(batch_size=[4])
        self.change, self.clock = change, torch.zeros(4, 1)
        self.full_observation_spec = self.nest(observation=Unbounded((4, 3, 2)))
        self.full_action_spec = self.nest(action=Categorical(3, (4, 3)))
        self.full_reward_spec = self.nest(reward=Unbounded((4, 3, 1)))

    def nest(self, **specs):
        return Composite(team=Composite(specs, shape=(4, 3)), shape=(4,))

    def _set_seed(self, seed):
        torch.manual_seed(seed)

    def _reset(self, tensordict=None, **options):
        chosen = True if tensordict is None else tensordict.get("_reset", True)
        self.clock = self.clock.masked_fill(torch.as_tensor(chosen), 0)
        return TensorDict({SEEN: torch.randn(4, 3, 2)}, [4])

    def _step(self, tensordict):
        self.clock = self.clock + 1
        out = {SEEN: torch.randn(4, 3, 2), ("team", "reward"): torch.ones(4, 3, 1)}
        out["done"] = self.clock > torch.arange(3, 7).unsqueeze(-1)
        return TensorDict(out | (self.change if self.change and self.clock[0] == 3 else {}), [4])


def seeded(env):
    env.set_seed(0)
    torch.manual_seed(0)
    return env.rollout(12, break_when_any_done=False)


@pytest.mark.parametrize(
    "make",
    [
        Plain,
        PendulumEnv,
        lambda: PredatorPrey(envs=4, horizon=5),
        lambda: TransformedEnv(Plain(), RewardSum()),
        lambda: SerialEnv(2, Plain),
    ],
)
def test_specs_and_trajectories_are_unchanged(make):
    env, plain = ms.validated(make()), make()
    assert env.specs == plain.specs
    assert_same(seeded(env), seeded(plain))


def test_it_has_a_layout_and_the_attributes_of_its_env():
    env = ms.validated(Plain())
    assert env.layout.groups == {"team": 3} and env.clock is env.base_env.clock


def nan_at_step_3():
    return ms.validated(Plain({SEEN: torch.full((4, 3, 2), torch.nan)}))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "run",
    [
        seeded,
        lambda env: seeded(TransformedEnv(env, RewardSum())),
        lambda env: next(iter(Collector(env, None, frames_per_batch=40))),
    ],
)
def test_a_late_fault_is_raised(run):
    with pytest.raises(ms.SpecError, match=r"team\.observation: .*NaN.*Plain\._step, step 3"):
        run(nan_at_step_3())


@pytest.mark.slow
def test_it_runs_in_workers(capfd):
    env = ParallelEnv(1, nan_at_step_3, mp_start_method="fork")
    assert env.rollout(2).shape == (1, 4, 2)
    with pytest.raises((RuntimeError, EOFError)):  # TorchRL reports only that the worker died
        env.rollout(5)
    assert "team.observation: the value is NaN" in capfd.readouterr().err


def test_an_output_is_seen_before_torchrl_reshapes_it():
    with pytest.raises(ms.SpecError, match="trailing axis"):
        seeded(ms.validated(Plain({("team", "reward"): torch.ones(4, 3)})))


def test_bad_and_forbidden_actions_are_refused():
    env = ms.validated(Plain())
    with pytest.raises(ms.SpecError, match=r"3 is outside .* \(given to Plain, step 1\)"):
        env.step(env.reset().set(ACTION, torch.full((4, 3), 3)))
    env = ms.validated(PredatorPrey(envs=4, validate="off"))
    data = env.rand_action(env.reset(state={"predators": torch.zeros(4, 3, 2).long()}))
    with pytest.raises(ms.SpecError, match="mask forbids"):
        env.step(data.set(("predators", "action"), torch.full((4, 3), 2)))


def test_only_a_torchrl_env_is_taken():
    with pytest.raises(ms.SpecError, match="expected a TorchRL env"):
        ms.validated(Plain)


# What EnvBase offers, less its specs and keys, which are tried all together.
PLAYING = {"step", "reset", "maybe_reset", "step_and_maybe_reset", "rand_step", "rollout"}
ASKING = {"all_actions", "any_done", "cardinality", "fake_tensordict", "step_mdp", "forward"}
ASKING |= {"set_state", "configure_parallel", "set_seed", "rand_action"}
CHANGING = {"add_truncated_keys", "append_transform", "auto_specs_", "check_env_specs", "close"}
CHANGING |= {"compile", "eager", "empty_cache", "register_collector", "set_spec_lock_", "to"}
OF_THE_CLASS = {"make_parallel", "register_gym", "ndimension", "numel"}


def offered():
    return {name: value for name, value in vars(EnvBase).items() if not name.startswith("_")}


def test_every_method_of_torchrls_is_accounted_for():
    methods = {name for name in offered() if callable(getattr(EnvBase, name))}
    assert methods <= PLAYING | ASKING | CHANGING | OF_THE_CLASS


@pytest.mark.parametrize("make", [Plain, PendulumEnv, lambda: TransformedEnv(Plain(), RewardSum())])
def test_every_property_is_the_envs(make):
    def read(env, name):
        try:
            return getattr(env, name)
        except Exception as error:
            return type(error)

    env = make()
    for name in (name for name, value in offered().items() if isinstance(value, property)):
        if name != "is_spec_locked":  # torchrl 0.11 leaves a TransformedEnv's unlocked
            assert read(ms.validated(env), name) == read(env, name), name


@pytest.mark.parametrize("name", sorted((PLAYING | ASKING) & offered().keys()))
def test_a_method_that_the_env_replaces_is_the_envs(name):
    env = ms.validated(type("Own", (Plain,), {name: lambda *given: ("own", given[1:])})())
    assert getattr(env, name)(1)[0] == "own"


def test_an_env_with_its_own_step_is_still_validated():
    class Own(Plain):
        def step(self, tensordict):
            return super().step(tensordict).set("mark", torch.ones(4))

    env = ms.validated(Own())
    assert env.rollout(2)["mark"].all()
    with pytest.raises(ms.SpecError, match="action"):
        env.step(env.reset().set(ACTION, torch.full((4, 3), 9)))


def test_changes_reach_the_env_and_the_validation():
    env = ms.validated(base := Plain())
    env.rollout(2)
    assert "truncated" in env.add_truncated_keys().done_keys and "truncated" in base.done_keys
    env.full_action_spec = base.nest(action=Categorical(20, (4, 3)))
    env.step(env.reset().set(ACTION, torch.full((4, 3), 9)))
    env.set_spec_lock_(False).empty_cache()
    env.to("cpu").eval()
    ms.validated(PendulumEnv()).check_env_specs()
    assert not base.training and env.numel() == 4 and env.ndimension() == 1
    assert env.append_transform(RewardSum()).rollout(2)["next", "team", "episode_reward"].numel()
    env.close()
    assert base.is_closed


def test_an_env_that_is_not_batch_locked_takes_any_batch():
    env = ms.validated(PendulumEnv())
    for size in (10, 3):
        start = env.reset(env.gen_params(batch_size=[size]))
        assert env.rollout(3, tensordict=start, auto_reset=False).shape == (size, 3)
    with pytest.raises(ms.SpecError, match="action"):
        env.step(start.set("action", torch.full((3, 1), 99.0)))
    if hasattr(PendulumEnv, "_supports_set_state"):
        assert env.reset(env.reset().set("th", torch.tensor(1.0)), set_state=True)["th"] == 1


@pytest.mark.skipif(not hasattr(transforms, "NextObservationDelta"), reason="an older TorchRL")
def test_a_transform_that_acts_after_step_mdp_is_kept():
    def played(wrap):
        env = wrap(TransformedEnv(Plain(), transforms.NextObservationDelta(in_keys=[SEEN])))
        env.set_seed(0)
        return env.step_and_maybe_reset(env.rand_action(env.reset()))

    for got, expected in zip(played(ms.validated), played(lambda env: env)):
        assert_same(got, expected)


def test_a_class_is_refused_by_its_name():
    with pytest.raises(ms.SpecError, match="the class Plain"):
        ms.validated(Plain)


def test_a_running_one_can_be_copied_and_follows_a_new_transform():
    env = ms.validated(TransformedEnv(PredatorPrey(envs=2), transforms.StepCounter()))
    env.rollout(2)
    assert pickle.loads(pickle.dumps(env)).rollout(1).shape == (2, 1)
    env.insert_transform(0, transforms.InitTracker())
    assert "is_init" in env.observation_spec.keys() and env.rollout(2)["is_init"].any()


def test_a_closed_batch_of_envs_starts_again_inside_the_wrapper():
    env = ms.validated(SerialEnv(2, PendulumEnv))
    env.rollout(2)
    env.close()
    assert "SerialEnv" in repr(env) and env.rollout(3).shape == (2, 3)
