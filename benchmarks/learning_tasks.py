"""Three small tasks, each of which is learnt only if one kind of declaration reaches the loss."""

import torch
from torch import nn
from torchrl.modules import MLP

import marlspec as ms

PUSH = ms.Real(2, low=-1, high=1)
SIDE = 7
MOVES = torch.tensor([(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)])


def scatter(*shape):
    return 2 * torch.rand(*shape, 2) - 1


class Gather(ms.FunctionalEnv):
    """The team pays for its mean distance from the centre. Each agent's own reward is noise."""

    layout = (
        ms.Layout(envs=64, horizon=20)
        .group("team", 3, observe=ms.Real(2), act=PUSH)
        .shared(observe={"state": ms.Real("team 2")}, reward=ms.Real(1))
    )

    def initial(self):
        return {"pos": scatter(*self.shape_of("team"))}

    def transition(self, state, action):
        pos = state["pos"] + 0.2 * action["team"]
        far = pos.norm(dim=-1, keepdim=True)
        return ms.Step({"pos": pos}, {"team": 0.05 * torch.randn_like(far), "reward": -far.mean(1)})

    def observe(self, state):
        return {"team": state["pos"], "state": state["pos"]}


def to_the_centre(tensordict):
    return tensordict.set(("team", "action"), (-5 * tensordict["team", "observation"]).clamp(-1, 1))


class Seek(ms.FunctionalEnv):
    """Each agent sees an image of its own cell and its goal's, and pays for the distance."""

    pixels = ms.Integer((2, SIDE, SIDE), low=0, high=255, dtype=torch.uint8)
    layout = ms.Layout(envs=32, horizon=12).group(
        "team", 2, observe={"pixels": pixels}, act=ms.Choice(len(MOVES))
    )

    def initial(self):
        return {name: torch.randint(SIDE, (*self.shape_of("team"), 2)) for name in ("cell", "goal")}

    def transition(self, state, action):
        cell = (state["cell"] + MOVES[action["team"]]).clamp(0, SIDE - 1)
        far = (cell - state["goal"]).abs().sum(-1, keepdim=True)
        return ms.Step({**state, "cell": cell}, -far / SIDE)

    def observe(self, state):
        cells = torch.stack([state["cell"], state["goal"]], -2)
        lit = nn.functional.one_hot(cells[..., 0] * SIDE + cells[..., 1], SIDE * SIDE)
        return {"team": {"pixels": (255 * lit).unflatten(-1, (SIDE, SIDE)).to(torch.uint8)}}


def to_the_goal(tensordict):
    lit = tensordict["team", "pixels"].flatten(-2).argmax(-1)
    cell, goal = torch.stack([lit // SIDE, lit % SIDE], -1).split(1, -2)
    return tensordict.set(("team", "action"), (cell + MOVES - goal).abs().sum(-1).argmin(-1))


class Eyes(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.conv = nn.Sequential(nn.Conv2d(2, 16, 3, stride=2, padding=1), nn.ReLU(), nn.Flatten())
        self.head = MLP(16 * 4 * 4, outputs, num_cells=[64], activation_class=nn.ReLU)

    def forward(self, seen):
        images = seen["pixels"] / 64
        return self.head(self.conv(images.flatten(0, -4))).unflatten(0, images.shape[:-3])


def cnns(wiring):
    actor = wiring.actor(Eyes(wiring.output_width), inputs="structured")
    return actor, wiring.critic(Eyes(1), inputs="structured")


class Couriers(ms.FunctionalEnv):
    """A courier earns 1 at the centre, or -1 past the edge, and dies of either.

    Half of them start dead, and each of the dead is born elsewhere with chance 0.3 a step. What
    the dead observe is large noise, which spoils any statistic that counts them.
    """

    layout = ms.Layout(envs=48, horizon=40).group(
        "team", 4, observe=ms.Real(2), act=PUSH, mortal=True
    )

    def initial(self):
        shape = self.shape_of("team")
        return {"pos": scatter(*shape), "alive": torch.rand(*shape, 1) < 0.5}

    def transition(self, state, action):
        alive, pos = state["alive"], state["pos"] + 0.15 * action["team"]
        arrived = alive & (pos.norm(dim=-1, keepdim=True) < 0.15)
        lost = alive & (pos.abs().amax(-1, keepdim=True) > 1.2)
        born = ~alive & (torch.rand(alive.shape) < 0.3)
        alive = (alive & ~arrived & ~lost) | born
        pos = pos.where(~born, scatter(*pos.shape[:-1])).where(alive, 50 * torch.randn_like(pos))
        return ms.Step({"pos": pos, "alive": alive}, arrived.float() - lost.float())

    def observe(self, state):
        return {"team": {"observation": state["pos"], "alive": state["alive"]}}
