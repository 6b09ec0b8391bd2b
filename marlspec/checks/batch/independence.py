"""One env's actions, state or reset must change no other env.

Labels show which envs each output was computed from, whatever the values were. Pairs of plays then
look for what labels cannot follow, such as a value that passes through Python.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial

from marlspec._frames import Location
from marlspec.harness.agents.sizing import keywords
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
from marlspec.harness.plays.play import Moves, Reset, Seed, Sizes, Steps, episode, interrupted
from marlspec.harness.tester import FEW_STEPS, EnvTester
from marlspec.problems import Problem, place_of

SHORT = 20  # steps, for the experiments that need not reach the end
PAST = 3  # steps before some envs are reset
ENVS = (17, 19, 23)  # of a labelled play; primes that seldom are the size of another axis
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
        at_start = partial(_at_start, tester, _env_counts(tester))
        yield Experiment("by labels", LABEL_COST * len(_CALLS), at_start)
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


def _env_counts(tester: EnvTester) -> list[Sizes]:
    """Sizes at which no axis of the specs is as long as the batch. Empty if none can be built."""
    known = keywords(tester)
    if known.envs is None or len(known.specs.batch_size) > 1:
        return []
    taken = {n for leaf in (*known.specs.leaves.values(), *known.specs.actions) for n in leaf.shape}
    return [tester.sizes.but({known.envs: n}) for n in ENVS if n not in taken][:2]


def _at_start(tester: EnvTester, counts: list[Sizes]) -> Iterator[Finding]:
    return _by_labels(tester, counts, _LABELLED, _CALLS, True)


def _at_end(tester: EnvTester) -> Iterator[Finding]:
    """The step in which the longest episode ends, and the calls after it, may take other paths."""
    length = max(x.length for x in tester.episodes)
    moves = Seed(1), Reset(), Seed(), Reset(), Steps(length + 1, IDLE, "reset")
    calls = range(length + 2, length + 5)
    return _by_labels(tester, _env_counts(tester), moves, calls, tester.report.independent)


def _by_labels(
    tester: EnvTester, counts: list[Sizes], moves: Moves, calls: range, may_prove: bool
) -> Iterator[Finding]:
    """A leak must show at each env count, since another axis may be as long as the batch."""
    for sizes in counts or [tester.sizes]:
        result = labelled(tester, play := tester.play(*moves, sizes=sizes), calls, bool(counts))
        if not (result and result.leak and not result.leak.is_unsure):
            break
    else:
        assert result and result.leak
        yield mixed_by_labels(tester, play, result.leak)
        return
    failure: dict[str, Location | None] = {f"the env fails with {sizes or 'labels'}": None}
    found = result.tracker.doubts if result else failure
    if result and result.leak:
        found["the envs' values meet, and may come apart again"] = result.leak.location
    if len(tester.specs.batch_size) > 1:
        found["the batch has several axes"] = None
    elif not counts:
        found["the number of envs cannot be varied, so their axis is not known"] = None
    earlier = tester.report.skipped.get(f"independence {_PROOF}", "").split("; ")
    reasons = (f"{why}, at {place_of(*line)}" if line else why for why, line in found.items())
    yield Sets("independent", may_prove and not found)
    if found:
        yield NotRun(_PROOF, "; ".join(filter(None, dict.fromkeys((*earlier, *reasons)))))


def _in_a_batch(tester: EnvTester) -> Iterator[Finding]:
    """For an env that has no batch size of its own, and takes any."""

    def make(envs: int) -> InBatch:
        return InBatch(tester.factory.build(tester.sizes), envs)

    factory = EnvFactory(make, {"envs": ENVS[0]}, None)
    with closing(EnvTester(factory, tester.options, tester.ignored, tester.budget)) as wide:
        try:
            wide.start()
            require_repeats(wide)
            yield from _at_start(wide, [Sizes(envs=n) for n in ENVS[:2]])
            for _, pair in _with_other_actions(wide, False) if wide.env.steers else ():
                yield from leaks(wide, MIXED, pair)
        except Skip as reason:
            causes = (x.headline for x in reason.findings if isinstance(x, Problem))
            message = f"its batch_locked is False, but it fails in a batch: {next(causes, reason)}"
            raise DoesNotApply(message) from None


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
