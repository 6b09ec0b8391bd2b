"""A check is a name, what it needs and a function. The runner orders, times and skips checks."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from marlspec.checks.report import Report
from marlspec.envs.preflight import keeping_random_state
from marlspec.problems import Problem


class Skip(Exception):
    """A check cannot run, for the reason given."""


class Tester:
    """What the checks of one run share. Once `blocker` gives a reason, the rest are skipped."""

    def __init__(self, report: Report) -> None:
        self.report, self.blocker = report, ""
        self.found: list[Problem] = []

    def close(self) -> None:
        """Let go of what the checks shared."""


@dataclass(frozen=True)
class Check:
    """`run` adds problems to the tester, or raises `Skip`. It follows the checks that it `needs`.

    Where it does not apply, as a proof does not to a plain env, the report leaves it out.
    """

    name: str
    run: Callable[[Any], object]
    needs: tuple[str, ...] = ()
    applies: Callable[[Any], bool] = lambda tester: True


def in_order(checks: Iterable[Check]) -> list[Check]:
    """Each check after those that it needs, and otherwise as given."""
    pending, ordered = list(checks), dict[str, Check]()
    while pending:
        ready = next((check for check in pending if ordered.keys() >= set(check.needs)), None)
        if ready is None:
            raise ValueError(f"the needs of {[check.name for check in pending]} cannot be met")
        ordered[ready.name] = pending.pop(pending.index(ready))
    return list(ordered.values())


class Runner:
    """Runs checks in order, all at once or a few at a time."""

    def __init__(self, tester: Tester, checks: Iterable[Check], ignored: Iterable[str]) -> None:
        self.tester, self.pending, self.ignored = tester, in_order(checks), set(ignored)

    def run(self, until: str = "", progress: Callable[[str], object] = lambda name: None) -> Report:
        """The report so far, after every check up to the one named, or after all."""
        tester, report = self.tester, self.tester.report
        while self.pending and until in ("", *(check.name for check in self.pending)):
            if (check := self.pending.pop(0)).applies(tester):
                progress(check.name)
                with keeping_random_state(), torch.enable_grad(), warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # every build would repeat them
                    self._attempt(check)
        if not self.pending:
            tester.close()
        report.problems = [problem for problem in tester.found if problem.code not in self.ignored]
        return report

    def _attempt(self, check: Check) -> None:
        tester, report, start = self.tester, self.tester.report, time.perf_counter()
        try:
            if tester.blocker:
                raise Skip(tester.blocker)
            check.run(tester)
            report.ran.append(check.name)
        except Skip as reason:
            report.skipped[check.name] = str(reason)
        report.seconds[check.name] = time.perf_counter() - start
        tester.found[:] = [replace(p, check=p.check or check.name) for p in tester.found]
