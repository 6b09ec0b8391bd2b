"""Each fact that was promised must have been tried, and must hold."""

from __future__ import annotations

from collections.abc import Iterator

from marlspec.harness.experiments import Check
from marlspec.harness.findings import Facts, Finding, NotRun
from marlspec.harness.scheduler import OUT_OF_TIME
from marlspec.harness.tester import EnvTester
from marlspec.problems import Problem
from marlspec.report.facts import MEANINGS, fact_in


def check_promises(tester: EnvTester) -> Iterator[Finding]:
    report = tester.report
    groups = tester.specs.groups if tester.traits else {}
    for promise in tester.promises:
        name = promise.partition(":")[0]
        fact = fact_in(
            report.facts, report.skipped, name if len(groups) == 1 else promise, bool(groups)
        )
        yield Facts({promise: fact} if promise in report.facts else {})
        for unrun, reason in list(report.skipped.items()) if fact.holds else ():
            if name == "alike" == unrun.split()[0] and reason == OUT_OF_TIME:
                yield NotRun(f"for {unrun}", reason, is_needed=True)
        if fact.holds is None:
            message = f"the promise {promise!r} could not be tried: {fact.message}"
            hint = "remove the cause, or the promise"
        else:
            message = f"the promise {promise!r} is broken: {fact.message}"
            hint = f"it means that {MEANINGS[name]}; fix the env, or remove the promise"
        if not fact.holds:
            yield Problem("broken_promise", message, fact.key, hint, location=fact.location)


CHECK = Check(
    "promises",
    check_promises,
    needs=("facts", "alike"),
    applies=lambda tester: bool(tester.promises),
    reads=("long_play",),
    is_needed=True,
    always=True,
    is_last=True,
)
