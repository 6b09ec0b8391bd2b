"""Integers that may stand for agents, in an env's state and in its actions."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from marlspec._objects import Path
from marlspec.harness.agents.sample import is_per_agent
from marlspec.harness.renumbering.guesses import (
    OF_ACTIONS,
    Group,
    Guess,
    Question,
    renumbered,
    sources,
)
from marlspec.harness.renumbering.survey import Survey
from marlspec.harness.snapshot import INPUT, OWN
from marlspec.layout.leaves import Leaf

MAX_PLANES = 8  # of a grid with a plane for each kind of thing; one plane may hold agent numbers


def readings(
    survey: Survey, order: Tensor, path: Path, value: Tensor
) -> list[Callable[[Tensor], Tensor]]:
    """Functions that renumber `value`, one for each way its integers may stand for agents."""
    count = len(order)
    low, high = survey.ranges.get(survey.pattern(path), (0, 0))
    changes: list[Callable[[Tensor], Tensor]] = []
    if path[0] not in (OWN, INPUT) or value.is_floating_point() or low < -1 or high < 1:
        return []
    if (low, high) == (0, 1):  # flags, unless it is the current player of two
        is_single = count == 2 and value.numel() <= survey.batch.numel()
        changes += [lambda turn: (turn == 0).to(turn.dtype)] * is_single
    elif high < count - 1 and survey.batch:  # a batch would have shown the last agent
        return []
    elif high <= count:
        changes += [torch.neg] * (count == 2 and (low, high) == (-1, 1))
        changes += [partial(renumbered, order=order, first=x) for x in (0, 1) if high < count + x]
    elif value.ndim > 2 and len(value) <= MAX_PLANES and not survey.is_batched(value):
        planes = [i for i, plane in enumerate(value) if plane.max() == count]
        changes += [partial(_in_plane, order=order, plane=i) for i in planes]
    return changes if any(not torch.equal(x(value), value) for x in changes) else []


def _in_plane(grid: Tensor, order: Tensor, plane: int) -> Tensor:
    return grid.select_scatter(renumbered(grid[plane], order, 1), 0, plane)


def renumbered_action(
    group: Group, order: Tensor, guess: Guess, leaf: Leaf, resized: Leaf, value: Tensor
) -> Tensor:
    """The action after renumbering: each agent acts as before, on the same other agents."""
    if leaf.group == group.name and is_per_agent(leaf):
        value = value.index_select(leaf.lead - 1, order)
    for axis in range(leaf.lead, value.ndim - leaf.one_hot):
        size, other = value.shape[axis], resized.shape[axis]
        question = Question(OF_ACTIONS, (group.name, leaf.key, axis))
        positions = guess.choose(question, group.placements(size, other, False))
        if positions is not None:
            value = value.index_select(axis, sources(positions, size, order))
        if group.grows_unevenly(size, other):
            guess.caveats.append("an action grows with the agents in an unknown way")
    question = Question(OF_ACTIONS, (group.name, leaf.key))
    if (first := guess.choose(question, _first_options(group, guess, leaf, resized))) is None:
        return value
    if not leaf.one_hot:
        return renumbered(value, order, first)
    return value[..., renumbered(torch.arange(value.shape[-1]), order, first).argsort()]


def _first_options(group: Group, guess: Guess, leaf: Leaf, resized: Leaf) -> list[int | None]:
    """The options of a discrete action that may stand for agent 0. None if none does."""
    count, grows = group.count, leaf.n != resized.n
    if grows and (not isinstance(leaf.n, int) or leaf.n == count - 1):
        guess.caveats.append("an action names the other agents in an unknown way")
    if not isinstance(leaf.n, int) or leaf.n < count:
        return [None]
    firsts = dict.fromkeys((0, leaf.n - count))
    if group.is_resized:
        return [*firsts, None] if grows else [None]
    return [None, *firsts]
