"""Any TorchRL spec as a feature, and any env's specs read into a layout and built back."""

import pickle
import warnings

import pytest
import torch
from habits import HABITS
from tensordict import NonTensorData, TensorDict, tensorclass
from torchrl import data
from torchrl.data import (
    Binary,
    Bounded,
    Categorical,
    Composite,
    MultiCategorical,
    MultiOneHot,
    NonTensor,
    OneHot,
    Unbounded,
)
from torchrl.envs import EnvBase, PendulumEnv, StepCounter, TransformedEnv, check_env_specs

import marlspec as ms
from marlspec.compare.layouts import compare
from marlspec.envs.by_hand import specs_of
from marlspec.layout.source import as_python
from marlspec.training import Wiring

INF = float("inf")
SPECS = [
    Binary(5, dtype=torch.int64),
    Binary(2, dtype=torch.float32),
    Binary(2, dtype=torch.bool),
    Categorical(2, (3,), dtype=torch.bool),
    Categorical(3, (1,), dtype=torch.bool),
    Categorical(3, dtype=torch.float32),
    OneHot(4, (2, 4), dtype=torch.float32),
    MultiOneHot([2, 3]),
    MultiCategorical([2, 3]),
    MultiCategorical([[2, 3], [4, 5]]),
    Bounded(0, 9, (2,), dtype=torch.int16),
    Bounded(0, 2**63 - 1, (), dtype=torch.int64),
    Bounded(0, INF, (2,)),
    Bounded(-INF, INF, (2,), dtype=torch.float16),
    Bounded(0, torch.finfo().max, (2,)),
    Bounded(torch.tensor([-INF, 0]), torch.tensor([1, INF])),
    Bounded(0, 1, (2,), dtype=torch.bool),
    Unbounded((2,), dtype=torch.bool),
    Unbounded((2, 0)),
    Unbounded((), dtype=torch.uint8),
]


def assert_survives(layout, folder):
    """Every way to store a layout gives it back."""
    for name in ("layout.yaml", "layout.json"):
        layout.save(folder / name)
        assert ms.Layout.load(folder / name) == layout
    scope = {}
    exec(as_python(layout.to_dict()), scope)
    assert scope["layout"] == layout == pickle.loads(pickle.dumps(layout))
    assert compare(layout, scope["layout"], "").problems == []
    assert "<table" in layout._repr_html_() and str(layout)


@pytest.mark.parametrize("spec", SPECS, ids=lambda x: f"{type(x).__name__}-{x.dtype}")
def test_a_spec_is_built_back_as_it_came(spec, tmp_path):
    layout = ms.Layout(4).group("a", 3, observe=spec, act=spec).resize(a=5)
    built = layout.build().action["a", "action"]
    assert (type(built), built.shape, built.dtype) == (type(spec), (4, 5, *spec.shape), spec.dtype)
    if isinstance(spec, Bounded):
        assert (built.low == spec.low).all() and (built.high == spec.high).all()
    elif isinstance(spec, MultiCategorical):
        assert (built.nvec == spec.nvec).all()
    else:
        assert built == spec.expand(built.shape)
    assert_survives(layout, tmp_path)
    layout.validate(ms.RandomPolicy(layout)(TensorDict(batch_size=[4])))


@pytest.mark.parametrize(
    "spec", [Categorical(3, (1,), dtype=torch.float32), Binary(1, dtype=torch.float32)]
)
def test_a_discrete_spec_of_floats_takes_only_whole_numbers(spec):
    with pytest.raises(ms.SpecError, match="not a whole number"):
        ms.Layout(None).shared(act=spec).validate(TensorDict({"action": torch.tensor([0.5])}))


def test_a_spec_with_no_feature_is_kept_and_a_file_refuses_it():
    spec = data.Choice([Bounded(0, 1, (2,)), Bounded(5, 6, (2,))])
    layout = ms.Layout(4).shared(observe={"x": spec}, act=ms.Choice(2))
    assert layout.build().observation["x"] == spec.expand(4, 2)
    assert pickle.loads(pickle.dumps(layout)) == layout
    with pytest.raises(ms.SpecError, match="x: a layout file cannot hold this Choice"):
        layout.to_dict()


class SpecsOnly(EnvBase):
    def __init__(self, **specs):
        super().__init__(batch_size=[4])
        for name, leaves in specs.items():
            setattr(self, f"full_{name}_spec", Composite(leaves, shape=[4]))

    _reset = _step = _set_seed = lambda *_, **__: None


class Built(ms.Env):
    _reset = _step = lambda *_, **__: None


def team(shape=(4, 3), **leaves):
    return Composite(leaves, shape=shape)


def flag(*shape):
    return Categorical(2, (4, *shape), dtype=torch.bool)


X, ACT, PAY = Unbounded((4, 3, 2)), Categorical(5, (4, 3)), Unbounded((4, 3, 1))
ENVS = {
    "reserved names": lambda: SpecsOnly(
        observation={"action": X, "is_done": flag(1), "alive": X, "_own": X, "a.b": X},
        action={"action": ACT},
        reward={"gain": Unbounded((4,), dtype=torch.int64)},
    ),
    "an observed last action": lambda: SpecsOnly(observation={"move": X}, action={"move": ACT}),
    "a group called policy": lambda: SpecsOnly(
        observation={"policy": team(obs=X, done=PAY)}, action={"policy": team(action=ACT)}
    ),
    "shapes that differ by spec": lambda: SpecsOnly(
        observation={"a": team((4,), obs=X, hub=Unbounded((4, 7)))},
        action={"a": team(action=ACT)},
        reward={"a": team((4,), reward=Unbounded((4, 1)))},
    ),
    "teams": lambda: SpecsOnly(
        observation={x: team((4,), agents=team(obs=X)) for x in ("red", "blue")},
        action={x: team((4,), agents=team(action=ACT)) for x in ("red", "blue")},
    ),
    "a deep Composite and an empty one": lambda: SpecsOnly(
        observation={"a": team(near=team((4, 3, 2), x=X), info=team())},
        action={"a": team(action=ACT)},
    ),
    "masks of each class": lambda: SpecsOnly(
        observation={
            "a": team(action_mask=flag(3, 5), alive=flag(3, 1)),
            "b": team(action_mask=Binary(5, (4, 3, 5), dtype=torch.bool), alive=flag(3)),
            "c": team(action_mask=Binary(5, (4, 3, 5), dtype=torch.int8)),
        },
        action={name: team(action=ACT) for name in "abc"},
    ),
    "agents' flags at the root": lambda: SpecsOnly(
        action={"a": team(action=MultiCategorical([2, 3, 4], (4, 3)))},
        done={"done": flag(3, 1), "lost": flag(3, 1)},
    ),
    "bounds for each agent": lambda: SpecsOnly(
        action={"a": team(action=Bounded(0, torch.tensor([1, 2, INF]).expand(4, 3), (4, 3)))}
    ),
    "inputs and text": lambda: SpecsOnly(
        observation={"a": team(says=NonTensor((4, 3), example_data="hello"))},
        action={"a": team(action=ACT)},
        state={"a": team(bias=X), "seed": NonTensor((4,))},
    ),
    "pendulum": PendulumEnv,
    **{name: lambda x=x: TransformedEnv(Built(x)) for name, x in HABITS.items()},
}


@pytest.mark.parametrize("make", ENVS.values(), ids=ENVS)
def test_an_envs_specs_are_read_and_built_back(make, tmp_path):
    env = make()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        layout = ms.Layout.from_env(env)
    old, new = specs_of(env), specs_of(Built(layout))
    assert old.keys() == new.keys()
    for place, spec in old.items():
        assert type(spec) is type(new[place])
        assert spec.shape == new[place].shape if isinstance(spec, NonTensor) else spec == new[place]
    assert_survives(layout, tmp_path)


def test_groups_are_found_wherever_they_lie():
    found = {name: ms.Layout.from_env(make()) for name, make in ENVS.items()}
    assert found["teams"].groups == {"red_agents": 3, "blue_agents": 3}
    assert found["teams"].keys("red_agents").action == ("red", "agents", "action")
    assert found["shapes that differ by spec"].keys("a").shared == (("a", "hub"),)
    masks = [found["masks of each class"].keys(x).action_mask for x in "abc"]
    assert masks == [("a", "action_mask"), ("b", "action_mask"), None]
    loose = ms.Layout.from_env(SpecsOnly(action={"a": team((4,), action=X)}))
    assert loose.resize(a=6).build().action["a"].shape == (4,) and loose.groups == {"a": 3}


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (Bounded(0, torch.arange(1.0, 5), (4,)), "x: its bounds differ between envs"),
        (Unbounded((4, -1)), "x_mask: a layout adds this padding mask"),
    ],
)
def test_what_cannot_be_built_back_is_named(spec, message):
    with pytest.warns(UserWarning, match=message):
        ms.Layout.from_env(SpecsOnly(observation={"x": spec}))


def test_sizes_follow_their_formulas(tmp_path):
    layout = (
        ms.Layout(2)
        .group("a", 3, observe=ms.Real("a-1 2*b+k"), act=ms.Choice("b + 5", masked=True))
        .group("b", 4, observe=ms.Real("k=2 a*2-b+4"), act=None)
    )
    assert_survives(layout, tmp_path)
    leaves = layout.resize(a=1, b=5, k=7).leaves
    assert leaves["a", "observation"].shape == (2, 1, 0, 17)
    assert leaves["a", "action_mask"].shape == (2, 1, 10)
    assert leaves["b", "observation"].shape == (2, 5, 7, 1)
    with pytest.raises(
        ms.SpecError, match=r"b\.observation: the axis a\*2-b\+4 would have the size -3"
    ):
        layout.resize(a=1, b=9)


def test_a_formula_is_proved_at_all_sizes():
    class Others(ms.FunctionalEnv):
        layout = ms.Layout(2).group("a", 4, observe=ms.Real("a-1"), act=ms.Real(1))

        def initial(self):
            return {"x": torch.rand(*self.shape_of("a"), 1)}

        def transition(self, state, action):
            return ms.Step({"x": state["x"] + action["a"]}, state["x"])

        def observe(self, state):
            return state["x"] * state["x"][:, 1:].transpose(1, 2)

    assert ms.prove(Others).proved


def group(**options):
    return ms.Layout(2).group("a", 3, **{"observe": ms.Real(1), "act": ms.Choice(2)} | options)


REFUSED = {
    "cannot read the axis 'a\\*a'": lambda: ms.Real("a*a"),
    "cannot read the axis": lambda: ms.Real("__import__('os')"),
    "cannot read the number": lambda: ms.Choice("a/2"),
    "the axis 'b' has no size": lambda: group(observe=ms.Real("b+1")).build(),
    "must be at least 1": lambda: group(act=ms.Choice("a-3")),
    "the list has 2 entries": lambda: group(act=[ms.Choice(2), ms.Choice(3)]),
    "cannot stack agents' specs": lambda: group(act=[ms.Choice(2), ms.Choice(3), ms.Real(1)]),
    "cannot be empty": lambda: group(act=[ms.Choice(2), ms.Choice(3), None]),
    "declare it in a group": lambda: group().shared(observe=[ms.Real(1)]),
    "holds a mask": lambda: group(act=Categorical(2, mask=torch.ones(2, dtype=torch.bool))),
    "shape \\[2, 3\\], which a dict": lambda: group(observe=team((2, 3), x=Unbounded((2, 3)))),
    "cannot be built as 'OneHot'": lambda: ms.Real(1, spec=OneHot),
    "a Binary holds 0 and 1": lambda: ms.Integer(1, spec=Binary),
    "a.legal, is not declared": lambda: group(act=ms.Choice(2, masked="legal")).build(),
    "as the mask of a.action": lambda: group(act=ms.Choice(2, masked="observation")),
    "flags= takes done": lambda: group(flags={"dnoe": ms.Flag(1)}),
    "in one shape": lambda: group(flags={"done": ms.Flag(1), "truncated": ms.Flag(2)}),
    "does not fit a.observation": lambda: group().composite("a", 4).build(),
    "no leaf lies in": lambda: group().composite("b", ()).build(),
    "share one Composite": lambda: group().group("b", 2, observe=None, act=None, key=("a", "b")),
    "did you mean 'observation'": lambda: group().leaf("x", "observe", ms.Real(1)),
    "a.observation: this key": lambda: group().leaf(("a", "observation"), "info", ms.Real(1)),
    "the group has no feature": lambda: group(observe=None, act=None, reward=None).build(),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_bad_declaration_is_refused_with_a_fix(message):
    with pytest.raises(ms.SpecError, match=message) as error:
        REFUSED[message]()
    assert error.value.problems[0].hint


@pytest.mark.parametrize(
    ("new", "message", "breaks"),
    [
        (group(flags=True), "the flag was added", False),
        (group(key=("team", "a")), "the group's key changed", True),
        (group().composite("a", ()), "the Composite's axes", False),
        (group(observe=ms.Real(1, spec=Bounded)), "the class of its spec", False),
        (group(inputs=ms.Real(1)), "the input was added", False),
        (group(info=NonTensor()), "(NonTensor) was added", False),
        (group(act=[ms.Choice(2), ms.Choice(2), ms.Choice(3)]), "was removed", True),
    ],
)
def test_a_diff_shows_each_habit(new, message, breaks):
    report = compare(group(), new, "")
    assert any(message in problem.message for problem in report.problems)
    assert bool(report.errors) == breaks


class Tasks(ms.FunctionalEnv):
    """Env i counts to i + 2, and says how far it is."""

    layout = group(info={"name": NonTensor(())}).shared(observe={"task": NonTensor(())})

    def initial(self):
        return {"t": torch.zeros(2, 1)}

    def transition(self, state, action):
        t = state["t"] + 1
        info = {"a": {"name": [["x", "y", "z"]] * 2}}
        return ms.Step({"t": t}, torch.zeros(2, 3, 1), t >= torch.tensor([[2], [3]]), info=info)

    def observe(self, state):
        return {"a": torch.zeros(2, 3, 1), "task": [f"step {int(t)}" for t in state["t"]]}


@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: TransformedEnv(x, StepCounter()), ms.validated]
)
def test_text_follows_partial_resets(wrap):
    batch = wrap(Tasks()).rollout(5, break_when_any_done=False)
    assert [[int(x[-1]) for x in row] for row in batch["task"]] == [
        [0, 1, 0, 1, 0],
        [0, 1, 2, 0, 1],
    ]
    assert batch[1, 4]["next", "a", "info", "name"] == ["x", "y", "z"]
    Tasks.layout.validate(batch)


def test_text_is_saved_checked_and_refused_where_it_cannot_go(tmp_path):
    env = Tasks()
    check_env_specs(env)
    torch.save(env.state_dict(), tmp_path / "env.pt")
    Tasks().load_state_dict(torch.load(tmp_path / "env.pt"))
    assert next(env.collect(steps=4)).shape == (2, 4)
    with pytest.raises(ms.SpecError, match="a compiled env cannot take an entry that is not"):
        env.compile()
    with pytest.warns(UserWarning, match="a.says is not a tensor"):
        Wiring(group(observe={"x": ms.Real(1), "says": NonTensor()}), "a")
    with pytest.raises(ms.SpecError, match="task: this key is missing"):
        type("Silent", (Tasks,), {"observe": lambda *_: {"a": torch.zeros(2, 3, 1)}})().reset()


class Pushed(ms.Env):
    """It keeps no state: the position and the mass come with each step."""

    layout = ms.Layout(2, horizon=3).shared(
        observe={"x": ms.Real(1)},
        act=ms.Choice(1),
        reward=ms.Real(1),
        inputs={"x": ms.Real(1), "mass": ms.Real(1, low=1), "note": NonTensor(())},
    )

    def _reset(self, tensordict, **kwargs):
        start = {"x": torch.zeros(2, 1), "mass": torch.tensor([[1.0], [2]])}
        return TensorDict(start | {"note": NonTensorData("new", batch_size=[2])}, [2])

    def _step(self, tensordict):
        x = tensordict["x"] + 1 / tensordict["mass"]
        return self.pack({"x": x}, reward=x)


def test_inputs_reach_the_step_and_are_validated():
    env = Pushed()
    batch = env.rollout(5, break_when_any_done=False)
    assert batch["next", "x"].squeeze(-1).tolist() == [[1, 2, 3, 1, 2], [0.5, 1, 1.5, 0.5, 1]]
    with pytest.raises(ms.SpecError, match=r"mass: 0\.5 is outside .*given to Pushed"):
        env.rand_step(env.reset().set("mass", torch.full((2, 1), 0.5)))
    with pytest.raises(ms.SpecError, match="cannot take inputs"):
        Tasks(group(inputs=ms.Real(1)))


@tensorclass
class Pose:
    x: torch.Tensor


def test_a_tensorclass_stays_one():
    class Posed(ms.Env):
        layout = ms.Layout(2).shared({"pose": {"x": ms.Real(1)}}, act=ms.Choice(2))
        layout = layout.composite("pose", (), data_cls=Pose)

        def _reset(self, tensordict=None, **kwargs):
            return TensorDict({"pose": Pose(torch.ones(2, 1), batch_size=[2])}, [2])

        _step = _reset

    assert isinstance(Posed().rollout(2)["next", "pose"], Pose)
    with pytest.warns(UserWarning, match="pose: .* leaves out the class Pose"):
        Posed.layout.to_dict()


def test_a_spec_set_by_hand_is_told_what_to_declare():
    class ByHand(Built):
        layout = group()

        def __init__(self, change):
            super().__init__()
            change(self)

    own = Composite(a=team((2, 3), done=Categorical(2, (2, 3, 1), dtype=torch.bool)), shape=[2])
    with pytest.raises(ms.SpecError, match=r"a\.done: .*sets its done spec by hand(.|\n)*flags="):
        ByHand(lambda env: setattr(env, "done_spec", own))
    with pytest.raises(ms.SpecError, match=r"x: .*observation spec(.|\n)*observe="):
        ByHand(lambda env: env.observation_spec.set("x", Unbounded((2, 1))))
    same = ByHand(lambda env: setattr(env, "action_spec", group().build().action))
    assert same.action_key == ("a", "action")


def test_overridden_keys_must_be_the_layouts():
    class Overrides(Built):
        done_keys = [("a", name) for name in ("done", "terminated", "truncated")]

    with pytest.raises(ms.SpecError, match=r"overrides done_keys(.|\n)*flags="):
        Overrides(group())
    assert Overrides(HABITS["agents alone"]).done_keys == Overrides.done_keys


def test_text_waits_follows_an_assignment_and_is_cut_into_sequences():
    env = Tasks()
    data = env.rand_action(env.reset()).set("_step", torch.tensor([False, True]))
    assert env.step(data)["next", "task"] == ["step 0", "step 1"]
    batch = env.rollout(9, break_when_any_done=False, break_when_all_done=True)
    assert batch[0]["next", "task"] == ["step 1", "step 2", "step 2"]
    next(stream := env.collect(steps=1))
    env.assign_state({"t": torch.tensor([[0.0], [2]])})
    assert next(stream)["task"] == [["step 0"], ["step 2"]]
    batch = env.rollout(4, break_when_any_done=False)
    assert ms.SequencePlan(2, 4).flatten(batch)["task"] == [*batch[0]["task"], *batch[1]["task"]]
