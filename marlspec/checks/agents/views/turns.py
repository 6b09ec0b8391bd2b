"""The mistakes of games in which one agent moves at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from numbers import Number
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from marlspec._frames import Location
from marlspec._objects import Path
from marlspec.checks.agents.views.observers import Call, Observations, noting_calls
from marlspec.harness.agents.sample import choosers, is_per_agent, move_one_at_a_time
from marlspec.harness.agents.trials import usual_trials
from marlspec.harness.chance import is_systematic
from marlspec.harness.plays.actions import RANDOM
from marlspec.harness.plays.imported import games_of
from marlspec.harness.plays.play import episode
from marlspec.harness.plays.player import Player
from marlspec.harness.plays.result import Frame
from marlspec.harness.snapshot import PLAIN, Snapshot, as_tensor
from marlspec.harness.tape.following import on_lines
from marlspec.harness.tester import EnvTester
from marlspec.layout.reading import base_of
from marlspec.layout.validation.foreign import EnvSpecs
from marlspec.layout.validation.tolerance import equal, unequal
from marlspec.problems import Key, Problem

TURNS = 24  # steps in which no two agents may have a choice at once, in a game of turns
MOVERS_VIEW = Problem(
    "agents_collapsed",
    "an agent that waits is given the view of the one that moves",
    None,
    "take the point of view from the agent that observes, not from whose turn it is",
    "warning",
)


def has_turns(tester: EnvTester) -> bool:
    frames = tester.frames(tester.play(*episode(tester.at_most(TURNS))))
    return tester.env.takes_turns or move_one_at_a_time(tester.specs_at_sizes, frames)


def late_board(tester: EnvTester) -> Iterator[Problem]:
    """Find a move that no agent observes until the next move has been made."""
    trial_set = usual_trials(tester)
    views = [x.key for x in trial_set.sample.outputs if x.kind == "observation"]
    # [trial, lag] for each observation: whether the changed move showed in it, for any agent
    shown = {
        key: torch.cat([x.hits[key][x.watched[:, 1]].flatten(2).any(2) for x in trial_set.trials])
        for key in views
    }
    if shown and not any(x[:, 0].any() for x in shown.values()):
        key = max(views, key=lambda key: int(shown[key][:, 1].sum()))
        if is_systematic(shown[key][:, 1].sum(), len(shown[key]), len(views)):
            message = "it is one move behind: no observation shows a move until the next is made"
            yield Problem("stale_output", message, key, "compute it after the move", "warning")


def movers_view(player: Player, observer: CodeType, steps: int) -> Iterator[Problem]:
    """Find that all agents get the same observation, from the current player's point of view.

    Only the current player is set back by one move, and the observer is called again. A mere flag
    for whose turn it is would then change the same elements every time.
    """
    turns = _turn_paths([_movers_and_state(player, *x) for x in _observed(player, observer, steps)])
    is_shared: dict[Key, bool] = {}
    changes: dict[tuple[Any, ...], Tensor] = {}
    earlier: dict[Path, Any] = {}
    found: tuple[Key, Location | None] | None = None
    for call, frame in _observed(player, observer, steps) if turns else ():
        mover = _movers(player, frame)[0]
        keys = Observations(player.shown, frame).keys_in(call.returned)
        for key in keys.values():
            is_shared[key] = is_shared.get(key, True) and _is_same_for_all(player.shown, frame, key)
        snapshot = _snapshot(player, call)
        now = {path: x for path, x in snapshot.copied().items() if path in turns}
        with snapshot:
            _put_back(snapshot, earlier)
            returned = call.again()
        for i, key in keys.items() if earlier and returned and not found else ():
            assert returned
            changed = unequal(returned[i], call.returned[i]).reshape(frame.ended.numel(), -1)[0]
            if not torch.equal(changes.setdefault((key, mover), changed), changed):
                found = key, _first_to_differ(call, snapshot, earlier)
        earlier = now
    if found and is_shared[found[0]]:
        yield replace(MOVERS_VIEW, key=found[0], location=found[1])


def _observed(player: Player, observer: CodeType, steps: int) -> Iterator[tuple[Call, Frame]]:
    """A call of the observer and the frame, for each step before any game ends."""
    player.seed()
    player.reset()
    for _ in range(steps):
        with noting_calls((calls := list[Call]()).append, observer):
            frame = player.step(RANDOM)
        if frame.ended.any() or not calls:
            return
        yield calls[-1], frame


def _snapshot(player: Player, call: Call) -> Snapshot:
    """A snapshot of the env, and of any state that is passed to the call."""
    given = [x for x in call.args if not isinstance(x, PLAIN)]
    return Snapshot({"env": player.own_object, "given": given})


def _movers(player: Player, frame: Frame) -> list[Any]:
    """For each env, whose turn it is."""
    if games := [game for game in games_of(base_of(player.env)) if game.turns]:
        return [game.acting[0] for game in games]
    choosing = choosers(player.shown, frame)
    assert choosing is not None
    return [tuple(row) for row in choosing.tolist()]


def _movers_and_state(
    player: Player, call: Call, frame: Frame
) -> tuple[list[Any], dict[Path, Any]]:
    return _movers(player, frame), _snapshot(player, call).copied()


def _turn_paths(states: list[tuple[list[Any], dict[Path, Any]]]) -> list[Path]:
    """The paths of the state that has one value for each current player."""
    found = []
    for path in states[0][1] if states else ():
        pairs = {
            pair
            for movers, copy in states
            for pair in zip(movers, _by_row(copy.get(path), len(movers)))
        }
        count = len({mover for mover, _ in pairs})
        if 1 < count == len(pairs) == len({value for _, value in pairs}):
            found.append(path)
    return found


def _by_row(value: Any, rows: int) -> list[Any]:
    if isinstance(value, Tensor) and value.numel() and not value.numel() % rows:
        return [tuple(row) for row in value.reshape(rows, -1).tolist()]
    return [value if isinstance(value, PLAIN) else None] * rows


def _put_back(snapshot: Snapshot, values: dict[Path, Any]) -> None:
    for path, value in values.items():
        (snapshot.overwrite if isinstance(value, Tensor) else snapshot.put)(path, value)


def _is_same_for_all(specs: EnvSpecs, frame: Frame, key: Key) -> bool:
    """Whether all agents of all groups have the same value, since each side may be a group."""
    leaves = [x for x in specs.of("observation") if x.key[1:] == key[1:] and is_per_agent(x)]
    views = [view for x in leaves for view in frame.tensors[x.key].unbind(x.lead - 1)]
    return len(views) > 1 and all(torch.equal(view, views[0]) for view in views)


def _first_to_differ(call: Call, snapshot: Snapshot, turn: dict[Path, Any]) -> Location | None:
    """The line of the observer after which a variable first depends on the turn."""

    def trail() -> list[tuple[Location, list[Any]]]:
        lines: list[tuple[Location, list[Any]]] = []

        def note(frame: FrameType, event: str, result: Any) -> None:
            if frame.f_code == call.function.__code__:
                given = frame.f_code.co_varnames[: frame.f_code.co_argcount]
                own = [result, *(x for name, x in frame.f_locals.items() if name not in given)]
                values = [x.clone() if (x := as_tensor(y)) is not None else y for y in own]
                kept = [x for x in values if isinstance(x, Tensor | Number | str)]
                lines.append(((frame.f_code.co_filename, frame.f_lineno), kept))

        with on_lines(note):
            call.again()
        return lines

    usual = trail()
    with snapshot:
        _put_back(snapshot, turn)
        other = trail()
    for (line, _), (after, old), (instead, new) in zip(usual, usual[1:], other[1:]):
        if after != instead or not equal(old, new):
            return line
    return None
