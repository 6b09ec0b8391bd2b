"""`compile(policy=)` and `collect`: the eager rollout's data and faults, and nothing stale."""

import itertools
import random
import re
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from games import ACTION, SEEN, Counter, Drift, Shifts
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import assert_same, layouts, scripted
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.envs import ExplorationType, ObservationNorm, TransformedEnv, set_exploration_type

import marlspec as ms
from marlspec.compile._compat import cpu_tuning, loops
from marlspec.compile._compat.graphs import trace
from marlspec.compile.rollouts import driver, frames
from marlspec.examples import PredatorPrey, VmapSwarm
from marlspec.sequences import Memory
from marlspec.training import Wiring

GAIN = 0.5


class Still(Drift):
    """Draws nothing. Envs end at different times, and each episode starts somewhere new."""

    def initial(self):
        return {"x": torch.linspace(-1, 1, 24).view(4, 3, 2)}

    def restart(self, state):
        return {"x": state["x"] / 2}

    def transition(self, state, action):
        step = super().transition(state, action)
        return step._replace(terminated=step.state["x"].flatten(1).amax(1, True) > 0.9)


def linear():
    return TensorDictModule(nn.Sequential(nn.Linear(2, 2), nn.Tanh()), [SEEN], [ACTION])


def steady(td):
    return td.set(ACTION, torch.full((4, 3, 2), 0.5))


def fused(env, policy):
    """Traced as for Inductor, and run without it."""
    return env.compile(policy=policy, backend="eager")


@torch.no_grad()
def rollout(env, policy, steps=11):
    env.set_seed(0)
    return env.rollout(steps, policy, break_when_any_done=False)


def assert_close(got, expected):
    assert got.names == expected.names and got.batch_size == expected.batch_size
    torch.testing.assert_close(got.to_dict(), expected.to_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@settings(max_examples=15)
@given(layouts(variable=False), st.sampled_from([1, 6, 11]))
def test_any_layout_gives_the_eager_rollout(layout, steps):
    def policy(td):
        for leaf in (x for x in layout.leaves.values() if x.kind == "action"):
            legal = leaf.mask and leaf.encode(leaf.slots(td[leaf.mask]).long().argmax(-1))
            td[leaf.key] = legal if leaf.mask else fixed[leaf.key]
        return td.set("calls", td.get("calls", torch.zeros(*layout.batch_size, 1)) + 1)

    make = scripted(layout)
    fixed = (env := make()).rand_action(env.reset())
    envs = fused(make(), policy), make()
    assert_same(*(rollout(env, policy, steps) for env in envs))
    torch.testing.assert_close(envs[0].state, envs[1].state)


@pytest.mark.parametrize("prepare", [fused, lambda env, policy: env])
def test_batches_go_on_from_one_another(prepare):
    policy = linear()
    batches = prepare(Still(track=True), policy).collect(policy, steps=3)
    joined = torch.cat(list(itertools.islice(batches, 5)), -1)
    assert_close(joined, rollout(Still(track=True), policy, 15))


def test_collect_resumes_from_a_saved_state_and_starts_anew_after_other_use():
    env, other = Counter(), Counter()
    batches = env.collect(lambda td: td.set(ACTION, torch.ones(3, 2, 1)), steps=2)
    last = next(batches)[..., -1]
    other.load_state_dict(env.state_dict())
    resumed = other.collect(lambda td: td.set(ACTION, torch.ones(3, 2, 1)), 2, after=last)
    assert_same(next(resumed), next(batches))
    env.rollout(1)
    assert not next(batches)[SEEN][:, 0].any()


def test_collect_goes_through_transforms():
    env = TransformedEnv(Still(), ObservationNorm(100.0, 1.0, [SEEN]))
    batches = env.collect(steady, steps=4)
    assert_close(torch.cat([next(batches), next(batches)], -1), rollout(env, steady, 8))


@pytest.mark.parametrize("cell", ["gru", pytest.param("lstm", marks=pytest.mark.slow)])
@pytest.mark.parametrize("attached", [False, True])
def test_memory_is_carried_and_cleared(cell, attached):
    memory = Memory(Shifts.layout, "crew", 4, cell=cell, in_key=("crew", "inputs"), input_size=3)
    actor = Wiring(Shifts.layout, "crew").actor(memory, nn.Linear(4, 2))
    expected = rollout(memory.attach(Shifts()), actor)
    env = memory.attach(Shifts()) if attached else Shifts(track="is_init")
    assert_close(rollout(env, actor), expected)
    assert_close(rollout(fused(env, actor), actor), expected)
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        batches = env.collect(actor, steps=11)
        assert_close(next(batches), expected)
        assert_close(next(batches), rollout(memory.attach(Shifts()), actor, 22)[:, 11:])


def test_transforms_around_an_attached_memory_are_not_skipped():
    memory = Memory(Still.layout, "team", 4, cell="gru")
    env = TransformedEnv(memory.attach(Still()), ObservationNorm(100.0, 1.0, [SEEN]))
    assert next(env.collect(steady, 2))[SEEN].min() > 90
    env = memory.attach(Still()).append_transform(ObservationNorm(100.0, 1.0, [SEEN]))
    with pytest.raises(ms.SpecError, match="transforms cannot be compiled"):
        env.compile(policy=steady)


def actors(layout):
    wirings = (Wiring(layout, group) for group in layout.groups)
    return TensorDictSequential(*(w.actor(nn.Linear(w.input_width, 5)) for w in wirings))


@pytest.mark.slow
@pytest.mark.parametrize("random_policy", [False, True])
def test_draws_have_the_eager_distribution_and_a_seed_repeats(random_policy):
    eager = PredatorPrey(envs=1500, horizon=5)
    policy = ms.RandomPolicy(eager) if random_policy else actors(eager.layout)
    env = PredatorPrey(envs=1500, horizon=5)
    env = fused(env, policy) if random_policy else env.compile(policy=policy)
    with set_exploration_type(ExplorationType.RANDOM):
        got, again, expected = (rollout(each, policy, 12) for each in (env, env, eager))
    assert_same(got, again)
    eager.layout.validate(got)
    for summary in (
        lambda data: nn.functional.one_hot(data["predators", "action"]).float().mean((0, 2)),
        lambda data: data["predators", "observation"].mean((0, 2, 3)),
        lambda data: data["predators", "observation"].std((0, 2, 3)),
        lambda data: data["next", "prey", "alive"].float().mean((0, 2)),
    ):
        torch.testing.assert_close(summary(got), summary(expected), rtol=0, atol=0.05)
    assert not torch.equal(got["state"][:, 5], got["state"][:, 10])


@pytest.mark.slow
def test_inductor_follows_weights_at_any_length_with_one_compile(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(loops, "_folder", lambda: tmp_path)
    policy = linear()
    env = Still().compile(policy=policy)
    for steps in (2, 7, 1):
        assert_close(batch := rollout(env, policy, steps), rollout(Still(), policy, steps))
        assert all(value.is_contiguous() for value in batch.values(True, True))
        policy.load_state_dict(linear().state_dict())
    again = Still().compile(policy=policy)  # as in another process
    assert_close(rollout(again, policy), rollout(Still(), policy))
    assert capsys.readouterr().err.count("compiling Still") == 1


def test_a_vmap_env_is_fused():
    policy = TensorDictModule(
        lambda x: -x[..., :2], [("agents", "observation")], [("agents", "action")]
    )
    env = fused(VmapSwarm(envs=3), policy)
    batch = rollout(env, policy, 4)
    torch.testing.assert_close(batch["agents", "action"], -batch["agents", "observation"][..., :2])
    seen = ("agents", "observation")
    assert torch.equal(batch[seen][:, 1:], batch["next"][seen][:, :-1])


class Faulty(Still):
    """Spoils one value at env 2, agent 1, from the third step or at the second episode."""

    layout = ms.Layout(envs=4, horizon=4).group(
        "team", 3, observe=ms.Real(2, -9, 9, history=2), act=ms.Choice(3, masked=True)
    )
    fault = None

    def initial(self):
        return {"t": torch.zeros(4, 3, 1)}

    def restart(self, state):
        return {"t": state["t"] * 0 + 50 * (self.fault == "restart")}

    def spoil(self, name, state, value, bad):
        here = (torch.arange(12) == 7).view(4, 3, 1) & (state["t"] >= 3)
        return torch.where(here, bad, value) if self.fault == name else value

    def transition(self, state, action):
        state = {"t": state["t"] + 1}
        return ms.Step(state, self.spoil("reward", state, state["t"], torch.nan))

    def observe(self, state):
        mask = self.spoil("empty", state, torch.ones(4, 3, 3, dtype=torch.bool), False)
        mask = self.spoil("illegal", state, mask, torch.arange(3) > 0)
        seen = self.spoil("observation", state, state["t"].expand(4, 3, 2), 10.0)
        return {"team": {"observation": seen, "action_mask": mask}}


@pytest.mark.parametrize("fault", ["reward", "observation", "empty", "illegal", "restart", "wild"])
def test_each_fault_is_raised_in_the_eager_words(fault):
    def policy(td):
        return td.set(ACTION, (td[SEEN][..., 0, 0] == 2) * 99 * (fault == "wild"))

    errors = []
    for env in (Faulty(), fused(Faulty(), policy)):
        env.fault = fault
        with pytest.raises(ms.SpecError) as caught:
            rollout(env, policy, 16)
        errors.append(caught.value.problems)
    assert errors[0] == errors[1]
    assert not env.state["t"].any()  # none of the refused call counts


@pytest.mark.parametrize("code", ["illegal_action", "non_finite"])
def test_a_bad_action_is_named_although_the_step_would_crash_on_it(code):
    masked = code == "illegal_action"

    class Indexes(Faulty):
        layout = ms.Layout(envs=4).group(
            "team",
            3,
            observe=ms.Real(1),
            act=ms.Choice(3, masked=True) if masked else ms.Real([], 0, 1),
        )

        def transition(self, state, action):
            reward = torch.ones(2, 1)[action["team"].long()]
            return ms.Step({"t": state["t"] + 1}, reward)

        def observe(self, state):
            mask = {"action_mask": (torch.arange(3) < 2).expand(4, 3, 3)} if masked else {}
            return {"team": {"observation": state["t"], **mask}}

    def policy(td):
        late = td[SEEN].squeeze(-1) == 3
        return td.set(ACTION, late * 2 if masked else torch.where(late, torch.nan, 0.0))

    with pytest.raises(ms.SpecError, match="step 4") as caught:
        rollout(fused(Indexes(), policy), policy, 8)
    assert caught.value.problems[0].code == code


class Tuned(Still):
    rate = 0.1

    def __init__(self):
        super().__init__()
        self.config, self.table = SimpleNamespace(wind=[0.0]), torch.zeros(2)
        self.array = np.zeros(2, np.float32)

    def move(self, x, push):
        return (
            x
            + self.rate * GAIN * push
            + self.config.wind[0]
            + self.table
            + torch.tensor(self.array)
        )


CHANGES = {
    "attribute": lambda env, policy, patch: setattr(env, "rate", 0.3),
    "class attribute": lambda env, policy, patch: patch.setattr(Tuned, "rate", 0.3),
    "global": lambda env, policy, patch: patch.setitem(globals(), "GAIN", 2.0),
    "nested": lambda env, policy, patch: env.config.wind.insert(0, 0.1),
    "array": lambda env, policy, patch: env.array.fill(0.1),
    "tensor in place": lambda env, policy, patch: env.table.add_(0.1),
    "new tensor": lambda env, policy, patch: setattr(env, "table", torch.ones(1) / 9),
    "weights": lambda env, policy, patch: policy.module[0].weight.data.neg_(),
    "new layer": lambda env, policy, patch: policy.module.__setitem__(0, nn.Linear(2, 2)),
    "train mode": lambda env, policy, patch: policy.train(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_followed(change, monkeypatch):
    network = nn.Sequential(nn.Linear(2, 2), nn.Dropout(1.0), nn.Tanh())
    policy = TensorDictModule(network, [SEEN], [ACTION]).eval()
    env = fused(Tuned(), policy)
    before = rollout(env, policy, 2)
    CHANGES[change](env, policy, monkeypatch)
    after = rollout(env, policy, 2)
    assert_close(after, rollout(env.eager(), policy, 2))
    assert not torch.equal(after["next"][SEEN], before["next"][SEEN])


def test_the_exploration_type_is_followed():
    actor = Wiring(Still.layout, "team").actor(nn.Linear(2, 4))
    env = fused(Still(), actor)
    assert_close(greedy := rollout(env, actor, 2), rollout(Still(), actor, 2))
    assert not torch.equal(next(env.collect(actor, 2))[ACTION], greedy[ACTION])


def test_an_attribute_that_keeps_changing_is_named(monkeypatch):
    monkeypatch.setattr(driver, "WARN_AT_TRACE", 2)
    env = fused(Tuned(), steady)
    rollout(env, steady, 1)
    env.rate = 0.2
    with pytest.warns(UserWarning, match=r"Tuned\.rate changed"):
        rollout(env, steady, 1)


def counting(env, x):
    env.calls += 1
    return x


@pytest.mark.parametrize(
    ("move", "words", "has_line"),
    [
        (counting, r"changes Odd\.calls", False),
        (lambda env, x: x + random.random(), "Python's generator", False),
        (lambda env, x: x + env.rng.random(), "changes in Python", False),
        (lambda env, x: x + next(env.count) // 8, r"changes Odd\.count", False),
        (lambda env, x: counting(env.stats, x), r"changes Odd\.stats\.calls", False),
        (lambda env, x: x if x.sum() > 0 else -x, r"torch\.where\(x\.sum\(\) > 0, x, -x\)", True),
        (lambda env, x: x / x.abs().max().item(), "Python number", True),
        (lambda env, x: x + float(env.table[0] * 2), "Python number", True),
        (lambda env, x: x + x[x > 0].sum(), "needs plain tensors", True),
        (lambda env, x: x + env.table.tolist()[0], "Python number", True),
        (lambda env, x: x + torch.rand(2, generator=env.generator), "Generator", True),
    ],
)
def test_what_a_graph_would_freeze_is_refused(move, words, has_line):
    class Odd(Still):
        def move(self, x, push):
            return move(self, x)

    env = Odd(preflight=False)
    env.calls, env.rng, env.count = 0, np.random.default_rng(0), itertools.count()
    env.table, env.generator, env.stats = (
        torch.zeros(2),
        torch.Generator(),
        SimpleNamespace(calls=0),
    )
    env.sparse = torch.eye(2).to_sparse()
    with pytest.raises(ms.SpecError, match=words) as caught:
        rollout(fused(env, steady), steady)
    (problem,) = caught.value.problems
    assert problem.code == "untraceable"
    assert problem.location == ((__file__, move.__code__.co_firstlineno) if has_line else None)


def test_a_buffer_counts_each_step_once():
    class Calls(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(()))

        def forward(self, seen):
            return seen * 0 + self.count.add_(1) / 100

    policy = TensorDictModule(Calls(), [SEEN], [ACTION])
    batch = rollout(fused(Still(), policy), policy, 4)
    assert (batch[ACTION][0, :, 0, 0] * 100).round().tolist() == [1, 2, 3, 4]


def test_envs_that_cannot_be_fused_say_why():
    with pytest.raises(ms.SpecError, match="only a FunctionalEnv"):
        Counter().compile(policy=steady)
    growing = ms.Layout(4).group("team", 3, observe=ms.Real("time=?"), act=ms.Real(2))
    with pytest.raises(ms.SpecError, match=r"team\.observation: an axis that grows"):
        Still(growing).compile(policy=steady)


def test_a_missing_compiler_is_named():
    from torch._inductor import config

    with (
        config.patch({"cpp.cxx": ("no-such-compiler",)}),
        pytest.raises(ms.SpecError, match="g\\+\\+"),
    ):
        Still().compile(policy=steady)


def test_the_quick_tanh_is_tanh_within_rounding():
    x = torch.cat(
        [torch.linspace(-20, 20, 100_001), torch.tensor([0, 1e-20, torch.inf, torch.nan])]
    )
    torch.testing.assert_close(
        cpu_tuning.quick_tanh(x), x.tanh(), rtol=5e-7, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("activation", [nn.Tanh(), nn.ReLU(), nn.LayerNorm(16), nn.ReLU(True)])
def test_layers_that_go_to_onednn_give_the_same_values(activation, monkeypatch):
    monkeypatch.setattr(cpu_tuning, "LARGE_LAYER", 1)
    network, x = nn.Sequential(nn.Linear(2, 16), activation, nn.Linear(16, 2)), torch.randn(4, 3, 2)
    with torch.no_grad():
        traced = trace(lambda _, x: [network(x)], [x], is_checked=True)
        cpu_tuning.use_onednn(traced.graph)
        x[0, 0] = torch.nan
        got = traced.graph(x, *traced.constants)[0]
        torch.testing.assert_close(got, network(x), equal_nan=True)
    assert traced.graph.code.count("marlspec.layer") == 2


@pytest.mark.slow
def test_so_they_do_in_the_native_loop(monkeypatch):
    monkeypatch.setattr(cpu_tuning, "LARGE_LAYER", 1)
    network = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 2))
    policy = TensorDictModule(network, linear().in_keys, linear().out_keys)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*cannot compile this step inside a loop")
        batch = rollout(Still().compile(policy=policy), policy)
    assert_close(batch, rollout(Still(), policy))


def test_inductor_is_left_as_it_was():
    from torch._inductor.codegen.cpp import CppKernelProxy
    from torch._inductor.ir import StorageBox

    def methods():
        return {CppKernelProxy.codegen_nodes, StorageBox.mark_reuse}

    usual, tuning = methods(), cpu_tuning
    with (
        pytest.raises(KeyError),
        tuning.vectors_only_where_full(),
        tuning.storing_what_is_broadcast(),
    ):
        assert methods().isdisjoint(usual)
        raise KeyError
    assert methods() == usual


@pytest.mark.parametrize(
    "keep", [lambda x: x, lambda x: x[1, 2:], torch.detach, torch.Tensor.numpy]
)
def test_a_batchs_memory_is_filled_again_only_when_nothing_refers_to_it(keep, monkeypatch):
    monkeypatch.setattr(frames, "PAGED_BYTES", 1)
    env = fused(Drift(), steady)

    def seen():
        return env.rollout(11, steady, break_when_any_done=False)[SEEN]

    held = keep(seen())
    expected, addresses = torch.as_tensor(held).clone(), set()
    for _ in range(5):
        last = seen()  # while the one before it is still held
        addresses.add(last.data_ptr())
    assert torch.as_tensor(held).equal(expected) and len(addresses) == 2


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("dim", [0, -1])
def test_the_tiny_sort_is_torchs_stable_one(dim, descending):
    values = torch.tensor([-torch.inf, -1, 0, 0, 2, torch.inf, torch.nan])
    for x in (values[torch.randint(7, (6, 50, 5))], torch.randint(3, (6, 50, 5))):
        expected = x.sort(dim=dim, descending=descending, stable=True)
        got = cpu_tuning.tiny_sort(x, dim, descending)
        torch.testing.assert_close(got, tuple(expected), rtol=0, atol=0, equal_nan=True)


def test_floor_division_is_the_eager_one():
    a, b = torch.arange(-40, 40)[:, None] / 10, torch.tensor([0.1, -0.1, 0.3, 2, 0])
    got, expected = cpu_tuning.floor_divide(a, b), a // b
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def test_a_missing_private_call_is_blamed_on_torchs_version(monkeypatch):
    monkeypatch.delattr(torch.compiler, "_compile_session_context")
    with pytest.raises(RuntimeError, match=re.escape(f"with torch {torch.__version__}")):
        rollout(fused(Still(), steady), steady)


def test_one_sample_has_the_weights_and_never_draws_a_zero():
    weights = torch.tensor([0.0, 0.2, 0.8, 0.0])
    drawn = cpu_tuning.one_sample(weights.expand(20_000, 4), 1).flatten()
    shares = drawn.bincount(minlength=4) / 20_000
    torch.testing.assert_close(shares, weights, rtol=0.05, atol=0)


def test_equal_work_is_merged_and_equal_draws_are_not():
    def step(_, x):
        return [x + 1, x + 1, x + 1.0, torch.poisson(x), torch.poisson(x)]

    traced = trace(step, [x := torch.full([50], 100.0)], is_checked=False)
    cpu_tuning.without_duplicates(traced.graph).recompile()
    *_, first, second, _ = traced.graph(x)
    assert traced.graph.code.count("aten.add") == 2 and not first.equal(second)
