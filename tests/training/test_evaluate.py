"""`evaluate`, and the returns that the scripts log."""

import pytest
import torch
from torch import nn
from torchrl.envs import PendulumEnv, RewardScaling, SerialEnv, TransformedEnv
from training_envs import ONE, Ones, team

import marlspec as ms
from marlspec.examples import PredatorPrey, mappo
from marlspec.sequences import Memory
from marlspec.training import Wiring, evaluate


class Paid(ms.FunctionalEnv):
    """Agent i gets i + 1 at each step. Even envs end after 2 steps, and odd ones after 50."""

    layout = team().resize(envs=4, horizon=50)

    def initial(self):
        return {"t": torch.zeros(*self.batch_size, 1)}

    def transition(self, state, action):
        is_even = torch.arange(self.batch_size.numel()).view_as(state["t"]) % 2 == 0
        reward = torch.arange(1.0, 4.0).view(3, 1).expand(*self.batch_size, 3, 1)
        return ms.Step({"t": state["t"] + 1}, reward, is_even & (state["t"] == 1))

    def observe(self, state):
        return torch.zeros(*self.shape_of("team"), 2)


@pytest.mark.parametrize("envs", [4, (2, 2)])
@pytest.mark.parametrize("episodes", [5, 8])
def test_each_env_gives_an_equal_share_of_whole_episodes(envs, episodes):
    result = evaluate(Paid(envs=envs), episodes=episodes)
    assert result.lengths.tolist() == [2, 50] * 4
    assert result.returns["team"].equal(result.lengths[:, None] * torch.tensor([1.0, 2, 3]))


def test_any_env_is_evaluated_as_its_wrappers_show_it():
    doubled = TransformedEnv(Paid(envs=None), RewardScaling(0.0, 2.0, [("team", "reward")]))
    assert evaluate(ms.validated(doubled), episodes=1).returns["team"].tolist() == [[4, 8, 12]]
    masked = SerialEnv(2, lambda: PredatorPrey(envs=None, horizon=3))
    assert evaluate(masked, episodes=2).returns.keys() == {"predators", "prey"}


def test_a_return_sums_the_weighted_rewards_and_the_shared_ones():
    env = Ones(team(reward={"task": ONE, "fuel": ONE}).shared(reward=ONE))
    assert (evaluate(env, episodes=2, reward_weights={"fuel": -0.5}).returns["team"] == 6).all()


def test_a_policy_with_memory_is_carried_and_does_not_explore():
    env = PredatorPrey(envs=2, horizon=4)
    wiring, others = Wiring(env.layout, "prey"), ms.RandomPolicy(env)
    memory = Memory(env.layout, "prey", 4, in_key=("prey", "inputs"), input_size=15)
    actor = wiring.actor(memory, nn.Linear(4, wiring.output_width))

    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.actor, self.steps = actor, []

        def forward(self, tensordict):
            self.steps.append(self.actor(others(tensordict)))
            return self.steps[-1]

    evaluate(env, policy := Both(), 2, seed=0)
    step = policy.steps[2]
    assert step[memory.state_keys[0]].any()
    logits = step["prey", "parameters"].masked_fill(~step["prey", "action_mask"], -torch.inf)
    assert step["prey", "action"].equal(logits.argmax(-1))


def test_what_cannot_be_evaluated_is_refused():
    with pytest.raises(ms.SpecError, match="not ended after 40 steps"):
        evaluate(Paid(horizon=None), max_length=40)
    with pytest.raises(ms.SpecError, match="no episodes of agents"):
        evaluate(PendulumEnv())
    with pytest.raises(ms.SpecError, match="TorchRL env"):
        evaluate(Paid)


def test_the_scripts_log_returns_across_batches_and_checkpoints(tmp_path):
    logged = []

    class Logger:
        def log_scalar(self, name, value, step):
            logged.extend([(step, value)] * (name == "team/episode_return"))

    options = {"frames_per_batch": 6, "epochs": 1, "checkpoint": tmp_path / "run.pt"}
    for iterations in (1, 3):
        mappo.train(Ones(team()), iterations, logger=Logger(), **options)
    assert logged == [(12, 4.0), (18, 4.0)]


def test_a_seed_repeats_and_leaves_later_draws_free():
    env, starts = PredatorPrey(envs=2, horizon=3), []
    results = []
    for _ in range(2):
        results.append(evaluate(env, episodes=8, seed=0).returns["prey"])
        starts.append(env.reset()["state"])
    assert results[0].equal(results[1]) and not starts[0].equal(starts[1])
