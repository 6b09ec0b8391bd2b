"""One run of `compare`, and the parts that comparing with an original and a recording share."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing

from marlspec.compare.from_states import FromStates
from marlspec.compare.pairing import ends_of
from marlspec.compare.recording import Form, Limits, Recording, first_unlike, forms_of
from marlspec.harness.experiments import Check, Plan
from marlspec.harness.findings import Skip
from marlspec.harness.plays.factory import EnvFactory
from marlspec.harness.rules import rule_experiments
from marlspec.harness.scheduler import Budget, Tester
from marlspec.harness.tester import EnvTester, Options
from marlspec.layout.endings import TRUNCATED
from marlspec.layout.validation.tolerance import Tolerance
from marlspec.problems import Problem


class Comparison(Tester):
    """One run of `compare`. The check "steps" comes first, and sets up what the others need.

    Attributes:
        closing: Closes the envs at the end.
        tester: The tester of the env that is compared.
        from_states: None for an env whose state cannot be set, which is compared by seeded plays.
    """

    def __init__(
        self,
        factory: EnvFactory,
        seed: int,
        ignored: Collection[str],
        budget: Budget,
        tolerance: Tolerance,
    ) -> None:
        super().__init__(factory.name, seed, ignored, budget)
        self.factory, self.tolerance = factory, tolerance
        self.closing = ExitStack()
        self.tester = self.closing.enter_context(closing(tester_of(factory, seed, budget)))
        self.from_states: FromStates | None = None

    @property
    def agrees(self) -> bool:
        """Whether the states are being compared, and no step has differed."""
        return self.from_states is not None and not self.from_states.has_differed


def tester_of(factory: EnvFactory, seed: int, budget: Budget | None = None) -> EnvTester:
    """A tester whose plays do not stop at values that are out of range."""
    return EnvTester(factory, Options(seed), ["out_of_range"], budget)


def start(tester: EnvTester) -> None:
    tester.start()
    if tester.factory.why_copies_differ:
        raise Skip(tester.factory.why_copies_differ)


def _rules(run: Comparison) -> Plan:
    """Test the rules, unless `FromStates` already does so on the steps that it compares."""
    return () if run.from_states else rule_experiments(run.tester)


def _has_rules(run: Comparison) -> bool:
    return run.tester.traits is not None and run.tester.traits.has_rules


RULES = Check("rules", _rules, needs=(), applies=_has_rules, is_needed=True)


def output_forms(tester: EnvTester) -> list[Form]:
    return forms_of(leaf for leaf in tester.specs.leaves.values() if leaf.kind != "info")


def limits_of(tester: EnvTester) -> Limits:
    layout, ranges = tester.specs.layout, []
    for leaf in tester.specs.actions:
        ends = ends_of(leaf.under(()))  # [2, ...]
        ranges.append((leaf.key, ends.flatten().tolist()))
    return Limits(horizon=layout.horizon if layout else None, actions=ranges)


def unlike_limits(ours: Limits, theirs: Limits | None, other: str, hint: str) -> Iterator[Problem]:
    """Differences in horizon or action bounds, which play may never reach. Format 1 has none."""
    if theirs is None:
        return
    yield from unlike_horizon(ours.horizon, theirs.horizon, other, hint)
    known = dict(theirs.actions)
    for key, ends in ours.actions:
        if len(known.get(key, ())) == len(ends) and known[key] != ends:
            half, at = len(ends) // 2, next(i for i, x in enumerate(ends) if x != known[key][i])
            spans = (f"{x[at % half]:.6g} to {x[half + at % half]:.6g}" for x in (ends, known[key]))
            message = "it runs from {}, and from {} in {}".format(*spans, other)
            yield Problem("differs", message, key, hint)


def unlike_horizon(
    ours: int | None, theirs: int | None, other: str, hint: str
) -> Iterator[Problem]:
    """A difference in horizon. If one side declares none, play will show its time limit."""
    if ours and theirs and ours != theirs:
        yield Problem("differs", f"the horizon is {ours}, and {theirs} in {other}", TRUNCATED, hint)


def unlike_layout(tester: EnvTester, recording: Recording, batch_counts: bool) -> str:
    """The first way in which the env's specs are not the recording's; empty if there is none."""
    unlike = first_unlike(recording.outputs, output_forms(tester))
    unlike = unlike or first_unlike(recording.actions, forms_of(tester.specs.actions))
    batch = tuple(tester.specs.batch_size)
    can_resize = "envs" in recording.sizes and "envs" in tester.factory.sizes
    if not unlike and batch_counts and not can_resize and recording.batch != batch:
        return f"batch size is {list(recording.batch)}, and the env's is {list(batch)}"
    return unlike
