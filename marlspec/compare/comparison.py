"""One run of `compare`: its report, and what an original and a recording have in common."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from marlspec.checks.episodes.rules import check_rules
from marlspec.checks.specs import specs
from marlspec.compare.from_seeds import Replay
from marlspec.compare.from_states import Holding
from marlspec.compare.judging import Tolerance
from marlspec.compare.pairing import ends_of
from marlspec.compare.recording import Form, Limits, Recording, first_unlike, forms_of
from marlspec.harness.findings import Finding, NotRun, enter
from marlspec.harness.plays.factory import EnvFactory
from marlspec.harness.plays.play import Sizes
from marlspec.harness.scheduler import Skip, run_checks
from marlspec.harness.tester import EnvTester, Options
from marlspec.layout.endings import TRUNCATED
from marlspec.problems import Problem
from marlspec.report.report import Report


def sound_tester(factory: EnvFactory, seed: int) -> EnvTester:
    """A tester that has read the env's specs. Values out of range do not stop its plays."""
    tester = EnvTester(factory, Options(seed), ["out_of_range"])
    report = run_checks(tester, [specs.CHECK])
    if tester.traits is None:
        raise Skip("the env could not be built", report.problems)
    if factory.why_copies_differ:
        raise Skip(factory.why_copies_differ)
    return tester


def output_forms(tester: EnvTester) -> list[Form]:
    return forms_of(leaf for leaf in tester.specs.leaves.values() if leaf.kind != "info")


def limits_of(tester: EnvTester) -> Limits:
    layout, ranges = tester.specs.layout, []
    for leaf in tester.specs.actions:
        ends = ends_of(leaf.under(()))  # [2, ...]
        ranges.append((leaf.key, ends.flatten().tolist()))
    return Limits(horizon=layout.horizon if layout else None, actions=ranges)


def unlike_limits(ours: Limits, theirs: Limits | None, other: str, hint: str) -> Iterator[Problem]:
    """Differences that play may never reach. An early recording holds no limits."""
    if theirs is None:
        return
    yield from unlike_horizon(ours.horizon, theirs.horizon, other, hint)
    known = dict(theirs.actions)
    for key, ends in ours.actions:
        if len(known.get(key, ())) == len(ends) and known[key] != ends:
            half, at = len(ends) // 2, next(i for i, x in enumerate(ends) if x != known[key][i])
            spans = (f"{x[at % half]:.6g} to {x[half + at % half]:.6g}" for x in (ends, known[key]))
            message = "it runs from {}, and from {} in {}".format(*spans, other)
            yield Problem("differs", message, key, hint)


def unlike_horizon(
    ours: int | None, theirs: int | None, other: str, hint: str
) -> Iterator[Problem]:
    """A side with no horizon may keep the same time limit by itself, which play will show."""
    if ours and theirs and ours != theirs:
        yield Problem("differs", f"the horizon is {ours}, and {theirs} in {other}", TRUNCATED, hint)


def unlike_layout(tester: EnvTester, recording: Recording, batch_counts: bool) -> str:
    """The first way in which the env's specs are not the recording's; empty if there is none."""
    unlike = first_unlike(recording.outputs, output_forms(tester))
    unlike = unlike or first_unlike(recording.actions, forms_of(tester.specs.actions))
    batch = tuple(tester.specs.batch_size)
    can_resize = "envs" in recording.sizes and "envs" in tester.factory.sizes
    if not unlike and batch_counts and not can_resize and recording.batch != batch:
        return f"batch size is {list(recording.batch)}, and the env's is {list(batch)}"
    return unlike


@dataclass
class Comparison:
    factory: EnvFactory
    report: Report
    seed: int
    seconds: float | None
    tolerance: Tolerance
    gaps: list[str] = field(default_factory=list)  # why steps that a pass needs were not compared

    def enter(self, check: str, findings: Iterator[Finding]) -> None:
        """Run one part, and put what it finds in the report."""
        report, start = self.report, time.perf_counter()
        try:
            for finding in findings:
                self._take(check, finding)
            report.ran.append(check)
        except Skip as reason:
            report.skipped[check] = str(reason)
            if check == "steps":
                self.gaps.append(str(reason))
            for finding in reason.findings:
                self._take(check, finding)
        report.seconds[check] = time.perf_counter() - start

    def _take(self, check: str, finding: Finding) -> None:
        if check == "steps" and isinstance(finding, NotRun) and finding.is_needed:
            self.gaps.append(finding.reason)
        is_rule = isinstance(finding, Problem) and finding.code == "broken_rule"
        enter(self.report, "rules" if is_rule else check, finding)

    def conclude(self, holding: Holding) -> Iterator[Finding]:
        yield from holding.leftovers()
        self.report.compared = list(holding.coverage.lines())
        self.report.ran += ["rules"] * holding.rules.has_any

    def replay(
        self, tester: EnvTester, recording: Recording, other: str, hint: str
    ) -> Iterator[Finding]:
        if not recording.moments:
            raise Skip("the env did not repeat under one seed when it was recorded")
        known = {name: size for name, size in recording.sizes.items() if name in self.factory.sizes}
        replay = Replay(tester, Sizes(known), recording.seed, self.tolerance, other, hint)
        yield from replay.problems(recording.moments)
        if not self.report.errors:
            yield from replay.coverage.problems()
        self.report.compared = list(replay.coverage.lines())
        if tester.env.has_rules:
            self.enter("rules", check_rules(tester))
