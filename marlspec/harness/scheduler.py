"""A check is a name and a generator of findings. The runner gives checks their turns and time."""

from __future__ import annotations

import enum
import math
import time
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeVar

import torch

from marlspec.envs.preflight import keeping_random_state
from marlspec.harness.findings import Blocks, Finding, NotRun, conclude, enter
from marlspec.problems import Problem, SpecError, describe
from marlspec.report.report import Report

Result = TypeVar("Result")
OUT_OF_TIME = "it did not fit in the time budget; raise seconds="
RAISES_OWN_FAILURES = False  # marlspec's own tests set this, so that no broken check passes them


class Depth(enum.IntEnum):
    """How far a check goes. Under a time budget, all checks go to one depth before the next."""

    SMALL = enum.auto()  # a few steps
    WHOLE = enum.auto()  # each experiment once, through a whole episode
    THOROUGH = enum.auto()  # each experiment in several styles of play
    LAST = enum.auto()  # with whatever time is left


# Each round's depth, and the share of the time left that one check may take. No check can starve
# the rest, and one that needed more than its share has a second turn once they have had theirs.
_ROUNDS = (
    (Depth.SMALL, 1 / 4),
    (Depth.WHOLE, 1 / 2),
    (Depth.WHOLE, 3 / 4),
    (Depth.THOROUGH, 1 / 3),
    (Depth.LAST, 1),
)
_ROUNDS_WITH_NO_BUDGET = ((Depth.WHOLE, 1), (Depth.LAST, 1))


class Skip(Exception):
    """A check cannot run, for the reason given. It may have made `findings` on the way."""

    def __init__(self, reason: str, findings: Iterable[Finding] = ()) -> None:
        super().__init__(reason)
        self.findings = list(findings)


class DoesNotApply(Skip):
    """The check means nothing for this env, so that the report is whole without it."""


class OutOfTime(Skip):
    """A check has used up its share of the time budget."""


class OwnFailure(BaseException):
    """Carries an error of the checker's through the env's code, which must not catch it."""


@contextmanager
def own_work() -> Iterator[None]:
    """For the checker's code within a call of the env, whose crash this would seem to be."""
    try:
        yield
    except Exception as error:
        raise OwnFailure from error


class Clock:
    """`end` is that of the whole budget, and `deadline` that of the running check's turn."""

    def __init__(self, seconds: float = math.inf) -> None:
        self.has_budget = seconds < math.inf
        self.end = self.deadline = self.now() + seconds

    def now(self) -> float:
        return time.perf_counter()

    @property
    def left_in_all(self) -> float:
        return self.end - self.now()

    @property
    def left(self) -> float:
        return self.deadline - self.now()

    def start_turn(self, share: float) -> None:
        self.deadline = self.now() + share * self.left_in_all

    def keep(self, needed: float = 0) -> None:
        if self.left <= needed:
            raise OutOfTime(OUT_OF_TIME)


class WorkClock(Clock):
    """Counts CPU time, so that a busy machine gets as much done, and a third of any waiting."""

    def __init__(self, seconds: float) -> None:
        self._began = time.process_time(), time.perf_counter()
        super().__init__(seconds)

    def now(self) -> float:
        worked, passed = time.process_time() - self._began[0], time.perf_counter() - self._began[1]
        return max(worked, passed / 3)


def if_time(find: Callable[..., Result], *arguments: Any) -> Result | None:
    """A detail that a problem can do without, such as its line."""
    try:
        return find(*arguments)
    except OutOfTime:
        return None


class Tester:
    """What a check is given.

    Attributes:
        report: What the checks before this one have found, and this one so far.
        ignored: The codes that the final report leaves out.
        depth: How far this turn is to go.
    """

    def __init__(self, name: str, ignored: Collection[str] = (), seconds: float = math.inf) -> None:
        self.report, self.ignored, self.clock = Report(name), ignored, Clock(seconds)
        self.depth = Depth.WHOLE
        self._shared: dict[tuple[Any, ...], Any] = {}

    def has(self, *codes: str) -> bool:
        return any(problem.code in codes for problem in self.report.problems)

    def has_error(self, *codes: str) -> bool:
        return any(problem.code in codes for problem in self.report.errors)

    def hidden_by(self, *codes: str) -> Iterator[NotRun]:
        """For a check that stops at these problems. If one is ignored, nothing else says so."""
        for code in codes:
            if code in self.ignored and self.has(code):
                yield NotRun(f"past {code}", "that is ignored, but the rest would only echo it")

    def shared(self, make: Callable[..., Result], *arguments: Any) -> Result:
        """What `make(self, *arguments)` gives or skips with, worked out for the first to ask.

        What small turns share is worked out again for the deeper ones.
        """
        key = (make, self.depth is Depth.SMALL, *arguments)
        if key not in self._shared:
            try:
                self._shared[key] = make(self, *arguments)
            except OutOfTime:
                raise
            except Skip as reason:
                self._shared[key] = reason
        if isinstance(made := self._shared[key], Skip):
            raise made
        return made  # type: ignore[no-any-return]

    def completed(self, problem: Problem) -> Problem:
        """A problem that a check yielded, with what every problem of this run should say."""
        return problem


@dataclass(frozen=True)
class Check:
    """One kind of experiment.

    Attributes:
        run: Yields its findings, or raises `Skip`. It has a turn at each of its `depths`.
        needs: The earlier checks that it builds on. They run even if `only=` leaves them out.
        applies: Where it does not, as a proof does not to a plain env, the report leaves it out.
        depths: With no time budget, only `WHOLE` and `LAST` have a turn.
        always: Whether it runs though time is up, or an earlier check blocks the rest.
        is_needed: Whether a report is incomplete without it, even if the user did not ask for it.
    """

    name: str
    run: Callable[[Any], Iterable[Finding]]
    _: KW_ONLY
    needs: tuple[str, ...] = ("sizes",)
    applies: Callable[[Any], bool] = lambda tester: True
    depths: tuple[Depth, ...] = (Depth.SMALL, Depth.WHOLE)
    always: bool = False
    is_needed: bool = False

    def __post_init__(self) -> None:
        if not any(depth in self.depths for depth, _ in _ROUNDS_WITH_NO_BUDGET):
            reason = "with no budget it would never run; add Depth.WHOLE or Depth.LAST"
            raise ValueError(f"the depths of the check {self.name!r} are too few: {reason}")


EVERY_DEPTH = (Depth.SMALL, Depth.WHOLE, Depth.THOROUGH)


@dataclass
class _Outcome:
    """Of one check's turns so far.

    `depth` is that of the last that it ran to the end, and `settled` that of the last which more
    time would not change.
    """

    findings: list[Finding] = field(default_factory=list)
    depth: Depth | None = None
    settled: Depth | None = None
    skip: Skip | None = None
    seconds: float = 0

    @property
    def errors(self) -> list[Problem]:
        return [x for x in self.findings if isinstance(x, Problem) and x.severity == "error"]

    @property
    def gaps(self) -> list[str]:
        """Why some of what a pass must rest on did not run. Further styles of play are no part."""
        reasons = [x.reason for x in self.findings if isinstance(x, NotRun) and x.is_needed]
        if self.skip and not isinstance(self.skip, DoesNotApply):
            reasons += [str(self.skip)] if self.depth in (None, Depth.SMALL) else []
        return reasons

    @property
    def blocker(self) -> str:
        return next((x.reason for x in self.findings if isinstance(x, Blocks)), "")


def run_checks(
    tester: Tester,
    checks: Sequence[Check],
    only: Collection[str] | None = None,
    progress: Callable[[str], object] = lambda name: None,
) -> Report:
    """Give each check its turns, in order.

    With `only`, the checks that these need run too, and are reported if they find an error.
    """
    shown = {check.name for check in checks} if only is None else set(only)
    wanted = set(shown)
    for check in reversed(checks):
        if check.name in wanted:
            wanted.update(check.needs)
    checks = [check for check in checks if check.name in wanted]
    outcomes: dict[str, _Outcome] = {}
    for depth, share in _ROUNDS if tester.clock.has_budget else _ROUNDS_WITH_NO_BUDGET:
        tester.depth = depth
        earlier: dict[str, _Outcome] = {}
        for check in checks:
            if _is_due(check, outcomes.get(check.name), tester.depth) and check.applies(tester):
                if check.name not in outcomes:
                    progress(check.name)
                tester.clock.start_turn(share)
                _take_turn(tester, check, outcomes.setdefault(check.name, _Outcome()), earlier)
            if check.name in outcomes:
                earlier[check.name] = outcomes[check.name]
    shown.update(name for name, outcome in earlier.items() if outcome.blocker or outcome.errors)
    report = _report(tester, {name: x for name, x in earlier.items() if name in shown})
    needed = {check.name for check in checks if check.is_needed}.union(only or ())
    gaps = {name: x.gaps for name, x in earlier.items() if name in needed}
    for name in [name for name in only or () if name not in outcomes]:
        report.skipped[name] = "it does not apply to this env"
    if not (report.ran or report.problems):  # then even a check that cannot apply is missed
        gaps |= {name: [report.skipped[name]] for name in only or ()}
    conclude(report, gaps, tester.ignored)
    return report


def _is_due(check: Check, outcome: _Outcome | None, depth: Depth) -> bool:
    return depth in check.depths and (outcome is None or outcome.settled is not depth)


def _take_turn(
    tester: Tester, check: Check, outcome: _Outcome, earlier: dict[str, _Outcome]
) -> None:
    start, findings, skip = time.perf_counter(), list[Finding](), None
    tester.report = _report(tester, earlier)

    def take(finding: Finding) -> None:
        findings.append(tester.completed(finding) if isinstance(finding, Problem) else finding)
        enter(tester.report, check.name, findings[-1])

    try:
        if not check.always:
            _require_unblocked(tester, earlier)
            tester.clock.keep()
        with keeping_random_state(), torch.enable_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # every build would repeat them
            for finding in check.run(tester):
                take(finding)
    except Skip as reason:
        skip = reason
    except (Exception, SystemExit, OwnFailure) as caught:  # plays catch the env's own
        error = caught.__cause__ if isinstance(caught, OwnFailure) else caught
        assert error is not None
        if RAISES_OWN_FAILURES or (check.always and isinstance(error, SpecError)):
            raise error from error.__cause__
        skip = _own_failure(check, error)
    for finding in skip.findings if skip else ():
        take(finding)
    if isinstance(skip, OutOfTime):
        outcome.findings += findings
    else:  # deeper play may take back a warning or a fact, but an error has been seen
        outcome.findings = [*findings, *outcome.errors]
        outcome.depth, outcome.settled = None if skip else tester.depth, tester.depth
    outcome.skip = skip
    outcome.seconds += time.perf_counter() - start


def _require_unblocked(tester: Tester, earlier: dict[str, _Outcome]) -> None:
    for outcome in earlier.values():
        if outcome.blocker:
            codes = dict.fromkeys(problem.code for problem in outcome.errors)
            if codes and all(code in tester.ignored for code in codes):
                raise Skip(f"no play gets past {' and '.join(codes)}, though that is ignored")
            raise Skip(outcome.blocker)


def _own_failure(check: Check, error: BaseException) -> Skip:
    message = f"marlspec's check {check.name!r} failed, with {describe(error)}"
    hint = "this is a fault in marlspec, and what the check would find is unknown; please report it"
    problem = Problem("checker_failed", message, None, hint, "warning")
    reason = f"the checker itself failed: {describe(error)}"
    return Skip(reason, [problem, Blocks(reason)] if check.always else [problem])


def _report(tester: Tester, outcomes: dict[str, _Outcome]) -> Report:
    report = Report(tester.report.target)
    for name, outcome in outcomes.items():
        report.seconds[name] = outcome.seconds
        if outcome.depth is None:
            report.skipped[name] = str(outcome.skip)
        else:
            report.ran.append(name)
        for finding in outcome.findings:
            enter(report, name, finding)
        if outcome.skip and outcome.depth is Depth.SMALL:
            enter(report, name, NotRun("past its first few steps", OUT_OF_TIME))
        elif outcome.skip and outcome.depth is Depth.WHOLE:
            reason = "time ran out after its first full play; raise seconds="
            enter(report, name, NotRun("in more styles of play", reason))
    return report
