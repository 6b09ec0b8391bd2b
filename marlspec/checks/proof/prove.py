"""`prove`: a FunctionalEnv's shapes, for every env count and every group size."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import sympy

from marlspec._compat.symbols import NEEDS_VALUES, NeedsNumpy
from marlspec.checks.agents.sizing import unused_primes
from marlspec.checks.blame.frames import Location, describe
from marlspec.checks.env.outputs import tour
from marlspec.checks.env.sizes import explained
from marlspec.checks.proof.regions import Undecided, loosened, show, sizes_where
from marlspec.checks.proof.tracing import (
    Recipe,
    Untraceable,
    attributes,
    counts_of,
    keywords,
    outline,
    recipe,
    trace,
)
from marlspec.checks.replay import locating
from marlspec.checks.replay.factory import EnvFactory, Target
from marlspec.checks.replay.recorder import Watch
from marlspec.checks.replay.specs import EnvSpecs
from marlspec.checks.replay.tester import EnvTester
from marlspec.checks.report import Report
from marlspec.checks.runner import Skip
from marlspec.envs.drivers.eager import driver_of
from marlspec.envs.functional import FunctionalEnv
from marlspec.envs.plan import StepPlan
from marlspec.envs.preflight import arguments_with, keeping_random_state, why_no_twin
from marlspec.problems import Problem, SpecError, refusal

MAX_TRACES = 64
MAX_REAL_ELEMENTS = 2**25
LARGE_BATCH = 2053
Counts = dict[str, int]


def prove(target: Target, *, kwargs: Mapping[str, Any] | None = None) -> Report:
    """Show that every output and the state keep their shapes, at all env and agent counts.

    Args:
        target: A `FunctionalEnv`, as an instance, a class or a factory.
        kwargs: The constructor's keywords.

    Returns:
        A report. For code that cannot be traced, `proved` is False, and `skipped` gives the
        line, the reason, and what was proved.

    Raises:
        SpecError: With sizes at which the env really fails, or for a wrong call.

    Examples:
        >>> from marlspec.examples import Swarm
        >>> prove(Swarm).proved
        True
    """
    factory = EnvFactory(target, None, kwargs)
    report = Report(factory.name)
    with keeping_random_state(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            env = factory.first()
        except SpecError:
            raise
        except Exception as error:
            found = Problem(
                "crash", f"building it raised {describe(error)}", None, "see the traceback"
            )
            trace_back, line = factory.user.traceback(error), factory.user.raised(error)
            raise SpecError([replace(found, traceback=trace_back, location=line)]) from error
        if not isinstance(env, FunctionalEnv):
            hint = "use ms.check, which tries any env at several sizes"
            raise refusal(f"{factory.name} is not a FunctionalEnv", hint, code="bad_argument")
        Proof(env, factory.name).into(report)
    return report.raise_errors()


def add_proof(tester: EnvTester) -> None:
    """The proof within `check`, which holds a group to its size unless asked to vary it."""
    if any(problem.severity == "error" for problem in tester.found):
        raise Skip("the errors must be mended first")
    env = tester.factory.build(tester.factory.sizes)
    report, unasked = Report(""), env.layout.groups.keys() - tester.factory.sizes.keys()
    Proof(env, tester.factory.name, deadline=tester.deadline).into(report)
    if report.problems and unasked:
        held = Report("")
        Proof(env, tester.factory.name, unasked, tester.deadline).into(held)
        hint = "if the size is fixed by design, raise ValueError in the constructor for any other"
        softened = [replace(p, severity="warning", hint=hint) for p in report.problems]
        report.problems = held.problems or softened
    for problem in report.problems:
        tester.add(problem)
    tester.report.proved = report.proved
    if report.skipped:
        raise Skip(report.skipped["proof"])


class Proof:
    """Traces the hooks, then the other side of each condition that a trace assumed."""

    def __init__(
        self,
        env: FunctionalEnv,
        name: str,
        pinned: Collection[str] = (),
        deadline: float = math.inf,
    ) -> None:
        self.env, self.usual = env, counts_of(env.layout)
        self.pinned = dict.fromkeys(pinned, "its size was not varied")  # with the reason
        factory = EnvFactory(self._build, keywords(env.layout, self.usual), None)
        factory.name = name
        self.tester = EnvTester(factory, Report(name), seed=0, steps=2)
        self.tester.learn(env, EnvSpecs(env))
        self.user, self.tester.deadline = factory.user, deadline

    def into(self, report: Report) -> None:
        try:
            self._explore()
        except SpecError as error:
            report.problems += error.problems
        except Skip as reason:
            report.skipped["proof"] = f"not proved: {reason}"
            return
        if self.pinned and not report.problems:
            free = [name for name in self.usual if name not in self.pinned]
            at = ", ".join(f"{name}={self.usual[name]}" for name in self.pinned)
            scope = f"proved for all counts of {', '.join(free)} at {at}" if free else "not proved"
            reasons = "; ".join(f"{name}: {why}" for name, why in self.pinned.items())
            report.skipped["proof"] = f"{scope} ({reasons})"
            return
        report.ran.append("proof")
        report.proved = not report.problems

    def _explore(self) -> None:
        if reason := self.env.batch_size and why_no_twin(self.env):
            raise Skip(f"it cannot be built at other sizes, since {reason}")
        if any(leaf.variable for leaf in self.env.layout.leaves.values()):
            raise Skip("a feature of variable length has no one shape")
        self._confirm(self.usual, "", None)
        recipes, samples = self._read_constructor()
        while not self._cover(recipes):
            pass  # a size was pinned, so start again without it
        # Fake tensors hold no values, so an index past a table's end shows only on real ones.
        for counts in samples:
            self._confirm(counts | {name: self.usual[name] for name in self.pinned}, "", None)

    def _cover(self, recipes: Mapping[str, Recipe]) -> bool:
        pending: list[tuple[Counts, list[Any], str, Location | None]] = [
            (counts, [], condition, None) for counts, condition in self._starts()
        ]
        fixed_by: dict[tuple[str, Location | None], set[int]] = {}
        for done, (counts, region, condition, line) in enumerate(pending):
            if done == MAX_TRACES:
                raise Skip(f"the hooks take more than {MAX_TRACES} paths as the sizes vary")
            self.tester.keep_time()
            result = trace(self.env, counts, recipes, self.user)
            if result.error or 1 in counts.values():
                self._confirm(counts, condition, line)
            if result.error:
                raise Skip(self._untraceable(result.error))
            given = {sympy.Symbol(n, integer=True, positive=True): counts[n] for n in self.pinned}
            guards = [(g.xreplace(given), at) for g, at in result.guards]
            guards = [(g, at) for g, at in guards if g.free_symbols]
            region = list(region)
            for guard, at in guards:
                if guard in region:
                    continue
                if isinstance(guard, sympy.Eq) and len(guard.free_symbols) == 1:
                    name = guard.free_symbols.pop().name
                    fixed_by.setdefault((name, at), set()).add(counts[name])
                    if len(fixed_by[name, at]) > 2:
                        self.pinned[name] = f"it is used as a Python number{_at(at)}, as in a loop"
                        return False
                try:
                    other = sizes_where([*region, sympy.Not(guard)], counts)
                except Undecided as open_case:
                    raise Skip(f"could not settle whether always {open_case}{_at(at)}") from None
                if other:
                    needed = f"works only when {show(loosened(guard, region, counts))}"
                    pending.insert(done + 1, (other, [*region, sympy.Not(guard)], needed, at))
                region.append(guard)
        return True

    def _starts(self) -> Iterator[tuple[Counts, str]]:
        """Symbols stand for 2 or more, so each set of sizes that may be 1 is a case of its own."""
        free = [name for name in self.usual if name not in self.pinned]
        spare = unused_primes(set(self.usual.values()))
        many = {
            n: next(spare) if size == 1 and n in free else size for n, size in self.usual.items()
        }
        lone = " and ".join(f"{name} == 1" for name in free if self.usual[name] == 1)
        yield many, lone and f"works only when {lone}"
        for count in range(1, min(len(free), 7) + 1):
            for ones in itertools.combinations(free, count):
                condition = " or ".join(f"{name} > 1" for name in ones)
                yield many | dict.fromkeys(ones, 1), f"works only when {condition}"

    def _read_constructor(self) -> tuple[dict[str, Recipe], list[Counts]]:
        """The constructor is not traced: what it derives from the sizes is read off samples."""
        primes = unused_primes(set(self.usual.values()), 4)
        own, samples, seen = attributes(self.env), [self.usual], [attributes(self.env)]
        for name in [name for name in self.usual if name not in self.pinned]:
            large = LARGE_BATCH if name not in self.env.layout.groups else 4 * self.usual[name] + 23
            for size in (next(primes), large):
                counts = self.usual | {name: size}
                if size == large and not self._affordable(counts):
                    continue
                try:
                    other = attributes(self._build(**keywords(self.env.layout, counts)))
                except Exception as error:
                    self.pinned[name] = f"the constructor raises {describe(error)}"
                    break
                changed = [k for k in own if outline(own[k]) != outline(other.get(k))]
                values = {k: [held.get(k) for held in (*seen, other)] for k in changed}
                if lost := [k for k in changed if not recipe(values[k], [*samples, counts])]:
                    self.pinned[name] = f"the constructor derives self.{lost[0]} from it"
                    break
                samples.append(counts)
                seen.append(other)
        varying = [k for k in own if any(outline(held.get(k)) != outline(own[k]) for held in seen)]
        recipes = {k: recipe([held.get(k) for held in seen], samples) for k in varying}
        return {name: made for name, made in recipes.items() if made}, samples[1:]

    def _build(self, **sizes: Any) -> FunctionalEnv:
        layout = self.env.layout
        usual = keywords(layout, self.usual)
        args, kwargs = arguments_with(self.env, **{k: n for k, n in sizes.items() if n != usual[k]})
        env = type(self.env)(*args, **kwargs)
        driver = driver_of(env)  # values are the checker's job
        driver.plan = StepPlan(env.layout, env.device, "shapes", driver.plan.track)
        return env

    def _affordable(self, counts: Counts) -> bool:
        growth = math.prod(max(n / self.usual[name], 1) for name, n in counts.items())
        return (
            growth * sum(x.shape.numel() for x in self.env.layout.leaves.values())
            <= MAX_REAL_ELEMENTS
            or counts == self.usual
        )

    def _confirm(self, counts: Counts, condition: str, line: Location | None) -> None:
        """Play on real tensors, and raise what fails there."""
        sizes, script = keywords(self.env.layout, counts), tour({}, [])
        where = ", ".join(f"{name}={size}" for name, size in sizes.items())
        if not self._affordable(counts):
            raise Skip(f"it seems that it {condition}{_at(line)}, but {where} is too large to try")
        play = self.tester.play(script, sizes, Watch())
        error = play.faults[0].error if play.faults and not play.calls else None
        if not play.faults or (error and (isinstance(error, SpecError) or self.user.meant(error))):
            return  # sound, or sizes that the constructor refuses
        if counts == self.usual:
            locating.add_faults(self.tester, play, script)
            raise SpecError(self.tester.found)
        found = explained(self.tester, play, script, play.faults[0])
        message = f"it {condition or 'depends on the sizes'}: with {where}, {found.message}"
        found = replace(found, code="size_dependent", message=message, severity="error", context="")
        location = line or found.location
        raise SpecError([replace(found, location=location, reproduce=where, check="proof")])

    def _untraceable(self, error: Exception) -> str:
        if isinstance(error, Untraceable):
            return str(error)
        cause = describe(error)
        if isinstance(error, NEEDS_VALUES):
            cause = "it branches on a tensor's values, or takes a size from them"
        elif isinstance(error, NeedsNumpy):
            cause = "it goes through NumPy"
        return f"{cause}{_at(self.user.raised(error))}"


def _at(line: Location | None) -> str:
    return " at {}:{}".format(*line) if line else ""
