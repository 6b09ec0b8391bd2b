"""Chooses the seeded plays to record. Any env can be recorded in this way."""

from __future__ import annotations

from dataclasses import replace

from marlspec.compare.comparison import limits_of, output_forms
from marlspec.compare.from_seeds import StoredFrame, played_again, stored_frame, wrong_in
from marlspec.compare.recording import Recording, fitted, forms_of
from marlspec.harness.findings import Skip
from marlspec.harness.plays.actions import STYLES
from marlspec.harness.plays.play import Sizes
from marlspec.harness.search import Search
from marlspec.harness.tester import STEPS, EnvTester
from marlspec.layout.validation.tolerance import Tolerance
from marlspec.problems import refusal

ALONE_BYTES, SPARE_BYTES = 380_000, 40_000  # compressed; the second if beside transitions
MOST_ENVS, SPARE_ENVS = 32, 3  # of the batch, which is stored whole
MOST_FRAMES = 512  # so that comparing takes about a second
MOST_STEPS = 2000  # of the search
AFTERMATH = 3  # frames that are kept after a new kind of step
REPEATS = 3  # tries to find plays that repeat, each without the parts that did not
SAME = Tolerance(1e-6, 1e-7)

Plays = list[tuple[list[StoredFrame], int]]  # each with the number of frames up to its last event


def recorded_plays(
    tester: EnvTester, steps: int, seconds: float | None = None, is_spare: bool = False
) -> Recording:
    """A recording of seeded plays. `seconds` limits the search, after a first episode.

    With `is_spare` there are few. They go beside a `FunctionalEnv`'s transitions, and are used if
    its state later changes its form.
    """
    if not tester.env.is_functional and not tester.validated(whole=False).halted:
        tester.validated(whole=bool(tester.specs.lookalikes))  # to tell which flags are masks
    sizes, most = tester.factory.sizes, SPARE_ENVS if is_spare else MOST_ENVS
    if isinstance(sizes.get("envs"), int) and sizes["envs"] > most:
        sizes = sizes.but({"envs": most})
    plays, batch = _eventful(tester, sizes, steps, seconds)
    forms = output_forms(tester), forms_of(tester.specs.actions)
    bare = Recording(*forms, tester.seed, dict(sizes), batch, limits=limits_of(tester))
    limit = SPARE_BYTES if is_spare else ALONE_BYTES
    frames = fitted(lambda n: replace(bare, frames=_within(plays, n)), MOST_FRAMES, limit).frames
    return replace(bare, frames=_repeating(tester, sizes, frames))


def require_steps(recording: Recording) -> None:
    if all(stored.actions is None for stored in recording.frames):
        message = "the env does not repeat under one seed, so its plays cannot be compared"
        hint = "draw only from generators that set_seed, or reset(seed=), seeds; ms.check says more"
        raise refusal(message, hint, code="seed_ignored")


def _eventful(
    tester: EnvTester, sizes: Sizes, steps: int, seconds: float | None
) -> tuple[Plays, tuple[int, ...]]:
    """The plays from a search for rare events, and the batch size."""
    frames: dict[int, list[StoredFrame]] = {}  # by the subseed of their play, as is `last_event`
    last_event: dict[int, int] = {}
    with tester.player(sizes) as player:
        search = Search(tester, player, tester.steps, STYLES[1:])

        def play(until: int) -> None:
            for frame in search.frames(until):
                own = frames.setdefault(search.subseed, [])
                own.append(stored_frame(player.shown, search.subseed, frame))
                if search.events and search.events[-1].total == search.steps:
                    last_event[search.subseed] = len(own)

        play(min(steps, STEPS))
        with tester.budget.limited_to(seconds):
            play(steps)
    if player.monitor.faults:
        raise Skip("the env failed", [fault.problem for fault in player.monitor.faults])
    plays = [(x, last_event.get(subseed, 0)) for subseed, x in frames.items()]
    return plays, tuple(player.env.batch_size)


def _within(plays: Plays, count: int) -> list[StoredFrame]:
    """Up to `count` frames: first those that lead to an event, and then the rest of the plays."""
    lengths = [0] * len(plays)
    to_events = [
        min(last_event + AFTERMATH, len(play)) if last_event else 0 for play, last_event in plays
    ]
    for wishes in (to_events, [len(play) for play, _ in plays]):
        for i, wish in enumerate(wishes):
            lengths[i] += min(wish - lengths[i], count - sum(lengths))
    return [stored for (play, _), length in zip(plays, lengths) for stored in play[:length]]


def _repeating(tester: EnvTester, sizes: Sizes, frames: list[StoredFrame]) -> list[StoredFrame]:
    """Each play, cut where a fresh env stops repeating it, since `compare` will need that."""
    for _ in range(REPEATS):
        kept, broken = [], set()
        with tester.player(sizes) as player:
            for stored, frame in zip(frames, played_again(player, frames)):
                if wrong_in(player.shown, stored, frame, SAME):
                    broken.add(stored.subseed)
                kept += [] if stored.subseed in broken else [stored]
        if len(kept) == len(frames):
            return frames
        frames = kept
    return []
