"""Finds a part of the start state that is random for some agents, and constant for others."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from marlspec._objects import Path
from marlspec.harness.chance import is_beyond_chance
from marlspec.harness.renumbering.guesses import Guess
from marlspec.harness.renumbering.renumbering import Renumbering, renumber
from marlspec.harness.renumbering.rounds import Rounds
from marlspec.harness.renumbering.survey import Survey
from marlspec.harness.snapshot import INPUT, name_in


class UnequalStart(NamedTuple):
    """The attribute `name` starts unequally. `agent` is the one that differs, if only one does."""

    agent: int | None
    name: str
    message: str


def _starts(played: Rounds, groups: Sequence[str], guess: Guess) -> list[tuple[Path, Tensor]]:
    round_ = played.rounds[0]
    changes = played.changes({name: played.order(name, round_) for name in groups}, guess)
    with played.player() as player:  # only to learn where the agents' values lie
        player.seed(round_.subseed)
        player.reset()
        with player.snapshot(whole=True) as snapshot:
            renumber(snapshot, changes)
    return [part for change in changes for part in _by_agent(change)]


def has_fixed_places(played: Rounds, group: str, guess: Guess) -> bool:
    """Whether some state always starts the same, and differently for each agent."""
    parts = (values for _, values in _starts(played, [group], guess))
    return any((x == x[:1]).all() and (x != x[:, :1]).any() for x in parts)


def unequal_start(played: Rounds, groups: Sequence[str], guess: Guess) -> UnequalStart | None:
    parts = _starts(played, groups, guess)
    for path, values in parts:
        pairs = len(values) // 2
        changed = (values[:pairs] != values[pairs : 2 * pairs]).sum(0)  # [agent, value]
        # Count each agent's constants, since its own entry in a table of offsets is always zero.
        constant = (changed == 0).sum(1)
        if constant.min() == constant.max():
            continue
        # If two agents were alike, each change would be equally likely to be either one's.
        sure = is_beyond_chance(changed, changed, 0.5, len(parts))
        is_fixed = constant > (~sure).sum(1).min()
        if is_fixed.any():
            return _described(name_in(path), is_fixed)
    return None


def _described(name: str, is_fixed: Tensor) -> UnequalStart:
    fixed, drawn = (x.nonzero().flatten().tolist() for x in (is_fixed, ~is_fixed))
    message = (
        f"at every start {name} is the same for agent {fixed[0]}, and drawn for agent {drawn[0]}"
    )
    agent = next((x[0] for x in (fixed, drawn) if len(x) == 1), None)
    return UnequalStart(
        agent, name, message if agent is None else f"agent {agent} stands apart: {message}"
    )


def _by_agent(change: Renumbering) -> Iterator[tuple[Path, Tensor]]:
    """Each part of the state that every agent has, as `[start, agent, value]`."""
    survey = change.survey
    for path, ((axis, positions), *more) in change.axes.items():  # of a table, half may be unused
        if path[0] != INPUT and not more and (values := _over_starts(survey, path)) is not None:
            axis += 1 - len(survey.batch) * survey.is_batched(survey.starts[0][path])
            by_agent = values.movedim(axis, 1)[:, positions.T]  # [start, agent, block, ...]
            yield path, by_agent.flatten(2)
    entries = {paths[0]: paths for blocks in change.containers.values() for paths in blocks}
    for path in survey.starts[0] if entries else ():
        depth = next((n for n in range(1, len(path) + 1) if path[:n] in entries), None)
        if depth is not None and survey.pattern(path) in survey.varying:
            each = [
                _over_starts(survey, (*entry, *path[depth:])) for entry in entries[path[:depth]]
            ]
            found = [x.reshape(len(x), -1) for x in each if x is not None]
            if len(found) == len(each) and len({x.shape for x in found}) == 1:
                yield path, torch.stack(found, 1)


def _over_starts(survey: Survey, path: Path) -> Tensor | None:
    """The path's values as `[start, ...]`, where each env of a batch counts as a start."""
    values = [start.get(path) for start in survey.starts]
    if all(isinstance(x, Real) for x in values):
        return torch.tensor([float(x) for x in values], dtype=torch.float64)  # type: ignore[arg-type]
    tensors = [x for x in values if isinstance(x, Tensor) and x.numel()]
    if len(tensors) < len(values) or len({x.shape for x in tensors}) > 1:
        return None
    stacked = torch.stack([x.cpu().double().nan_to_num() for x in tensors])
    return stacked.flatten(0, len(survey.batch)) if survey.is_batched(tensors[0]) else stacked
