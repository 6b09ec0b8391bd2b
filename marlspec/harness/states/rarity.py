"""How rare the things are that happen in a step, by counting all that have happened."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from marlspec.envs.episodes import Values
from marlspec.harness.agents.events import has_dried_up, magnitudes
from marlspec.harness.states.hooks import Port
from marlspec.harness.states.transitions import by_row

KINDS = 64  # of each trait; values past this share a kind with others
POINT_ENTRIES, POINTS, NEAREST = 4, 16, 3  # of a state; of an entry; gaps between two entries
OPTIONS = 32  # of a mask, that each have a trait of their own


def traits_of(port: Port, state: Values, following: Values, out: Values) -> Tensor:
    """`[row, trait]`: small numbers that say what kind of step each row took."""
    traits = [by_row(x.long()) for x in _traits(port, state, following, out)]
    return torch.cat(traits, 1) % KINDS


def _traits(port: Port, state: Values, following: Values, out: Values) -> Iterator[Tensor]:
    for key, leaf in port.outputs.items():
        value = by_row(out[key])
        if leaf.kind == "reward":
            yield from (magnitudes(value.amax(1)), magnitudes(value.amin(1)), (value != 0).sum(1))
        elif leaf.kind == "action_mask":  # how many agents have each option
            yield value.unflatten(1, (-1, leaf.shape[-1])).sum(1)[:, :OPTIONS]
        elif leaf.kind != "observation":
            yield value.sum(1)
    for key, old in state.items():
        if old.numel():
            change = by_row(following[key]).float() - by_row(old).float()
            yield from (
                (change != 0).sum(1),
                magnitudes(change.amax(1)),
                magnitudes(change.amin(1)),
            )
            yield magnitudes(by_row(following[key]).float().abs().amax(1))
    yield from _closeness(following)


def _closeness(state: Values) -> Iterator[Tensor]:
    """The sizes of the least gaps between points, since things happen where points meet."""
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


class Rarity:
    def __init__(self) -> None:
        self.steps = self._latest = 0  # in all, and up to the last that showed something new
        self._counts = torch.zeros(0, KINDS)  # [trait, kind]

    def scores(self, traits: Tensor) -> Tensor:
        """`[row]`, higher for rarer steps."""
        if not len(self._counts):
            self._counts = torch.zeros(traits.shape[1], KINDS)
        return (1 + self._counts.gather(1, traits.T)).rsqrt().sum(0)

    def note(self, traits: Tensor) -> None:
        self.steps += len(traits)
        if not self._counts.gather(1, traits.T).all():
            self._latest = self.steps
        self._counts.scatter_add_(1, traits.T, torch.ones(traits.T.shape))

    def has_dried_up(self, is_unpaid: bool) -> bool:
        return has_dried_up(self.steps, self._latest, is_unpaid)


def precedence(traits: Tensor) -> Tensor:
    """`[row]`: the fewest earlier rows with which each shares a trait. The telling ones are low."""
    kinds, order = traits.sort(dim=0, stable=True)
    rows = torch.arange(len(traits)).unsqueeze(1)
    firsts = rows.where(kinds != kinds.roll(1, 0), 0).cummax(0).values  # where each kind begins
    return torch.empty_like(traits).scatter(0, order, rows - firsts).amin(1)
