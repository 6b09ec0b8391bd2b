"""A check is a generator of experiments. An experiment has a size in steps, and gives findings."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, TypeAlias

from marlspec.harness.findings import Finding


class Priority(enum.IntEnum):
    """The scheduler runs the experiments in this order."""

    NEEDED = enum.auto()  # the report is incomplete without it, if its check is needed
    OPTIONAL = enum.auto()  # the report lists it, if it does not fit in the time budget
    LATE = enum.auto()  # the same, for a long play that should hold up no other check
    SPARE = enum.auto()  # it runs only under a time budget, in the time that is left over


class Experiment(NamedTuple):
    """The part of a check that the scheduler runs or drops as a whole.

    Attributes:
        name: It follows the check's name in a report, as in "resets after a whole episode".
        steps: About how many steps of the env it costs. It is a function if another check may
            meanwhile have made the same play.
        run: Yields its findings, or raises `Skip`.
    """

    name: str
    steps: int | Callable[[], int]
    run: Callable[[], Iterable[Finding]]
    priority: Priority = Priority.NEEDED


Plan: TypeAlias = Iterable[Experiment | Finding]


@dataclass(frozen=True)
class Check:
    """One name in a report.

    Attributes:
        plan: Given the tester, it yields experiments, the cheapest first, or raises `Skip`. Each
            experiment is run or dropped before the next is asked for. It may yield findings too.
        needs: The earlier checks that it builds on. They run even if `only=` leaves them out.
        reads: Other earlier checks whose findings it sees. It sees only these and its `needs`.
        applies: Whether the check applies to the env. If not, the report leaves it out.
        codes: The problem codes that only this check gives.
        is_needed: Whether a report is incomplete without it, even if the user did not ask for it.
        waits_for_fixes: Whether it is skipped after an error that would spoil its experiments.
        always: Whether it runs even after a `Blocks`. A `SpecError` from it reaches the caller.
        is_last: Whether it starts only when every other check is over.
    """

    name: str
    plan: Callable[[Any], Plan]
    _: KW_ONLY
    needs: tuple[str, ...] = ("sizes",)
    reads: tuple[str, ...] = ()
    applies: Callable[[Any], bool] = lambda tester: True
    codes: tuple[str, ...] = ()
    is_needed: bool = False
    waits_for_fixes: bool = False
    always: bool = False
    is_last: bool = False


def one_experiment(run: Callable[[Any], Iterable[Finding]], steps: int) -> Callable[[Any], Plan]:
    """The plan of a check that is a single experiment: `run(tester)`."""
    return lambda tester: [Experiment("", steps, lambda: run(tester))]
