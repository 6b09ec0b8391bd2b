"""Inputs that the env changes in place, and outputs that it later overwrites."""

from __future__ import annotations

from functools import partial

from marlspec.harness.experiments import Check, Experiment, Plan
from marlspec.harness.tester import VALIDATED_PLAYS, EnvTester
from marlspec.problems import Problem
from marlspec.report.codes import OWNERSHIP


def check_ownership(tester: EnvTester) -> Plan:
    for name, whole in VALIDATED_PLAYS.items():
        yield Experiment(
            name, partial(tester.validated_steps, whole), partial(_faults, tester, whole)
        )


def _faults(tester: EnvTester, whole: bool) -> list[Problem]:
    return tester.problems_in(tester.validated(whole), lambda code: code in OWNERSHIP)


CHECK = Check("ownership", check_ownership, needs=("outputs",), is_needed=True)
