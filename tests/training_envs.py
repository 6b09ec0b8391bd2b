"""Small envs for the tests of training."""

import torch

import marlspec as ms

PUSH, ONE, PAIR = ms.Real(2, low=-1, high=1), ms.Real(1), ms.Real(2)


def team(act=PUSH, observe=PAIR, **features):
    return ms.Layout(envs=2, horizon=4).group("team", 3, observe=observe, act=act, **features)


class Ones(ms.FunctionalEnv):
    """Fits any layout: all that it returns is 1, so every action is legal."""

    def ones(self, *kinds):
        leaves = (leaf.frame() for leaf in self.layout.leaves.values() if leaf.kind in kinds)
        return {leaf.key: torch.ones(leaf.shape, dtype=leaf.dtype) for leaf in leaves}

    def initial(self):
        return {"nothing": torch.zeros(*self.batch_size, 1)}

    def transition(self, state, action):
        return ms.Step(state, reward=self.ones("reward"), info=self.ones("info"))

    def observe(self, state):
        return self.ones("observation", "action_mask", "alive", "padding")


class Shifts(ms.FunctionalEnv):
    """Agent 1 is away at steps 2 and 3, and each episode is cut after 6. Step t pays t + 1."""

    def __init__(self, act=PUSH, envs=2):
        layout = ms.Layout(envs, horizon=6)
        super().__init__(layout.group("team", 2, observe=ms.Real(2), act=act, mortal=True))

    def initial(self):
        return {"t": torch.zeros(*self.shape_of("team"), 1)}

    def transition(self, state, action):
        return ms.Step({"t": state["t"] + 1}, state["t"] + 1)

    def observe(self, state):
        t = state["t"]
        alive = (t < 2) | (t > 3) | torch.tensor([[True], [False]])
        return {"team": {"observation": torch.cat([t, torch.randn_like(t)], -1), "alive": alive}}
