"""The fact `alike`. Games with roles rightly lack it, so alone it is no problem."""

from __future__ import annotations

from collections.abc import Iterator

from marlspec.harness.findings import Facts, Finding, NotRun
from marlspec.harness.renumbering.alike import usual_likeness
from marlspec.harness.scheduler import EVERY_DEPTH, OUT_OF_TIME, Check, Skip
from marlspec.harness.tester import EnvTester, has_groups
from marlspec.report.facts import Fact, named, of_all


def check_alike(tester: EnvTester) -> Iterator[Finding]:
    facts = usual_likeness(tester)
    if tester.is_small:
        unsure = Fact(None, f"it held for a few steps, but for more {OUT_OF_TIME}")
        facts = {group: unsure if fact.holds else fact for group, fact in facts.items()}
    whole = of_all(facts, "the env has no group")
    yield Facts(named("alike", whole, facts, len(facts)))
    if all(fact.holds is None for fact in facts.values()):
        raise Skip(whole.message)
    for group in (group for group, fact in facts.items() if fact.holds is None):
        yield NotRun(f"for {group}", facts[group].message)


CHECK = Check(
    "alike", check_alike, needs=("resets", "facts"), applies=has_groups, depths=EVERY_DEPTH
)
