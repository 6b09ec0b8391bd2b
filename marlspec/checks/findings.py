"""What a check may yield, and how each finding enters a report."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple, TypeAlias

from marlspec.checks.codes import SHAPES
from marlspec.checks.facts import Fact
from marlspec.checks.influence import Influence
from marlspec.checks.report import Report
from marlspec.problems import Problem


class NotRun(NamedTuple):
    """A `part` of the check, such as "at an episode's end", that could not run."""

    part: str
    reason: str


class Blocks(NamedTuple):
    """Every later check is skipped for this reason."""

    reason: str


class Facts(NamedTuple):
    by_name: dict[str, Fact]


class Proved:
    """The shapes hold at all sizes."""


Finding: TypeAlias = Problem | NotRun | Blocks | Facts | Influence | Proved

# What a misplaced axis also causes in its key, where equal sizes let it through.
_OF_SHAPES = (*SHAPES, "envs_mixed", "reset_disturbs_others", "reset_incomplete")
# A code, and those that explain it whatever their key.
_CAUSES = {
    "done_after_reset": ("done_after_reset",),  # the other flags follow from the first
    "agent_left_out": ("lost_update",),  # the same agents' updates are the ones to be lost
    "envs_identical": ("seed_ignored", "envs_mixed", "episodes_repeat"),
}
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
    """Keep one problem for each cause."""
    if new.severity not in ("error", "warning"):  # a report would list it under neither
        raise ValueError(f"a problem's severity is 'error' or 'warning', not {new.severity!r}")
    if not any(
        _explains(known, new) and not _names_better(new, known) for known in report.problems
    ):
        kept = [known for known in report.problems if not _explains(new, known)]
        report.problems = [*kept, new]


def _explains(cause: Problem, echo: Problem) -> bool:
    if cause.code in _CAUSES.get(echo.code, ()):
        return True
    if cause.key != echo.key:
        return False
    if cause.code == echo.code:
        return cause.code not in _TOLD_APART_BY_MESSAGE or cause.message == echo.message
    return cause.key is not None and cause.code in SHAPES and echo.code in _OF_SHAPES


def _names_better(new: Problem, known: Problem) -> bool:
    if (known.severity, new.severity) == ("warning", "error") and _explains(new, known):
        return True
    # At the author's sizes, two axes of one length may have been taken for each other.
    return (known.check, new.check) == ("outputs", "sizes") and {known.code, new.code} <= {*SHAPES}
