"""A reset must restart the chosen envs, and leave nothing of their last episode."""

from __future__ import annotations

from collections.abc import Iterator

from marlspec.harness.findings import Finding, NotRun
from marlspec.harness.leaks import INCOMPLETE, LEAK, leaks
from marlspec.harness.pairs import Twins, require_repeats
from marlspec.harness.plays.actions import ALL, FIRST, IDLE, RANDOM, REST, Actions, Rows
from marlspec.harness.plays.play import Play, Reset, Seed, Steps, episode, interrupted
from marlspec.harness.scheduler import EVERY_DEPTH, Check, DoesNotApply
from marlspec.harness.tester import EnvTester
from marlspec.problems import Problem

SHORT = 10  # steps after the reset, for the experiments that need not reach the end
_STALE = Problem(
    "episode_leak",
    "after a reset it depends on an earlier reset, in {row}",
    hint="draw it again in the reset, unless it is meant to last across episodes",
    severity="warning",
)


def check_resets(tester: EnvTester) -> Iterator[Finding]:
    if tester.env.carries_state:
        raise DoesNotApply("the env defines restart(), which may keep values across episodes")
    require_repeats(tester)
    yield from leaks(tester, LEAK, _after_an_episode(tester))
    if tester.has_error("episode_leak"):
        yield from tester.hidden_by("episode_leak")
        return
    # Another first seed shows what a reset never draws again.
    clean = _second_episode(tester, None, RANDOM, tester.few(SHORT))
    known = len(tester.report.problems)
    yield from leaks(tester, _STALE, [Twins(clean, clean.but(past=episode(0, salt=2)))])
    if tester.frames(tester.opening())[0].ended.numel() < 2:
        return
    if tester.has_error("envs_mixed"):
        yield NotRun("of some envs", "the envs must be independent first")
    else:
        salt = 2 if len(tester.report.problems) == known else 0
        yield from leaks(tester, INCOMPLETE, _after_some_steps(tester, salt))


def _second_episode(tester: EnvTester, rows: Rows | None, then: Actions, steps: int) -> Play:
    """After a first episode of no steps."""
    return tester.play(Seed(1), Reset(rows), Steps(steps, then)).but(past=episode(0))


def _after_an_episode(tester: EnvTester) -> Iterator[Twins]:
    """Both ways in which TorchRL resets everything: with no input, and with a full mask."""

    def twins(past: Actions, rows: Rows | None, then: Actions, steps: int) -> Twins:
        clean = _second_episode(tester, rows, then, steps)
        return Twins(clean, clean.but(past=episode(tester.length, past)))

    yield twins(Actions(salt=1), None, RANDOM, tester.few(SHORT))
    # Idle play goes on to the time limit, where a clock that was not rewound shows.
    if tester.is_thorough or not (tester.is_small or tester.specs.batch_size):
        yield twins(Actions(salt=1), None, IDLE, tester.length)
    if tester.is_thorough:
        yield twins(Actions("highest"), ALL, RANDOM, tester.few(SHORT))


def _after_some_steps(tester: EnvTester, salt: int) -> Iterator[Twins]:
    """The past is one in which no env ends, so that the others can be left running."""

    def twins(past: int, rows: Rows, then: Actions, steps: int) -> Twins:
        lived = interrupted(tester.play(), past, rows, then, steps)
        return Twins(lived, interrupted(tester.play(), 0, rows, then, steps, salt), rows)

    longest = tester.steps_before_an_end()
    short = min(longest, tester.few(3))
    yield twins(short, FIRST, RANDOM, tester.length)
    if tester.is_thorough:
        yield twins(short, REST, IDLE, tester.length)
        yield twins(longest, FIRST, RANDOM, tester.few(SHORT))


CHECK = Check("resets", check_resets, depths=EVERY_DEPTH, is_needed=True)
