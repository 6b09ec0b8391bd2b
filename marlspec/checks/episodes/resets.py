"""A reset must restart the chosen envs, and leave nothing of their last episode."""

from __future__ import annotations

from collections.abc import Iterator

from marlspec.harness.experiments import Check, Plan
from marlspec.harness.findings import DoesNotApply, NotRun
from marlspec.harness.leaks import INCOMPLETE, LEAK, leak_experiments
from marlspec.harness.pairs import Pair, require_repeats
from marlspec.harness.plays.actions import ALL, FIRST, IDLE, RANDOM, REST, Actions, Rows
from marlspec.harness.plays.play import Play, Reset, Seed, Steps, episode, interrupted
from marlspec.harness.tester import EnvTester
from marlspec.problems import Problem

SHORT = 10  # steps after the reset, for the experiments that need not reach the end
PAST = 3  # steps before a reset that cuts an episode short
_STALE = Problem(
    "episode_leak",
    "after a reset it depends on an earlier reset, in {row}",
    hint="draw it again in the reset, unless it is meant to last across episodes",
    severity="warning",
)


def check_resets(tester: EnvTester) -> Plan:
    if tester.env.carries_state:
        raise DoesNotApply("the env defines restart(), which may keep values across episodes")
    require_repeats(tester)
    is_batched = tester.frames(tester.beginning())[0].ended.numel() > 1
    if is_batched and tester.has_error("envs_mixed"):
        yield NotRun("of some envs", "the envs must be independent first")
    for whole in (False, True):
        if whole:
            yield tester.finding_length()
        yield from leak_experiments(tester, LEAK, _after_an_episode(tester, whole))
        if tester.has_error("episode_leak"):
            yield from tester.hidden_by("episode_leak")
            return
        if whole:  # another first seed shows what a reset never draws again
            clean = _second_episode(tester, None, RANDOM, tester.at_most(SHORT))
            pair = Pair(clean, clean.but(past=episode(0, subseed=2)))
            yield from leak_experiments(tester, _STALE, [("after another first seed", pair)])
        if is_batched and not tester.has_error("envs_mixed"):
            yield from leak_experiments(tester, INCOMPLETE, _after_some_steps(tester, whole))


def _second_episode(tester: EnvTester, rows: Rows | None, then: Actions, steps: int) -> Play:
    """A play of an env's second episode, after a first episode of no steps."""
    return tester.play(Seed(1), Reset(rows), Steps(steps, then)).but(past=episode(0))


def _after_an_episode(tester: EnvTester, whole: bool) -> Iterator[tuple[str, Pair]]:
    """Pairs with and without an earlier episode, reset with no input or with a full mask."""
    length = tester.length if whole else tester.at_most(PAST)

    def pair(past: Actions, rows: Rows | None, then: Actions, steps: int) -> tuple[str, Pair]:
        clean = _second_episode(tester, rows, then, steps)
        name = f"with {then} after {length} steps of {past}"
        return name, Pair(clean, clean.but(past=episode(length, past)))

    yield pair(Actions(subseed=1), None, RANDOM, tester.at_most(SHORT))
    if whole:
        yield pair(Actions("highest"), ALL, RANDOM, tester.at_most(SHORT))
        # Idle play goes on to the time limit, where a clock that was not rewound shows.
        yield pair(Actions(subseed=1), None, IDLE, tester.length)


def _after_some_steps(tester: EnvTester, whole: bool) -> Iterator[tuple[str, Pair]]:
    """Pairs in which some envs are reset midway. No env has ended, so the rest can go on."""
    short = min(tester.steps_before_an_end(tester.beginning()), PAST)
    # If a full reset already keeps a value from the first seed, do not find that again here.
    is_stale = any(_STALE.hint == known.hint for known in tester.report.problems)
    subseed = 2 if whole and not is_stale else 0

    def pair(past: int, rows: Rows, then: Actions, steps: int) -> tuple[str, Pair]:
        used = interrupted(tester.play(), past, rows, then, steps)
        name = f"of {rows} after {past} steps, with {then} for {steps}"
        return name, Pair(used, interrupted(tester.play(), 0, rows, then, steps, subseed), rows)

    yield pair(short, FIRST, RANDOM, tester.length if whole else tester.at_most(SHORT))
    if whole:
        yield pair(short, REST, IDLE, tester.length)
        longest = tester.steps_before_an_end(tester.whole_episode())
        yield pair(longest, FIRST, RANDOM, tester.at_most(SHORT))


CHECK = Check("resets", check_resets, reads=("independence",), is_needed=True)
