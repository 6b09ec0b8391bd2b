"""The fact `alike`. It is rightly false in games with roles, so that alone is no problem."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from marlspec.harness.agents.sample import SAMPLE_COST
from marlspec.harness.experiments import Check, Experiment, Plan
from marlspec.harness.findings import Facts, NotRun, Skip
from marlspec.harness.renumbering.alike import alike_facts, can_crowd
from marlspec.harness.tester import EnvTester, has_groups
from marlspec.report.facts import Fact, named, of_all


def check_alike(tester: EnvTester) -> Plan:
    yield Experiment("with a few agents", SAMPLE_COST, partial(_facts, tester, False))
    if any(fact.holds is not False for fact in _by_group(tester).values()) and can_crowd(tester):
        yield Experiment("with over ten agents", 3 * SAMPLE_COST, partial(_facts, tester, True))
    untried = {group: x.message for group, x in _by_group(tester).items() if x.holds is None}
    if untried and len(untried) == len(tester.specs.groups):
        raise Skip(tester.report.facts["alike"].message)
    yield from (NotRun(f"for {group}", reason) for group, reason in untried.items())


def _facts(tester: EnvTester, crowded: bool) -> Iterator[Facts]:
    facts = alike_facts(tester, crowded)
    yield Facts(named("alike", of_all(facts, "the env has no group"), facts, len(facts)))


def _by_group(tester: EnvTester) -> dict[str, Fact]:
    """Each group's fact, from the experiments so far."""
    facts = tester.report.facts
    groups = tester.specs.groups if "alike" in facts else ()
    return {group: facts.get(f"alike:{group}", facts["alike"]) for group in groups}


CHECK = Check(
    "alike",
    check_alike,
    needs=("resets", "facts"),
    reads=("independence",),
    applies=has_groups,
    waits_for_fixes=True,
)
