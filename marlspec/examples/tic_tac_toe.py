"""A turn-based game on `ms.Env`, which keeps its own state as any TorchRL env does."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

import marlspec as ms

LINES = ((0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6))


class TicTacToe(ms.Env):
    """The players take turns, and a random one starts.

    Each sees their own marks as 1 and the other's as -1. A win pays 1 and a loss -1.

    Args:
        layout: Replaces the class's layout.
        **options: The options of `Env`, such as `envs=` and `horizon=`.

    Raises:
        SpecError: If there are not two players.
    """

    layout = ms.Layout(envs=8).group(
        "players",
        ["cross", "nought"],
        observe={"board": ms.Integer("cell=9", low=-1, high=1)},
        act=ms.Choice(9, masked=True),
        turns=True,
    )
    board: Tensor  # 1 for a cross, -1 for a nought
    turn: Tensor
    signs: Tensor

    def __init__(self, layout: ms.Layout | None = None, **options: Any) -> None:
        super().__init__(layout, **options)
        if self.layout.groups["players"] != 2:
            problem = ms.Problem("bad_argument", "the game is for two", ("players",), "use 2")
            raise ms.SpecError([problem])
        board = torch.zeros(*self.batch_size, 9, dtype=torch.int64, device=self.device)
        self.register_buffer("board", board)
        self.register_buffer("turn", torch.ones_like(board[..., :1]))
        self.register_buffer("signs", torch.tensor([[1], [-1]], device=self.device))

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        restart = self.reset_mask(tensordict).unsqueeze(-1)
        starter = 2 * torch.randint_like(self.turn, 2) - 1
        self.board = self.board.masked_fill(restart, 0)
        self.turn = torch.where(restart, starter, self.turn)
        return self.pack(self._observe())

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        cell = tensordict["players", "action"].sum(-1, keepdim=True)  # a waiting player's is 0
        self.board = self.board + self.turn * (cell == torch.arange(9))
        won = (self.board[..., LINES].sum(-1) == 3 * self.turn).any(-1, keepdim=True)
        reward = (self.signs * (self.turn * won).unsqueeze(-2)).float()
        self.turn = -self.turn
        over = won | (self.board != 0).all(-1, keepdim=True)
        return self.pack(self._observe(), reward={"players": reward}, terminated=over)

    def _observe(self) -> dict[str, Any]:
        board, turn = self.board.unsqueeze(-2), self.turn.unsqueeze(-2) == self.signs
        free = (board == 0) & turn
        return {"players": {"board": board * self.signs, "turn": turn, "action_mask": free}}
