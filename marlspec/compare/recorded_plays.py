"""Choosing the seeded plays to record, which any env can repeat."""

from __future__ import annotations

import itertools
import math
import time
from dataclasses import replace

from marlspec.checks.specs import outputs
from marlspec.compare.comparison import limits_of, output_forms
from marlspec.compare.from_seeds import Moment, moment_of, played_again, search, wrong_in
from marlspec.compare.judging import Tolerance
from marlspec.compare.recording import Recording, fitted, forms_of
from marlspec.harness.plays.play import Sizes
from marlspec.harness.scheduler import Clock, Skip, run_checks
from marlspec.harness.tester import EnvTester
from marlspec.problems import refusal

ALONE_BYTES, SPARE_BYTES = 380_000, 40_000  # compressed: as the whole file, and beside steps
MOST_ENVS, SPARE_ENVS = 32, 3  # of the batch, which is stored whole
LEAST_MOMENTS, MOST_MOMENTS = 16, 1024
REPLAY_SECONDS = 1.5  # that comparing may take
AFTERMATH = 3  # moments that are kept after a new thing
REPEATS = 3  # tries to find plays that repeat, each without the parts that did not
SAME = Tolerance(1e-6, 1e-7)

Plays = list[
    tuple[list[Moment], int]
]  # each with the count of its moments up to its last new thing


def recorded_plays(tester: EnvTester, seconds: float, is_spare: bool = False) -> Recording:
    """Spare ones are few. They serve when a `FunctionalEnv`'s state has changed its form."""
    if not tester.env.is_functional:
        run_checks(tester, [outputs.CHECK])  # it settles which flags are masks
    sizes, most = tester.factory.sizes, SPARE_ENVS if is_spare else MOST_ENVS
    if isinstance(sizes.get("envs"), int) and sizes["envs"] > most:
        sizes = sizes.but({"envs": most})
    tester.clock = Clock(2 * seconds)  # of which a search takes half
    plays, pace, batch = _eventful(tester, sizes)
    tester.clock = Clock()
    forms = output_forms(tester), forms_of(tester.specs.actions)
    bare = Recording(*forms, tester.options.seed, dict(sizes), batch, limits=limits_of(tester))
    # A power of two, so that a small change of pace gives the same file.
    count = min(2 ** int(math.log2(REPLAY_SECONDS / pace + LEAST_MOMENTS)), MOST_MOMENTS)
    limit = SPARE_BYTES if is_spare else ALONE_BYTES
    moments = fitted(lambda n: replace(bare, moments=_within(plays, n)), count, limit).moments
    return replace(bare, moments=_repeating(tester, sizes, moments))


def require_steps(recording: Recording) -> None:
    if all(moment.actions is None for moment in recording.moments):
        message = "the env does not repeat under one seed, so its plays cannot be compared"
        hint = "draw only from generators that set_seed, or reset(seed=), seeds; ms.check says more"
        raise refusal(message, hint, code="seed_ignored")


def _eventful(tester: EnvTester, sizes: Sizes) -> tuple[Plays, float, tuple[int, ...]]:
    """The plays, the seconds of a moment, and the batch size."""
    plays: Plays = []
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
    pace = (time.process_time() - start + 1e-3) / player.monitor.calls
    return plays, pace, tuple(player.env.batch_size)


def _within(plays: Plays, count: int) -> list[Moment]:
    """So many moments: first those that lead to something new, and then the rest of the plays."""
    lengths = [0] * len(plays)
    to_events = [min(telling + AFTERMATH, len(play)) if telling else 0 for play, telling in plays]
    for wishes in (to_events, [len(play) for play, _ in plays]):
        for i, wish in enumerate(wishes):
            lengths[i] += min(wish - lengths[i], count - sum(lengths))
    return [moment for (play, _), length in zip(plays, lengths) for moment in play[:length]]


def _repeating(tester: EnvTester, sizes: Sizes, moments: list[Moment]) -> list[Moment]:
    """Each play as far as a fresh env repeats it, as `compare` will ask."""
    for _ in range(REPEATS):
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
