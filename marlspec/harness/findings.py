"""What a check may yield or raise, and how each finding enters a report."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias, TypeVar

from marlspec.problems import Problem
from marlspec.report.facts import Fact
from marlspec.report.influence import Influence
from marlspec.report.report import Report

Result = TypeVar("Result")


class NotRun(NamedTuple):
    """A `part` of the check, such as "at an episode's end", that could not run.

    If it `is_needed`, a needed check is incomplete without it.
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
    """The value of another of the report's attributes, such as its `influence`."""

    attribute: str
    value: Influence | list[str] | bool


Finding: TypeAlias = Problem | NotRun | Blocks | Facts | Sets


class Skip(Exception):
    """A check cannot go on, for the reason given. It may have made `findings` on the way."""

    def __init__(self, reason: str, findings: Iterable[Finding] = ()) -> None:
        super().__init__(reason)
        self.findings = list(findings)


class DoesNotApply(Skip):
    """The check means nothing for this env, so that the report is complete without it."""


class OutOfTime(BaseException):
    """The time budget is spent. It is no `Exception`, so that no other handler catches it."""


class OwnFailure(BaseException):
    """Carries an error of the checker's through the env's code, which must not catch it."""


@contextmanager
def own_work() -> Iterator[None]:
    """For the checker's code within a call of the env, whose crash this would seem to be."""
    try:
        yield
    except Exception as error:
        raise OwnFailure from error


def if_time(find: Callable[..., Result], *arguments: Any) -> Result | None:
    """A detail that a problem can do without, such as its line."""
    try:
        return find(*arguments)
    except OutOfTime:
        return None


# Several of these may have one key, or none.
_TOLD_APART_BY_MESSAGE = ("broken_promise", "broken_rule", "checker_failed")
_WEIGHT = {None: 0, True: 1, False: 2}  # one counterexample outweighs any play that agreed


def enter(report: Report, check: str, finding: Finding) -> None:
    if isinstance(finding, Problem):
        _enter_problem(report, replace(finding, check=finding.check or check))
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
    """Every finding is kept. One that is found again is listed once, as an error if it ever was."""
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
