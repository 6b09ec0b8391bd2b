"""Compares a `FunctionalEnv` with the transitions of an original or of a recording."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from marlspec.compare.coverage import Coverage
from marlspec.compare.differences import ENDING_HINT, Differences
from marlspec.compare.hidden_state import PlayingOn
from marlspec.compare.judging import Judge
from marlspec.compare.starts import start_problem
from marlspec.harness.findings import Finding, NotRun, Sets
from marlspec.harness.states.hooks import Simulator
from marlspec.harness.states.rules import Rules
from marlspec.harness.states.transitions import Transitions
from marlspec.layout.endings import TERMINATED
from marlspec.layout.validation.tolerance import Tolerance

LEAST_STARTS = 64  # with fewer, hardly any difference between distributions would show
_ROUNDING_HINT = (
    "rounding decides it, in more than a few steps: raise rtol= or atol=, "
    "or keep in integers what must meet a threshold exactly"
)


class FromStates:
    """`other` names the transitions' source, and `hint` says what to do about a difference.

    Attributes:
        is_exact: Whether the other side computes as the port does, so that rounding agrees.
        has_differed: Whether an error was found, which more transitions would only repeat.
    """

    def __init__(
        self, port: Simulator, tolerance: Tolerance, other: str, hint: str, is_exact: bool
    ) -> None:
        self.port, self.is_exact, self.has_differed = port, is_exact, False
        self.judge, self.rules = Judge(port, tolerance), Rules(port)
        self.differences = Differences(port, other, hint)
        self.coverage = Coverage.of(port.outputs.values())

    def through(self, transitions: Transitions) -> Iterator[Finding]:
        """Compare these steps, or these starts and their observations."""
        yield from (replace(x, check="rules") for x in self.rules.problems(transitions))
        found = self.judge.mismatch(transitions, PlayingOn(self.judge).mismatch)
        if transitions.actions is not None:
            self.coverage.note(transitions.theirs, len(transitions))
        bias = self.judge.rank_test.bias()
        if found is not None:
            yield self.differences.of_values(found)
        elif bias is not None:
            yield self.differences.of_chance(bias)
        self.has_differed |= bool(found or bias)

    def start_problems(self, theirs: Transitions) -> Iterator[Finding]:
        self.coverage.starts = len(theirs)
        if len(theirs) < LEAST_STARTS:
            yield NotRun("for their distribution", f"only {len(theirs)} could be drawn")
            return
        # The port's starts are cheap, and twice as many show better what the other never draws.
        ours = self.port.sample_of_starts(2 * len(theirs))
        if problem := start_problem(self.port, ours, theirs.state, self.judge.tolerance):
            message = f"{problem.message} {self.differences.other}'s"
            yield replace(
                problem, message=message, hint=f"look at initial(), or {self.differences.hint}"
            )

    def leftovers(self) -> Iterator[Finding]:
        """The findings that can be given only once all transitions have been compared."""
        judge, differences = self.judge, self.differences
        yield Sets("compared", list(self.coverage.lines()))
        if self.has_differed:
            return
        if judge.rounds_often:
            problem = differences.of_values(judge.rounded[0], _ROUNDING_HINT, "warning")
            yield replace(problem, severity="error") if self.is_exact else problem
        if judge.inconclusive:
            hint = "a very rare draw would explain so few such steps; raise seconds= to settle it"
            yield differences.of_values(judge.inconclusive[0], hint, "warning")
        if judge.ending:
            # Many published envs report their time limit as a termination, which a port may fix.
            step = judge.ending.steps
            is_at_limit = int(step.age[-1]) + 1 > judge.longest_lasting
            is_correction = (
                is_at_limit and bool(step.theirs[TERMINATED].all()) and not self.is_exact
            )
            yield differences.of_values(
                judge.ending, ENDING_HINT, "warning" if is_correction else "error"
            )
        yield from self.coverage.problems()
