"""Comparing an env with its own recording."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from marlspec.compare.comparison import Comparison, limits_of, start, unlike_layout, unlike_limits
from marlspec.compare.from_seeds import FromSeeds
from marlspec.compare.from_states import FromStates
from marlspec.compare.recording import first_unlike, forms_of, read
from marlspec.harness.draws import seed_globals
from marlspec.harness.experiments import Check, Plan
from marlspec.harness.findings import Facts, Finding, NotRun, Skip
from marlspec.harness.states.hooks import simulator_of
from marlspec.problems import Problem, refusal
from marlspec.report.facts import Fact

FactsOf = Callable[[], Mapping[str, Fact]]


class WithRecording:
    """The checks of an env against a file. `facts_of` tries the env's facts, if that is wanted."""

    def __init__(self, path: Path, facts_of: FactsOf | None) -> None:
        self.path, self.facts_of, self.recording = path, facts_of, read(path)

    def checks(self) -> list[Check]:
        def has_facts(run: Comparison) -> bool:
            return bool(self.recording.facts)

        return [
            Check("steps", self._steps, needs=(), is_needed=True, always=True),
            Check("starts", self._starts, needs=(), applies=lambda run: run.agrees),
            Check("facts", self._facts, needs=(), applies=has_facts, waits_for_fixes=True),
        ]

    def _steps(self, run: Comparison) -> Plan:
        start(tester := run.tester)
        path, recording, hint = self.path, self.recording, _if_meant(self.path)
        sim = simulator_of(run.factory) if recording.state else None
        if sim is not None and first_unlike(recording.state, forms_of(sim.state.values())):
            sim = None
        if unlike := unlike_layout(tester, recording, batch_counts=sim is None):
            message = f"the file {path} is of another layout: its {unlike}"
            hint = f"pass the kwargs= that it was recorded with, or {_record_again(path)}"
            raise refusal(message, hint, code="bad_file")
        yield from unlike_limits(limits_of(tester), recording.limits, "the recording", hint)
        if run.report.errors:
            raise Skip("the env's limits are not those that were recorded")
        if sim is not None and recording.steps is not None:
            seed_globals(run.seed)
            run.from_states = FromStates(sim, run.tolerance, "the recording", hint, is_exact=True)
            run.from_states.coverage.starts = len(recording.starts or ())
            yield from run.from_states.through(recording.steps)
            yield from run.from_states.leftovers()
            return
        if recording.state:
            reason = "the state has another form, so only a few seeded plays were compared"
            yield NotRun("from their states", f"{reason}; {_record_again(path)}")
        replay = FromSeeds(
            tester, recording.sizes, recording.seed, run.tolerance, "the recording", hint
        )
        yield from replay.findings(recording.frames)

    def _starts(self, run: Comparison) -> Plan:
        assert run.from_states is not None and self.recording.starts is not None
        return run.from_states.start_problems(self.recording.starts)

    def _facts(self, run: Comparison) -> Plan:
        names = self.recording.facts
        if self.facts_of is None:
            raise Skip(f"give seconds= to try again those that held: {', '.join(names)}")
        facts = self.facts_of()
        yield Facts({name: facts[name] for name in names if name in facts})
        yield from lost_facts(facts, names, self.path)


def _record_again(path: Path) -> str:
    return f"record it again, with ms.record or: marlspec record TARGET {path}"


def _if_meant(path: Path) -> str:
    return f"if the change is meant, {_record_again(path)}"


def lost_facts(facts: Mapping[str, Fact], names: list[str], path: Path) -> Iterator[Finding]:
    """Findings for the facts that held when the env was recorded, and are not found now."""
    for name in names:
        if (fact := facts.get(name)) is None or fact.holds is None:
            yield NotRun(f"for {name}", fact.message if fact else "it no longer applies")
        elif not fact.holds:
            message = f"the fact {name!r} held in the recording, and does not now: {fact.message}"
            yield Problem(
                "broken_promise", message, fact.key, _if_meant(path), location=fact.location
            )
