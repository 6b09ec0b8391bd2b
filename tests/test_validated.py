"""`ms.validated`: any TorchRL env, unchanged, but checked at every step."""

import pytest
import torch
from games import ACTION, SEEN
from strategies import assert_same
from tensordict import TensorDict
from torchrl.collectors import Collector
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase, ParallelEnv, PendulumEnv, RewardSum, SerialEnv, TransformedEnv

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
