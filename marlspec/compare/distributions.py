"""For random steps: tests whether the original's draw could be one more draw of the port's.

Pool the draws of both. If they play one game, each draw is equally likely to be the original's. So
its chance of being high, low or far out is the share of the pool that is, in any distribution.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from marlspec.envs.episodes import Values
from marlspec.harness.chance import is_beyond_chance
from marlspec.harness.states.transitions import Transitions, by_row
from marlspec.problems import Key

WAYS = ("high", "low", "far from the middle", "much changed", "little changed")
SUMMARIES = ("its values taken together", "the number of its values that are off the usual one")
MAX_ELEMENTS = 256  # the most elements of one output that are tested singly
N_TESTS = 100  # more than the keys times the rounds of a comparison


class Bias(NamedTuple):
    """In `hits` of the `tries`, the original's `element` was as `way` says."""

    key: Key
    element: int | str
    way: str
    hits: int
    tries: int
    expected: float
    step: Transitions


class RankTest:
    def __init__(self) -> None:
        self._counts: Values = {}  # [hits | expected | tries, way, column]
        # For each key, some transitions and, as [way, column], a row of them to show as an example.
        self._steps: dict[Key, tuple[Transitions, Tensor]] = {}

    def add(self, transitions: Transitions, ours: Values, before: Values, slack: Values) -> None:
        """Add the port's draws, `[draw, row, ...]`. `before` is what it observed before."""
        for key, draws in ours.items():
            pool = torch.cat([transitions.theirs[key][None], draws.double()])
            pool = pool.reshape(len(pool), len(transitions), -1)  # [draw, row, element]
            if (pool[1:] == pool[1]).all():
                continue
            pool = pool.where(pool.isfinite().all(0), 0)
            offsets = _offsets(pool, by_row(slack[key]))
            reach = offsets.abs().kthvalue(3 * len(pool) // 4, 0).values * (1 + 1e-3)  # past ties
            # A move that fails too often is neither high nor low, since moves go both ways.
            was = by_row(before[key]).double().nan_to_num() if key in before else 0
            moves = _offsets((pool - was).abs(), by_row(slack[key]))
            ways = [offsets > 0, offsets < 0, offsets.abs() > reach, moves > 0, moves < 0]
            marks = torch.stack(ways, 1)  # [draw, way, row, column]
            shares = marks.sum(0) / len(pool)  # [way, row, column]
            counts = torch.stack([marks[0], shares, shares > 0]).sum(2, dtype=torch.float64)
            self._counts[key] = self._counts.get(key, 0) + counts
            self._steps.setdefault(key, (transitions, (shares > 0).byte().argmax(1)))

    def bias(self) -> Bias | None:
        for key, (hits, expected, tries) in self._counts.items():
            chance = expected / tries.clamp(min=1)
            is_significant = is_beyond_chance(hits, tries, chance, 2 * N_TESTS)
            is_significant |= is_beyond_chance(tries - hits, tries, 1 - chance, 2 * N_TESTS)
            if is_significant.any():
                surprise = (hits - expected).abs() / (expected * (1 - chance)).sqrt()
                way, column = divmod(int(surprise.where(is_significant, 0).argmax()), hits.shape[1])
                element = SUMMARIES[column] if column < len(SUMMARIES) else column - len(SUMMARIES)
                transitions, rows = self._steps[key]
                counts = (
                    int(hits[way, column]),
                    int(tries[way, column]),
                    float(expected[way, column]),
                )
                return Bias(key, element, WAYS[way], *counts, transitions[rows[way, column][None]])
        return None


def _offsets(pool: Tensor, slack: Tensor) -> Tensor:
    """`[draw, row, column]`: how far each draw lies from its pool's median."""
    offsets = pool - pool.median(0).values
    offsets = offsets.where(offsets.abs() > slack, 0)
    # Sums show what single elements cannot, such as one draw that serves all agents.
    sums = torch.stack([offsets.sign().sum(2), (offsets != 0).sum(2).double()], 2)
    return torch.cat([sums - sums.median(0).values, offsets[..., :MAX_ELEMENTS]], 2)
