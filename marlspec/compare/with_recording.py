"""Comparing an env with its own recording."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from marlspec.api.diagnose import diagnose
from marlspec.compare.comparison import (
    Comparison,
    limits_of,
    sound_tester,
    unlike_layout,
    unlike_limits,
)
from marlspec.compare.from_states import Holding
from marlspec.compare.recording import Recording, first_unlike, forms_of, read
from marlspec.harness.findings import Finding, NotRun
from marlspec.harness.plays.draws import seed_globals
from marlspec.harness.plays.factory import Target
from marlspec.harness.scheduler import Clock, Skip
from marlspec.harness.states.hooks import Port, port_of
from marlspec.problems import Problem, refusal
from marlspec.report.facts import Fact


class WithRecording(Comparison):
    def run(self, path: Path, target: Target) -> Iterator[Finding]:
        recording = read(path)
        with closing(sound_tester(self.factory, self.seed)) as tester:
            port = port_of(self.factory) if recording.state else None
            if port is not None and first_unlike(recording.state, forms_of(port.state.values())):
                port = None
            if unlike := unlike_layout(tester, recording, batch_counts=port is None):
                message = f"the file {path} is of another layout: its {unlike}"
                hint = f"pass the kwargs= that it was recorded with, or {_record_again(path)}"
                raise refusal(message, hint, code="bad_file")
            hint = _if_meant(path)
            yield from unlike_limits(limits_of(tester), recording.limits, "the recording", hint)
            if self.report.errors:
                raise Skip("the env's limits are not those that were recorded")
            if port is not None:
                yield from self._from_states(port, recording, hint)
            else:
                if recording.state:
                    reason = "the state has another form, so only a few seeded plays were compared"
                    yield NotRun("from their states", f"{reason}; {_record_again(path)}")
                yield from self.replay(tester, recording, "the recording", hint)
        if recording.facts and not self.report.errors:
            self.enter("facts", self._facts(target, recording.facts, path))

    def _from_states(self, port: Port, recording: Recording, hint: str) -> Iterator[Finding]:
        assert recording.steps is not None and recording.starts is not None
        seed_globals(self.seed)
        holding = Holding(port, self.tolerance, Clock(), "the recording", hint, is_exact=True)
        yield from holding.through(recording.steps)
        if not holding.has_differed:
            self.enter("starts", holding.start_problems(recording.starts))
        yield from self.conclude(holding)

    def _facts(self, target: Target, names: list[str], path: Path) -> Iterator[Finding]:
        if self.seconds is None:
            raise Skip(f"give seconds= to try again those that held: {', '.join(names)}")
        facts = facts_of(target, self.factory.kwargs, self.seed, self.seconds)
        self.report.facts = {name: facts[name] for name in names if name in facts}
        yield from lost_facts(facts, names, path)


def facts_of(
    target: Target, kwargs: Mapping[str, Any], seed: int, seconds: float
) -> dict[str, Fact]:
    return diagnose(
        target, kwargs=kwargs, seed=seed, only=("facts", "alike"), seconds=seconds
    ).facts


def _record_again(path: Path) -> str:
    return f"record it again, with ms.record or: marlspec record TARGET {path}"


def _if_meant(path: Path) -> str:
    return f"if the change is meant, {_record_again(path)}"


def lost_facts(facts: Mapping[str, Fact], names: list[str], path: Path) -> Iterator[Finding]:
    """Of the facts that held when the env was recorded."""
    for name in names:
        if (fact := facts.get(name)) is None or fact.holds is None:
            yield NotRun(f"for {name}", fact.message if fact else "it no longer applies")
        elif not fact.holds:
            message = f"the fact {name!r} held in the recording, and does not now: {fact.message}"
            yield Problem(
                "broken_promise", message, fact.key, _if_meant(path), location=fact.location
            )
