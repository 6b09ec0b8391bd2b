import copy
import math

import pytest
import torch
from sequences.test_sequences import Flicker, play
from torchrl.envs import check_env_specs
from training_envs import ONE, Ones, Shifts, team

import marlspec as ms
from marlspec.examples import r2d2


def test_an_unroll_of_80_steps_matches_acting_on_stacked_pixels():
    env = Flicker(ms.Integer((36, 36), dtype=torch.uint8, history=4), envs=2, team=1)
    agent = r2d2.Agent(env.layout, "team")
    data = play(agent.attach(env), 80, agent)
    with torch.no_grad():
        values = agent.unroll(data)
    assert values.shape == (2, 80, 1, 2)
    torch.testing.assert_close(values, data["team", "action_value"], atol=1e-5, rtol=0)


def test_the_lstm_takes_the_torso_the_reward_and_the_action():
    layout = ms.Layout(2).group("team", 1, observe=ms.Real(6), act=ms.Choice(37))
    assert r2d2.Agent(layout, "team").memory.core.lstm.input_size == 512 + 37 + 1


def test_the_last_step_is_observed_and_the_agent_passes_the_policy_check():
    agent = r2d2.Agent(Flicker().layout, "team", width=8)
    env = agent.attach(Flicker())
    check_env_specs(env)
    assert not ms.check_policy(agent, env).problems
    data = play(env, 8)
    action = data["team", "action"][:, :-1]
    last = torch.stack([action, 1 - action, action], -1) * ~data["is_init"][:, 1:, None]
    assert torch.equal(data["team", "last_step"][:, 1:], last.float())


def h(x):
    return math.copysign(math.sqrt(abs(x) + 1) - 1, x) + 1e-3 * x


def h_inverse(y):
    low, high = -1e4, 1e4
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if h(middle) < y else (low, middle)
    return low


def stepped(agent, data):
    """Q-values from single steps, started from the first stored state."""
    values, step = [], None
    for given in data.unbind(1):
        given = given.exclude("next").clone()
        for key in agent.memory.state_keys if step is not None else ():
            given[key] = step[("next", *key)]
        step = agent(given)
        values.append(step["team", "action_value"][:, 0])
    return torch.stack(values, 1).tolist()


def test_the_loss_equals_one_worked_out_step_by_step():
    torch.manual_seed(0)
    env = Flicker(envs=12, team=1, horizon=4)
    agent, target = (r2d2.Agent(env.layout, "team", width=8) for _ in range(2))
    data = play(agent.attach(env), 13, copy.deepcopy(target))[:, 3:]
    data["team", "action"] = torch.randint(2, (12, 10, 1))
    data["next", "team", "reward"] = 5 * torch.randn(12, 10, 1, 1)
    losses, priorities = r2d2.loss(agent, target, data, burn_in=5, n_step=3, gamma=0.9)
    for row, (q, frozen) in enumerate(zip(stepped(agent, data), stepped(target, data))):
        after, errors = data["next"][row], []
        for t in range(5, 10):
            total, at = 0.0, t
            while at < t + 3 and (after["terminated"][at] or not (after["done"][at] or at == 9)):
                total += 0.9 ** (at - t) * after["team", "reward"][at].item()
                at += 1
                if after["terminated"][at - 1]:
                    break
            else:
                total += 0.9 ** (at - t) * h_inverse(frozen[at][q[at].index(max(q[at]))])
            if at > t:
                errors.append(abs(h(total) - q[t][data["team", "action"][row, t]]))
        assert losses[row].item() == pytest.approx(sum(e * e for e in errors) / 2, rel=1e-4)
        expected = 0.9 * max(errors) + 0.1 * sum(errors) / len(errors)
        assert priorities[row].item() == pytest.approx(expected, rel=1e-4)


def test_burn_in_takes_no_gradient():
    agent = r2d2.Agent(Flicker().layout, "team", width=8)
    data = play(agent.attach(Flicker()), 10, agent)
    seen = data["team", "observation"].requires_grad_()
    r2d2.loss(agent, copy.deepcopy(agent), data, burn_in=5)[0].sum().backward()
    assert not seen.grad[:, :5].any() and seen.grad[:, 5:].any()


def test_the_last_step_holds_every_reward_and_nothing_from_before_a_birth():
    env = Ones(team(ms.Choice(2)).shared(reward={"bonus": ONE}))
    agent = r2d2.Agent(env.layout, "team", width=4, reward_weights={"bonus": 5})
    assert (play(agent.attach(env), 2)["team", "last_step"][:, 1, :, 0] == 6).all()
    env = Shifts(ms.Choice(2))
    last = play(r2d2.Agent(env.layout, "team", width=4).attach(env), 5)["team", "last_step"]
    assert last[0, 4].any(-1).tolist() == [True, False]
