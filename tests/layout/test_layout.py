"""Describing: what is built, and what is refused."""

import math

import numpy as np
import pytest
import torch
from torchrl.data import Bounded, Categorical, MultiCategorical, OneHot, Unbounded
from torchrl.envs import PendulumEnv, SerialEnv, TicTacToeEnv

import marlspec as ms

BASE = ms.Layout(envs=2, horizon=200)
MARKET = (
    BASE.group(
        "traders",
        5,
        observe={
            "prices": ms.Real("asset=13", low=0, high=np.arange(1, 14)),
            "date": ms.Integer(1),
        },
        act=ms.Choice(3, "asset"),
    )
    .group(
        "regulators",
        ["north", "south"],
        observe=ms.Real("traders 2"),
        act=ms.Choice(4, masked=True),
        mortal=True,
    )
    .shared(observe={"state": ms.Real(65)}, info={"step_count": ms.Integer(1)})
)


def group(name="g", agents=3, layout=BASE, **features):
    return layout.group(name, agents, **{"observe": ms.Real(1), "act": ms.Real(1), **features})


def shapes(spec):
    return {key: tuple(leaf.shape) for key, leaf in spec.items(True, True)}


def test_specs_have_the_layout_that_torchrl_expects():
    specs = MARKET.build()
    assert shapes(specs.observation) == {
        ("traders", "prices"): (2, 5, 13),
        ("traders", "date"): (2, 5, 1),
        ("regulators", "observation"): (2, 2, 5, 2),
        ("regulators", "action_mask"): (2, 2, 4),
        ("regulators", "alive"): (2, 2, 1),
        "state": (2, 65),
        ("info", "step_count"): (2, 1),
    }
    assert shapes(specs.action) == {
        ("traders", "action"): (2, 5, 13),
        ("regulators", "action"): (2, 2),
    }
    assert shapes(specs.reward)["traders", "reward"] == (2, 5, 1)
    assert shapes(specs.done) == dict.fromkeys(("done", "terminated", "truncated"), (2, 1))
    assert specs.observation["traders"].shape == (2, 5)
    assert specs.group_map["regulators"] == ["north", "south"]
    assert MARKET.build(batched=False).action["traders", "action"].shape == (5, 13)


@pytest.mark.parametrize(
    ("feature", "spec", "shape"),
    [
        (ms.Real(2), Unbounded, (2,)),
        (ms.Integer((), 0, 4), Bounded, ()),
        (ms.Choice(4), Categorical, ()),
        (ms.Choice(4, 2, one_hot=True), OneHot, (2, 4)),
        (ms.Choice([4, 2]), MultiCategorical, (2,)),
    ],
)
def test_each_feature_maps_to_its_spec(feature, spec, shape):
    built = group(act=feature).build().action["g", "action"]
    assert isinstance(built, spec)
    assert built.shape == (2, 3, *shape)


def test_resize_follows_groups_and_leaves_the_original():
    resized = MARKET.resize(envs=(3, 4), traders=7, regulators=3, horizon=None)
    assert resized.leaves["regulators", "observation"].shape == (3, 4, 3, 7, 2)
    assert resized.group_map["regulators"] == ["north", "south", "regulators_2"]
    assert (resized.envs, resized.horizon, MARKET.envs, MARKET.horizon) == ((3, 4), None, 2, 200)
    with pytest.raises(AttributeError):
        MARKET.horizon = 3


def test_groups_may_see_each_other():
    half = group("cats", 2, observe=ms.Real("mice 2"))
    with pytest.raises(ms.SpecError, match="'mice' has no size"):
        half.build()
    whole = group("mice", 4, half, observe=ms.Real("cats=2 2")).resize(cats=3, mice=6)
    assert whole.leaves["cats", "observation"].shape == (2, 3, 6, 2)
    assert whole.leaves["mice", "observation"].shape == (2, 6, 3, 2)


def test_a_flat_bound_is_per_feature_and_a_column_is_per_agent():
    def high(bound):
        layout = group(observe=ms.Real(3, 0, bound))
        return layout.build().observation["g", "observation"].space.high[0].tolist()

    assert high([1, 2, 3]) == [[1, 2, 3]] * 3
    assert high([[1], [2], [3]]) == [[1] * 3, [2] * 3, [3] * 3]


def test_bounds_are_copied_and_compare_by_value():
    tensor = torch.tensor([1.0, 2.0])
    feature = ms.Real(2, high=tensor)
    tensor += 5
    assert feature == ms.Real(2, high=[1, 2]) == ms.Real(2, -math.inf, np.array([2, 1])[::-1])
    assert ms.Integer(1, high=2**62 + 1).high.item() == 2**62 + 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("low", "high"),
    [(0, None), (None, -5), (-math.inf, math.inf), ([0, -math.inf], [1, math.inf]), (-100, None)],
)
def test_open_bounds_sample_finite_values(low, high, dtype):
    layout = group(act=ms.Real(2, low, high, dtype)).resize(envs=200)
    sample = layout.build().action.rand()
    layout.validate(sample)
    assert ms.RandomPolicy(layout)(sample)["g", "action"].abs().max() <= 100


def test_keys():
    keys = MARKET.keys("regulators")
    assert keys.action_mask == ("regulators", "action_mask")
    assert (keys.alive, keys.shared) == (("regulators", "alive"), (("state",),))
    assert group(reward=None).shared(reward=ms.Real(1)).keys("g").reward == ("reward",)
    with pytest.raises(ms.SpecError, match=r"traders\.prices, traders\.date"):
        MARKET.keys("traders").observation  # noqa: B018
    with pytest.raises(ms.SpecError, match="did you mean 'traders'"):
        MARKET.keys("trader")


def test_the_tree_names_axes():
    assert "float32[env=2, agent=2, traders=5, 2]" in str(MARKET)
    assert "regulators: 2 agents (north, south)" in str(MARKET)


def test_from_env_reads_torchrls_own_envs():
    env = SerialEnv(2, PendulumEnv)
    layout = ms.Layout.from_env(env)
    assert layout.leaves["action",].high == 2
    layout.validate(env.rollout(3))
    assert ms.Layout.from_env(TicTacToeEnv()).leaves["action",].n == 9


def nested(depth):
    return {"a": nested(depth - 1)} if depth else ms.Real(1)


CYCLE = {}
CYCLE["a"] = CYCLE
REFUSED = {
    "crossed at index \\[1\\]": lambda: ms.Real(2, [0, 2], [1, 1]),
    "NaN": lambda: ms.Real(1, math.nan),
    "no value fits": lambda: ms.Real(1, low=math.inf),
    "does not broadcast to \\[agent, 13\\]": lambda: ms.Real(13, [0] * 12),
    "does not broadcast to \\[agent=3, 1\\]": lambda: group(observe=ms.Real(1, [[0], [0]])),
    "does not broadcast to \\[agent=4": lambda: group(act=ms.Real(1, [[0]] * 3)).resize(g=4),
    "not numeric": lambda: ms.Real(1, "low"),
    "not whole": lambda: ms.Integer(1, 0.5),
    "does not fit in torch.uint8": lambda: ms.Integer(1, 0, 256, torch.uint8),
    "cannot have dtype": lambda: ms.Real(1, dtype=torch.int64),
    "two sizes": lambda: group(observe=ms.Real("a=2"), act=ms.Real("a=3")),
    "group's size": lambda: group(observe=ms.Real("g=2")),
    "cannot read the axis": lambda: ms.Real("a=b"),
    "cannot have size None": lambda: ms.Real((None, 10)),
    "axis name 'env' is reserved": lambda: group(observe=ms.Real("env=2 3")),
    "group is declared twice": lambda: group(layout=group()),
    "key is declared twice": lambda: group(observe={"x": ms.Real(1)}, act={"x": ms.Real(1)}),
    "g: this key is declared twice": lambda: group().shared(observe={"g": ms.Real(1)}),
    "action_mask: this key": lambda: group(
        observe={"action_mask": ms.Flag(2)}, act=ms.Choice(2, masked=True)
    ),
    "named twice": lambda: group(agents=["a", "a"]),
    "also in the group": lambda: group("h", ["g_0"], group()),
    "'done' is reserved": lambda: group(observe={"done": ms.Flag(1)}),
    "'next' is reserved": lambda: group("next"),
    "'envs' is reserved": lambda: group("envs"),
    "mortal=True": lambda: group(observe={"alive": ms.Flag(1)}),
    "would not end an episode": lambda: BASE.shared(observe={"is_terminated": ms.Flag(1)}),
    "at least 1": lambda: group(agents=0),
    "whole number, got 2.0": lambda: ms.Layout(2.0),
    "whole number, got True": lambda: ms.Choice(True),
    "single string": lambda: group(agents="abc"),
    "expected a feature": lambda: group(observe=3),
    "only an action": lambda: group(observe=ms.Choice(2, masked=True)),
    "only an observation": lambda: group(act=ms.Real(1, history=2)),
    "cannot vary": lambda: group(act=ms.Real("n<=3")),
    "trailing axis": lambda: group(reward=ms.Real(())),
    "slot sizes": lambda: ms.Choice([2, 3], 3),
    "did you mean 'envs'": lambda: BASE.resize(env=3),
    "at most 8 axes": lambda: ms.Real("1 " * 100_000),
    "at most 8 deep": lambda: group(observe=nested(9)),
    "nest at most": lambda: group(observe=CYCLE),
    "past the limit": lambda: group(observe=ms.Real((10**6, 10**6))),
    "limit of 1,000,000": lambda: group(agents=range(10**12)),
    "at most 4,096 features": lambda: group(
        observe=dict.fromkeys(map(str, range(10**5)), ms.Flag(1))
    ),
    "NaN or infinity at index \\[1, 0\\]": lambda: ms.Real.from_data([[1.0], [math.nan]]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_bad_description_is_refused_with_a_fix(message):
    with pytest.raises(ms.SpecError, match=message) as error:
        REFUSED[message]()
    assert error.value.problems[0].hint
