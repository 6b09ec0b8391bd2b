"""Two groups that see each other, with action masks, deaths and a critic's state."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import marlspec as ms

SIDE = 9
MOVES = ((0, 0), (1, 0), (-1, 0), (0, 1), (0, -1))
CELL, BLUE, ORANGE = 16, (0, 114, 178), (213, 94, 0)  # a cell's side in pixels, and two colours


class PredatorPrey(ms.FunctionalEnv):
    """On a walled grid, a prey dies when a predator is on or beside its cell.

    Predators share +1 for each catch, and pay for their distance from the living prey. Prey earn
    0.1 for each step survived and -1 for dying. The episode ends with the last prey.
    An agent sees a row for each opponent: the offset to it, whether it lives, and its own cell.

    Args:
        layout: Replaces the class's layout.
        **options: The options of `Env`, such as `envs=` and `horizon=`.
    """

    layout = (
        ms.Layout(envs=16, horizon=30)
        .group("predators", 3, observe=ms.Real("prey 5", -1, 1), act=ms.Choice(5, masked=True))
        .group(
            "prey",
            2,
            observe=ms.Real("predators 5", -1, 1),
            act=ms.Choice(5, masked=True),
            mortal=True,
        )
        .shared(observe={"state": ms.Real("predators prey 5", -1, 1)})
    )
    moves: Tensor

    def __init__(self, layout: ms.Layout | None = None, **options: Any) -> None:
        super().__init__(layout, **options)
        self.register_buffer("moves", torch.tensor(MOVES, device=self.device), persistent=False)

    def initial(self) -> dict[str, Any]:
        state = {
            group: torch.randint(SIDE, (*self.shape_of(group), 2), device=self.device)
            for group in ("predators", "prey")
        }
        return {**state, "alive": torch.ones_like(state["prey"][..., :1], dtype=torch.bool)}

    def transition(self, state: dict[str, Any], action: dict[str, Any]) -> ms.Step:
        predators = state["predators"] + self.moves[action["predators"]]
        prey = state["prey"] + self.moves[action["prey"]]
        nearest = _offsets(prey, predators).abs().sum(-1).amin(-1, keepdim=True)  # [env, prey, 1]
        caught = state["alive"] & (nearest <= 1)
        alive = state["alive"] & ~caught
        team = (caught.float() - 0.02 * nearest * alive).sum(-2, keepdim=True)
        reward = {
            "predators": team.expand(*self.shape_of("predators"), 1),
            "prey": 0.1 * alive - caught.float(),
        }
        state = {"predators": predators, "prey": prey, "alive": alive}
        return ms.Step(state, reward, terminated=~alive.any(-2))

    def observe(self, state: dict[str, Any]) -> dict[str, Any]:
        predators, prey, alive = state["predators"], state["prey"], state["alive"]
        hunted = _view(predators, prey, alive)
        hunters = _view(prey, predators, torch.ones_like(predators[..., :1]))
        stays = (self.moves == 0).all(-1)
        return {
            "predators": {"observation": hunted, "action_mask": self._inside(predators)},
            "prey": {
                "observation": hunters,
                "action_mask": self._inside(prey) & (alive | stays),
                "alive": alive,
            },
            "state": hunted,
        }

    def render(self, state: dict[str, Any]) -> Tensor:
        image = torch.full((SIDE, SIDE, 3), 245, dtype=torch.uint8)
        prey, alive = state["prey"].cpu(), state["alive"].squeeze(-1).cpu()
        for cells, colour in ((prey[alive], BLUE), (state["predators"].cpu(), ORANGE)):
            image[cells[:, 0], cells[:, 1]] = torch.tensor(colour, dtype=torch.uint8)
        return image.repeat_interleave(CELL, 0).repeat_interleave(CELL, 1)

    def _inside(self, cells: Tensor) -> Tensor:
        targets = cells.unsqueeze(-2) + self.moves
        return ((targets >= 0) & (targets < SIDE)).all(-1)


def _offsets(own: Tensor, others: Tensor) -> Tensor:
    """`[env, own, other, 2]`"""
    return others.unsqueeze(-3) - own.unsqueeze(-2)


def _view(own: Tensor, others: Tensor, alive: Tensor) -> Tensor:
    offsets = _offsets(own, others) / (SIDE - 1)
    living = alive.unsqueeze(-3).expand_as(offsets[..., :1]).float()
    cell = (own / (SIDE - 1)).unsqueeze(-2).expand_as(offsets)
    return torch.cat([offsets * living, living, cell], -1)
