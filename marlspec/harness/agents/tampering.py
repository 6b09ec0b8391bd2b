"""Short plays in which the checker changes the results of some of torch's operations."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from marlspec._compat.tracing import Operation, watching
from marlspec.harness.draws import Draw, noting_draws
from marlspec.harness.plays.actions import RANDOM
from marlspec.harness.plays.player import Player
from marlspec.harness.plays.result import Frame


def tampered(
    player: Player, handle: Callable[[Operation], Any] | None, steps: int, after: int = 1
) -> list[Frame]:
    """The frames of `steps` steps in which `handle` runs each operation, and of `after` more.

    The play stops early if an env ends.
    """
    player.seed()
    player.reset()
    frames: list[Frame] = []
    while len(frames) < steps + after and not (frames and frames[-1].ended.any()):
        tampering = watching(handle) if handle and len(frames) < steps else nullcontext()
        with noting_draws(player.env, draws := list[Draw]()), tampering:
            frames.append(replace(player.step(RANDOM), draws=draws))
    return frames


def drew_alike(first: list[Frame], second: list[Frame]) -> bool:
    return all(a.draws == b.draws for a, b in zip(first, second))
