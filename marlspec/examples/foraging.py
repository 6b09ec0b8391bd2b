"""Level-Based Foraging, ported from lbforaging 2.0.0 (Christianos, Schäfer and Albrecht, 2020)."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

import marlspec as ms

State = dict[str, Any]
LOAD = 5
MOVES = ((0, 0), (-1, 0), (1, 0), (0, -1), (0, 1), (0, 0))  # wait, four ways, and load
UNSEEN = (-1, -1, 0)  # the row of a thing that is eaten or out of sight
TEAM = 3  # no food is heavier than this many of the weakest agents can load


def _layout(size: int, max_level: int) -> ms.Layout:
    edge = size - 1
    food = ms.Real("food=2 3", low=UNSEEN, high=(edge, edge, TEAM * max_level))
    players = ms.Real("agents 3", low=UNSEEN, high=(edge, edge, max_level))
    return ms.Layout(envs=32, horizon=50).group(
        "agents", 3, observe={"food": food, "players": players}, act=ms.Choice(6, masked=True)
    )


class Foraging(ms.VmapEnv):
    """Agents on a grid load a food together, if their levels add up to its own.

    Each sees a row, a column and a level for every food and agent in sight, itself first. Unlike
    the original, the time limit truncates, and an illegal action is masked rather than ignored.

    Args:
        size: The side of the grid.
        sight: How many cells an agent sees each way; by default, all.
        max_level: The highest level of an agent.
        coop: Whether every food is as heavy as a food can be.
        penalty: What an agent pays for a load that fails.
        **options: The options of `Env`, with `agents=` and `food=` for their numbers.
    """

    layout = _layout(8, 2)
    moves: Tensor
    cells: Tensor

    def __init__(
        self,
        size: int = 8,
        sight: int | None = None,
        max_level: int = 2,
        coop: bool = False,
        penalty: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(_layout(size, max_level), **options)
        self.size, self.sight = size, size if sight is None else sight
        self.max_level, self.coop, self.penalty = max_level, coop, penalty
        side = torch.arange(size, device=self.device)
        self.register_buffer("moves", torch.tensor(MOVES, device=self.device))
        self.register_buffer("cells", torch.cartesian_prod(side, side))  # [cell, 2]

    def initial(self) -> State:
        sizes, cells = self.layout.sizes, self.cells
        pos = cells[self._rand(len(cells)).topk(sizes["agents"]).indices]  # [agent, 2]
        level = 1 + (self._rand(sizes["agents"]) * self.max_level).long()
        heaviest = level.sort().values[:TEAM].sum()
        is_inner = ((cells > 0) & (cells < self.size - 1)).all(-1)
        is_free = is_inner & (_distances(cells, pos) > 0).all(-1)
        spots, levels = [], []
        for _ in range(sizes["food"]):
            spots.append(cells[(self._rand(len(cells)) * is_free).argmax(0, keepdim=True)])
            drawn = heaviest if self.coop else 1 + (self._rand(()) * heaviest).long()
            levels.append(drawn * is_free.any())  # a crowded grid gets less food
            is_free = is_free & (_distances(cells, spots[-1])[:, 0] > 2)
        food_level = torch.stack(levels)
        food = {"food_pos": torch.cat(spots), "food_level": food_level, "spawned": food_level.sum()}
        return {"pos": pos, "level": level, **food}

    def transition(self, state: State, action: State) -> ms.Step:
        target = state["pos"] + self.moves[action["agents"]]
        is_alone = (_distances(target, target) == 0).sum(-1, keepdim=True) == 1
        loads = self._beside_food(state) & (action["agents"] == LOAD)[:, None]  # [agent, food]
        effort = loads * state["level"][:, None]
        is_eaten = loads.any(0) & (effort.sum(0) >= state["food_level"])  # [food]
        share = effort / effort.sum(0).clamp(min=1) * state["food_level"] / state["spawned"]
        reward = torch.where(is_eaten, share, -self.penalty * loads).sum(-1, keepdim=True)
        food_level = torch.where(is_eaten, 0, state["food_level"])
        moved = {"pos": torch.where(is_alone, target, state["pos"]), "food_level": food_level}
        return ms.Step(state | moved, {"agents": reward}, terminated=(food_level == 0).all())

    def observe(self, state: State) -> State:
        pos, food_pos, is_there = state["pos"], state["food_pos"], state["food_level"] > 0
        corner = (pos - self.sight).clamp(min=0)[:, None]  # [agent, 1, 2], of each one's window
        is_near = ((food_pos - pos[:, None]).abs() <= self.sight).all(-1)  # [agent, food]
        by_cell = food_pos[:, 0] * self.size + food_pos[:, 1]
        food = _listed(food_pos - corner, state["food_level"], is_near & is_there, by_cell)
        # As in the original, a window at the top or the left edge shows players further off.
        is_near = ((pos - corner >= 0) & (pos - corner <= 2 * self.sight)).all(-1)
        numbers = torch.arange(len(pos), device=self.device)
        own_first = torch.where(numbers == numbers[:, None], -1, numbers)
        players = _listed(pos - corner, state["level"], is_near, own_first)
        target = pos[:, None] + self.moves[:LOAD]  # [agent, move, 2]
        is_inside = ((target >= 0) & (target < self.size)).all(-1)
        is_blocked = ((_distances(target, food_pos) == 0) & is_there).any(-1)
        can_load = self._beside_food(state).any(-1, keepdim=True)
        mask = torch.cat([is_inside & ~is_blocked, can_load], -1)
        return {"agents": {"food": food, "players": players, "action_mask": mask}}

    @ms.rule
    def agents_stay_on_the_grid(self, state: State) -> Tensor:
        return (state["pos"] >= 0) & (state["pos"] < self.size)  # type: ignore[no-any-return]

    @ms.rule
    def nobody_stands_on_food(self, state: State) -> Tensor:
        return (_distances(state["pos"], state["food_pos"]) > 0) | (state["food_level"] == 0)  # type: ignore[no-any-return]

    @ms.rule
    def pay_is_the_share_eaten(self, state: State, action: State, step: ms.Step) -> Tensor:
        eaten = (state["food_level"] - step.state["food_level"]).sum() / state["spawned"]
        return (step.reward["agents"].clamp(min=0).sum() - eaten).abs() < 1e-6  # type: ignore[no-any-return]

    def _beside_food(self, state: State) -> Tensor:
        """`[agent, food]`"""
        is_there: Tensor = state["food_level"] > 0
        return (_distances(state["pos"], state["food_pos"]) == 1) & is_there

    def _rand(self, shape: Any) -> Tensor:
        return torch.rand(shape, device=self.device)


def _distances(first: Tensor, second: Tensor) -> Tensor:
    """In moves, from `[..., 2]` and `[other, 2]` to `[..., other]`."""
    return (first.unsqueeze(-2) - second).abs().sum(-1)


def _listed(pos: Tensor, level: Tensor, is_seen: Tensor, rank: Tensor) -> Tensor:
    """`[agent, thing, 3]`: the things that each agent sees, by their rank, and then blanks."""
    rows = torch.cat([pos, level.expand(len(pos), -1).unsqueeze(-1)], -1)
    rows = torch.where(is_seen.unsqueeze(-1), rows, torch.tensor(UNSEEN, device=pos.device))
    order = torch.where(is_seen, rank, torch.iinfo(rank.dtype).max).argsort(-1)
    return rows.gather(1, order.unsqueeze(-1).expand(-1, -1, 3)).float()


def original(
    size: int = 8,
    sight: int | None = None,
    max_level: int = 2,
    coop: bool = False,
    penalty: float = 0.0,
    agents: int = 3,
    food: int = 2,
) -> Any:
    """The published env, from the port's arguments. It needs `pip install lbforaging`."""
    from lbforaging.foraging import ForagingEnv

    sight = size if sight is None else sight
    levels = (1, max_level, 1, None)  # the least and the most, of an agent and of a food
    return ForagingEnv(agents, *levels, (size, size), food, sight, 50, coop, penalty=penalty)


def state_of(game: Any) -> State:
    """The original's state in the port's terms, with a list of food in place of a grid."""
    cells = np.argwhere(game.field)
    eaten = game.max_num_food - len(cells)
    return {
        "pos": [player.position for player in game.players],
        "level": [player.level for player in game.players],
        "food_pos": [*cells, *[(0, 0)] * eaten],
        "food_level": [*game.field[tuple(cells.T)], *[0] * eaten],
        "spawned": game._food_spawned,
    }
