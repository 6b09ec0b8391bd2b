"""Groups a report's problems by cause. This changes only their order and display."""

from __future__ import annotations

from collections.abc import Sequence

from marlspec.problems import Problem
from marlspec.report.codes import SHAPES

# A misplaced axis can also cause these in the same key, when equal sizes hide the wrong shape.
_OF_SHAPES = (*SHAPES, "envs_mixed", "reset_disturbs_others", "reset_incomplete")
# For each code, the codes that can cause it, in any key.
_CAUSES = {
    "done_after_reset": ("done_after_reset",),  # the other flags follow from the first
    "agent_left_out": ("lost_update",),  # an agent whose update is lost looks left out
    "envs_identical": ("seed_ignored", "envs_mixed", "episodes_repeat"),
}


def by_cause(problems: Sequence[Problem]) -> list[list[Problem]]:
    """Groups of problems. Each starts with a cause, followed by the problems that it explains."""
    lists: list[list[Problem]] = []
    for new in problems:
        cause = next(
            (x for x in lists if _explains(x[0], new) and not _is_more_exact(new, x[0])), None
        )
        if cause is not None:
            cause.append(new)
            continue
        explained = [problem for x in lists if _explains(new, x[0]) for problem in x]
        lists = [*(x for x in lists if not _explains(new, x[0])), [new, *explained]]
    return lists


def causes_first(problems: Sequence[Problem]) -> list[Problem]:
    return [problem for related in by_cause(problems) for problem in related]


def _explains(cause: Problem, effect: Problem) -> bool:
    if (cause.severity, effect.severity) == ("warning", "error"):
        return False
    if cause.code in _CAUSES.get(effect.code, ()):
        return True
    is_same_key = cause.key is not None and cause.key == effect.key
    return is_same_key and cause.code in SHAPES and effect.code in _OF_SHAPES


def _is_more_exact(new: Problem, known: Problem) -> bool:
    """Whether `sizes` found the fault again, where no two axes of one length can be confused."""
    is_later = (known.check, new.check) == ("outputs", "sizes")
    return is_later and {known.code, new.code} <= {*SHAPES} and _explains(new, known)
