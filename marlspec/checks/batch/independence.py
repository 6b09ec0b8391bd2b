"""One env's actions, state or reset must change no other env.

Labels show which envs each output was computed from, whatever the values were. Pairs of plays then
look for what labels cannot follow, such as a value that passes through Python.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial

from marlspec.harness.agents.sizing import ENV_COUNTS, keywords
from marlspec.harness.experiments import Check, Experiment, Plan
from marlspec.harness.findings import DoesNotApply, Finding, NotRun, Sets, Skip
from marlspec.harness.labelled import LABEL_COST, labelled
from marlspec.harness.leaks import (
    DISTURBED,
    MIXED,
    leak_experiments,
    leaks,
    mixed_by_labels,
    reset_hint,
)
from marlspec.harness.pairs import Pair, require_repeats
from marlspec.harness.plays.actions import FIRST, IDLE, RANDOM, REST, Actions, Change, Rows
from marlspec.harness.plays.factory import EnvFactory
from marlspec.harness.plays.in_batch import InBatch
from marlspec.harness.plays.play import Play, Reset, Seed, Sizes, Steps, episode, interrupted
from marlspec.harness.tester import FEW_STEPS, EnvTester
from marlspec.problems import place_of

SHORT = 20  # steps, for the experiments that need not reach the end
PAST = 3  # steps before some envs are reset
ENVS = ENV_COUNTS[0]  # of a labelled play; a prime that seldom is the size of another axis
_STEPS = Steps(2, at_end="reset")
# The first reset is not followed. It shows which parts of the state are constants.
_LABELLED = (Seed(1), Reset(), Seed(), Reset(), _STEPS, Reset(Rows((1,))), _STEPS)
_CALLS = range(2, 8)
_PROOF = "as a proof"


def check_independence(tester: EnvTester) -> Plan:
    if not tester.specs.batch_size:
        yield Experiment("in a batch", LABEL_COST * len(_CALLS), partial(_in_a_batch, tester))
        return
    if tester.specs.batch_size.numel() < 2 and tester.sizes == tester.factory.sizes:
        raise DoesNotApply(
            "it takes a batch of two or more envs; pass a factory, and their count in sizes="
        )
    if () in tester.specs.splits:
        raise DoesNotApply("the envs in the batch have different specs")
    if not tester.env.library:
        yield Experiment("by labels", LABEL_COST * len(_CALLS), partial(_at_start, tester))
    disturbed = replace(DISTURBED, hint=reset_hint(tester))
    for whole in (False, True):
        if tester.has_error("envs_mixed"):
            break
        require_repeats(tester)
        if whole:
            yield tester.finding_length()
        if whole and tester.episodes and not tester.env.library:
            steps = tester.length + 3 * LABEL_COST
            yield Experiment("by labels at an episode's end", steps, partial(_at_end, tester))
        if tester.env.steers:
            yield from leak_experiments(tester, MIXED, _with_other_actions(tester, whole))
        elif not whole:
            yield NotRun("of actions", "the env samples its own actions")
        if not tester.has_error("envs_mixed"):
            yield from leak_experiments(tester, disturbed, _with_others_reset(tester, whole))
    yield from tester.hidden_by("envs_mixed")


def _labelled_sizes(tester: EnvTester) -> tuple[Sizes, bool]:
    """The sizes of a labelled play, and whether only the env axis has the size that it has."""
    known = keywords(tester)
    leaves = (*known.specs.leaves.values(), *known.specs.actions)
    is_free = not any(ENVS in leaf.shape[1:] for leaf in leaves)
    if known.envs is None or len(known.specs.batch_size) > 1 or not is_free:
        return tester.sizes, False
    return tester.sizes.but({known.envs: ENVS}), True


def _at_start(tester: EnvTester) -> Iterator[Finding]:
    sizes, by_size = _labelled_sizes(tester)
    yield Sets("independent", True)
    yield from _by_labels(tester, tester.play(*_LABELLED, sizes=sizes), _CALLS, by_size)


def _at_end(tester: EnvTester) -> Iterator[Finding]:
    """The step in which the longest episode ends, and the calls after it, may take other paths."""
    (sizes, by_size), length = _labelled_sizes(tester), max(x.length for x in tester.episodes)
    moves = Seed(1), Reset(), Seed(), Reset(), Steps(length + 1, IDLE, "reset")
    play = tester.play(*moves, sizes=sizes)
    yield from _by_labels(tester, play, range(length + 2, length + 5), by_size)


def _by_labels(tester: EnvTester, play: Play, calls: range, by_size: bool) -> Iterator[Finding]:
    result = labelled(tester, play, calls, by_size)
    if result and result.leak and not result.leak.may_cancel:
        yield mixed_by_labels(tester, play, result.leak)
        return
    if result is None:
        doubts = [f"the env fails with {play.sizes or 'labels'}"]
    else:
        found = result.tracker.doubts
        if result.leak:  # the pairs of plays will tell
            found["the envs' values meet, and may cancel"] = result.leak.location
        doubts = [f"{why}, at {place_of(*line)}" if line else why for why, line in found.items()]
    if not by_size:
        doubts.append(
            "the env axis cannot be told by its size, which takes one env count in sizes="
        )
    if doubts:
        yield Sets("independent", False)
        yield NotRun(_PROOF, "; ".join(doubts))


def _in_a_batch(tester: EnvTester) -> Iterator[Finding]:
    """For an env that has no batch size of its own, and takes any."""

    def make(envs: int) -> InBatch:
        return InBatch(tester.factory.build(tester.sizes), envs)

    factory = EnvFactory(make, {"envs": ENVS}, None)
    with closing(EnvTester(factory, tester.options, tester.ignored, tester.budget)) as wide:
        try:
            wide.start()
            require_repeats(wide)
            yield Sets("independent", True)
            yield from _by_labels(wide, wide.play(*_LABELLED), _CALLS, True)
            for _, pair in _with_other_actions(wide, False) if wide.env.steers else ():
                yield from leaks(wide, MIXED, pair)
        except Skip as reason:
            raise DoesNotApply(f"its batch_locked is False, but in a batch {reason}") from None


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
    yield pair(RANDOM, Actions(subseed=1), REST, tester.length)
    if not tester.report.independent:  # else other actions take the same paths
        yield pair(RANDOM, Actions(subseed=1), FIRST, short)
        yield pair(RANDOM, Actions("lowest"), REST, short)
        yield pair(IDLE, Actions("highest"), FIRST, short)
        yield pair(IDLE, Actions("held"), REST, short)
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
    return tester.traits is None or bool(tester.specs.batch_size) or tester.env.takes_any_batch


CHECK = Check("independence", check_independence, applies=_has_env_axis, is_needed=True)
