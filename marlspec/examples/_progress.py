"""What the training scripts share: a progress bar, a score and a learning curve."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from rich.console import Console
from rich.progress import track
from torchrl.envs import ExplorationType, set_exploration_type

import marlspec as ms
from marlspec._extras import require

T = TypeVar("T")


def rounds(batches: Iterable[T], total: int, name: str) -> Iterator[T]:
    console = Console(stderr=True)
    return iter(track(batches, name, total, console=console, disable=not console.is_terminal))


def episode_return(env: ms.Env, policy: Any, group: str, seed: int = 12345) -> float:
    """The mean return of an agent over each env's first episode, acting greedily."""
    env.set_seed(seed)
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        data = env.rollout(env.layout.horizon or 100, policy, break_when_any_done=False)["next"]
    done = data["done"].squeeze(-1)
    first = done.cumsum(-1) - done.long() == 0
    reward = data[env.layout.keys(group).reward].reshape(*done.shape, -1).mean(-1)
    return float((reward * first).sum(-1).mean())


def run_script(train: Callable[..., tuple[Any, list[float]]], description: str | None) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--iterations", type=int, default=argparse.SUPPRESS)
    parser.add_argument("--plot", metavar="FILE", help="save the learning curve as an image")
    options = vars(parser.parse_args())
    path = options.pop("plot")
    figure = path and require("matplotlib.figure", "plot").Figure()  # fail before training
    _, curve = train(**options)
    low, span = min(curve), max(curve) - min(curve) or 1
    bars = "".join("▁▂▃▄▅▆▇█"[round(7 * (reward - low) / span)] for reward in curve)
    print(f"reward per step: {curve[0]:.3f} {bars[:: len(bars) // 60 + 1]} {curve[-1]:.3f}")
    if figure:
        figure.add_subplot(xlabel="iteration", ylabel="reward per step").plot(curve)
        figure.savefig(path)
