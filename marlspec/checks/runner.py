"""A check is a name, what it needs and a function. The runner orders, times and skips checks."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from marlspec.checks.blame.frames import describe
from marlspec.checks.report import Report
from marlspec.envs.preflight import keeping_random_state
from marlspec.problems import Problem

Result = TypeVar("Result")


class Skip(Exception):
    """A check cannot run, for the reason given."""


class OutOfTime(Skip):
    """A check has used up its share of the time budget."""


class Tester:
    """What the checks of one run share. Once `blocker` gives a reason, the rest are skipped."""

    def __init__(self, report: Report) -> None:
        self.report, self.blocker = report, ""
        self.found: list[Problem] = []
        self.ignored: set[str] = set()  # codes that the report leaves out
        self.deadline = math.inf  # of the check that is running
        self._shared: dict[Callable[..., Any], Any] = {}

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.perf_counter()

    def keep_time(self, needed: float = 0) -> None:
        if self.seconds_left <= needed:
            raise OutOfTime("it did not fit in the time budget; raise seconds=")

    def if_time(self, find: Callable[..., Result], *arguments: Any) -> Result | None:
        """A detail that a problem can do without, such as its line."""
        try:
            return find(*arguments)
        except OutOfTime:
            return None

    def shared(self, make: Callable[[Any], Result]) -> Result:
        """What `make(self)` gives or skips with, worked out for the first check that asks."""
        if make not in self._shared:
            try:
                self._shared[make] = make(self)
            except Skip as reason:
                self._shared[make] = reason
        if isinstance(made := self._shared[make], Skip):
            raise made
        return made  # type: ignore[no-any-return]

    def close(self) -> None:
        """Let go of what the checks shared."""
        self._shared.clear()


@dataclass(frozen=True)
class Check:
    """`run` adds problems to the tester, or raises `Skip`. It follows the checks that it `needs`.

    Where it does not apply, as a proof does not to a plain env, the report leaves it out.
    It may use this `share` of what is left of a time budget. With `always`, nothing skips it.
    """

    name: str
    run: Callable[[Any], object]
    needs: tuple[str, ...] = ()
    applies: Callable[[Any], bool] = lambda tester: True
    share: float = 0.5
    always: bool = False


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

    def __init__(
        self,
        tester: Tester,
        checks: Iterable[Check],
        ignored: Iterable[str],
        seconds: float = math.inf,
    ) -> None:
        self.tester, self.pending, self.seconds = tester, in_order(checks), seconds
        tester.ignored = set(ignored)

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
        report.problems = [
            problem for problem in tester.found if problem.code not in tester.ignored
        ]
        return report

    def _attempt(self, check: Check) -> None:
        tester, report, start = self.tester, self.tester.report, time.perf_counter()
        # A little is held back, since the last call of an env cannot be cut short.
        left = 0.95 * self.seconds - sum(report.seconds.values())
        tester.deadline = start + left * check.share
        try:
            if tester.blocker and not check.always:
                raise Skip(tester.blocker)
            if not check.always:
                tester.keep_time()
            check.run(tester)
            report.ran.append(check.name)
        except Skip as reason:
            report.skipped[check.name] = str(reason)
        except Exception as error:  # the env's own are caught as it plays, so this is a limit
            if check.always:
                raise
            report.skipped[check.name] = f"the checker cannot handle this env: {describe(error)}"
        report.seconds[check.name] = time.perf_counter() - start
        tester.found[:] = [replace(p, check=p.check or check.name) for p in tester.found]
