"""One env's actions, or its reset, must change no other env."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from marlspec.harness.experiments import Check, Plan
from marlspec.harness.findings import DoesNotApply, NotRun
from marlspec.harness.leaks import DISTURBED, MIXED, leak_experiments
from marlspec.harness.pairs import Pair, require_repeats
from marlspec.harness.plays.actions import FIRST, IDLE, RANDOM, REST, Actions, Change, Rows
from marlspec.harness.plays.play import episode, interrupted
from marlspec.harness.tester import FEW_STEPS, EnvTester
from marlspec.layout.leaves import public

SHORT = 20  # steps, for the experiments that need not reach the end
PAST = 3  # steps before some envs are reset


def check_independence(tester: EnvTester) -> Plan:
    if tester.specs.batch_size.numel() < 2 and tester.sizes == tester.factory.sizes:
        raise DoesNotApply(
            "it takes a batch of two or more envs; pass a factory, and their count in sizes="
        )
    if () in tester.specs.splits:
        raise DoesNotApply("the envs in the batch have different specs")
    require_repeats(tester)
    if not tester.env.steers:
        yield NotRun("of actions", "the env samples its own actions")
    levels = {leaf.key[:-1] for leaf in tester.specs.of("flag")}
    mask = ", ".join(
        f'"{name}"' for name in (*public(min(sorted(levels), key=len, default=())), "_reset")
    )
    disturbed = replace(DISTURBED, hint=DISTURBED.hint.replace('"_reset"', mask))
    for whole in (False, True):
        if whole:
            yield tester.finding_length()
        if tester.env.steers:
            yield from leak_experiments(tester, MIXED, _with_other_actions(tester, whole))
        if tester.has_error("envs_mixed"):
            yield from tester.hidden_by("envs_mixed")
            return
        yield from leak_experiments(tester, disturbed, _with_others_reset(tester, whole))


def _with_other_actions(tester: EnvTester, whole: bool) -> Iterator[tuple[str, Pair]]:
    def pair(usual: Actions, other: Actions, changed: Rows, steps: int) -> tuple[str, Pair]:
        varied = tester.play(*episode(steps, Actions(usual.style, change=Change(other, changed))))
        name = f"with {other} in {changed}, for {steps} steps"
        first = tester.whole_episode(usual) if whole else tester.beginning()
        return name, Pair(first, varied, ~changed)

    if not whole:
        yield pair(RANDOM, Actions(subseed=1), REST, tester.at_most(FEW_STEPS))
        return
    short = min(tester.length, SHORT)
    yield pair(RANDOM, Actions(subseed=1), FIRST, short)
    yield pair(RANDOM, Actions("lowest"), REST, short)
    yield pair(IDLE, Actions("highest"), FIRST, short)
    yield pair(IDLE, Actions("held"), REST, short)
    yield pair(RANDOM, Actions(subseed=1), REST, tester.length)
    yield pair(IDLE, Actions("highest"), REST, tester.length)


def _with_others_reset(tester: EnvTester, whole: bool) -> Iterator[tuple[str, Pair]]:
    past = min(tester.steps_before_an_end(tester.beginning()), PAST)

    def pair(rows: Rows, then: Actions, steps: int) -> tuple[str, Pair]:
        reset = interrupted(tester.play(), past, rows, then, steps)
        name = f"with {then} after a reset of {rows}"
        return name, Pair(reset, reset.but(moves=reset.moves[1:]), ~rows, steps_only=True)

    if not whole:
        yield pair(REST, RANDOM, tester.at_most(FEW_STEPS))
        return
    yield pair(FIRST, RANDOM, tester.length)
    yield pair(FIRST, IDLE, tester.length)  # to the time limit, where a shared clock shows


def _has_env_axis(tester: EnvTester) -> bool:
    return tester.traits is None or bool(tester.specs.batch_size)


CHECK = Check("independence", check_independence, applies=_has_env_axis, is_needed=True)
