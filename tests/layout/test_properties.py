"""What must hold for every layout."""

import itertools
import math
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import Noise, StatefulNoise, assert_same, layouts
from torchrl.envs import EnvBase, TransformedEnv, check_env_specs

import marlspec as ms
from marlspec.envs.drivers import rollouts


@given(layouts())
def test_samples_of_the_specs_validate(layout):
    torch.manual_seed(0)
    specs = layout.build()
    data = specs.observation.rand()
    for spec in (specs.action, specs.reward, specs.done):
        layout.validate(sample := spec.rand())
        data.update(sample)
    layout.validate(data)


def corruptions(leaf, value):
    yield "missing_key", None
    yield "wrong_dtype", value.to(torch.int16)
    yield None, torch.stack([value] * 7, -1)
    if value.is_floating_point():
        for bad in (math.nan, math.inf):
            yield "non_finite", value.flatten().index_fill(0, torch.tensor(0), bad).view_as(value)
    if leaf.stored().one_hot:
        yield "wrong_encoding", value + 2
    elif leaf.high is not None and (leaf.high < 100).all():
        yield "out_of_range", torch.full_like(value, 101)
    if leaf.kind == "flag" and leaf.key == ("done",):
        yield "done_mismatch", ~value


@given(layouts(), st.data())
def test_any_single_corruption_is_refused_under_its_key(layout, data):
    env = Noise(layout, preflight=False)
    env.set_seed(0)
    step = env.rand_step(env.reset())
    layout.validate(step)
    leaf = data.draw(st.sampled_from(list(layout.leaves.values())))
    key = leaf.key if leaf.kind == "action" else ("next", *leaf.key)
    for code, value in corruptions(leaf, step[key]):
        broken = step.exclude(key) if value is None else step.clone().set(key, value)
        with pytest.raises(ms.SpecError) as error:
            layout.validate(broken)
        first, *others = sorted(error.value.problems, key=lambda p: p.key != leaf.key)
        assert first.key == leaf.key
        assert code in (None, first.code)
        assert not others


@given(layouts())
def test_a_layout_pickles_and_resizes_back(layout):
    assert pickle.loads(pickle.dumps(layout)) == layout
    bigger = layout.resize(envs=7, red=5)
    assert bigger != layout
    assert bigger.resize(envs=layout.envs, red=layout.group_map["red"]) == layout
    assert hash(bigger) == hash(layout.resize(red=5).resize(envs=7))


@settings(max_examples=25)
@given(layouts())
def test_torchrl_accepts_the_env_and_its_layout_reads_back(layout):
    env = Noise(layout)
    check_env_specs(env, seed=0)
    read = ms.Layout.from_env(TransformedEnv(env))
    assert read.group_map == layout.group_map
    assert {k: (x.shape, x.dtype) for k, x in read.leaves.items()} == {
        k: (x.shape, x.dtype) for k, x in layout.leaves.items()
    }
    read.validate(env.reset())


def with_policy_keys(env, data):
    """Random actions, plus the memory and log-probabilities that a policy would add."""
    env.rand_action(data)
    data["red", "log_prob"] = torch.rand(env.shape_of("red"))
    data["memory", "hidden"] = data.get(("memory", "hidden"), torch.zeros(*env.batch_size, 2)) + 1
    return data


@given(layouts(), st.sampled_from([Noise, StatefulNoise]), st.booleans())
def test_the_planned_step_matches_torchrl(layout, cls, track):
    runs = []
    for step in (cls.step_and_maybe_reset, EnvBase.step_and_maybe_reset):
        env = cls(layout, track=track, preflight=False)
        env.set_seed(1)
        torch.manual_seed(2)
        data, seen = env.reset(), []
        for _ in range(8):
            stepped, data = step(env, with_policy_keys(env, data))
            seen += [stepped, data.copy()]
        runs.append(seen)
    for planned, generic in zip(*runs):
        assert_same(planned, generic)


@settings(max_examples=30)
@given(layouts(), st.sampled_from([1, 7, 9]), st.booleans())
def test_the_planned_rollout_matches_torchrl(layout, steps, irregular):
    runs = []
    for rollout in (Noise.rollout, EnvBase.rollout):
        env, calls = Noise(layout, preflight=False), itertools.count()

        def policy(td, env=env, calls=calls):
            td["varying"] = torch.ones(*td.batch_size, 1 + (irregular and next(calls) > 4))
            return with_policy_keys(env, td)

        env.set_seed(1)
        torch.manual_seed(2)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(rollouts, "CHUNK_ELEMENTS", 0)
            patch.setattr(rollouts, "CHUNK_STEPS", 3)
            runs.append(rollout(env, steps, policy, break_when_any_done=False, trust_policy=True))
    assert runs[0].names == runs[1].names
    assert type(runs[0]) is type(runs[1])
    for planned, generic in zip(*(run.unbind(-1) for run in runs), strict=True):
        assert_same(planned, generic)
