"""Generated layouts, and an env that runs any layout on random values."""

import math

import torch
from hypothesis import strategies as st

import marlspec as ms
from marlspec.layout.flat import nest
from marlspec.layout.leaves import OBSERVED

SIZES = st.integers(1, 3)
NAMED = ["asset=3", "pair=2"]


@st.composite
def bounds(draw, shape, integer):
    kind = draw(st.sampled_from(["none", "scalar", "low", "high", "each", "mixed"]))
    low = draw(st.integers(0, 5) if integer else st.floats(-5, 5, width=16))
    if kind in ("each", "mixed") and shape and isinstance(shape[-1], int):
        lows = [low + i for i in range(shape[-1])]
        highs = [value + 2 for value in lows]
        return lows, highs if kind == "each" else [math.inf, *highs[1:]]
    return {"none": (None, None), "low": (low, None), "high": (None, low)}.get(kind, (low, low + 3))


@st.composite
def features(draw, role, groups, variable):
    axes = SIZES | st.sampled_from(NAMED + groups)
    shape = draw(st.lists(axes, max_size=2))
    options = {}
    if role == "observe":
        options["history"] = draw(st.sampled_from([None, None, None, 1, 3]))
        if variable and draw(st.integers(0, 4)) == 0:
            shape = ["time<=4", *shape]
    kind = draw(st.sampled_from(["real", "real", "integer", "flag", "choice", "choice"]))
    if kind == "flag":
        return ms.Flag(shape, **options)
    if kind == "choice":
        n = draw(st.integers(1, 4) | st.lists(st.integers(1, 4), min_size=1, max_size=3))
        shape = [*shape, len(n)] if isinstance(n, list) else shape
        masked = role == "act" and draw(st.booleans())
        return ms.Choice(n, shape, draw(st.booleans()), masked, **options)
    if kind == "integer":
        dtype = draw(st.sampled_from([torch.int64, torch.int32, torch.uint8]))
        return ms.Integer(shape, *draw(bounds(shape, True)), dtype, **options)
    dtype = draw(st.sampled_from([torch.float32, torch.float64]))
    return ms.Real(shape, *draw(bounds(shape, False)), dtype, **options)


@st.composite
def feature_trees(draw, role, groups, variable):
    def one():
        return draw(features(role, groups, variable))

    form = draw(st.sampled_from(["bare", "bare", "dict", "nested"]))
    if form == "bare":
        return one()
    if form == "dict":
        return {f"{role}_a": one(), f"{role}_b": one()}
    return {f"{role}_a": one(), f"{role}_deep": {"c": one()}}


@st.composite
def layouts(draw, variable=True, envs=None):
    if envs is None:
        envs = st.none() | st.integers(1, 4) | st.tuples(SIZES, SIZES)
    layout = ms.Layout(draw(envs), draw(st.none() | st.integers(1, 5)))
    names = ["red", "blue"][: draw(st.integers(1, 2))]
    for name in names:
        size = draw(SIZES)
        layout = layout.group(
            name,
            [f"{name}-{i}" for i in range(size)] if draw(st.booleans()) else size,
            observe=draw(feature_trees("observe", names, variable)),
            act=draw(feature_trees("act", names, variable)),
            reward=draw(st.sampled_from([ms.Real(1), ms.Real(1, low=-1, high=1), None])),
            info=draw(st.none() | st.fixed_dictionaries({"note": features("info", names, False)})),
            mortal=draw(st.booleans()),
        )
    rewarded = any(leaf.kind == "reward" for leaf in layout.leaves.values())
    return layout.shared(
        observe=draw(
            st.none() | st.fixed_dictionaries({"state": features("observe", names, False)})
        ),
        reward=ms.Real(1) if not rewarded or draw(st.booleans()) else None,
    )


def draw_values(leaves):
    """A valid random tensor for each leaf, by key."""
    values = {}
    for leaf in leaves:
        if leaf.kind == "action_mask":
            sizes = leaf.n if isinstance(leaf.n, tuple) else (leaf.n,)
            last_options = torch.cat([torch.arange(n) == n - 1 for n in sizes])
            value = (torch.rand(leaf.shape) < 0.5) | last_options
        elif leaf.one_hot:
            slots = leaf.slots(torch.zeros(leaf.shape)).shape[:-1]
            value = leaf.encode((torch.rand(slots) * torch.tensor(leaf.n)).long())
        elif leaf.dtype is torch.bool:
            value = torch.rand(leaf.shape) < 0.5
        else:
            value = (9 * torch.rand(leaf.shape)).to(leaf.dtype)
            if leaf.low is not None or leaf.high is not None:
                value = value.clamp(leaf.low, leaf.high)
        values[leaf.key] = value
    return values


def of_kind(layout, *kinds):
    return [leaf.frame() for leaf in layout.leaves.values() if leaf.kind in kinds]


class Noise(ms.FunctionalEnv):
    """Observes its own random state, and ends episodes at random."""

    def initial(self):
        return nest(draw_values(of_kind(self.layout, *OBSERVED)))

    def transition(self, state, action):
        reward = nest(draw_values(of_kind(self.layout, "reward")))
        return ms.Step(self.initial(), reward, torch.rand(*self.batch_size, 1) < 0.3)

    def observe(self, state):
        return state


class StatefulNoise(ms.Env):
    def _reset(self, tensordict, **kwargs):
        return self.pack(nest(draw_values(of_kind(self.layout, *OBSERVED))))

    def _step(self, tensordict):
        values = nest(draw_values(of_kind(self.layout, *OBSERVED, "reward")))
        return self.pack(values, terminated=torch.rand(*self.batch_size, 1) < 0.3)


def scripted(layout):
    """A maker of envs that draw nothing: they show fixed frames in turn, and end at odd times."""
    frames = [draw_values(of_kind(layout, *OBSERVED, "reward")) for _ in range(3)]
    earned = {leaf.key for leaf in of_kind(layout, "reward")}
    ends = 2 + torch.arange(layout.batch_size.numel()).view(*layout.batch_size, 1) % 3

    def frame(at, rewards):
        shown = {}
        for key, value in frames[0].items():
            if (key in earned) == rewards:
                turn = (at % 3).view(*layout.batch_size, *[1] * (value.ndim - at.ndim + 1))
                later = torch.where(turn == 1, frames[1][key], frames[2][key])
                shown[key] = torch.where(turn == 0, value, later)
        return nest(shown)

    class Scripted(ms.FunctionalEnv):
        def initial(self):
            return {"t": torch.zeros_like(ends), "level": torch.zeros_like(ends)}

        def restart(self, state):
            return {"t": torch.zeros_like(ends), "level": state["level"] + 1}

        def transition(self, state, action):
            t = state["t"] + 1
            return ms.Step(state | {"t": t}, frame(t, True), t >= ends)

        def observe(self, state):
            return frame(state["t"] + state["level"], False)

    return lambda: Scripted(layout, preflight=False, track=True)


def assert_same(first, second):
    """Equal keys, batch sizes, dtypes and values, at every level."""
    assert set(first.keys()) == set(second.keys())
    assert first.batch_size == second.batch_size
    for key, value in first.items():
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close(value, second[key], rtol=0, atol=0, msg=f"{key} differs")
        else:
            assert_same(value, second[key])
