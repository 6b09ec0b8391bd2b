"""A reset must restart the chosen envs, and leave nothing of their last episode."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor

from marlspec.envs.drivers.eager import driver_of
from marlspec.envs.gate import Gate
from marlspec.envs.packing.dicts import own
from marlspec.harness.experiments import Check, Experiment, Plan
from marlspec.harness.findings import NotRun
from marlspec.harness.leaks import INCOMPLETE, LEAK, leak_experiments
from marlspec.harness.pairs import Pair, first_difference, require_repeats
from marlspec.harness.plays.actions import ALL, FIRST, IDLE, RANDOM, REST, Actions, Rows
from marlspec.harness.plays.play import Play, Reset, Seed, Steps, episode, interrupted
from marlspec.harness.plays.result import Frame
from marlspec.harness.tester import EnvTester
from marlspec.layout.reading import base_of
from marlspec.layout.validation.tolerance import equal
from marlspec.problems import Key, Problem, dotted

SHORT = 10  # steps after the reset, for the experiments that need not reach the end
PAST = 3  # steps before a reset that cuts an episode short
_UNKNOWN = ("an entry that no hook knows",)
_STALE = Problem(
    "episode_leak",
    "after a reset it depends on an earlier reset, in {row}",
    hint="draw it again in the reset, unless it is meant to last across episodes",
    severity="warning",
)


def check_resets(tester: EnvTester) -> Plan:
    require_repeats(tester)
    is_batched = tester.frames(tester.beginning())[0].ended.numel() > 1
    if tester.env.carries_state:  # the other pairs seed it, so it goes back to `initial`
        is_batched = False
        yield Experiment("by restart()", 4 * SHORT, partial(_forgotten, tester))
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


def _passed_on(env: Any) -> dict[Key, Tensor]:
    """The entries that `restart` leaves as they are, if it does that even to an unknown one."""
    driver = driver_of(env)
    dynamics: Any = driver.dynamics(env, driver.plan)
    old = driver.carry.state | {_UNKNOWN: driver.plan.episodes.false}
    try:
        new = dynamics.restart(Gate(dynamics, 0), own(old))
    except Exception:  # it takes only the entries that it knows
        return {}
    return {k: x for k, x in driver.carry.state.items() if _UNKNOWN in new and equal(x, new.get(k))}


def _forgotten(tester: EnvTester) -> Iterator[Problem]:
    """A `restart` that keeps every entry by default may keep one by oversight."""
    past = min(tester.steps_before_an_end(tester.beginning()), PAST)

    def after(actions: Actions, taken: dict[Key, Tensor]) -> tuple[dict[Key, Tensor], list[Frame]]:
        """What is passed on after these actions, and the next episode with entries `taken`."""
        with tester.player(tester.sizes) as player:
            if list(player.perform(tester.play(*episode(past, actions))))[-1].ended.any():
                return {}, []  # what changes as an episode ends may be a tally, such as of wins
            driver, passed = driver_of(env := base_of(player.env)), _passed_on(env)
            driver.carry = driver.carry._replace(state=driver.carry.state | taken)
            return passed, list(player.perform(tester.play(Reset(), Steps(tester.at_most(SHORT)))))
        return {}, []

    passed, usual = after(RANDOM, {})
    for key, value in after(Actions(subseed=1), {})[0].items() if passed else ():
        if found := first_difference(tester.specs, usual, after(RANDOM, {key: value})[1]):
            message = (
                f"after a reset it depends on the last episode: restart() passes on {dotted(key)}"
            )
            hint = "return self.initial() | {...}, with only the entries that you mean to keep"
            yield Problem("episode_leak", message, found.keys[0], hint, "warning")
            return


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
