"""Checks many starts: even a rare one must be valid, and each env must draw its own."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from marlspec._frames import Location
from marlspec._objects import Path
from marlspec.harness.agents.sizing import with_envs
from marlspec.harness.experiments import Check, one_experiment
from marlspec.harness.findings import Finding, if_time
from marlspec.harness.plays.play import Move, Play, Reset, Seed, Sizes
from marlspec.harness.plays.player import Player
from marlspec.harness.plays.result import VALIDATING, Capture
from marlspec.harness.snapshot import name_in
from marlspec.harness.tape.tape import ancestors
from marlspec.harness.tester import EnvTester
from marlspec.problems import Problem

STARTS = 800  # a fault in one start of a hundred escapes once in 3,000 checks
ENVS = 127  # so that a few resets give that many
EQUAL_ROWS = 12  # a fair coin gives as many rows the first one's value once in 4,096 checks
State = dict[Path, Tensor]
_HINT = "draw with the env axis in the shape, rather than draw once and expand"


def check_starts(tester: EnvTester) -> Iterator[Finding]:
    for sizes in dict.fromkeys([with_envs(tester, tester.sizes, ENVS), tester.sizes]):
        moves: list[Move] = []
        with tester.player(sizes) as player:
            starts = _starts(player, moves)
            _go_on(tester, player, moves)
        if not player.monitor.faults:
            yield from _shared_draws(tester, sizes, player.specs.batch_size, starts)
            return
        if player.is_built:  # else the constructor takes no such batch
            play = Play(sizes, tester.seed, tuple(moves))
            yield from tester.problems_in(tester.run(play, VALIDATING))
            return


def _make(player: Player, made: list[Move], *moves: Move) -> State:
    """Make the moves, add them to `made` for a later replay, and return the last outputs."""
    made += moves
    *_, frame = (frame for move in moves for frame in player.make(move))
    return dict(frame.tensors)


def _starts(player: Player, moves: list[Move]) -> list[tuple[State, State]]:
    """The outputs and the state after a reset under several seeds, then the first seed again."""
    others = player.env.batch_size.numel() - 1
    subseeds = range(max(math.ceil(EQUAL_ROWS / others), 3) if others else 0)
    return [
        (_make(player, moves, Seed(subseed), Reset()), _tensors_of(player))
        for subseed in (*subseeds, 0)
    ]


def _tensors_of(player: Player) -> State:
    return {path: x.detach().clone() for path, x in player.snapshot().tensors().items()}


def _go_on(tester: EnvTester, player: Player, moves: list[Move]) -> None:
    rows = player.env.batch_size.numel()
    resets = math.ceil(min(STARTS, 4 * tester.steps) / rows) - player.monitor.calls
    for count in range(resets):
        _make(player, moves, *(() if count else (Seed(EQUAL_ROWS + 1),)), Reset())


def _shared_draws(
    tester: EnvTester, sizes: Sizes, batch: torch.Size, starts: list[tuple[State, State]]
) -> Iterator[Problem]:
    if batch.numel() < 2:
        return
    outputs, states = ([start[part] for start in starts] for part in (0, 1))
    seen = [rows for key in outputs[0] if (rows := _by_row(outputs, key, batch)) is not None]
    subject, drawn = "", (x for x in states[0] if _is_shared(states, x, batch))
    if any(map(_goes_by_seed, seen)) and all(map(_has_equal_rows, seen)):
        subject = "starts are"
    if (path := next(drawn, None)) and not subject:
        subject = f"{name_in(path)} is"
    if subject:
        message = f"{subject} random, but always the same in every env of the batch"
        line = if_time(_drawing_line, tester, path) if path else None
        yield tester.found_at(
            sizes, Problem("envs_identical", message, None, _HINT, "warning", line)
        )


def _is_shared(starts: list[State], path: Path, batch: torch.Size) -> bool:
    rows = _by_row(starts, path, batch)
    return rows is not None and _goes_by_seed(rows) and _has_equal_rows(rows)


def _drawing_line(tester: EnvTester, path: Path) -> Location | None:
    """The latest of torch's draws from which a reset computes the state at this path."""
    with tester.player(tester.sizes, Capture(keep="flags", tape=range(1, 2))) as player:
        player.seed()
        player.reset()
        if (tensor := player.snapshot().tensors().get(path)) is not None:
            draws = [op for op in ancestors([player.monitor.tape.value(tensor)]) if op.is_random]
            return max(draws, key=lambda op: op.index).location if draws else None
    return None


def _by_row(starts: list[State], path: tuple[object, ...], batch: torch.Size) -> Tensor | None:
    """A tensor's values as `[start, row, value]`. None if it lacks env axes or changes shape."""
    first = starts[0][path]
    values = [start.get(path, first) for start in starts]
    if first.shape[: len(batch)] != batch or any(x.shape != first.shape for x in values):
        return None
    return torch.stack(values).reshape(
        len(values), batch.numel(), first.shape[len(batch) :].numel()
    )


def _goes_by_seed(rows: Tensor) -> bool:
    return torch.equal(rows[0], rows[-1]) and bool((rows != rows[0]).any())


def _has_equal_rows(rows: Tensor) -> bool:
    return bool((rows == rows[:, :1]).all())


CHECK = Check("starts", one_experiment(check_starts, 20), codes=("envs_identical",))
