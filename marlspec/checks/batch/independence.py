"""One env's actions, or its reset, must change no other env."""

from __future__ import annotations

from collections.abc import Iterator

from marlspec.harness.findings import Finding, NotRun
from marlspec.harness.leaks import MIXED, leaks
from marlspec.harness.pairs import Twins, require_repeats
from marlspec.harness.plays.actions import FIRST, IDLE, RANDOM, REST, Actions, Change, Rows
from marlspec.harness.plays.play import episode, interrupted
from marlspec.harness.scheduler import EVERY_DEPTH, Check, DoesNotApply
from marlspec.harness.tester import EnvTester
from marlspec.problems import Problem

SHORT = 20  # steps, for the experiments that need not reach the end
_DISTURBED = Problem(
    "reset_disturbs_others",
    "it changed in {row} when only other envs were reset",
    hint='restart only the rows in tensordict["_reset"], and keep each counter per env',
)


def check_independence(tester: EnvTester) -> Iterator[Finding]:
    if tester.specs.batch_size.numel() < 2 and tester.sizes == tester.factory.sizes:
        raise DoesNotApply(
            "it takes a batch of two or more envs; pass a factory, and their count in sizes="
        )
    if () in tester.specs.splits:
        raise DoesNotApply("the envs in the batch have different specs")
    require_repeats(tester)
    if tester.env.steers:
        yield from leaks(tester, MIXED, _with_other_actions(tester))
    else:
        yield NotRun("of actions", "the env samples its own actions")
    if tester.has_error("envs_mixed"):
        yield from tester.hidden_by("envs_mixed")
    else:
        yield from leaks(tester, _DISTURBED, _with_others_reset(tester))


def _with_other_actions(tester: EnvTester) -> Iterator[Twins]:
    def twins(usual: Actions, other: Actions, changed: Rows, steps: int) -> Twins:
        varied = Actions(usual.style, change=Change(other, changed))
        return Twins(tester.opening(usual), tester.play(*episode(steps, varied)), ~changed)

    yield Twins(tester.opening_with_others_changed(), tester.opening(), FIRST)
    short = tester.few(SHORT)
    if not tester.is_small:
        yield twins(RANDOM, Actions(salt=1), FIRST, short)
    if tester.is_thorough:
        yield twins(RANDOM, Actions("lowest"), REST, short)
        yield twins(IDLE, Actions("highest"), FIRST, short)
        yield twins(IDLE, Actions("highest"), REST, tester.length)
        yield twins(IDLE, Actions("held"), REST, short)


def _with_others_reset(tester: EnvTester) -> Iterator[Twins]:
    def twins(rows: Rows, then: Actions, steps: int) -> Twins:
        past = min(tester.steps_before_an_end(), tester.few(3))
        reset = interrupted(tester.play(), past, rows, then, steps)
        return Twins(reset, reset.but(moves=reset.moves[1:]), ~rows, steps_only=True)

    yield twins(FIRST, RANDOM, tester.length)
    if tester.is_thorough:
        # Idle play goes on to the time limit, where a clock that all envs share shows.
        yield twins(FIRST, IDLE, tester.length)
        yield twins(REST, RANDOM, tester.few(SHORT))


def _has_env_axis(tester: EnvTester) -> bool:
    return tester.traits is None or bool(tester.specs.batch_size)


CHECK = Check(
    "independence", check_independence, applies=_has_env_axis, depths=EVERY_DEPTH, is_needed=True
)
