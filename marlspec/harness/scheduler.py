"""Runs the experiments, and gives the verdict. Nothing else in the checker reads a clock."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch

from marlspec.envs.preflight import keeping_random_state
from marlspec.harness.draws import seed_globals
from marlspec.harness.experiments import Check, Experiment, Priority
from marlspec.harness.findings import (
    Blocks,
    DoesNotApply,
    Finding,
    NotRun,
    OutOfTime,
    OwnFailure,
    Result,
    Skip,
    enter,
)
from marlspec.problems import Problem, SpecError, describe
from marlspec.report.causes import causes_first
from marlspec.report.codes import HARMLESS
from marlspec.report.report import Report

OUT_OF_TIME = "it did not fit in the time budget; raise seconds="
RAISES_OWN_FAILURES = False  # marlspec's own tests set this, so that no broken check passes them
# The passes over the checks. In each, a check goes on until it yields an experiment of a later
# priority, or one with which it would have used more than this share of the budget. A needed
# check's first experiment may use all of it.
_PASSES = (
    (Priority.NEEDED, 1 / 8),
    (Priority.OPTIONAL, 1 / 10),
    (Priority.NEEDED, 1),
    (Priority.OPTIONAL, 1),
    (Priority.OPTIONAL, math.inf),  # an estimate may be too high, so the rest are tried anyway
    (Priority.LATE, math.inf),
    (Priority.SPARE, math.inf),
)


class Budget:
    """The time that a report may take, from now on. With None there is no limit."""

    def __init__(self, seconds: float | None = None) -> None:
        self._start, self.seconds, self._steps = time.perf_counter(), seconds, 0

    def spend(self) -> None:
        """Count one build, reset or step of an env. Raises `OutOfTime` if no time is left."""
        self._steps += 1
        if self.seconds and time.perf_counter() - self._start >= self.seconds:
            raise OutOfTime

    def fits(self, steps: int, share: float, used: float) -> bool:
        """Whether a check that has `used` some seconds has time for these steps, at this pace."""
        if not (self.seconds and self._steps) or share == math.inf:
            return True
        spent = time.perf_counter() - self._start
        return steps * spent / self._steps <= min(share * self.seconds - used, self.seconds - spent)

    @contextmanager
    def limited_to(self, seconds: float | None) -> Iterator[None]:
        """A block that ends early if it takes longer, or if the whole budget runs out."""
        whole = self.seconds
        if seconds:
            self.seconds = min(whole or math.inf, time.perf_counter() - self._start + seconds)
        try:
            with suppress(OutOfTime):
                yield
        finally:
            self.seconds = whole


class Tester:
    """What a check is given.

    Attributes:
        report: The findings so far of the running check, and of the checks that it needs or reads.
        ignored: The codes that the final report leaves out.
    """

    def __init__(
        self, name: str, seed: int, ignored: Collection[str] = (), budget: Budget | None = None
    ) -> None:
        self.report, self.seed, self.ignored = Report(name), seed, ignored
        self.budget = budget or Budget()
        self._shared: dict[tuple[Any, ...], Any] = {}

    def has(self, *codes: str) -> bool:
        return any(problem.code in codes for problem in self.report.problems)

    def has_error(self, *codes: str) -> bool:
        return any(problem.code in codes for problem in self.report.errors)

    def hidden_by(self, *codes: str) -> Iterator[NotRun]:
        """Say that a check stopped at one of these problems, if `ignore=` would hide that."""
        for code in codes:
            if code in self.ignored and self.has(code):
                yield NotRun(f"past {code}", "that is ignored, but the rest would only repeat it")

    def shared(self, make: Callable[..., Result], *arguments: Any) -> Result:
        """`make(self, *arguments)`, computed once and cached. A `Skip` is cached too."""
        if (key := (make, *arguments)) not in self._shared:
            try:
                self._shared[key] = make(self, *arguments)
            except Skip as reason:
                self._shared[key] = reason
        if isinstance(made := self._shared[key], Skip):
            raise made
        return made  # type: ignore[no-any-return]

    def is_harmless(self, problem: Problem) -> bool:
        """Whether the other checks can go on as if the env did not have this error."""
        return problem.code in HARMLESS or problem.code in self.ignored

    def completed(self, problem: Problem) -> Problem:
        """The problem that a check yielded, with the details that every problem should have."""
        return problem


class _Progress:
    """How far one check has come.

    Attributes:
        needs: Its own name, and those of all the checks that it builds on.
        waiting: The experiment that the check yielded last, until it runs.
        count: How many of its experiments have run to their end.
    """

    def __init__(self, check: Check, tester: Tester, needs: set[str], is_needed: bool) -> None:
        self.check, self.tester, self.needs, self.is_needed = check, tester, needs, is_needed
        self.findings: list[Finding] = []
        self.skip: Skip | None = None
        self.waiting: Experiment | None = None
        self.has_started = self.is_over = False
        self.seconds, self.count = 0.0, 0
        self.experiments = self._experiments()

    @property
    def errors(self) -> list[Problem]:
        return [x for x in self.findings if isinstance(x, Problem) and x.severity == "error"]

    @property
    def blocker(self) -> str:
        return next((x.reason for x in self.findings if isinstance(x, Blocks)), "")

    @property
    def gaps(self) -> list[str]:
        """The reasons why needed parts of the check did not run."""
        reasons = [x.reason for x in self.findings if isinstance(x, NotRun) and x.is_needed]
        is_gap = self.skip and not isinstance(self.skip, DoesNotApply)
        return [*reasons, str(self.skip)] if is_gap else reasons

    def advance(self, earlier: list[_Progress], priority: Priority, share: float) -> None:
        start, self.has_started, self.is_over = time.perf_counter(), True, True

        def is_due(experiment: Experiment) -> bool:
            used = self.seconds + time.perf_counter() - start
            steps = experiment.steps() if callable(experiment.steps) else experiment.steps
            # Or one check's later experiments could leave a needed check no time to start.
            allowed = max(share, 1) if self.is_needed and not self.count else share
            return experiment.priority <= priority and self.tester.budget.fits(steps, allowed, used)

        try:
            if not self.check.always:
                self._require_no_blocker(earlier)
            while self.waiting is None or is_due(self.waiting):
                self.waiting = next(self.experiments)
            self.is_over = False
        except StopIteration:
            pass
        except OutOfTime:
            self.skip = Skip(OUT_OF_TIME)
        except Skip as reason:
            self.skip = reason
        except (Exception, SystemExit, OwnFailure) as caught:  # the env's errors never get here
            self.skip = self._own_failure(caught)
        self._take(self.skip.findings if self.skip else ())
        self.seconds += time.perf_counter() - start

    def _experiments(self) -> Generator[Experiment, None, None]:
        """Yield each experiment for the scheduler to see, and run it when resumed."""
        dropped = list[NotRun]()
        for item in self.check.plan(self.tester):
            if not isinstance(item, Experiment):
                self._take([item])
                continue
            if self.blocker:
                break
            yield item
            if item.priority is Priority.SPARE and not self.tester.budget.seconds:
                continue
            seed_globals(self.tester.seed + self.count)  # so other checks' draws do not matter
            try:
                self._take(item.run())
                self.count += 1
            except OutOfTime:
                if item.priority is not Priority.SPARE:
                    dropped.append(NotRun(item.name, OUT_OF_TIME, item.priority is Priority.NEEDED))
        if dropped and not self.count:
            raise OutOfTime
        self._take(dropped)

    def _take(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            if isinstance(finding, Problem):
                finding = replace(finding, check=finding.check or self.check.name)
                finding = self.tester.completed(finding)
            enter(self.tester.report, self.check.name, finding)
            self.findings.append(finding)

    def _require_no_blocker(self, earlier: list[_Progress]) -> None:
        ignored = self.tester.ignored
        for other in (other for other in earlier if other.blocker):
            codes = dict.fromkeys(problem.code for problem in other.errors)
            if codes and all(code in ignored for code in codes):
                raise Skip(f"no play gets past {' and '.join(codes)}, though that is ignored")
            raise Skip(other.blocker)
        found = (problem for other in earlier for problem in other.errors)
        if self.check.waits_for_fixes and not all(map(self.tester.is_harmless, found)):
            raise Skip("the errors must be fixed first")

    def _own_failure(self, caught: BaseException) -> Skip:
        error = (isinstance(caught, OwnFailure) and caught.__cause__) or caught
        if RAISES_OWN_FAILURES or (self.check.always and isinstance(error, SpecError)):
            raise error from error.__cause__
        message = f"marlspec's check {self.check.name!r} failed, with {describe(error)}"
        hint = "this is a fault in marlspec, and what the check would find is unknown; report it"
        problem = Problem("checker_failed", message, None, hint, "warning")
        reason = f"the checker itself failed: {describe(error)}"
        return Skip(reason, [problem, Blocks(reason)] if self.check.always else [problem])


def run_checks(
    tester: Tester,
    checks: Sequence[Check],
    only: Collection[str] | None = None,
    progress: Callable[[str], object] = lambda name: None,
) -> Report:
    """Run the checks. Those that `only` needs run too, and are reported if they find an error."""
    named = {check.name for check in checks} if only is None else set(only)
    wanted = _with_needs(checks, named)
    needed = {check.name for check in checks if check.is_needed}.union(only or ())
    runs: list[_Progress] = []
    with ExitStack() as stack, keeping_random_state(), torch.enable_grad():
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")  # every build would repeat them
        for check in (check for check in checks if check.name in wanted):
            needs = _with_needs(checks, {check.name})
            runs.append(_Progress(check, tester, needs, check.name in needed))
            stack.enter_context(closing(runs[-1].experiments))
        for priority, share in _PASSES:
            _run_pass(tester, runs, priority, share, progress)
    runs = [run for run in runs if run.has_started]
    report = _report(tester, [x for x in runs if x.check.name in named or x.blocker or x.errors])
    gaps = {run.check.name: run.gaps for run in runs if run.is_needed}
    for name in [name for name in only or () if name not in gaps]:
        report.skipped[name] = "it does not apply to this env, or nothing was given for it to check"
    if not (report.ran or report.problems):  # nothing ran, so the report must not pass
        gaps |= {name: [report.skipped[name]] for name in only or ()}
    report.problems = causes_first([x for x in report.problems if x.code not in tester.ignored])
    if not (report.errors or "incomplete" in tester.ignored):
        report.problems += _incomplete(gaps)
    return report


def _run_pass(
    tester: Tester,
    runs: list[_Progress],
    priority: Priority,
    share: float,
    progress: Callable[[str], object],
) -> None:
    for i, run in enumerate(runs):
        check = run.check
        if run.is_over or (check.is_last and priority is not Priority.SPARE):
            continue
        is_urgent = any(
            x.is_needed and check.name in x.needs and x.check.applies(tester) for x in runs
        )
        if not (is_urgent or priority > Priority.NEEDED):
            continue
        if not run.has_started:
            if not check.applies(tester):
                continue
            progress(check.name)
        seen = [x for x in runs if x.check.name in (*run.needs, *check.reads)]
        tester.report = _report(tester, seen)
        run.advance(runs[:i], priority, share)


def _with_needs(checks: Sequence[Check], names: set[str]) -> set[str]:
    for check in reversed(checks):
        if check.name in names:
            names = names.union(check.needs)
    return names


def _report(tester: Tester, runs: list[_Progress]) -> Report:
    report = Report(tester.report.target)
    for run in (run for run in runs if run.has_started):
        name = run.check.name
        report.seconds[name] = run.seconds
        if run.skip:
            report.skipped[name] = str(run.skip)
        else:
            report.ran.append(name)
        for finding in run.findings:
            enter(report, name, finding)
    return report


def _incomplete(gaps: dict[str, list[str]]) -> Iterator[Problem]:
    """An error for each reason in `gaps`, which lists why each needed check did not finish."""
    for reason in dict.fromkeys(reason for reasons in gaps.values() for reason in reasons):
        names = [name for name, reasons in gaps.items() if reason in reasons]
        subject = f"the check{'s' * (len(names) > 1)} {', '.join(map(repr, names))}"
        message = f"{subject} could not be completed: {reason}"
        hint = "remove that cause; to accept a report that checks less, ignore 'incomplete'"
        yield Problem("incomplete", message, None, hint, check=names[0])
