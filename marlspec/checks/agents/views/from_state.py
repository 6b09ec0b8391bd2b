"""Finds the mover's view in a `FunctionalEnv`, whose `observe` can be given any state."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from marlspec.checks.agents.views.turns import MOVERS_VIEW
from marlspec.envs.drivers.eager import driver_of
from marlspec.envs.episodes import Values
from marlspec.harness.agents.sample import choosers, is_per_agent
from marlspec.harness.findings import DoesNotApply
from marlspec.harness.plays.actions import RANDOM
from marlspec.harness.plays.player import Player
from marlspec.harness.states.hooks import Simulator
from marlspec.harness.states.transitions import joined, take
from marlspec.layout.validation.tolerance import unequal
from marlspec.problems import Key, Problem


def movers_view_from_states(player: Player, call: str, steps: int) -> Iterator[Problem]:
    """Find elements that all agents share, and that show something of whoever is to move.

    A mere flag for whose turn it is depends on nothing else. And what is public, such as the
    mover's bet, shows in other elements too.
    """
    state, movers = _played(player, steps)
    turn = [key for key, x in state.items() if _stands_for(x, movers)]
    if not turn:
        raise DoesNotApply("no entry of the state holds only whose turn it is")
    sim, rows = Simulator(player.env, call), len(movers)  # type: ignore[arg-type]
    usual, keys = _views(sim, state, rows)
    if usual.shape[1] < 2:
        raise DoesNotApply("no two agents have the same features")

    def changed_by(entries: list[Key], source: Tensor) -> Tensor:
        """`[row, element]`, once each row has these entries of another."""
        new = _views(sim, state | take({key: state[key] for key in entries}, source), rows)[0]
        return unequal(usual, new).any(1)

    is_noisy = changed_by([], torch.arange(rows)).any(0)
    is_shared = ~unequal(usual, usual[:, :1].expand_as(usual)).flatten(0, 1).any(0)
    same_mover = (movers[:, None] == movers).int()
    is_flag = ~unequal(usual, usual[same_mover.argmax(1)]).flatten(0, 1).any(0)
    suspects = changed_by(turn, same_mover.argmin(1)).any(0) & is_shared & ~is_flag & ~is_noisy
    for entry in (key for key in state if key not in turn and suspects.any()):
        shown = changed_by([entry], torch.arange(rows).roll(1)).any(0) & ~is_noisy
        if shown.any() and not (shown & ~suspects).any():
            yield replace(MOVERS_VIEW, key=keys[int(shown.int().argmax())])
            return


def _played(player: Player, steps: int) -> tuple[Values, Tensor]:
    """States in which one agent has a choice, as `[row, ...]`, and that agent's number in each."""
    player.seed()
    frame, states, movers = player.reset(), [], []
    for _ in range(steps):
        choosing, rank = choosers(player.shown, frame), frame.ended.ndim
        assert choosing is not None
        rows = ((choosing.sum(1) == 1) & ~frame.ended.flatten()).nonzero().squeeze(1)
        state = driver_of(player.env).carry.state
        states.append({k: x.reshape(-1, *x.shape[rank:]).cpu()[rows] for k, x in state.items()})
        movers.append(choosing.int().argmax(1)[rows])
        frame = player.reset(frame.ended) if frame.ended.any() else player.step(RANDOM)
    return joined(states), torch.cat(movers)


def _stands_for(values: Tensor, movers: Tensor) -> bool:
    """Whether an entry of the state has one value for each mover."""
    if not values.numel():
        return False
    flat = values.reshape(len(movers), -1).double()
    pairs = torch.cat([flat, movers[:, None]], 1).unique(dim=0)
    return 1 < len(movers.unique()) == len(flat.unique(dim=0)) == len(pairs)


def _views(sim: Simulator, state: Values, rows: int) -> tuple[Tensor, list[Key]]:
    """`[row, agent, element]` and each element's key. Groups with like features count as one."""
    seen = sim.observe(state, rows)
    leaves = [x for x in sim.layout.tensors.values() if x.kind == "observation" and is_per_agent(x)]
    by_group = [[x for x in leaves if x.group == group] for group in sim.layout.groups]
    views, keys = [], list[Key]()
    for own in filter(None, by_group):
        parts = [seen[x.key].reshape(rows, x.shape[x.lead - 1], -1).double() for x in own]
        names = [x.key for x, part in zip(own, parts) for _ in range(part.shape[-1])]
        if not keys or [key[-1] for key in names] == [key[-1] for key in keys]:
            views.append(torch.cat(parts, -1))
            keys = keys or names
    return torch.cat(views, 1).float() if views else torch.zeros(rows, 1, 0), keys
