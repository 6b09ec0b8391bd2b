"""`compare`: whether a port plays the same game as its original, or as its own recording."""

from __future__ import annotations

import math
import os
import time
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import torch

from marlspec.checks.codes import known_codes
from marlspec.checks.diagnose import diagnose, refuse_bad_limits
from marlspec.checks.findings import Finding, NotRun, enter
from marlspec.checks.intent.cases import Cases, joined
from marlspec.checks.intent.converting import Converter
from marlspec.checks.intent.forbidding import can_be_tried, real_move
from marlspec.checks.intent.holding import Holding
from marlspec.checks.intent.judging import Tolerance
from marlspec.checks.intent.originals import Foreign, Original, SelfPlay, Wants
from marlspec.checks.intent.pairing import Pairing
from marlspec.checks.intent.plays import Replay
from marlspec.checks.intent.port import Port, port_of
from marlspec.checks.intent.recording import Recording, first_unlike, forms_of, read
from marlspec.checks.intent.walk import LEAST_STEPS, Walk
from marlspec.checks.plays.draws import seed_globals
from marlspec.checks.plays.factory import EnvFactory, Target
from marlspec.checks.plays.play import Sizes
from marlspec.checks.plays.tester import EnvTester
from marlspec.checks.record import recorded, sound_tester
from marlspec.checks.report import Report
from marlspec.checks.runner import OUT_OF_TIME, Clock, Skip, WorkClock
from marlspec.envs.preflight import keeping_random_state
from marlspec.problems import Problem, dotted, refusal

SECONDS = 8
ROWS = 32  # copies of an original; fewer where episodes are long, so that some reach their end
EPISODE_STEPS = 50  # a guess, for a port with no horizon
STARTS = 2048
START_SHARE, MASK_SHARE = 1 / 5, 1 / 7  # of the time
_MEND = "mend the port, or state_of if it reads the original wrongly"


def compare(
    port: Target,
    original: Target | str | os.PathLike[str],
    *,
    state_of: Callable[[Any], Any] | None = None,
    outputs_of: Callable[[Any], Any] | None = None,
    actions_of: Callable[[Any], Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    policy: Any = None,
    seed: int = 0,
    seconds: float | None = None,
    ignore: Collection[str] | str = (),
    rtol: float = 1e-4,
    atol: float = 1e-5,
) -> Report:
    """Find where a port is another game than its original, or than its own recording.

    The original is played, with a search for rare events. At each step the port is given the
    original's state and the same legal actions, and must give the same outputs, or draw them from
    the same distribution. Agents are paired in order. An agent's observations are paired by their
    names, or else flattened and joined in their declared order.

    Args:
        port: A `FunctionalEnv` or a `VmapEnv`, as an instance, a class or a factory. Any other env
            can be held to a recording, or to an original that draws the same numbers from a seed.
        original: A PettingZoo, Gymnasium or TorchRL env in the same forms, or a file from `record`.
        state_of: From the original, the port's state for one env; for a batched original, for
            each of its envs. An original on marlspec with the same state needs none.
        outputs_of: From one env's outputs in the original, as dicts by group, those of the port's
            outputs that are encoded otherwise.
        actions_of: From one env's actions, as `transition` takes them, the original's by group.
        kwargs: The keywords of the port's constructor.
        policy: A policy for the port, which plays half of the envs, to reach its events.
        seed: The same seed gives the same report, unless time cuts it short.
        seconds: A time budget; by default, 8 seconds of CPU time. With a recording, it is the
            time for trying its facts again.
        ignore: Codes of problems to leave out.
        rtol: The share of a floating-point output by which it may differ.
        atol: The amount by which it may differ besides.

    Returns:
        A report with the first difference, and with `compared`, which says what was compared how
        often. `raise_errors()` turns it into a test.

    Raises:
        SpecError: For a wrong call, for two sides that cannot be paired, or for a file that is
            damaged or of another layout.

    Examples:
        >>> from marlspec.examples import Swarm, VmapSwarm
        >>> compare(VmapSwarm, Swarm).problems
        []
    """
    refuse_bad_limits(seed, None, seconds)
    functions = {"state_of": state_of, "outputs_of": outputs_of, "actions_of": actions_of}
    _refuse_bad_options(functions, rtol, atol)
    ignored, factory = known_codes(ignore), EnvFactory(port, None, kwargs)
    run = _Comparison(factory, Report(factory.name), seed, seconds, Tolerance(rtol, atol))
    is_file = isinstance(original, str | os.PathLike)
    given = [name for name, x in (functions | {"policy": policy}).items() if x is not None]
    if is_file and given:
        message = f"{given[0]}= has no use with a recording, whose plays are fixed"
        raise refusal(message, "leave it out; record takes a policy", code="bad_argument")
    with keeping_random_state(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # every copy of the original would repeat them
        if isinstance(original, str | os.PathLike):
            run.enter("steps", run.against_recording(read(Path(original)), Path(original), port))
        else:
            run.enter(
                "steps", run.against_original(EnvFactory(original, None, None), policy, **functions)
            )
    run.report.problems = [
        problem for problem in run.report.problems if problem.code not in ignored
    ]
    return run.report


def _refuse_bad_options(functions: Mapping[str, Any], rtol: Any, atol: Any) -> None:
    for name, function in functions.items():
        if function is not None and not callable(function):
            message = f"{name} is a {type(function).__name__}"
            raise refusal(message, "pass a function", code="bad_argument")
    if not all(isinstance(x, Real) and 0 <= float(x) < math.inf for x in (rtol, atol)):
        message = f"cannot use rtol={rtol!r}, atol={atol!r}"
        raise refusal(message, "pass numbers that are not negative", code="bad_argument")


@dataclass
class _Comparison:
    factory: EnvFactory
    report: Report
    seed: int
    seconds: float | None
    tolerance: Tolerance

    def enter(self, check: str, findings: Iterator[Finding]) -> None:
        """Run one part, and put what it finds in the report."""
        report, start = self.report, time.perf_counter()
        try:
            for finding in findings:
                self._take(check, finding)
            report.ran.append(check)
        except Skip as reason:
            report.skipped[check] = str(reason)
            for finding in reason.findings:
                self._take(check, finding)
        report.seconds[check] = time.perf_counter() - start

    def _take(self, check: str, finding: Finding) -> None:
        is_rule = isinstance(finding, Problem) and finding.code == "broken_rule"
        enter(self.report, "rules" if is_rule else check, finding)

    def _conclude(self, holding: Holding) -> Iterator[Finding]:
        yield from holding.leftovers()
        self.report.compared = list(holding.coverage.lines())
        self.report.ran += ["rules"] * holding.rules.has_any

    # With an original

    def against_original(
        self, other: EnvFactory, policy: Any, **functions: Any
    ) -> Iterator[Finding]:
        clock = WorkClock(SECONDS) if self.seconds is None else Clock(self.seconds)
        with closing(sound_tester(self.factory, self.seed)) as tester:
            if (port := port_of(self.factory)) is None:
                yield from self._by_seed(tester, other, {"policy": policy, **functions})
                return
        seed_globals(self.seed)
        with closing(self._original(port, other, functions.pop("state_of"), clock)) as original:
            pairing = Pairing(port, original.side, **functions)
            ranges = list(pairing.ranges())
            yield from ranges
            if any(problem.severity == "error" for problem in ranges):
                raise Skip("the two sides take other actions")
            walk = Walk(original, pairing, self.seed, clock, policy)
            is_exact = isinstance(original, SelfPlay)
            holding = Holding(port, self.tolerance, clock, "the original", _MEND, is_exact)
            clock.start_turn(START_SHARE)
            self.enter("starts", self._starts(walk, holding))
            if "starts" in self.report.skipped:
                raise Skip(self.report.skipped["starts"])
            is_masked = any(leaf.mask for leaf in port.actions) and not pairing.has_their_masks
            clock.start_turn(1 - MASK_SHARE * is_masked)
            while not holding.has_differed:
                yield from holding.through(walk.round())
                if walk.is_done(holding.coverage.is_unpaid):
                    break
            if not holding.has_differed:
                yield from pairing.gaps(holding.coverage.keys)
                if holding.coverage.steps < min(walk.least, LEAST_STEPS) // 8:
                    yield NotRun(f"past the first {holding.coverage.steps:,}", OUT_OF_TIME)
                if is_masked:
                    clock.start_turn(1)
                    self.enter("masks", self._masks(walk, holding))
            yield from self._conclude(holding)

    def _original(self, port: Port, other: EnvFactory, state_of: Any, clock: Clock) -> Original:
        steps = port.layout.horizon or EPISODE_STEPS
        rows = max(min(ROWS, LEAST_STEPS // steps), 2)
        if state_of is not None:
            reader = Converter(state_of, "state_of", list(port.state.values()))
            shares = any(x.kind == "observation" and not x.group for x in port.outputs.values())
            return Foreign(other, reader, self.seed, Wants(steps, clock.left / 2, rows, shares))
        with closing(sound_tester(other, self.seed)):
            game = port_of(other)
        unlike = game and first_unlike(forms_of(game.state.values()), forms_of(port.state.values()))
        if game is None or unlike:
            why = f"its {unlike}" if unlike else "it keeps its own"
            hint = "pass state_of=, a function from the original to the port's state"
            raise refusal(
                f"the original's state is not the port's: {why}", hint, code="bad_argument"
            )
        return SelfPlay(game, min(4 * rows, game.width, port.width))

    def _starts(self, walk: Walk, holding: Holding) -> Iterator[Finding]:
        samples, most = [walk.starts()], min(STARTS, walk.most)
        while len(samples) * walk.rows < most and walk.clock.left > 0:
            samples.append(walk.starts())
        state, theirs = joined([x.state for x in samples]), joined([x.theirs for x in samples])
        starts = Cases.of_starts(state, theirs, len(samples) * walk.rows)
        yield from holding.through(starts)
        # Copies that ignore their seeds all draw alike, and count as one.
        if (
            all((value == value[0]).all() for value in samples[0].state.values())
            and len(samples) > 1
        ):
            is_fixed = all((value == value[0]).all() for value in state.values())
            starts = starts if is_fixed else starts[torch.arange(0, len(starts), walk.rows)]
        if not holding.has_differed:
            yield from holding.start_problems(starts)

    def _masks(self, walk: Walk, holding: Holding) -> Iterator[Finding]:
        """The original has none, so see whether the port's forbid any real move."""
        if holding.judge.draws:
            raise Skip("the original has no mask, and chance hides what a forbidden option does")
        for action in (leaf for leaf in walk.port.actions if leaf.mask):
            if not can_be_tried(action):
                yield NotRun(f"of {dotted(action.key)}", "it has too many options to try each")
                continue
            try:
                found = real_move(walk, action, self.tolerance)
            except Skip:
                raise Skip(
                    "the original has no mask, and one side fails at a forbidden option"
                ) from None
            if found:
                yield holding.differences.of_mask(found)

    def _by_seed(
        self, tester: EnvTester, other: EnvFactory, given: Mapping[str, Any]
    ) -> Iterator[Finding]:
        """An env that keeps its own state can only be led to the original's by the same seed."""
        hint = "write the port as a FunctionalEnv or a VmapEnv, with no transform around it"
        for name in (name for name, value in given.items() if value is not None):
            message = f"{name}= needs a port whose state can be set, and {self.factory.name} keeps its own"
            raise refusal(message, hint, code="bad_argument")
        recording, _ = recorded(other, self.seed, (self.seconds or SECONDS) / 2, plays_only=True)
        if unlike := _unlike_layout(tester, recording, whole=True):
            message = (
                f"a port that keeps its own state must have the original's specs, whose {unlike}"
            )
            raise refusal(message, hint, code="bad_argument")
        mend = f"both must draw the same numbers from a seed; if they do not, {hint}"
        yield from self._replay(tester, recording, "the original", mend)

    # With a recording

    def against_recording(
        self, recording: Recording, path: Path, target: Target
    ) -> Iterator[Finding]:
        again, hint = _record_again(path), _if_meant(path)
        with closing(sound_tester(self.factory, self.seed)) as tester:
            port = port_of(self.factory) if recording.steps else None
            has_state = port is not None and not first_unlike(
                recording.state, forms_of(port.state.values())
            )
            if unlike := _unlike_layout(tester, recording, whole=not has_state):
                message = f"the file {path} is of another layout: its {unlike}"
                raise refusal(
                    message,
                    f"pass the kwargs= that it was recorded with, or {again}",
                    code="bad_file",
                )
            if port is None or not has_state:
                if recording.steps is not None:
                    reason = f"the state has another form, so only a few seeded plays were compared; {again}"
                    yield NotRun("from their states", reason)
                yield from self._replay(tester, recording, "the recording", hint)
            else:
                yield from self._from_states(port, recording, hint)
        if recording.facts and not self.report.errors:
            self.enter("facts", self._facts(target, recording.facts, path))

    def _from_states(self, port: Port, recording: Recording, hint: str) -> Iterator[Finding]:
        assert recording.steps is not None and recording.starts is not None
        seed_globals(self.seed)
        holding = Holding(port, self.tolerance, Clock(), "the recording", hint, is_exact=True)
        yield from holding.through(recording.steps)
        if not holding.has_differed:
            self.enter("starts", holding.start_problems(recording.starts))
        yield from self._conclude(holding)

    def _replay(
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

    def _facts(self, target: Target, names: list[str], path: Path) -> Iterator[Finding]:
        if self.seconds is None:
            raise Skip(f"give seconds= to try again those that held: {', '.join(names)}")
        only, kwargs = ("facts", "alike"), self.factory.kwargs
        facts = diagnose(
            target, kwargs=kwargs, seed=self.seed, only=only, seconds=self.seconds
        ).facts
        self.report.facts = {name: facts[name] for name in names if name in facts}
        yield from lost_facts(facts, names, path)


def _record_again(path: Path) -> str:
    return f"record it again, with ms.record or: marlspec record TARGET {path}"


def _if_meant(path: Path) -> str:
    return f"if the change is meant, {_record_again(path)}"


def lost_facts(facts: Mapping[str, Any], names: list[str], path: Path) -> Iterator[Finding]:
    """Of the facts that held when the env was recorded."""
    for name in names:
        if (fact := facts.get(name)) is None or fact.holds is None:
            yield NotRun(f"for {name}", fact.message if fact else "it no longer applies")
        elif not fact.holds:
            message = f"the fact {name!r} held in the recording, and does not now: {fact.message}"
            yield Problem(
                "broken_promise", message, fact.key, _if_meant(path), location=fact.location
            )


def _unlike_layout(tester: EnvTester, recording: Recording, whole: bool) -> str:
    """With `whole`, the batch must be the same too, unless the env can be built at that size."""
    specs = tester.specs
    outputs = forms_of(leaf for leaf in specs.leaves.values() if leaf.kind != "info")
    unlike = first_unlike(recording.outputs, outputs) or first_unlike(
        recording.actions, forms_of(specs.actions)
    )
    can_resize = "envs" in recording.sizes and "envs" in tester.factory.sizes
    if not unlike and whole and not can_resize and recording.batch != tuple(specs.batch_size):
        return f"batch size is {list(recording.batch)}, and the env's is {list(specs.batch_size)}"
    return unlike
