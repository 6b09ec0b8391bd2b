"""Inputs that the env changes in place, and outputs that it later overwrites."""

from __future__ import annotations

from functools import partial

from marlspec.harness.experiments import Check, Plan
from marlspec.harness.tester import EnvTester
from marlspec.problems import Problem
from marlspec.report.codes import OWNERSHIP


def check_ownership(tester: EnvTester) -> Plan:
    return tester.validated_experiments(partial(_faults, tester))


def _faults(tester: EnvTester, whole: bool) -> list[Problem]:
    return tester.problems_in(tester.validated(whole), lambda code: code in OWNERSHIP)


CHECK = Check("ownership", check_ownership, needs=("outputs",), is_needed=True)
