"""When two plays differ: whether chance explains it and, if not, which line or attribute does."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from marlspec._compat.env_base import MODULE_TABLES
from marlspec._frames import Location
from marlspec._objects import Path, spelt
from marlspec.harness.experiments import Experiment
from marlspec.harness.findings import Finding, NotRun, if_time
from marlspec.harness.labelled import Leak, labelled
from marlspec.harness.labels.store import is_mixed
from marlspec.harness.pairs import Difference, Pair, difference_in, first_difference
from marlspec.harness.plays.actions import ALL, Change, Given, Rows
from marlspec.harness.plays.play import Move, Play, Steps
from marlspec.harness.plays.result import Capture, Frame, last_calls
from marlspec.harness.reset_lines import disturbing_line, fixed_entry_at_start, skipped_assignment
from marlspec.harness.snapshot import OWN, OWN_ENV, Link, name_in
from marlspec.harness.tester import EnvTester
from marlspec.layout.leaves import public
from marlspec.layout.validation.tolerance import same
from marlspec.problems import Problem

SEEDS = 5  # that are tried, as long as chance may explain a difference
LAST_STEPS = 4  # before a difference, in which its line is looked for
MAX_SUSPECTS = 6  # attributes that are tested as the cause of a leak; each costs one play
MIXED = Problem(
    "envs_mixed",
    "it changed in {row} when only other envs acted differently",
    hint="reduce over the agent or feature axis, and swap axes with permute, not reshape",
)
DISTURBED = Problem("reset_disturbs_others", "it changed in {row} when only other envs were reset")
LEAK = Problem(
    "episode_leak",
    "after a reset it depends on the last episode, in {row}",
    hint="restore all state in the reset; for a curriculum, ignore this code",
)
INCOMPLETE = Problem(
    "reset_incomplete",
    "after a reset it depends on the episode that it cut short, in {row}",
    hint="write to every row of the mask; x[mask].copy_() writes to a temporary copy",
)
LATER_UNSEEDED = Problem(
    "seed_ignored",
    "one seed gives the same first steps, but not the same play after them",
    hint="draw only from the seeded generator, also after a reset with no seed; sort any set first",
    severity="warning",
)
_SHIFTED = NotRun(
    "past a shifted random stream",
    "how many random numbers the env draws depends on the play, so two plays differ by chance",
)


@dataclass(frozen=True)
class _Watched:
    """Two plays that differ on fresh envs, with their frames, draws and states up to there."""

    pair: Pair
    found: Difference
    runs: list[list[Frame]]

    @property
    def drew_alike(self) -> bool:
        return all(a.draws == b.draws for a, b in zip(*self.runs))

    @property
    def drew_by_torch(self) -> bool:
        return all(source == "torch" for frame in self.runs[0] for source, _ in frame.draws)


def leak_experiments(
    tester: EnvTester, problem: Problem, pairs: Iterable[tuple[str, Pair]]
) -> Iterator[Experiment]:
    """An experiment for each named pair, until the problem has been found as an error."""
    for name, pair in pairs:
        if not tester.has_error(problem.code):
            steps = pair.first.steps + pair.second.steps
            yield Experiment(name, steps, partial(leaks, tester, problem, pair))


def leaks(tester: EnvTester, problem: Problem, pair: Pair) -> Iterator[Finding]:
    """Yield the problem if the two plays differ though they drew the same random numbers.

    The problem's message has a field `{row}`, for the env in which they differ.
    """
    info = not any(tester.specs.is_info(known.key) for known in tester.report.problems)
    # Reusing envs saves builds, but the state left in a used env would hide an episode leak.
    if suspected := difference_in(tester, pair, problem.code == "episode_leak", info):
        confirmed = tester.shared(_beyond_chance, pair, suspected.index, info)
        if isinstance(confirmed, NotRun):
            yield confirmed
        elif confirmed is not None:
            yield _explained(tester, problem, confirmed)


def _beyond_chance(
    tester: EnvTester, pair: Pair, index: int, info: bool
) -> _Watched | NotRun | None:
    """The difference on fresh envs, if no shifted random stream explains it. Tries several seeds.

    torch's draws are logged one by one, so equal logs settle it. Other generators are logged once
    a step, and a rejection sampler can shift its stream and still end in the same state.
    """
    coarse = None
    shifted_before = any(name.endswith(_SHIFTED.part) for name in tester.report.skipped)
    for offset in range(2 if shifted_before else SEEDS):
        # Under another seed, the event behind the difference may come a little later.
        watched = _watch(tester, pair.reseeded(offset), index + (8 if offset else 1), info)
        if watched is None:
            if offset == 0:
                return None
        elif not watched.drew_alike:
            if pair.rows == ALL and _cause(tester, watched):  # as when a start avoids old positions
                return watched
            if not watched.drew_by_torch:
                return _SHIFTED
        elif watched.drew_by_torch:
            return watched
        else:
            coarse = coarse or watched
    return coarse or _SHIFTED


def _watch(tester: EnvTester, pair: Pair, count: int, info: bool) -> _Watched | None:
    """Run up to `count` frames of both plays on fresh envs. None if they do not differ."""
    runs: list[list[Frame]] = []
    capture = Capture(draws=True, state=not pair.steps_only)
    for play in (pair.first, pair.second):  # one after the other, as they share global generators
        if runs and not tester.env.steers:
            play = _with_actions_of(runs[0], play, pair.rows)
        with closing(tester.stream(play, capture)) as frames:
            runs.append(list(islice(pair.compared(frames), count)))
    found = first_difference(tester.specs, runs[0], runs[1], pair.rows, info)
    return _Watched(pair, found, [run[: found.index + 1] for run in runs]) if found else None


def _with_actions_of(frames: list[Frame], play: Play, rows: Rows) -> Play:
    """The play, with these frames' actions in `rows`. An env's own sampler may share a stream."""
    acted = (frame.acted for frame in frames if not frame.is_reset)
    moves: list[Move] = []
    for move in play.moves:
        if not isinstance(move, Steps):
            moves.append(move)
            continue
        for values in islice(acted, move.count):
            change = Change(Given(values=values, vetted=True), rows)
            moves.append(Steps(1, replace(move.actions, change=change), move.at_end))
    return play.but(moves=tuple(moves))


def _explained(tester: EnvTester, problem: Problem, watched: _Watched) -> Problem:
    pair, found = watched.pair, watched.found
    message = problem.message.format(row=found.row)
    problem = replace(problem, key=found.keys[0], message=message, context=found.when)
    if problem.code in ("episode_leak", "reset_incomplete"):
        survivors = if_time(_survivors, tester, watched) or []
        names = [_attribute(path) for path in survivors]
        if len(names) > 1:
            message += f": among what outlasts the reset are {', '.join(names[:3])}"
        elif names:
            message += f": {names[0]} outlasts the reset"
        problem = replace(problem, message=message)
        if len(names) == 1 and not tester.specs.is_info(problem.key):
            line = if_time(_unreset_line, tester, pair, name_in(survivors[0]))
            problem = replace(problem, location=line)
    elif problem.code == "envs_mixed":
        problem = replace(problem, location=if_time(_mixing_line, tester, pair, found))
    elif problem.code == "reset_disturbs_others":
        if line := if_time(_mixing_line, tester, pair, found):  # a step mixes, not the reset
            message = f"it changed in {found.row} when only other envs were in another state"
            problem = replace(problem, code="envs_mixed", message=message, hint=MIXED.hint)
        elif not tester.specs.is_info(problem.key):
            line = if_time(_disturbing_line, tester, pair, found)
        problem = replace(problem, location=line)
    if tester.specs.is_info(problem.key):
        problem = replace(problem, severity="warning")
    return tester.found_at(pair.first.sizes, problem, pair.first.seed)


def _unreset_line(tester: EnvTester, pair: Pair, name: str) -> Location | None:
    """The line that should reset this attribute, but is skipped, or resets only one agent's."""
    line = skipped_assignment(tester, pair.second, name) if pair.rows == ALL else None
    return line or fixed_entry_at_start(tester, tester.sizes, tester.specs_at_sizes, name)


def _mixing_line(tester: EnvTester, pair: Pair, found: Difference) -> Location | None:
    """The line of the last few steps through which the changed envs affected the others."""
    runs = []
    for play, frame in zip((pair.first, pair.second), found.frames):
        calls = last_calls(frame.call, found.index + pair.steps_only or 1)[-LAST_STEPS:]
        if (run := labelled(tester, play, calls)) is None:
            return None
        if run.leak and run.leak.location:
            return run.leak.location
        runs.append(run.tracker.reads)
    # Else the change went through Python, in a number that was read differently. A loop that
    # reads each env in turn is no fault.
    envs = found.frames[0].ended.numel()
    single = Counter(line for line, _ in {x[:2] for x in runs[0] if not is_mixed(x.label)})
    for first, second in zip(*map(reversed, runs)):
        if first.location != second.location:
            return None
        if first.value != second.value and single[first.location] < envs:
            return first.location
    return None


def mixed_by_labels(tester: EnvTester, play: Play, leak: Leak) -> Problem:
    message = f"in env {leak.row} it is computed from other envs' values"
    problem = replace(MIXED, key=leak.key, message=message, context=leak.when)
    if leak.is_by_reset and not tester.env.is_functional:  # whose partial resets are marlspec's
        message = f"in env {leak.row} it depends on which other envs were reset, or on their values"
        problem = replace(problem, code=DISTURBED.code, message=message, hint=reset_hint(tester))
    severity: Any = "warning" if leak.is_info else "error"
    return tester.found_at(play.sizes, replace(problem, severity=severity, location=leak.location))


def reset_hint(tester: EnvTester) -> str:
    """How to reset only some envs. TorchRL puts its mask beside the outermost flags."""
    level = min(sorted({x.key[:-1] for x in tester.specs.of("flag")}), key=len, default=())
    mask = ", ".join(f'"{name}"' for name in (*public(level), "_reset"))
    return f"restart only the rows in tensordict[{mask}], and keep each counter per env"


def _disturbing_line(tester: EnvTester, pair: Pair, found: Difference) -> Location | None:
    def is_undisturbed(frames: list[Frame]) -> bool:
        steps = list(pair.compared(frames))[found.index : found.index + 1]
        return bool(steps) and not _differ_in(tester, found.frames[1], steps[0], found, pair)

    count = found.index + 1
    moves = (replace(x, count=count) if isinstance(x, Steps) else x for x in pair.first.moves)
    play = pair.first.but(moves=tuple(moves))
    return disturbing_line(
        tester, play, pair.rows.mask(found.frames[0].ended.shape), is_undisturbed
    )


def _differ_in(tester: EnvTester, old: Frame, new: Frame, found: Difference, pair: Pair) -> bool:
    """Whether two frames differ in the key and the envs of the difference that was `found`."""
    only_that = replace(old, tensors={found.keys[0]: old.tensors[found.keys[0]]})
    return first_difference(tester.specs, [only_that], [new], pair.rows, True) is not None


def _survivors(tester: EnvTester, watched: _Watched) -> list[Path]:
    """The attributes that kept their old values through the reset that begins both plays."""
    suspects = _suspects(watched)
    likeliest = [x for x in suspects if x.rank == suspects[0].rank]
    if len(suspects) > 1 and (cause := _cause(tester, watched)):
        likeliest = [cause]
    return [suspect.paths[0] for suspect in likeliest]


class _Suspect(NamedTuple):
    """An attribute's paths, one for each agent that has it. A lower `rank` is a likelier cause."""

    rank: tuple[bool, bool]
    paths: list[Path]


def _suspects(watched: _Watched) -> list[_Suspect]:
    """The attributes that differ between the plays before and after the reset, likeliest first."""
    (first_before, first), (second_before, second) = (run[0].states for run in watched.runs)
    rows = watched.pair.rows.mask(watched.found.frames[0].ended.shape)

    def differs(a: dict[Path, Any], b: dict[Path, Any], path: Path) -> bool:
        return _differs(a[path], b[path], rows)

    by_name: dict[str, list[Path]] = {}
    own = (path for path in second if path[:1] == (OWN,) and not isinstance(second[path], Link))
    for path in sorted(own, key=len):
        is_in_all = all(path in state for state in (first, first_before, second_before))
        if is_in_all and differs(first_before, second_before, path):
            by_name.setdefault(name_in(path), []).append(path)
    suspects = []
    for paths in by_name.values():
        if lasting := [path for path in paths if differs(first, second, path)]:
            # A value computed from a surviving attribute differs too, but the reset changed it.
            is_rewritten = all(differs(second_before, second, path) for path in lasting)
            # A container that has only grown is more often a cache than a cause.
            has_grown = isinstance(second[lasting[0]], torch.Size)
            suspects.append(
                _Suspect((is_rewritten, has_grown), list(dict.fromkeys(lasting + paths)))
            )
    return sorted(suspects, key=lambda suspect: suspect.rank)


def _cause(tester: EnvTester, watched: _Watched) -> _Suspect | None:
    pair, found, suspects = watched.pair, watched.found, _suspects(watched)[:MAX_SUSPECTS]
    return next((x for x in suspects if _is_cause(tester, pair, found, x.paths)), None)


def _differs(a: Any, b: Any, rows: Tensor) -> bool:
    if all(isinstance(x, Tensor) and x.shape[: rows.ndim] == rows.shape for x in (a, b)):
        a, b = a[rows], b[rows]
    return not same(a, b)


def _is_cause(tester: EnvTester, pair: Pair, found: Difference, paths: list[Path]) -> bool:
    """Whether the attributes at these `paths` cause the difference.

    They do if it goes away when the first env's values are copied into the second before the reset.
    """
    first, second = pair.first, pair.second
    with (
        tester.player(first.sizes, seed=first.seed) as model,
        tester.player(second.sizes, seed=second.seed) as player,
    ):
        list(model.perform(replace(first, moves=())))
        list(player.perform(replace(second, moves=())))
        state, wanted = player.snapshot(), model.snapshot()
        if state.handles:
            return False
        for path in paths:
            state.copy_from(wanted, path)
        frames = list(islice(player.perform(replace(second, past=())), found.index + 1))
        is_whole = len(frames) == found.index + 1
        return is_whole and not _differ_in(tester, found.frames[0], frames[-1], found, pair)
    return False


def _attribute(path: Path) -> str:
    """The attribute as the author would write it, without `nn.Module`'s internal dicts."""
    root = "self" if path[:2] == OWN_ENV else "state"
    return spelt((root, *(name for name in path[2:] if name not in MODULE_TABLES)))
