"""One seed repeats a run, seeds and episodes differ, and instances share no state."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import cycle, islice

from marlspec.envs.preflight import keeping_random_state
from marlspec.harness.experiments import Check, Experiment, Plan, Priority
from marlspec.harness.findings import Finding, NotRun
from marlspec.harness.leaks import LATER_UNSEEDED, leaks
from marlspec.harness.pairs import (
    Difference,
    Pair,
    difference_in,
    draws,
    first_difference,
    repetition,
)
from marlspec.harness.plays.actions import Actions
from marlspec.harness.plays.play import Noise, Reset, Seed, Steps, episode
from marlspec.harness.plays.result import USUAL, Capture, Frame
from marlspec.harness.tester import FEW_STEPS, EnvTester
from marlspec.problems import Problem

STEPS = 30  # of a play that is repeated
TRIES = 12  # a fair coin gives the same start this often once in 4,096 checks
_SPOIL_COMPARISON = ("seed_ignored", "episodes_repeat", "shared_state")
_SEED_ALL = "when the env is seeded, seed every generator that it draws from"
_UNSEEDED = Problem("seed_ignored", "one seed gives two different runs", hint=_SEED_ALL)
_NOT_AGAIN = Problem(
    "seed_ignored", "seeding again with the same seed does not repeat the run", hint=_SEED_ALL
)
_OWN_CONSTANTS = Problem(
    "seed_ignored",
    "two instances with one seed differ, though each repeats itself",
    hint="draw the env's constants when it is seeded, or give the constructor a seed",
    severity="warning",
)
_REMEMBERS = Problem(
    "episode_leak",
    "two resets with one seed give different runs, in {row}",
    hint="let a reset depend on the seed alone, unless it is meant to remember the last",
    severity="warning",
)
_ONE_SEED = Problem(
    "seed_ignored", "every seed gives the same random numbers", hint="use the seed that is given"
)
_REPEATS = Problem(
    "episodes_repeat",
    "seeds differ, but under one seed every episode is the same",
    hint="seed only when a seed is given, not at every reset",
)
_OWN_COPY = "create it in __init__, not as a class attribute, a global or a default argument"
_SHARED = Problem("shared_state", "it changes when another instance runs", hint=_OWN_COPY)
_SHARED_STREAM = Problem(
    "shared_state",
    "instances draw from one generator, so each shifts the other's run",
    hint=_OWN_COPY,
    severity="warning",
)
_GLOBAL_STREAM = Problem(
    "shared_state",
    "it draws from NumPy's or Python's global generator, so each instance shifts the others' runs",
    hint="keep a generator in the env, such as np.random.default_rng(seed)",
    severity="warning",
)


def check_seeding(tester: EnvTester) -> Plan:
    experiments = {
        "with one seed": (_repeats, 4 * tester.at_most(STEPS)),
        "with several seeds": (_varies, 2 * TRIES),
        "beside another instance": (_keeps_apart, 2 * FEW_STEPS),
        "with the global generators moved": (_keeps_off_globals, 2 * FEW_STEPS),
    }
    for name, (run, steps) in experiments.items():
        if tester.has(*_SPOIL_COMPARISON):
            yield NotRun(name, "it would only repeat the problem that `seeding` has found")
        else:
            yield Experiment(name, steps, partial(run, tester))
    if not tester.has(*_SPOIL_COMPARISON):
        steps = tester.validated_play(whole=True).steps
        yield Experiment(
            "through whole episodes", steps, partial(_repeats_late, tester), Priority.LATE
        )


def _repeats_late(tester: EnvTester) -> Iterator[Problem]:
    """The validated play has the deaths, rare rewards and last steps that any style reaches."""
    first = tester.validated(whole=True)
    with closing(tester.stream(first.play, Capture(keep="sums"))) as frames:
        if found := first_difference(tester.specs, first.frames, frames):
            yield tester.found_at(first.play.sizes, _at(LATER_UNSEEDED, found))


def _at(problem: Problem, found: Difference) -> Problem:
    return replace(problem, key=found.keys[0], context=found.when)


def _repeats(tester: EnvTester) -> Iterator[Finding]:
    steps = tester.at_most(STEPS)
    usual, noisy = tester.play(*episode(steps)), tester.play(*episode(steps, noise=1))
    # One instance is seeded twice with the same seed: at once, and after some steps.
    for past in (0, steps):
        second = episode(steps if past else tester.at_most(FEW_STEPS), noise=1)
        frames = list(tester.stream(tester.play(*episode(past), *second)))
        split = next(i for i, frame in enumerate(frames) if i and frame.is_reset)
        instances_differ = difference_in(tester, repetition(tester))
        first = frames[:split] if instances_differ else tester.frames(usual)
        if (again := first_difference(tester.specs, first, frames[split:])) is None:
            continue
        if found := difference_in(tester, Pair(usual, noisy)):
            yield _at(_UNSEEDED, found)
            return
        rerun = noisy.but(past=episode(past))
        if not tester.has("episode_leak"):
            remembered = leaks(tester, _REMEMBERS, Pair(usual, rerun))
            yield from (finding for finding in remembered if isinstance(finding, Problem))
        drew_alike = draws(tester, usual, again.index) == draws(tester, rerun, again.index)
        if not (drew_alike or tester.has("episode_leak")):
            yield _at(_NOT_AGAIN, again)
            return
    if found := difference_in(tester, repetition(tester)):
        yield _at(_OWN_CONSTANTS, found)


def _varies(tester: EnvTester) -> Iterator[Problem]:
    steps = tester.at_most(3)
    start = tester.play(*episode(steps))
    others = [tester.play(*episode(steps, subseed=subseed)) for subseed in range(1, TRIES)]
    if not any(difference_in(tester, Pair(tester.beginning(), x), fresh=False) for x in others):
        drawn = draws(tester, start, steps)
        if any(drawn) and drawn == draws(tester, others[0], steps):
            yield _ONE_SEED
        return
    # Each episode gets the same actions. The first episode is the same as `tester.beginning()`.
    successive = tester.play(Seed(), *(Reset(), Steps(steps, start=0)) * TRIES)
    base = tester.frames(tester.beginning())[: steps + 1]
    with closing(tester.stream(successive, fresh=False)) as frames:
        if first_difference(tester.specs, cycle(base), frames):
            return
    drew = any(draws(tester, start, steps))
    yield replace(_REPEATS, severity="error" if drew else "warning")


def _keeps_apart(tester: EnvTester) -> Iterator[Problem]:
    steps = tester.at_most(5)
    usual, other = tester.play(*episode(steps)), tester.play(*episode(steps, Actions("held"), 3))

    def in_company(capture: Capture) -> Iterator[Frame]:
        with (
            tester.player(tester.sizes, capture) as player,
            tester.player(tester.sizes) as companion,
        ):
            moves = companion.perform(other)
            for frame in player.perform(usual):
                yield frame
                # The global generators have an experiment of their own, so its draws are undone.
                with keeping_random_state():
                    next(moves, None)

    base = tester.frames(tester.beginning())
    if found := first_difference(tester.specs, base, list(in_company(USUAL))):
        watched = islice(list(in_company(Capture(draws=True))), found.index + 1)
        drew_alike = draws(tester, usual, found.index) == [frame.draws for frame in watched]
        yield _at(_SHARED if drew_alike else _SHARED_STREAM, found)


def _keeps_off_globals(tester: EnvTester) -> Iterator[Problem]:
    """Find draws from NumPy's or Python's global generator. TorchRL seeds torch's with the env."""
    steps = Steps(tester.at_most(FEW_STEPS))
    pair = Pair(tester.beginning(), tester.play(Seed(), Noise(), Reset(), steps))
    if tester.env.library:  # its first reset seeds it, so a reset's draws show at the second
        start, then = (Seed(), Reset()), (steps, Reset())
        pair = Pair(tester.play(*start, *then), tester.play(*start, Noise(), *then))
    if difference_in(tester, pair, fresh=False) and (found := difference_in(tester, pair)):
        # This play seeds twice, or it would get the first play's cached result.
        again = pair.first.but(moves=(Seed(), *pair.first.moves))
        differs_anyway = difference_in(tester, Pair(pair.first, again))
        yield _at(LATER_UNSEEDED if differs_anyway else _GLOBAL_STREAM, found)


CHECK = Check(
    "seeding",
    check_seeding,
    reads=("independence", "resets"),
    codes=("episodes_repeat", "shared_state"),
    is_needed=True,
)
