"""A compiled rollout is the eager one, or is refused with a line, whatever the step does.

`MARLSPEC_EXAMPLES` sets the number of generated programs.
"""

import os
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
import torchrl
from games import ACTION, SEEN, Drift
from hypothesis import given, settings
from hypothesis import strategies as st
from test_fused import Still, assert_close, fused, rollout, steady
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torchrl.envs import ExplorationType, set_exploration_type

import marlspec as ms
from marlspec.compile.rollouts import loop, spares
from marlspec.examples import Foraging
from marlspec.training import Wiring

EXAMPLES = int(os.environ.get("MARLSPEC_EXAMPLES", 0))


class Kept(nn.Module):
    """Tensors that outlast a step."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.linspace(-1, 1, 24).view(12, 2))
        self.register_buffer("day", torch.tensor(1))
        self.register_buffer("scale", torch.tensor(0.75))
        self.pair, self.row = torch.tensor([0.25, -0.5]), self.table[1]
        self.register_buffer("old", torch.zeros(4, 3, 2))
        self.register_buffer("older", torch.ones(4, 3, 2))
        self.norm, self.weight = nn.BatchNorm1d(3), torch.tensor([[0.5, -1.0], [0.25, 0.75]])


def places(x, size):
    """Well away from any edge at which rounding could change them."""
    return (torch.arange(x.numel()).view_as(x) + (x > 10)) % size


def put(x, k):
    x = x.clone()
    x[:, 0] = k.pair
    return x


def by_sum(x, k):
    k.scale += 0.125
    return x


def delay(x, k):
    y = x + k.older - k.old / 2
    k.older.copy_(k.old)
    k.old.copy_(x)
    return y


def swap(x, k):
    held = k.old.clone()
    k.old.copy_(k.older)
    k.older.copy_(held)
    return x + k.old


def by_data(x, k):
    k.pair.data = k.pair.data + 0.125
    return x


# Each takes and gives [env, agent, 2].
READS = {
    "arithmetic": lambda x, k: (x * k.scale - k.pair) / (2 + x.abs()),
    "curves": lambda x, k: x.sin() + F.softplus(x) * x.sigmoid() - F.gelu(x).tanh(),
    "layer": lambda x, k: F.linear(x, k.weight, k.pair).tanh(),
    "einsum": lambda x, k: torch.einsum("eai,ebi->eab", x, x).softmax(-1) @ x,
    "norms": lambda x, k: F.layer_norm(x.flatten(1), [6]).view_as(x) + x.norm(dim=1, keepdim=True),
    "sums": lambda x, k: x.cumsum(1) - x.amax(1, True) + x.logsumexp(-1, True),
    "sort": lambda x, k: x.sort(1, descending=True).values + x.topk(1, 1).values,
    "moves": lambda x, k: torch.cat([x[:, 1:], x[:, :1].flip(-1)], 1).roll(1, -1),
    "transposes": lambda x, k: x.transpose(1, 2).reshape(x.shape),
    "same": lambda x, k: x,
    "gather": lambda x, k: x.gather(1, places(x, 3)),
    "scatter": lambda x, k: torch.zeros_like(x).scatter_add(1, places(x, 3), x),
    "look up": lambda x, k: x + k.table[places(x, 12)[..., 0]],
    "embed": lambda x, k: x + F.embedding(places(x, 12)[..., 1], k.table),
    "one hot": lambda x, k: x + F.one_hot(places(x, 2)[..., 0], 2),
    "whole": lambda x, k: x + (places(x, 7) + k.day) % (places(x, 3) + 1) // 2,
    "put": put,
    "cells": lambda x, k: x + (k.scale * 0 + 0.5) // 0.1 / 9 + ((k.scale * 0 + 2049).half() - 2048),
    "conv": lambda x, k: F.conv1d(x.transpose(1, 2), k.weight[..., None]).transpose(1, 2),
    "by day": lambda x, k: x + k.table[k.day % 12],
    "at day": lambda x, k: x + k.table[k.day],
    "selected": lambda x, k: x + k.table.index_select(0, k.day.view(1) % 12),
    "up to day": lambda x, k: x + k.table[: k.day].sum(0) / 9,
    "bound": lambda x, k: x.clamp(-1, k.scale),
    "full": lambda x, k: x + torch.full(x.shape, k.scale),
    "alpha": lambda x, k: x.add(k.pair, alpha=k.scale),
    "listed": lambda x, k: x * torch.tensor([k.scale, 1.0]),
    "stored view": lambda x, k: x + k.row,
    "new view": lambda x, k: x * 0 + k.table[1],
    "the buffer": lambda x, k: k.pair.expand_as(x),
}
WRITES = {
    "count": lambda x, k: x + 0 * k.day.add_(1).remainder_(11),
    "sum": by_sum,
    "mean": lambda x, k: x - k.pair.lerp_(x.mean((0, 1)), 0.25),
    "row": lambda x, k: x + k.table[1].mul_(0.5),
    "out": lambda x, k: x + torch.add(k.pair, 0.125, out=k.pair),
    "data": lambda x, k: x + k.pair.data.neg_(),
    "new data": by_data,
    "delay": delay,
    "swap": swap,
    "batch norm": lambda x, k: k.norm(x),
    "many": lambda x, k: (torch._foreach_mul_([k.pair, k.weight], 0.5), x)[1],
}
OPERATIONS = READS | WRITES
HOOKS = ("policy", "transition", "observe", "restart")


class Programmed(Still):
    def __init__(self, program, ends):
        super().__init__(preflight=False)
        self.kept, self.program, self.ends = Kept(), program, ends

    def run(self, hook, x):
        for where, name in self.program:
            x = OPERATIONS[name](x, self.kept) if where == hook else x
        return x

    def restart(self, state):
        return {"x": self.run("restart", state["x"] / 2).tanh()}

    def transition(self, state, action):
        x = self.run("transition", state["x"] + action["team"]).tanh()
        return ms.Step({"x": x}, x[..., :1], (torch.arange(4).view(4, 1) == 0) & self.ends)

    def observe(self, state):
        return self.run("observe", state["x"])

    def policy(self, td):
        return td.set(ACTION, self.run("policy", td[SEEN]).sin())


def played(env):
    """Two batches, between which every kept tensor is changed in place."""
    batches = env.collect(env.policy, 7)
    first = next(batches)
    for tensor in (env.kept.table, env.kept.scale, env.kept.pair, env.kept.weight):
        tensor.mul_(0.5)
    env.kept.day.add_(1).remainder_(11)
    return torch.cat([first, next(batches)], -1), env.kept.state_dict()


def compare(program, ends, **options):
    """Whether it was followed."""
    eager, compiled = Programmed(program, ends), Programmed(program, ends)
    try:
        got = played(compiled.compile(policy=compiled.policy, **options))
    except ms.SpecError as error:
        (problem,) = error.problems
        assert problem.code == "untraceable" and problem.location[0] == __file__
        return False
    expected = played(eager)
    torch.testing.assert_close(got[0].to_dict(), expected[0].to_dict(), rtol=2e-3, atol=2e-3)
    torch.testing.assert_close(got[1], expected[1], rtol=2e-3, atol=2e-3)
    return True


def programs(most):
    reads = st.tuples(st.sampled_from(HOOKS), st.sampled_from(list(READS)))
    writes = st.tuples(st.sampled_from([*HOOKS[:2] * 4, *HOOKS[2:]]), st.sampled_from(list(WRITES)))
    return st.lists(reads | reads | writes, min_size=2, max_size=most)


@settings(max_examples=EXAMPLES or 15)
@given(programs(5), st.booleans())
def test_any_program_is_followed_or_refused(program, ends):
    compare(program, ends, backend="eager")


@pytest.mark.slow
@settings(max_examples=EXAMPLES or 1)
@given(programs(8), st.booleans())
def test_so_it_is_in_the_native_loop(program, ends):
    compare([step for step in program if step[1] not in ("bound", "full", "alpha", "listed")], ends)


@pytest.mark.slow
def test_every_operation_that_can_be_followed_is_in_the_native_loop():
    frozen = {"by day", "at day", "up to day", "bound", "full", "alpha", "listed", "stored view"}
    names = [name for name in OPERATIONS if name not in {*frozen, "new data"}]
    assert compare([(HOOKS[i % 2], name) for i, name in enumerate(names)], True)


@pytest.mark.parametrize(
    ("program", "is_followed"),
    [
        ([("policy", name) for name in ("at day", "up to day", "bound", "full", "listed")], True),
        ([("policy", "stored view"), ("transition", "sum"), ("policy", "batch norm")], True),
        ([("transition", "count"), ("policy", "at day")], False),
        ([("transition", "sum"), ("policy", "listed")], False),
        ([("transition", "row"), ("policy", "stored view")], False),
        ([("policy", "new data")], False),
        ([("observe", "mean")], False),
        ([("restart", "batch norm")], False),
    ],
)
def test_what_is_followed_and_what_is_refused(program, is_followed):
    assert compare(program, True, backend="eager") is is_followed


FAILING = {
    "index": lambda x, n: x[:, n.view(1)],
    "negative gather": lambda x, n: x.gather(1, (2 - n).expand(4, 1, 2)),
    "scatter": lambda x, n: x.scatter(1, n.expand(4, 1, 2), 0.0),
    "division": lambda x, n: x + 6 // (3 - n),
    "one hot": lambda x, n: x + F.one_hot(n.view(1), 3)[:, :2],
    "loss": lambda x, n: x + F.cross_entropy(x[0].T, n.expand(2), ignore_index=1).nan_to_num(),
    "sample": lambda x, n: x + (3.0 - n).expand(2).multinomial(1),
    "chance": lambda x, n: x + (n / 2).bernoulli(),
    "scale": lambda x, n: torch.distributions.Normal(x, 3.0 - n, validate_args=True).rsample(),
}


@pytest.mark.parametrize("name", FAILING)
def test_what_raises_in_an_eager_step_raises_at_its_line(name):
    class Failing(Drift):
        def __init__(self):
            super().__init__(preflight=False)
            self.register_buffer("count", torch.tensor(-1))

        def move(self, x, push):
            return x + 0 * FAILING[name](x, self.count.add_(1))

    with pytest.raises((RuntimeError, IndexError, ValueError)) as eager:
        rollout(Failing(), steady, 4)
    env = fused(Failing(), steady)
    with pytest.raises(eager.type) as caught:
        rollout(env, steady, 4)
    assert caught.value.problems[0].location == (__file__, FAILING[name].__code__.co_firstlineno)
    assert env.count == -1


def test_a_restart_may_fail_on_states_that_no_episode_ends_in():
    class Picky(Drift):
        def initial(self):
            return {"x": torch.zeros(4, 3, 2)}

        def restart(self, state):
            return {"x": (0 // (state["x"] > 0.25).long()).float()}

    assert_close(rollout(fused(Picky(), steady), steady), rollout(Picky(), steady))


@pytest.mark.slow
def test_a_step_that_cannot_go_in_a_loop_is_called_from_python(monkeypatch):
    monkeypatch.setattr(loop, "compile_loop", None)
    with pytest.warns(UserWarning, match="called from Python"):
        assert compare([("transition", "delay")], True)


def test_autocast_is_followed():
    layer = nn.Linear(2, 2)

    def policy(td):
        with torch.autocast("cpu", enabled=False):
            exact = layer(td[SEEN])
        return td.set(ACTION, (layer(td[SEEN]).float() + exact).tanh())

    env = fused(Still(), policy)
    for dtype in (torch.bfloat16, torch.float16, None):
        with torch.autocast("cpu", dtype) if dtype else nullcontext():
            assert_close(rollout(env, policy, 3), rollout(Still(), policy, 3))


class Fresh(Drift):
    """Episodes last from one step to five, and show their start and their env's number."""

    def initial(self):
        return {"x": torch.rand(4, 3, 2) + torch.arange(4.0).view(4, 1, 1)}

    def transition(self, state, action):
        return ms.Step(state, state["x"][..., :1], torch.rand(4, 1) < 0.4)


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_each_spare_start_is_used_once_and_by_its_own_env(backend, monkeypatch):
    monkeypatch.setattr(spares, "CHEAP", 0)
    batch = rollout(Fresh().compile(policy=steady, backend=backend), steady, 200)
    seen, ended = batch[SEEN][..., 0, 0], batch["next", "done"][:, :-1, 0]
    assert (seen.floor() == torch.arange(4)[:, None]).all()
    assert (seen[:, 1:] != seen[:, :-1]).equal(ended)
    assert len(seen.unique()) == ended.sum() + 4 and abs(seen.frac().mean() - 0.5) < 0.06


def test_a_start_that_reads_what_a_step_changes_is_never_made_early(monkeypatch):
    monkeypatch.setattr(spares, "CHEAP", 0)

    class Dated(Drift):
        def __init__(self):
            super().__init__(horizon=2, preflight=False)
            self.register_buffer("day", torch.zeros(()))

        def initial(self):
            return {"x": self.day.expand(4, 3, 2).clone()}

        def move(self, x, push):
            return x + 0 * self.day.add_(1)

    assert_close(rollout(fused(Dated(), steady), steady), rollout(Dated(), steady))


def test_a_spare_of_a_vmap_env_shows_its_own_state():
    env = Foraging(envs=16, horizon=3, track="game_state")
    policy = ms.RandomPolicy(env)
    frame = rollout(fused(env, policy), policy, 8)[:, 6]
    assert env.reset(state=frame["game_state"])["agents", "food"].equal(frame["agents", "food"])


class HostCopies(TorchDispatchMode):
    """A CUDA graph cannot hold them. The meta device stands for the accelerator."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.count += func is torch.ops.aten._to_copy.default and args[0].is_cpu and result.is_meta
        return result


@pytest.mark.parametrize(
    "action",
    [ms.Real(2, -1, [1, 2]), ms.Real(1, low=0), ms.Choice([2, 3], 2, one_hot=True, masked=True)],
)
def test_a_policy_copies_nothing_from_the_host_after_its_first_step(action):
    layout = ms.Layout(2).group("team", 3, observe=ms.Real(2), act=action)
    wiring, data = Wiring(layout, "team"), layout.build().observation.rand().to("meta")
    actor = wiring.actor(nn.Linear(2, wiring.output_width, device="meta"))
    is_old = torchrl.__version__.startswith("0.11.")  # its specs read their bounds to sample
    for policy in (actor,) if is_old else (actor, ms.RandomPolicy(layout)):
        with set_exploration_type(ExplorationType.RANDOM):
            policy(data.copy())
            with HostCopies() as copies:
                policy(data.copy())
        assert copies.count == 0
