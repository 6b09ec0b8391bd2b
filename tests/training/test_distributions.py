"""Log-probabilities and entropies, against numerical integration in float64."""

import itertools
import math

import pytest
import torch
from torch.nn.functional import logsigmoid, softplus
from torchrl.envs import ExplorationType, set_exploration_type
from training_envs import Ones, team

import marlspec as ms
from marlspec.training import Wiring

MEANS = [-300.0, -20.0, -6.0, -1.0, 0.0, 0.3, 4.0, 8.5, 20.0, 1e4]
RAW_SCALES = [-30.0, -4.0, 0.0, 3.0, 200.0]
# Each action, the log of its map's slope, and that map.
SQUASHED = {
    "box": (ms.Real(1, -1, 1), lambda x: 2 * (math.log(2) - x - softplus(-2 * x)), torch.tanh),
    "far box": (
        ms.Real(1, 1000, 1004),
        lambda x: math.log(2) + 2 * (math.log(2) - x - softplus(-2 * x)),
        lambda x: 1002 + 2 * x.tanh(),
    ),
    "floor": (ms.Real(1, low=0), logsigmoid, softplus),
    "ceiling": (ms.Real(1, high=3), logsigmoid, lambda x: 3 - softplus(x)),
    "free": (ms.Real(1), torch.zeros_like, lambda x: x),
}


class Constant(torch.nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.outputs = torch.nn.Parameter(torch.tensor(outputs))

    def forward(self, inputs):
        return self.outputs.expand(*inputs.shape[:-1], -1)


def setting(action, outputs):
    """An actor that gives these outputs, a step for it, and the outputs as a parameter."""
    env, network = Ones(team(action), preflight=False), Constant(outputs)
    return Wiring(env.layout, "team").actor(network), env.reset(), network.outputs


def law_of(action, outputs):
    actor, step, outputs = setting(action, outputs)
    return actor.get_dist(step), outputs


def gradient(value, outputs):
    return torch.autograd.grad(value, outputs, retain_graph=True)[0]


def normal(outputs):
    mean, raw = outputs.double()
    return mean, softplus(raw + 0.5413) + 1e-4


@pytest.mark.parametrize("name", SQUASHED)
def test_the_entropy_and_its_gradient_are_the_integrals(name):
    action, log_slope, _ = SQUASHED[name]
    z = torch.linspace(-8, 8, 40_001, dtype=torch.float64)
    weights = (-z.square() / 2).softmax(0)
    for case in itertools.product(MEANS, RAW_SCALES):
        law, outputs = law_of(action, case)
        mean, scale = normal(outputs)
        right = (scale * math.sqrt(math.tau * math.e)).log() + weights @ log_slope(mean + scale * z)
        got = law.entropy()[0, 0].double()
        torch.testing.assert_close(got, right, atol=1e-4, rtol=1e-5)
        torch.testing.assert_close(
            gradient(got, outputs), gradient(right, outputs), atol=5e-3, rtol=1e-3
        )
        drawn = -law.log_prob(law.rsample((2000,)))  # as SAC estimates it
        assert abs(drawn.mean() - right) < 5 * drawn.std() / math.sqrt(drawn.numel()) + 1e-2
        assert gradient(drawn.mean(), outputs).isfinite().all()


@pytest.mark.parametrize("name", SQUASHED)
def test_the_density_of_a_stored_action_is_right(name):
    action, log_slope, squash = SQUASHED[name]
    x = torch.linspace(-2, 2, 9, dtype=torch.float64)
    for case in itertools.product([-1.0, 0.3, 4.0], [0.0, 3.0]):
        law, outputs = law_of(action, case)
        right = torch.distributions.Normal(*normal(outputs)).log_prob(x) - log_slope(x)
        stored = squash(x).float().view(-1, 1, 1, 1).expand(-1, *law.batch_shape, 1)
        torch.testing.assert_close(law.log_prob(stored)[:, 0, 0].double(), right, atol=0.01, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
@pytest.mark.parametrize("bounds", [(-1, 1), (1000, 1004), (0, None), (None, 3), (-6e4, 6e4)])
def test_ppo_finds_the_stored_log_probability_again_with_a_finite_gradient(bounds, dtype):
    for case in itertools.product(MEANS, RAW_SCALES):
        actor, step, outputs = setting(ms.Real(1, *bounds, dtype=dtype), case)
        with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
            step = actor(step)
        again = actor.get_dist(step.copy()).log_prob(step["team", "action"])
        assert again.isfinite().all() and again.equal(step["team", "action_log_prob"])
        with torch.no_grad():
            outputs[0] *= -1  # as far as an update could ever take it
        moved = actor.get_dist(step.copy()).log_prob(step["team", "action"]).sum()
        assert gradient(again.sum() + moved, outputs).isfinite().all()


def test_a_ratio_of_two_policies_has_mean_one_where_actions_round_onto_the_bound():
    (old, _), (new, _) = (law_of(SQUASHED["box"][0], [mean, 0.0]) for mean in (9.0, 8.5))
    actions = old.sample((20_000,))
    assert (actions == 1).float().mean() > 0.3
    assert abs((new.log_prob(actions) - old.log_prob(actions)).exp().mean() - 1) < 0.03


def test_an_element_whose_bounds_are_equal_adds_nothing():
    both, _ = law_of(ms.Real(2, [-1, 5], [1, 5]), [0.3, 2.0, 0.0, 1.0])
    one, _ = law_of(ms.Real(1, -1, 1), [0.3, 0.0])
    action = both.sample()
    assert (action[..., 1] == 5).all() and both.entropy().equal(one.entropy())
    assert both.log_prob(action).equal(one.log_prob(action[..., :1]))


@pytest.mark.parametrize("size", [1.0, 1e4, 1e30])
def test_masked_choices_and_flags_stay_right_and_finite(size):
    actor, step, outputs = setting(ms.Choice(3, masked=True), [size, -size, -size])
    step["team", "action_mask"][..., 0] = False
    law = actor.get_dist(step)
    assert (law.sample((50,)) > 0).all()
    torch.testing.assert_close(law.entropy(), torch.full(law.batch_shape, math.log(2)))
    assert gradient(1e3 * law.entropy().sum(), outputs).isfinite().all()
    flag, outputs = law_of(ms.Flag(1), [size])
    total = flag.entropy().sum() + flag.log_prob(torch.zeros(*flag.batch_shape, 1)).sum()
    assert total.isfinite() and gradient(total, outputs).isfinite().all()
