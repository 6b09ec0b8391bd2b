"""Whether the env can be built, and the faults that show in its specs alone."""

from __future__ import annotations

from marlspec.harness.experiments import Check, Plan
from marlspec.harness.findings import Blocks, NotRun
from marlspec.harness.tester import EnvTester
from marlspec.layout.validation.spec_problems import spec_problems
from marlspec.problems import bad_argument, did_you_mean


def check_specs(tester: EnvTester) -> Plan:
    tester.start()
    for promise in tester.promises:
        _, colon, group = promise.partition(":")
        if colon and group not in tester.specs.groups:
            message = f"cannot promise {promise!r}: the env has no group {group!r}"
            raise bad_argument(message, did_you_mean(group, tester.specs.groups))
    if reason := tester.factory.why_copies_differ:
        yield NotRun("of the instance that was given", reason, is_needed=True)
    for problem in spec_problems(tester.specs):
        yield tester.found_at(tester.factory.sizes, problem)
        if problem.severity == "error" and problem.code not in ("group_map", "group_shape"):
            yield Blocks("the env's specs must be fixed first")


CHECK = Check("specs", check_specs, needs=(), always=True, is_needed=True)
