"""What a check may yield or raise, and how each finding enters a report."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias, TypeVar

from marlspec.problems import Problem
from marlspec.report.facts import Fact
from marlspec.report.influence import Influence
from marlspec.report.report import Report

Result = TypeVar("Result")


class NotRun(NamedTuple):
    """A `part` of the check, such as "at an episode's end", that could not run.

    If `is_needed` is set and the check is needed, the report is incomplete.
    """

    part: str
    reason: str
    is_needed: bool = False


class Blocks(NamedTuple):
    """Every later check is skipped for this reason."""

    reason: str


class Facts(NamedTuple):
    by_name: dict[str, Fact]


class Sets(NamedTuple):
    """Sets another of the report's attributes, such as its `influence`."""

    attribute: str
    value: Influence | list[str] | bool


Finding: TypeAlias = Problem | NotRun | Blocks | Facts | Sets


class Skip(Exception):
    """A check cannot go on, for the reason given. `findings` are what it found until then."""

    def __init__(self, reason: str, findings: Iterable[Finding] = ()) -> None:
        super().__init__(reason)
        self.findings = list(findings)


class DoesNotApply(Skip):
    """The check means nothing for this env, so the report is complete without it."""


class OutOfTime(BaseException):
    """The time budget is spent. It is no `Exception`, so that no other handler catches it."""


class OwnFailure(BaseException):
    """Wraps an error in the checker's own code, so that the env's handlers do not catch it."""


@contextmanager
def own_work() -> Iterator[None]:
    """Marks checker code that runs inside a call of the env, so that the env is not blamed."""
    try:
        yield
    except Exception as error:
        raise OwnFailure from error


def if_time(find: Callable[..., Result], *arguments: Any) -> Result | None:
    """`find(*arguments)`, or None if time runs out. Use it for optional details, like a line."""
    try:
        return find(*arguments)
    except OutOfTime:
        return None


# Different problems with one of these codes may have the same key, or none.
_TOLD_APART_BY_MESSAGE = ("broken_promise", "broken_rule", "checker_failed")
_AMONG_ENVS = ("envs_mixed", "reset_disturbs_others")
_WEIGHT = {None: 0, True: 1, False: 2}  # one counterexample outweighs any number of agreements


def enter(report: Report, check: str, finding: Finding) -> None:
    if isinstance(finding, Problem):
        report.independent &= finding.code not in _AMONG_ENVS
        _enter_problem(report, finding)
    elif isinstance(finding, NotRun):
        report.skipped[f"{check} {finding.part}"] = finding.reason
    elif isinstance(finding, Facts):
        for name, fact in finding.by_name.items():
            if _WEIGHT[fact.holds] > _WEIGHT[report.facts.setdefault(name, fact).holds]:
                report.facts[name] = fact
    elif isinstance(finding, Sets):
        setattr(report, *finding)
    elif not isinstance(finding, Blocks):  # which only the scheduler reads
        raise TypeError(f"a check yields a Finding, not {type(finding).__name__}")


def _enter_problem(report: Report, new: Problem) -> None:
    """Add a problem. One that is found again is listed once, as an error if it ever was one."""
    if new.severity not in ("error", "warning"):  # a report would list it under neither
        raise ValueError(f"a problem's severity is 'error' or 'warning', not {new.severity!r}")
    for i, known in enumerate(report.problems):
        if _is_repeat(new, known):
            if (known.severity, new.severity) == ("warning", "error"):
                report.problems[i] = new
            return
    report.problems.append(new)


def _is_repeat(new: Problem, known: Problem) -> bool:
    is_same = (new.code, new.key) == (known.code, known.key)
    return is_same and (new.code not in _TOLD_APART_BY_MESSAGE or new.message == known.message)
