"""What a check may yield, and how each finding enters a report."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from marlspec.problems import Problem
from marlspec.report.causes import causes_first
from marlspec.report.facts import Fact
from marlspec.report.influence import Influence
from marlspec.report.report import Report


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


class Proved:
    """The shapes hold at all sizes."""


Finding: TypeAlias = Problem | NotRun | Blocks | Facts | Influence | Proved

# Several of these may have one key, or none.
_TOLD_APART_BY_MESSAGE = ("broken_promise", "broken_rule", "checker_failed")


def enter(report: Report, check: str, finding: Finding) -> None:
    if isinstance(finding, Problem):
        _enter_problem(report, replace(finding, check=check))
    elif isinstance(finding, NotRun):
        report.skipped[f"{check} {finding.part}"] = finding.reason
    elif isinstance(finding, Facts):
        report.facts |= finding.by_name
    elif isinstance(finding, Influence):
        report.influence = finding
    elif isinstance(finding, Proved):
        report.proved = True
    elif not isinstance(finding, Blocks):  # which only the runner reads
        raise TypeError(f"a check yields a Finding, not {type(finding).__name__}")


def _enter_problem(report: Report, new: Problem) -> None:
    """Every finding is kept. One that is found again is listed once, as an error if it ever was."""
    if new.severity not in ("error", "warning"):  # a report would list it under neither
        raise ValueError(f"a problem's severity is 'error' or 'warning', not {new.severity!r}")
    for i, known in enumerate(report.problems):
        if _is_repeat(new, known):
            if (known.severity, new.severity) == ("warning", "error"):
                report.problems = [*report.problems[:i], new, *report.problems[i + 1 :]]
            return
    report.problems = [*report.problems, new]


def _is_repeat(new: Problem, known: Problem) -> bool:
    is_same = (new.code, new.key) == (known.code, known.key)
    return is_same and (new.code not in _TOLD_APART_BY_MESSAGE or new.message == known.message)


def conclude(report: Report, gaps: Mapping[str, list[str]], ignored: Collection[str]) -> None:
    """Leave out the ignored codes, and fail a report that would pass with needed checks unrun.

    `gaps` has, for each needed check, the reasons why it or a part of it did not run.
    """
    report.problems = causes_first([x for x in report.problems if x.code not in ignored])
    if report.errors or "incomplete" in ignored:
        return
    checks: dict[str, list[str]] = {}
    for name, reasons in gaps.items():
        for reason in dict.fromkeys(reasons):
            checks.setdefault(reason, []).append(name)
    for reason, names in checks.items():
        subject = f"the check{'s' * (len(names) > 1)} {', '.join(map(repr, names))}"
        message = f"{subject} could not be completed: {reason}"
        hint = "remove that cause; to accept a report that checks less, ignore 'incomplete'"
        report.problems.append(Problem("incomplete", message, None, hint, check=names[0]))
