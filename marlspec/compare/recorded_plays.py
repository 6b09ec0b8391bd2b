"""Choosing the seeded plays to record, which any env can repeat."""

from __future__ import annotations

from dataclasses import replace

from marlspec.compare.comparison import limits_of, output_forms
from marlspec.compare.from_seeds import StoredFrame, played_again, stored_frame, wrong_in
from marlspec.compare.recording import Recording, fitted, forms_of
from marlspec.harness.findings import Skip
from marlspec.harness.plays.actions import STYLES
from marlspec.harness.plays.play import Sizes
from marlspec.harness.search import Search
from marlspec.harness.tester import EnvTester
from marlspec.layout.validation.tolerance import Tolerance
from marlspec.problems import refusal

ALONE_BYTES, SPARE_BYTES = 380_000, 40_000  # compressed: as the whole file, and beside steps
MOST_ENVS, SPARE_ENVS = 32, 3  # of the batch, which is stored whole
LEAST_STEPS, MOST_MOMENTS = 16, 512  # the first whatever the budget; the second to replay quickly
MOST_STEPS, SPARE_STEPS = 2000, 200  # of the search
AFTERMATH = 3  # moments that are kept after a new thing
REPEATS = 3  # tries to find plays that repeat, each without the parts that did not
SAME = Tolerance(1e-6, 1e-7)

Plays = list[
    tuple[list[StoredFrame], int]
]  # each with the count of its moments up to its last event


def recorded_plays(tester: EnvTester, seconds: float | None, is_spare: bool = False) -> Recording:
    """Spare ones are few. They serve when a `FunctionalEnv`'s state has changed its form."""
    if not tester.env.is_functional and not tester.validated(whole=False).halted:
        tester.validated(whole=bool(tester.specs.lookalikes))  # to tell which flags are masks
    sizes, most = tester.factory.sizes, SPARE_ENVS if is_spare else MOST_ENVS
    if isinstance(sizes.get("envs"), int) and sizes["envs"] > most:
        sizes = sizes.but({"envs": most})
    plays, batch = _eventful(tester, sizes, SPARE_STEPS if is_spare else MOST_STEPS, seconds)
    forms = output_forms(tester), forms_of(tester.specs.actions)
    bare = Recording(*forms, tester.seed, dict(sizes), batch, limits=limits_of(tester))
    limit = SPARE_BYTES if is_spare else ALONE_BYTES
    moments = fitted(
        lambda n: replace(bare, moments=_within(plays, n)), MOST_MOMENTS, limit
    ).moments
    return replace(bare, moments=_repeating(tester, sizes, moments))


def require_steps(recording: Recording) -> None:
    if all(stored.actions is None for stored in recording.moments):
        message = "the env does not repeat under one seed, so its plays cannot be compared"
        hint = "draw only from generators that set_seed, or reset(seed=), seeds; ms.check says more"
        raise refusal(message, hint, code="seed_ignored")


def _eventful(
    tester: EnvTester, sizes: Sizes, steps: int, seconds: float | None
) -> tuple[Plays, tuple[int, ...]]:
    """The plays, and the batch size."""
    moments: dict[int, list[StoredFrame]] = {}  # by the salt of their play, as is `telling`
    telling: dict[int, int] = {}
    with tester.player(sizes) as player:
        search = Search(tester, player, tester.steps, STYLES[1:])

        def play(until: int) -> None:
            for frame in search.frames(until):
                own = moments.setdefault(search.subseed, [])
                own.append(stored_frame(player.shown, search.subseed, frame))
                if search.events and search.events[-1].total == search.steps:
                    telling[search.subseed] = len(own)

        play(LEAST_STEPS)
        with tester.budget.limited_to(seconds):
            play(steps)
    if player.monitor.faults:
        raise Skip("the env failed", [fault.problem for fault in player.monitor.faults])
    return [(x, telling.get(subseed, 0)) for subseed, x in moments.items()], tuple(
        player.env.batch_size
    )


def _within(plays: Plays, count: int) -> list[StoredFrame]:
    """So many moments: first those that lead to something new, and then the rest of the plays."""
    lengths = [0] * len(plays)
    to_events = [min(telling + AFTERMATH, len(play)) if telling else 0 for play, telling in plays]
    for wishes in (to_events, [len(play) for play, _ in plays]):
        for i, wish in enumerate(wishes):
            lengths[i] += min(wish - lengths[i], count - sum(lengths))
    return [stored for (play, _), length in zip(plays, lengths) for stored in play[:length]]


def _repeating(tester: EnvTester, sizes: Sizes, moments: list[StoredFrame]) -> list[StoredFrame]:
    """Each play as far as a fresh env repeats it, as `compare` will ask."""
    for _ in range(REPEATS):
        kept, broken = [], set()
        with tester.player(sizes) as player:
            for stored, frame in zip(moments, played_again(player, moments)):
                if wrong_in(player.shown, stored, frame, SAME):
                    broken.add(stored.subseed)
                kept += [] if stored.subseed in broken else [stored]
        if len(kept) == len(moments):
            return moments
        moments = kept
    return []
