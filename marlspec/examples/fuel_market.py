"""A layout made from data: named axes, bounds from a price table, a choice per asset."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

import marlspec as ms


def seeded_prices(days: int = 1000, assets: int = 13, seed: int = 0) -> Tensor:
    """A `[day, asset]` table in which each price drifts back to its own level."""
    noise = torch.randn(days, assets, generator=torch.Generator().manual_seed(seed))
    deviations = [torch.zeros(assets)]
    for shock in noise[1:]:
        deviations.append(0.7 * deviations[-1] + 0.05 * shock)
    return torch.linspace(1, 4, assets) * torch.stack(deviations).exp()


_usual_prices = functools.cache(seeded_prices)  # each env takes its own copy


def market_layout(prices: Tensor, continuous: bool = False) -> ms.Layout:
    days, assets = prices.shape
    return ms.Layout(envs=2, horizon=50).group(
        "traders",
        5,
        observe={
            "prices": ms.Real.from_data(prices, f"asset={assets}"),
            "date": ms.Integer(1, low=0, high=days - 1),
        },
        act=ms.Real("asset", low=-1, high=1) if continuous else ms.Choice(3, "asset"),
    )


class FuelMarket(ms.FunctionalEnv):
    """Each day, traders go short (0), stay out (1) or go long (2) on each fuel.

    With `continuous=True` they take any position from -1 to 1. A position earns the next day's
    price change in percent of the fuel's mean price, less a cost for trading with the crowd.

    Args:
        prices: A `[day, asset]` table; a date is one of its rows, and episodes start on any. By
            default, a seeded random one.
        continuous: Whether a position is a real number rather than a choice.
        **options: The options of `Env`, such as `envs=` and `horizon=`.

    Raises:
        SpecError: If `prices` is not such a table.

    Examples:
        >>> FuelMarket(torch.rand(300, 4) + 1, envs=8).full_action_spec["traders", "action"].shape
        torch.Size([8, 5, 4])
    """

    crowding = 0.2
    prices: Tensor
    percent: Tensor

    def __init__(self, prices: Any = None, continuous: bool = False, **options: Any) -> None:
        table = _usual_prices() if prices is None else torch.as_tensor(prices, dtype=torch.float32)
        if table.ndim != 2 or len(table) < 2:
            message = f"the table has shape {list(table.shape)}"
            hint = "pass prices as [day, asset], with at least two days"
            raise ms.SpecError([ms.Problem("bad_argument", message, ("prices",), hint)])
        super().__init__(options.pop("layout", None) or market_layout(table, continuous), **options)
        self.continuous = continuous
        self.register_buffer("prices", table.detach().to(self.device, copy=True))
        self.register_buffer("percent", self.prices.abs().mean(0).clamp(min=1e-12) / 100)

    def initial(self) -> dict[str, Any]:
        starts = max(len(self.prices) - (self.layout.horizon or 1), 1)
        return {"date": torch.randint(starts, (*self.batch_size, 1), device=self.device)}

    def transition(self, state: dict[str, Any], action: dict[str, Any]) -> ms.Step:
        position = action["traders"] if self.continuous else action["traders"] - 1.0
        last = len(self.prices) - 1
        date = (state["date"] + 1).clamp(max=last)
        change = (self.prices[date] - self.prices[state["date"]]) / self.percent  # [env, 1, asset]
        crowd = position.mean(-2, keepdim=True)
        profit = (position * (change - self.crowding * crowd)).mean(-1, keepdim=True)
        return ms.Step({"date": date}, reward={"traders": profit}, truncated=date == last)

    def observe(self, state: dict[str, Any]) -> dict[str, Any]:
        date = state["date"].expand(self.shape_of("traders"))
        return {"traders": {"prices": self.prices[date], "date": date.unsqueeze(-1)}}
