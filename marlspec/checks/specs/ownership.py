"""Inputs that the env changes in place, and outputs that it later overwrites."""

from __future__ import annotations

from collections.abc import Iterator

from marlspec.harness.findings import Finding
from marlspec.harness.plays.tour import tour
from marlspec.harness.scheduler import EVERY_DEPTH, Check
from marlspec.harness.tester import EnvTester
from marlspec.report.codes import OWNERSHIP


def check_ownership(tester: EnvTester) -> Iterator[Finding]:
    for record in tour(tester):
        yield from tester.problems_in(record, lambda code: code in OWNERSHIP)


CHECK = Check("ownership", check_ownership, needs=("outputs",), depths=EVERY_DEPTH, is_needed=True)
