"""Validates raw outputs against the specs, in partial resets and in whole episodes."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from marlspec.harness.experiments import Check, Plan
from marlspec.harness.findings import Blocks, Finding, NotRun, Skip
from marlspec.harness.tester import EnvTester
from marlspec.report.codes import OWNERSHIP


def check_outputs(tester: EnvTester) -> Plan:
    return tester.validated_experiments(partial(_faults, tester))


def _faults(tester: EnvTester, whole: bool) -> Iterator[Finding]:
    try:
        result = tester.validated(whole)
    except Skip as cause:  # no env to play
        raise Skip(str(cause), [Blocks(str(cause))]) from None
    yield from tester.problems_in(result, lambda code: code not in OWNERSHIP)
    if result.halted:
        yield Blocks("the env's outputs must be fixed first")
    elif whole and not tester.episodes:
        reason = f"no episode ended within {tester.steps} steps; if they do end, raise steps="
        yield NotRun("at an episode's end", reason)


CHECK = Check("outputs", check_outputs, needs=("specs",), is_needed=True)
