"""Tests the author's own rules at every step of a search for rare events."""

from __future__ import annotations

from marlspec.harness.experiments import Check
from marlspec.harness.rules import rule_experiments
from marlspec.harness.tester import EnvTester


def _has_rules(tester: EnvTester) -> bool:
    return bool(tester.options.rules) or (tester.traits is not None and tester.traits.has_rules)


CHECK = Check("rules", rule_experiments, needs=("outputs",), applies=_has_rules, is_needed=True)
