"""A group whose agents differ, as TorchRL's stacked specs."""

import pytest
import torch
from layout.test_any_specs import Built, assert_survives
from tensordict import LazyStackedTensorDict, TensorDict
from torchrl import collectors
from torchrl.data import StackedComposite
from torchrl.envs import StepCounter, TransformedEnv, check_env_specs

import marlspec as ms
from marlspec.interop.pettingzoo import to_parallel_env
from marlspec.sequences import Memory
from marlspec.training import Wiring, evaluate

LAYOUT = ms.Layout(3).group(
    "a",
    2,
    observe=[
        {"t": ms.Real(1), "x": ms.Real(4)},
        {"t": ms.Real(1), "x": ms.Real(5), "y": ms.Flag(1)},
    ],
    act=[ms.Choice(2, masked=True), ms.Choice(6, masked=True)],
    flags=True,
)


class Pair(ms.FunctionalEnv):
    """Env i ends at step i + 2. Each agent must take its last option, and is paid its number."""

    layout = LAYOUT

    def initial(self):
        return {"t": torch.zeros(*self.batch_size, 1)}

    def transition(self, state, action):
        t, limit = state["t"] + 1, 2 + torch.arange(len(state["t"])).view(-1, 1)
        return ms.Step({"t": t}, torch.stack(action["a"], -1).unsqueeze(-1).float(), t >= limit)

    def observe(self, state):
        t = state["t"]
        masks = [(torch.arange(n) == n - 1).expand(len(t), n) for n in (2, 6)]
        first = {"t": t, "x": t.expand(-1, 4), "action_mask": masks[0]}
        return {"a": [first, {"t": t, "x": t.expand(-1, 5), "y": t > 0, "action_mask": masks[1]}]}


class ByFeature(Pair):
    def observe(self, state):
        first, second = super().observe(state)["a"]
        lists = {name: [first.get(name), second[name]] for name in second}
        return {"a": lists | {"t": torch.stack(lists["t"], 1)}}


class Ported(ms.Env):
    """The same game, with TorchRL's lazy stacks."""

    layout, t = LAYOUT, torch.zeros(3, 1)

    def out(self, **rest):
        agents = [TensorDict(x, [3]) for x in Pair.observe(self, {"t": self.t})["a"]]
        return TensorDict({"a": LazyStackedTensorDict(*agents, stack_dim=1), **rest}, [3])

    def _reset(self, tensordict, **kwargs):
        self.t = self.t * ~self.reset_mask(tensordict)[:, None]
        return self.out()

    def _step(self, tensordict):
        self.t = self.t + 1
        out = self.out(done=self.t >= 2 + torch.arange(3).view(-1, 1))
        return out.set(("a", "reward"), tensordict["a", "action"].unsqueeze(-1).float())


def test_specs_are_stacked_where_agents_differ(tmp_path):
    specs = LAYOUT.build()
    assert isinstance(specs.observation["a"], StackedComposite)
    assert [specs.action["a"][:, i]["action"].n for i in (0, 1)] == [2, 6]
    assert not isinstance(specs.reward["a"], StackedComposite)
    assert_survives(LAYOUT, tmp_path)
    assert ms.Layout.from_env(TransformedEnv(Built(LAYOUT))).build() == Built(LAYOUT).layout.build()


def test_a_list_of_equal_features_is_one_feature():
    def layout(observe):
        return ms.Layout(3).group("a", 2, observe=observe, act=None)

    assert layout([ms.Real(2), ms.Real(2)]) == layout(ms.Real(2))


@pytest.mark.parametrize("cls", [Pair, ByFeature, Ported])
@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: TransformedEnv(x, StepCounter()), ms.validated]
)
def test_play_through_partial_resets(cls, wrap):
    env = wrap(cls())
    check_env_specs(env)
    batch = env.rollout(5, ms.RandomPolicy(env), break_when_any_done=False)
    LAYOUT.validate(batch)
    times = [[0, 1, 0, 1, 0], [0, 1, 2, 0, 1], [0, 1, 2, 3, 0]]
    for agent, width in enumerate((4, 5)):
        seen = batch["a"][:, :, agent]["x"]
        assert seen.shape == (3, 5, width) and seen[..., 0].tolist() == times
    assert evaluate(env, episodes=3).returns["a"].tolist() == [[2, 10], [3, 15], [4, 20]]


@pytest.mark.parametrize("cls", [Pair, Ported])
def test_other_loops(cls):
    assert cls().rollout(9, break_when_any_done=False, break_when_all_done=True).shape == (3, 4)
    batch = next(
        iter(collectors.Collector(env := cls(), ms.RandomPolicy(env), frames_per_batch=12))
    )
    assert batch["a"][:, :, 1]["x"][0, :, 0].tolist() == [0, 1, 0, 1]


def test_the_checker_takes_them():
    class Drift(ms.FunctionalEnv):
        layout = ms.Layout(3, 5).group(
            "a", 2, observe=[ms.Real(4), ms.Real(6)], act=[ms.Real(4), ms.Real(6)]
        )
        leak = 0

        def initial(self):
            return {"x": torch.rand(*self.batch_size, 10)}

        def transition(self, state, action):
            x = state["x"] + torch.cat(action["a"], -1) + self.leak * state["x"].mean(0)
            return ms.Step({"x": x}, x[:, 3:5, None])

        def observe(self, state):
            return {"a": state["x"].split([4, 6], -1)}

    assert ms.diagnose(Drift).problems == []
    leaky = type("Leaky", (Drift,), {"leak": 1})
    assert [problem.code for problem in ms.diagnose(leaky).errors] == ["envs_mixed"]


def test_a_wrong_value_names_its_agent():
    class Swapped(Pair):
        def observe(self, state):
            first, second = super().observe(state)["a"]
            return {"a": [first | {"x": second["x"]}, second]}

    with pytest.raises(ms.SpecError, match=r"a\.#0\.x: axis #1 has size 5, not 4"):
        Swapped().reset()
    env = Pair()
    data = env.rand_action(env.reset())
    data["a", "action"] = torch.ones(3, 2, dtype=torch.int64)
    with pytest.raises(ms.SpecError, match=r"a\.#1\.action: the mask forbids"):
        env.step(data)


@pytest.mark.parametrize(
    "use",
    [
        lambda: Pair().compile(),
        lambda: Wiring(LAYOUT, "a"),
        lambda: Memory(LAYOUT, "a", 4),
        lambda: to_parallel_env(Pair(envs=1)),
    ],
)
def test_what_needs_like_agents_says_so(use):
    with pytest.raises(ms.SpecError, match=r"a\.x: .* agents that differ(.|\n)*separate groups"):
        use()


def test_their_number_is_fixed():
    with pytest.raises(ms.SpecError, match="agents differ, so their number cannot change"):
        LAYOUT.resize(a=3)


@pytest.mark.filterwarnings("error")
def test_collect_goes_on_from_an_assigned_state():
    env = Pair()
    next(stream := env.collect(steps=1))
    env.assign_state({"t": torch.full((3, 1), -7.0)})
    assert (next(stream)["a"][..., 1]["x"] == -7).all()
