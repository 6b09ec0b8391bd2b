"""What a check found, what ran, and what could not."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from marlspec._html import report_html
from marlspec.problems import Problem, SpecError


@dataclass
class Report:
    """`skipped` maps each check that could not run to the reason; it never counts as passed."""

    target: str
    problems: list[Problem] = field(default_factory=list)
    ran: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    proved: bool = False
    seconds: dict[str, float] = field(default_factory=dict, compare=False)

    @property
    def errors(self) -> list[Problem]:
        return [problem for problem in self.problems if problem.severity == "error"]

    @property
    def warnings(self) -> list[Problem]:
        return [problem for problem in self.problems if problem.severity == "warning"]

    @property
    def summary(self) -> str:
        counts = {"error": len(self.errors), "warning": len(self.warnings)}
        found = ", ".join(f"{n} {word}{'s' * (n != 1)}" for word, n in counts.items())
        found += ", shapes proved" * self.proved
        return f"{self.target}: {found}; checks run: {len(self.ran)}, not run: {len(self.skipped)}"

    def raise_errors(self, strict: bool = False) -> Report:
        """Raise `SpecError` for any error or, with `strict`, warning; else return the report."""
        if failures := self.problems if strict else self.errors:
            raise SpecError(failures)
        return self

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __repr__(self) -> str:
        found = [f"{p.severity} [{p.code}] {p}" for p in self.problems]
        unrun = [f"not run: {name}: {reason}" for name, reason in self.skipped.items()]
        return "\n".join([*found, *unrun, self.summary])

    def _repr_html_(self) -> str:
        return report_html(
            self.summary, [p._repr_html_() for p in self.problems], self.ran, self.skipped
        )
