"""`record`: an env as it plays today, in a small file."""

from __future__ import annotations

import itertools
import math
import os
import time
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from marlspec.checks import outputs, specs
from marlspec.checks.diagnose import diagnose, refuse_bad_limits
from marlspec.checks.intent.cases import NONE, Cases, joined
from marlspec.checks.intent.coverage import Coverage
from marlspec.checks.intent.judging import Tolerance
from marlspec.checks.intent.plays import Moment, moment_of, played_again, search, wrong_in
from marlspec.checks.intent.port import Port, port_of
from marlspec.checks.intent.rarity import precedence, traits_of
from marlspec.checks.intent.recording import Recording, forms_of, packed, write
from marlspec.checks.intent.walk import Walk
from marlspec.checks.plays.draws import seed_globals
from marlspec.checks.plays.factory import EnvFactory, Target
from marlspec.checks.plays.play import Sizes
from marlspec.checks.plays.tester import EnvTester, Options
from marlspec.checks.report import Report
from marlspec.checks.runner import Clock, Skip, run_checks
from marlspec.envs.preflight import keeping_random_state
from marlspec.problems import Problem, SpecError, refusal

# Compressed bytes for each part. Together they stay under the 500 kB at which git hooks object.
STEP_BYTES, START_BYTES, PLAY_BYTES = 280_000, 100_000, 40_000
SEARCH_SECONDS = 5
MOST_STEPS, MOST_STARTS = 8192, 2048  # so that comparing takes about a second
LEAST_MOMENTS, MOST_MOMENTS, REPLAY_SECONDS = 16, 1024, 1.5
MOST_ENVS = 32  # of a batch that keeps its own state, which is stored whole
FOLLOWERS = 3  # steps after a rare one, in which a wrong state may come to light
SAME = Tolerance(1e-6, 1e-7)


def record(
    target: Target,
    path: str | os.PathLike[str],
    *,
    kwargs: Mapping[str, Any] | None = None,
    policy: Any = None,
    seed: int = 0,
    seconds: float | None = None,
) -> Report:
    """Save how an env plays today, so that `compare` can tell when its game changes.

    The file holds the steps that cover the most kinds of event, and the facts that hold. It has
    no pickle, and is under 500 kB unless single steps are very large.

    Args:
        target: A TorchRL, PettingZoo or Gymnasium env, as an instance, a class or a factory.
        path: The file to write, by custom with the suffix .npz. If that fails, the old one stays.
        kwargs: The constructor's keywords. Give `compare` the same.
        policy: For a `FunctionalEnv`, a policy that plays some of the envs, to reach its events.
        seed: The same seed gives the same file, unless time cuts the search short.
        seconds: How long to search for rare events, and as long again for facts. The default is 5.

    Returns:
        A report of what the file covers, with a warning for each output that never varied.

    Raises:
        SpecError: If the env fails, if it does not repeat under one seed, or for a wrong call.
        OSError: If the file cannot be written.

    Examples:
        >>> import marlspec as ms, tempfile
        >>> from marlspec.examples import Swarm
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = ms.record(Swarm, f"{folder}/swarm.npz", seconds=1)
        ...     ms.compare(Swarm, f"{folder}/swarm.npz").errors
        []
    """
    refuse_bad_limits(seed, None, seconds)
    if (
        not isinstance(path, str | os.PathLike)
        or not Path(path).parent.is_dir()
        or Path(path).is_dir()
    ):
        raise refusal(
            f"cannot write to {path!r}", "name a file in a folder that exists", code="bad_argument"
        )
    factory = EnvFactory(target, None, kwargs)
    with keeping_random_state():
        recording, coverage = recorded(factory, seed, seconds or SEARCH_SECONDS, policy)
    found = diagnose(
        target,
        kwargs=kwargs,
        seed=seed,
        only=("facts", "alike"),
        seconds=seconds or 2 * SEARCH_SECONDS,
    )
    facts = {name: fact for name, fact in found.facts.items() if fact.holds}
    write(replace(recording, facts=list(facts)), Path(path))
    report = Report(factory.name, list(coverage.problems()), ["recording"], facts=facts)
    report.compared = list(coverage.lines())
    return report


def sound_tester(factory: EnvFactory, seed: int, seconds: float = math.inf) -> EnvTester:
    """A tester that has read the env's specs. Values out of range do not stop its plays."""
    tester = EnvTester(factory, Options(seed), ["out_of_range"], seconds)
    report = run_checks(tester, [specs.CHECK])
    if tester.traits is None:
        raise Skip("the env could not be built", report.problems)
    return tester


def recorded(
    factory: EnvFactory, seed: int, seconds: float, policy: Any = None, plays_only: bool = False
) -> tuple[Recording, Coverage]:
    try:
        with closing(sound_tester(factory, seed)) as tester:
            port = None if plays_only else port_of(factory)
            if policy is not None and port is None:
                message = "only a FunctionalEnv or a VmapEnv can be recorded with a policy"
                raise refusal(message, "leave out policy=", code="bad_argument")
            if port is None:
                return _of_plays(tester, seconds, STEP_BYTES + START_BYTES)
            recording, _ = _of_plays(tester, seconds / 10, PLAY_BYTES, may_be_empty=True)
        return _with_steps(recording, port, Clock(seconds), policy)
    except Skip as reason:
        problems = [x for x in reason.findings if isinstance(x, Problem)]
        raise SpecError(problems or [Problem("bad_argument", str(reason))]) from None


# An env whose state can be set


def _with_steps(
    recording: Recording, port: Port, clock: Clock, policy: Any
) -> tuple[Recording, Coverage]:
    seed_globals(recording.seed)
    walk = Walk.of_itself(port, recording.seed, clock, policy)
    kinds = {key: leaf.kind for key, leaf in port.outputs.items()}
    seen, kept = Coverage(kinds), None
    walk.starts()
    while kept is None or not walk.is_done(seen.is_unpaid):
        cases = walk.round()
        seen.note(cases.theirs, len(cases))
        kept = _telling(
            port, cases if kept is None else _both(kept, cases), min(MOST_STEPS, walk.most)
        )
    bare = replace(recording, moments=[], state=forms_of(port.state.values()))
    steps = _fitted(
        kept, STEP_BYTES, lambda x: replace(bare, steps=x), lambda n: _telling(port, kept, n)
    )
    count = min(MOST_STARTS, walk.most)
    drawn = Cases.of_starts(port.starts(count), {}, count)
    starts = _fitted(
        drawn, START_BYTES, lambda x: replace(bare, starts=x), lambda n: drawn[torch.arange(n)]
    )
    coverage = Coverage(kinds)
    coverage.note(steps.theirs, len(steps))
    coverage.starts = len(starts)
    return replace(recording, state=bare.state, steps=steps, starts=starts), coverage


def _both(first: Cases, second: Cases) -> Cases:
    shifted = (second.successor + len(first)).masked_fill(second.successor == NONE, NONE)
    return Cases(
        joined([first.state, second.state]),
        joined([first.actions or {}, second.actions or {}]),
        torch.cat([first.age, second.age]),
        joined([first.theirs, second.theirs]),
        torch.cat([first.successor, shifted]),
    )


def _telling(port: Port, cases: Cases, count: int) -> Cases:
    """So many steps, of the rarest kinds first, each with a few that follow it."""
    with keeping_random_state():
        following, _ = port.answer(cases)
    rank = precedence(traits_of(port, cases.state, following, cases.theirs))
    has_next = cases.successor != NONE
    for _ in range(FOLLOWERS):
        rank = rank.scatter_reduce(0, cases.successor[has_next], rank[has_next], "amin")
    return cases.linked(rank.argsort(stable=True)[:count].sort().values)


def _fitted(cases: Cases, limit: int, holding: Any, fewer: Any) -> Cases:
    """As many of the cases as fit in so many bytes."""
    while (size := len(packed(holding(cases)))) > limit and len(cases) > FOLLOWERS + 1:
        cases = fewer(max(int(0.97 * len(cases) * limit / size), FOLLOWERS + 1))
    return cases


# Any env


def _of_plays(
    tester: EnvTester, seconds: float, limit: int, may_be_empty: bool = False
) -> tuple[Recording, Coverage]:
    if not tester.env.is_functional:
        run_checks(tester, [outputs.CHECK], only=["outputs"])  # it settles which flags are masks
    sizes, most = tester.factory.sizes, FOLLOWERS if may_be_empty else MOST_ENVS
    if isinstance(sizes.get("envs"), int) and sizes["envs"] > most:
        sizes = sizes.but({"envs": most})
    tester.clock = Clock(2 * seconds)  # of which a search takes half
    plays, pace, batch = _eventful(tester, sizes)
    tester.clock = Clock()
    recording = Recording(
        forms_of(x for x in tester.specs.leaves.values() if x.kind != "info"),
        forms_of(tester.specs.actions),
        *([], tester.options.seed, dict(sizes), batch, [], []),
    )
    count = min(MOST_MOMENTS, 2 ** int(math.log2(REPLAY_SECONDS / pace + LEAST_MOMENTS)))
    while True:
        moments = _within(plays, count)
        size = len(packed(replace(recording, moments=moments)))
        if size <= limit or len(moments) <= 2:
            break
        count = max(int(0.97 * len(moments) * limit / size), 2)
    moments = _repeating(tester, sizes, moments)
    if not (may_be_empty or any(moment.actions is not None for moment in moments)):
        hint = "draw only from generators that set_seed, or reset(seed=), seeds; ms.check says more"
        raise refusal(
            "the env does not repeat under one seed, so it cannot be recorded",
            hint,
            code="seed_ignored",
        )
    coverage = Coverage({key: leaf.kind for key, leaf in tester.specs.leaves.items()})
    for moment in moments:
        coverage.note_batch(
            moment.outputs if moment.actions is not None else None, torch.Size(batch)
        )
    return replace(recording, moments=moments), coverage


def _eventful(
    tester: EnvTester, sizes: Sizes
) -> tuple[list[tuple[list[Moment], int]], float, tuple[int, ...]]:
    """Plays, each with the number of its moments up to the last new thing; a step's seconds; the batch."""
    plays: list[tuple[list[Moment], int]] = []
    start = time.process_time()
    with tester.player(sizes) as player:
        for salt, group in itertools.groupby(search(tester, player), lambda found: found[0]):
            moments, telling = [], 0
            for _, frame, is_new in group:
                moments.append(moment_of(player.shown, salt, frame))
                telling = len(moments) if is_new else telling
            if telling or sum(len(play) for play, _ in plays) < MOST_MOMENTS:
                plays.append((moments, telling))
    if player.monitor.faults:
        raise Skip("the env failed", [fault.problem for fault in player.monitor.faults])
    pace = (time.process_time() - start) / player.monitor.calls
    return plays, pace, tuple(player.env.batch_size)


def _within(plays: list[tuple[list[Moment], int]], count: int) -> list[Moment]:
    """So many moments: first those that lead to something new, and then the rest of the plays."""
    lengths = [0] * len(plays)
    wishes: Iterable[tuple[int, int]] = [
        *(
            (i, min(telling + FOLLOWERS, len(play)))
            for i, (play, telling) in enumerate(plays)
            if telling
        ),
        *((i, len(play)) for i, (play, _) in enumerate(plays)),
    ]
    for i, wish in wishes:
        lengths[i] += min(wish - lengths[i], count - sum(lengths))
    return [moment for (play, _), length in zip(plays, lengths) for moment in play[:length]]


def _repeating(tester: EnvTester, sizes: Sizes, moments: list[Moment]) -> list[Moment]:
    """Each play as far as a fresh env repeats it, as `compare` will ask. What one leaves behind counts."""
    for _ in range(3):
        kept, broken = [], set()
        with tester.player(sizes) as player:
            for moment, frame in zip(moments, played_again(player, moments)):
                if wrong_in(player.shown, moment, frame, SAME):
                    broken.add(moment.salt)
                kept += [] if moment.salt in broken else [moment]
        if len(kept) == len(moments):
            return moments
        moments = kept
    return []
