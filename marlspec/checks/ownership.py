"""Inputs that the env changes in place, and outputs that it later overwrites."""

from __future__ import annotations

from collections.abc import Iterator

from marlspec.checks.codes import OWNERSHIP
from marlspec.checks.findings import Finding
from marlspec.checks.plays.tester import EnvTester
from marlspec.checks.plays.tour import tour
from marlspec.checks.runner import EVERY_DEPTH, Check


def check_ownership(tester: EnvTester) -> Iterator[Finding]:
    for record in tour(tester):
        yield from tester.problems_in(record, lambda code: code in OWNERSHIP)


CHECK = Check("ownership", check_ownership, needs=("outputs",), depths=EVERY_DEPTH, is_needed=True)
