"""Finds the line of the env's code that treats the agents differently."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from marlspec._frames import Location
from marlspec._objects import Path
from marlspec.harness.plays.result import last_calls
from marlspec.harness.renumbering.guesses import Guess, renumbered
from marlspec.harness.renumbering.renumbering import Renumbering
from marlspec.harness.renumbering.rounds import RAW, Mismatch, Rounds
from marlspec.harness.reset_lines import agent_counts, fixed_entry_at_start
from marlspec.harness.snapshot import Snapshot, is_instance
from marlspec.harness.tape.lookups import Lookups, Site
from marlspec.harness.tape.subscripts import FixedEntries
from marlspec.harness.tape.tape import Op, origin
from marlspec.layout.validation.tolerance import REORDERING, same, unequal

Picks = Counter[tuple[Site, int]]  # how often a site looked up the agent with this number


@dataclass(frozen=True)
class Evidence:
    """What is known of a difference, perhaps with the `agent` and the `attribute` behind it."""

    played: Rounds
    group: str
    guess: Guess
    found: Mismatch
    agent: int | None
    attribute: str | None

    def change(self, moves: bool = True) -> Renumbering:
        order = self.played.order(self.group, self.found.round)
        return self.played.changes(
            {self.group: order if moves else order.sort().values}, self.guess
        )[0]


def line_behind(evidence: Evidence) -> Location | None:
    played, change = evidence.played, evidence.change()
    with played.player() as player:
        player.seed(evidence.found.round.subseed)
        player.reset()
        with player.snapshot(whole=True) as snapshot:
            change.apply(snapshot)
        members = [x for _, x in change.members(snapshot)]
    if player.monitor.faults:
        return None
    # In a turn-based game, the first difference may be a current player that was not renumbered.
    may_be_the_turn = played.takes_turns and evidence.found.step < change.group.count
    is_taped = not (
        members or played.tester.env.library or may_be_the_turn or not evidence.found.key
    )
    line = _first_to_differ(evidence) if is_taped else None
    classes = {type(x).__qualname__ for x in members}
    line = line or _fixed_number(evidence, change, classes)
    return line if line or may_be_the_turn else _fixed_entry(evidence)


def _fixed_entry(evidence: Evidence) -> Location | None:
    """A line that takes one fixed agent from a list, in the step that differs or at the start."""
    played, found = evidence.played, evidence.found
    late = FixedEntries(agent_counts(played.specs))

    def around(step: int) -> AbstractContextManager[None]:
        return late.noting() if step == found.step else nullcontext()

    with played.player() as player:
        played.frames(player, found, around=around)
    return late.line() or fixed_entry_at_start(played.tester, played.sizes, played.specs)


def _fixed_number(evidence: Evidence, where: Renumbering, classes: set[str]) -> Location | None:
    """A line that looks up one fixed agent number, in both the usual and the renumbered play."""
    early, usual, stores = _picks(evidence, where, classes, False)
    if evidence.attribute is None:
        early = usual & _picks(evidence, where, classes, True)[1] or early
    least = 2 if evidence.played.takes_turns else 1  # the next mover is looked up once
    picks = (pick for pick, count in early.most_common() if count >= least)
    sites = [site for site, number in picks if evidence.agent in (None, number)]
    # The methods then called on that agent also read only that agent, but deeper in the stack.
    top = min((site.depth for site in sites), default=0)
    lines = list(dict.fromkeys(site.location for site in sites if site.depth == top))
    if lines and (len(lines) == 1 or evidence.agent is not None):
        return lines[0]
    return stores.get(evidence.attribute or "")


def _picks(
    evidence: Evidence, where: Renumbering, classes: set[str], moves: bool
) -> tuple[Picks, Picks, dict[str, Location]]:
    """Which agents the code looks up, and the line that last set each attribute.

    The first `Picks` are from the build and the reset, and the second from the step that differs.
    """
    played, found, lookups = evidence.played, evidence.found, Lookups(classes)
    early, late = Picks(), Picks()

    @contextmanager
    def watching(step: int) -> Iterator[None]:
        if step < found.step:
            yield
            return
        with player.snapshot(whole=True) as snapshot:
            numbers = {id(x): number for number, x in where.members(snapshot)}
            for _, member in where.members(snapshot):
                lookups.watch(member)
            for path in _indexed(snapshot, where):
                snapshot.put(path, lookups.watched_copy(snapshot.entries(path[:-1])[path[-1]]))
            with lookups.noting() as picks:
                yield
            late.update(picks.of_one_agent(numbers))

    with played.tester.player(played.sizes, RAW) as player:
        with lookups.noting() as picks:
            player.seed(found.round.subseed)
            player.reset()
        early = picks.of_one_agent(
            {id(x): i for i, x in where.members(player.snapshot(whole=True))}
        )
        played.frames(player, found, [evidence.change(moves)], watching)
    return early, late, picks.stores


def _indexed(snapshot: Snapshot, where: Renumbering) -> Iterator[Path]:
    """The lists and arrays that have an entry for each agent, other than lists of objects."""
    names, count = list(where.group.names), where.group.count
    for path, value in snapshot.values():
        if type(value) is list and len(value) == count and not is_instance(value[0]):
            is_roster = isinstance(value[0], str) and value == names
            is_agents = is_roster or path in where.containers
        else:
            is_long_enough = isinstance(value, Tensor) and value.shape[:1] == (count,)
            is_state = where.survey.pattern(path) in where.survey.varying
            is_agents = is_long_enough and is_state and not where.survey.is_entry(path)
        if is_agents:
            yield path


def _first_to_differ(evidence: Evidence) -> Location | None:
    """The first op whose inputs are the usual play's, renumbered, but whose result is not."""
    played, found, change = evidence.played, evidence.found, evidence.change()
    call = found.round.steps[found.step].call - found.round.start.call + 1
    capture = replace(RAW, keep="flags", tape=last_calls(call))
    runs = []
    for changes in ([], [change]):
        with played.tester.player(played.sizes, capture) as player:
            frame = played.frames(player, found, changes)[-1]
            runs.append((player.monitor.tape, frame.values.get(found.key or ())))
    if len(runs) < 2 or (value := runs[1][1]) is None:
        return None
    (usual, _), (tape, _), count = *runs, len(change.order)

    def differs(op: Op, i: int, data: Tensor) -> bool:
        other_op = usual.counterpart(op)
        if other_op is None:
            return False
        old = other_op.inputs[i].data if i >= 0 else other_op.outputs[-1 - i]
        if old.shape != data.shape:
            return False
        if any(n > count and n % count == 0 for n in old.shape):  # the agents may be merged into it
            return not same(old.flatten().sort().values, data.flatten().sort().values, REORDERING)
        moved = change.by_size(old)
        forms = [old, moved, renumbered(moved, change.order) if old.dtype is torch.int64 else old]
        return all(unequal(form, data, REORDERING).any() for form in forms)

    op = origin(value, differs)
    if op is None or op.name == "unbind":
        return None
    in_loop = sum(x.mark[:3] == op.mark[:3] for x in tape.ops) >= count - 1
    return None if in_loop else op.location
