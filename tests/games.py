"""Small correct envs for tests to vary."""

import torch

import marlspec as ms

SEEN, ACTION = ("team", "observation"), ("team", "action")


class Drift(ms.FunctionalEnv):
    layout = ms.Layout(envs=4, horizon=6).group(
        "team", 3, observe=ms.Real(2), act=ms.Real(2, low=-1, high=1)
    )

    def initial(self):
        return {"x": torch.randn(*self.shape_of("team"), 2)}

    def move(self, x, push):
        return x + 0.1 * push

    def transition(self, state, action):
        x = self.move(state["x"], action["team"])
        return ms.Step({"x": x}, reward={"team": -x.norm(dim=-1, keepdim=True)})

    def observe(self, state):
        return {"team": state["x"]}


class Counter(ms.Env):
    layout = ms.Layout(envs=3, horizon=5).group("team", 2, observe=ms.Real(1), act=ms.Real(1))

    def __init__(self, **options):
        super().__init__(**options)
        self.register_buffer("total", torch.zeros(*self.shape_of("team"), 1))

    def _reset(self, tensordict, **options):
        self.total[self.reset_mask(tensordict)] = 0
        return self.pack({"team": self.total})

    def _step(self, tensordict):
        self.total += tensordict[ACTION]
        return self.pack({"team": self.total}, reward={"team": self.total})


class Shifts(ms.FunctionalEnv):
    """The second agent is away at steps 2 and 3. Everyone observes the step's number, plus 1."""

    layout = ms.Layout(envs=1, horizon=8).group(
        "crew", 2, observe=ms.Real(1, history=3), act=ms.Choice(2), mortal=True
    )

    def initial(self):
        return {"t": torch.zeros(*self.shape_of("crew"), 1)}

    def transition(self, state, action):
        return ms.Step({"t": state["t"] + 1}, reward={"crew": self.alive(state["t"]).float()})

    def alive(self, t):
        return ((t < 2) | (t > 3)) | (torch.arange(2) == 0).unsqueeze(-1)

    def observe(self, state):
        return {"crew": {"observation": state["t"] + 1, "alive": self.alive(state["t"])}}


def push(env, value=1.0):
    return env.full_action_spec.zero().apply(lambda action: action + value)


class HalfTeam(ms.VmapEnv):
    """Two of four agents are ever present. Each agent earns 1 a step."""

    layout = ms.Layout(envs=4, horizon=5).group(
        "a", 4, observe=ms.Real(1), act=ms.Choice(2), mortal=True
    )

    def initial(self):
        here = (torch.arange(self.shape_of("a")[0]) < 2)[:, None]
        return {"here": here, "x": torch.rand(here.shape)}

    def transition(self, state, action):
        x = state["x"] + action["a"][:, None] * state["here"]
        return ms.Step(state | {"x": x}, reward={"a": state["here"].float()})

    def observe(self, state):
        return {"a": {"observation": state["x"] * state["here"], "alive": state["here"]}}
