"""More traits for `Rarity`, for a `FunctionalEnv`, whose state can be read too."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from marlspec.envs.episodes import Values
from marlspec.harness.search import magnitudes
from marlspec.harness.states.hooks import Simulator
from marlspec.harness.states.transitions import by_row

POINT_ENTRIES, POINTS, NEAREST = 4, 16, 3  # the most entries; points in each; gaps for each pair
OPTIONS = 32  # the first options of a mask, which each get a trait of their own


def state_traits(sim: Simulator, state: Values, following: Values, out: Values) -> Iterator[Tensor]:
    """Traits, each `[row, ...]`: how many agents have a reward, flag or option; what changed."""
    for key, leaf in sim.outputs.items():
        if leaf.kind != "observation":
            options = leaf.shape[-1] if leaf.kind == "action_mask" else 1
            yield (by_row(out[key]).unflatten(1, (-1, options))[..., :OPTIONS] != 0).sum(1)
    for key, old in state.items():
        if old.numel():
            change = by_row(following[key]).float() - by_row(old).float()
            yield (change != 0).sum(1)
            yield from map(magnitudes, change.aminmax(dim=1))
            yield magnitudes(by_row(following[key]).float().abs().amax(1))
    yield from _closeness(following)


def _closeness(state: Values) -> Iterator[Tensor]:
    """The magnitudes of the least distances between points, since events happen as points meet."""
    points = [x.float() for x in state.values() if x.ndim == 3 and x.shape[2] in (2, 3)]
    points = [x[:, :POINTS] for x in points if x.shape[1]][:POINT_ENTRIES]
    for first, second in itertools.combinations_with_replacement(points, 2):
        if first.shape[2] == second.shape[2]:
            gaps = (first.unsqueeze(2) - second.unsqueeze(1)).abs().sum(3)  # [row, point, point]
            if first is second:
                one, other = torch.triu_indices(first.shape[1], first.shape[1], 1)
                gaps = gaps[:, one, other]
            gaps = by_row(gaps)
            yield magnitudes(gaps.topk(min(NEAREST, gaps.shape[1]), largest=False).values)


def precedence(traits: Tensor) -> Tensor:
    """`[row]`: how many earlier rows share the row's rarest trait. Low means a new kind of step."""
    kinds, order = traits.sort(dim=0, stable=True)
    rows = torch.arange(len(traits)).unsqueeze(1)
    firsts = rows.where(kinds != kinds.roll(1, 0), 0).cummax(0).values  # where each kind begins
    return torch.empty_like(traits).scatter(0, order, rows - firsts).amin(1)
