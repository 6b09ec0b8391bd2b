"""The `Report`: what the checks found, which of them ran, and which could not."""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from marlspec._html import report_html
from marlspec._objects import map_tensors
from marlspec.problems import Problem, SpecError
from marlspec.report.causes import by_cause
from marlspec.report.facts import Fact
from marlspec.report.influence import Influence


@dataclass
class Report:
    """What `diagnose`, `check`, `compare`, `record`, `check_policy` and `prove` return.

    Attributes:
        target: The name of what was checked.
        problems: Every error and warning. A problem that another one causes comes just after it.
        ran: The checks that ran to their end.
        skipped: Each check that could not run, with the reason. It never counts as passed.
        proved: Whether the shapes were proved for all sizes.
        independent: Whether the envs of a batch were proved independent, on the paths that ran.
        seconds: The time that each check took.
        facts: The game's facts, by name, and by `"name:group"` if it has several groups.
        influence: Which agent's action changes which agent's output, and after how many steps.
        unseen: The events that happened in no play, so that no check has tested them.
        compared: From `compare` and `record`, what was compared and how often.
    """

    target: str
    problems: list[Problem] = field(default_factory=list)
    ran: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    proved: bool = False
    seconds: dict[str, float] = field(default_factory=dict, compare=False)
    facts: dict[str, Fact] = field(default_factory=dict)
    influence: Influence = field(default_factory=Influence)
    unseen: list[str] = field(default_factory=list)
    compared: list[str] = field(default_factory=list)
    independent: bool = False

    @property
    def errors(self) -> list[Problem]:
        """The problems that fail a check."""
        return [problem for problem in self.problems if problem.severity == "error"]

    @property
    def warnings(self) -> list[Problem]:
        """The problems that fail only a strict check."""
        return [problem for problem in self.problems if problem.severity == "warning"]

    @property
    def summary(self) -> str:
        """One line that counts the problems and the checks, and says if agents are not alike."""
        counts = {"error": len(self.errors), "warning": len(self.warnings)}
        found = ", ".join(f"{n} {word}{'' if n == 1 else 's'}" for word, n in counts.items())
        if self.proved:
            found += ", shapes proved"
        line = f"{self.target}: {found}; checks run: {len(self.ran)}, not run: {len(self.skipped)}"
        is_unlike = "alike" in self.facts and self.facts["alike"].holds is False
        return f"{line}; the agents are not alike" if is_unlike else line

    def raise_errors(self, strict: bool = False) -> Report:
        """Raise if the report has errors, so that it can serve as a test.

        Args:
            strict: Whether warnings fail too.

        Returns:
            The report itself.

        Raises:
            SpecError: With every error or, if `strict`, every problem.
        """
        if failures := self.problems if strict else self.errors:
            raise SpecError(failures)
        return self

    def to_dict(self) -> dict[str, Any]:
        """The report as plain data.

        Returns:
            A dict of its attributes, which JSON can hold. Infinity and NaN are written as text.
        """
        problems = [replace(x, example=_plain(x.example)) for x in self.problems]
        return asdict(replace(self, problems=problems))

    def _notes(self) -> list[str]:
        """Lines for the facts, how to promise them, what was compared, and what was not seen."""
        held = [name for name, fact in self.facts.items() if fact.holds]
        # A fact of the whole env covers its groups, except that rewards may cancel across them.
        implied = [x for x in held if ":" in x and x.partition(":")[0] in set(held) - {"zero_sum"}]
        known = {name: x for name, x in self.facts.items() if x.holds is not None}
        lines = [f"fact {name}: {x}" for name, x in known.items() if name not in implied]
        if promises := [name for name in held if name not in implied]:
            lines.append(
                f"to keep what holds: promises = {json.dumps(promises, ensure_ascii=False)}"
            )
        lines += ["the envs are proved independent, on the paths that ran"] * self.independent
        lines += [f"compared: {line}" for line in self.compared]
        return [*lines, *(f"never seen: {line}" for line in self.unseen)]

    def _unrun(self) -> dict[str, str]:
        """`skipped`, with all checks that were skipped for the same reason in one entry."""
        names: dict[str, list[str]] = {}
        for name, reason in self.skipped.items():
            names.setdefault(reason, []).append(name)
        return {", ".join(held): reason for reason, held in names.items()}

    def __repr__(self) -> str:
        found = []
        for cause, *effects in by_cause(self.problems):
            found.append(f"{cause.severity} [{cause.code}] {cause}")
            found += [f"  and so    {x.severity} [{x.code}] {x.headline}" for x in effects]
        unrun = [f"not run: {names}: {reason}" for names, reason in self._unrun().items()]
        return "\n".join([*found, *self._notes(), *unrun, self.summary])

    def _repr_html_(self) -> str:
        problems = [problem._repr_html_() for problem in self.problems]
        text = report_html(self.summary, problems, self.ran, self._unrun(), self._notes())
        return text + (self.influence._repr_html_() if self.influence else "")


def _plain(example: Any) -> Any:
    return example and [map_tensors(lambda x: _finite(x.tolist()), part) for part in example]


def _finite(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_finite, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
