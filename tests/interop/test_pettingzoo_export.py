import pytest
import torch
from strategies import Noise

import marlspec as ms

adapter = pytest.importorskip("marlspec.interop.pettingzoo", exc_type=ImportError)
parallel_api_test = pytest.importorskip("pettingzoo.test").parallel_api_test
pytestmark = pytest.mark.filterwarnings("ignore:.*has no reset options")


class Shifts(ms.FunctionalEnv):
    """The second agent is absent at the steps in `away`."""

    layout = ms.Layout(None, 6).group("crew", 2, observe=ms.Real(1), act=ms.Choice(2), mortal=True)
    away = torch.tensor([2, 3])

    def initial(self):
        return {"t": torch.zeros(2, 1)}

    def transition(self, state, action):
        return ms.Step({"t": state["t"] + 1}, torch.zeros(2, 1))

    def observe(self, state):
        alive = ~torch.isin(state["t"], self.away) | torch.tensor([[True], [False]])
        return {"crew": {"observation": state["t"], "alive": alive}}

    def render(self, state):
        return state["t"][0].to(torch.uint8).expand(2, 2, 3)


def counts(env):
    env.reset()
    found = []
    while env.agents:
        found.append(len(env.agents))
        env.step(dict.fromkeys(env.agents, 0))
    return found


def test_an_agent_joins_late():
    class Late(Shifts):
        away = torch.tensor([0, 1, 4, 5, 6])

    env = adapter.to_parallel_env(Late())
    assert counts(env) == [1, 1, 2, 2, 1, 1]
    parallel_api_test(env, 10)


def test_an_agent_that_comes_back_is_kept_or_refused():
    with pytest.raises(ms.SpecError, match="keep_dead=True"):
        counts(adapter.to_parallel_env(Shifts()))
    env = adapter.to_parallel_env(Shifts(), keep_dead=True)
    assert counts(env) == [2] * 6
    parallel_api_test(env, 10)


def test_options_reach_the_env_and_pictures_come_back():
    env = adapter.to_parallel_env(Shifts(), keep_dead=True)
    with pytest.warns(UserWarning, match="colour"):
        seen, infos = env.reset(options={"state": {"t": torch.full((2, 1), 3.0)}, "colour": 1})
    assert seen["crew_0"] == 3 and infos["crew_1"] == {"alive": False}
    assert env.render_mode == "rgb_array" and (env.render() == 3).all()


@pytest.mark.parametrize(
    "act",
    [
        ms.Choice(3, (2, 2), masked=True),
        ms.Choice([2, 3], masked=True),
        ms.Integer(2, low=0),
        ms.Integer(2, dtype=torch.int32),
    ],
    ids=repr,
)
def test_actions_can_be_sampled_and_read_back(act):
    layout = ms.Layout(None, 3).group("team", 2, observe=ms.Real(1), act=act)
    env = adapter.to_parallel_env(Noise(layout))
    parallel_api_test(env, 5)
    assert env.observation_space("team_0").contains(env.reset()[0]["team_0"])
    back = adapter.from_parallel_env(lambda: adapter.to_parallel_env(Noise(layout)))
    assert bool(back.layout.leaves["team", "action"].mask) == act.masked
    assert back.rollout(2, break_when_any_done=False).shape == (1, 2)
