"""Finds the line at which a reset changes too much, or the assignment that it skips."""

from __future__ import annotations

import dis
from collections.abc import Callable, Collection
from types import CodeType, FrameType
from typing import Any

from torch import Tensor

from marlspec._frames import Location
from marlspec._objects import Path
from marlspec.harness.plays.actions import FIRST
from marlspec.harness.plays.play import Move, Play, Reset, Seed, Sizes
from marlspec.harness.plays.player import Player
from marlspec.harness.plays.result import Frame
from marlspec.harness.snapshot import PLAIN, as_tensor, name_in
from marlspec.harness.tape.following import on_lines
from marlspec.harness.tape.subscripts import FixedEntries
from marlspec.harness.tester import EnvTester
from marlspec.layout.validation.foreign import EnvSpecs
from marlspec.layout.validation.tolerance import equal

MAX_CAUSES = 6  # attributes that are tested by restoring them; each costs one play


def skipped_assignment(tester: EnvTester, play: Play, name: str) -> Location | None:
    """The line that would have set this attribute, but that the play's first reset skipped."""
    ran: dict[CodeType, set[int]] = {}

    def note(frame: FrameType, event: str, result: Any) -> None:
        offsets = ran.setdefault(frame.f_code, set())
        if event == "opcode":
            offsets.add(frame.f_lasti)

    with tester.player(play.sizes, seed=play.seed) as player:
        reset, *_ = _up_to_reset(player, play)
        with on_lines(note, instructions=True):
            list(player.make(reset))
    stores = [
        (code, x.offset)
        for code in ran
        for x in dis.get_instructions(code)
        if x.opname == "STORE_ATTR" and x.argval == name
    ]
    if len(stores) != 1 or stores[0][1] in ran[stores[0][0]]:
        return None
    ((code, offset),) = stores
    line = next(line for start, stop, line in code.co_lines() if start <= offset < stop)
    return (code.co_filename, line) if line else None


def agent_counts(specs: EnvSpecs) -> set[int]:
    """The lengths of a list of a group's agents or of all agents, with or without one of them."""
    counts = (*specs.groups.values(), sum(specs.groups.values()))
    return {n - less for n in counts for less in (0, 1) if n - less > 1} or {0}


def fixed_entry_at_start(
    tester: EnvTester, sizes: Sizes, specs: EnvSpecs, attribute: str | None = None
) -> Location | None:
    """The line of the build or of a reset that takes one fixed agent, and uses this attribute."""
    entries = FixedEntries(agent_counts(specs))
    with entries.noting():
        tester.run(tester.play(Seed(), Reset(), Reset(FIRST), sizes=sizes))
    return entries.line(attribute)


def disturbing_line(
    tester: EnvTester, play: Play, kept: Tensor, is_undisturbed: Callable[[list[Frame]], bool]
) -> Location | None:
    """The line at which the play's first reset changes the state of the `kept` envs.

    `is_undisturbed` tells whether the later frames are as if there had been no reset.
    """

    def kept_part(value: Any) -> Any:
        if (tensor := as_tensor(value)) is None:
            return value if isinstance(value, PLAIN) else None
        is_batched = tensor.shape[: kept.ndim] == kept.shape
        return tensor.detach().cpu()[kept] if is_batched else None

    def is_cause(paths: Collection[Path]) -> bool:
        with tester.player(play.sizes, seed=play.seed) as player:
            reset, *rest = _up_to_reset(player, play)
            old = player.snapshot().copied()
            list(player.make(reset))
            if (new := player.snapshot()).handles:
                return False
            for path in paths:
                if isinstance(value := new.places[path].value, Tensor):
                    new.overwrite(path, value.detach().index_put((kept,), kept_part(old[path])))
                else:
                    new.put(path, old[path])
            return is_undisturbed([frame for move in rest for frame in player.make(move)])
        return False

    before: dict[Path, Any] = {}
    changed: dict[str, list[Path]] = {}
    with tester.player(play.sizes, seed=play.seed) as player:
        reset, *_ = _up_to_reset(player, play)
        before = {path: kept_part(value) for path, value in player.snapshot().values()}
        list(player.make(reset))
        for path, value in player.snapshot().values():
            old, new = before.get(path), kept_part(value)
            old_form, new_form = ((type(x), getattr(x, "shape", 0)) for x in (old, new))
            if old is not None and old_form == new_form and not equal(old, new):
                changed.setdefault(name_in(path), []).append(path)
    suspects = list(changed.values())
    if len(suspects) > 1:
        suspects = next(([x] for x in suspects[:MAX_CAUSES] if is_cause(x)), suspects[:MAX_CAUSES])
    watched = {paths[0]: before[paths[0]] for paths in suspects}
    return _first_change(tester, play, watched, kept_part) if watched else None


def _first_change(
    tester: EnvTester, play: Play, watched: dict[Path, Any], part: Callable[[Any], Any]
) -> Location | None:
    latest: list[Location] = []
    found: list[Location] = []

    def poll(frame: FrameType, event: str, result: Any) -> None:
        now = (part(snapshot.entries(path[:-1]).get(path[-1])) for path in watched)
        if not found and not all(map(equal, now, watched.values())):
            found.extend(latest)
        running = frame.f_back if event == "return" and frame.f_back else frame
        latest[:] = [(running.f_code.co_filename, running.f_lineno)]

    with tester.player(play.sizes, seed=play.seed) as player:
        reset, *_ = _up_to_reset(player, play)
        snapshot = player.snapshot()
        if watched.keys() <= snapshot.places.keys():
            with on_lines(poll):
                list(player.make(reset))
    return found[0] if found else None


def _up_to_reset(player: Player, play: Play) -> tuple[Move, ...]:
    """Make the moves before the play's first reset, and return the rest, that reset first."""
    first = next(i for i, move in enumerate(play.moves) if isinstance(move, Reset))
    for move in (*play.past, *play.moves[:first]):
        list(player.make(move))
    return play.moves[first:]
