"""`prove`: a FunctionalEnv's shapes, for every env count and every group size."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import sympy

from marlspec._compat.symbols import NeedsNumpy, needs_values
from marlspec._compat.versions import UnsupportedTorch
from marlspec._frames import Location
from marlspec.envs.drivers.eager import driver_of
from marlspec.envs.functional import FunctionalEnv
from marlspec.envs.plan import StepPlan
from marlspec.envs.preflight import arguments_with, why_count_is_fixed
from marlspec.harness.experiments import Check, one_experiment
from marlspec.harness.findings import Finding, Sets, Skip
from marlspec.harness.plays.factory import EnvFactory, Target
from marlspec.harness.plays.play import STAGGERED, Sizes
from marlspec.harness.plays.result import Capture
from marlspec.harness.resizing import explained, is_refused, unused_primes
from marlspec.harness.scheduler import Budget, run_checks
from marlspec.harness.tape.lines import raising_line
from marlspec.harness.tester import EnvTester, Options, Traits
from marlspec.layout.leaves import GAME_STATE
from marlspec.layout.specs import build_specs
from marlspec.problems import Problem, SpecError, bad_argument, describe
from marlspec.proof.regions import (
    Undecided,
    loosened,
    sets_of_ones,
    show,
    sizes_where,
)
from marlspec.proof.tracing import (
    Recipe,
    Untraceable,
    attributes,
    counts_of,
    keywords,
    layout_at,
    outline,
    recipe,
    trace,
)
from marlspec.report.report import Report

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
    tester = EnvTester(EnvFactory(target, None, kwargs), Options())
    check = Check("proof", _prove_all, needs=(), always=True)
    return run_checks(tester, [check]).raise_errors()


def _prove_all(tester: EnvTester) -> Iterator[Finding]:
    tester.start()
    if not tester.env.is_functional:
        hint = "use ms.check, which tries any env at several sizes"
        raise bad_argument(f"{tester.factory.name} is not a FunctionalEnv", hint)
    yield from Proof(tester.factory.first(), (), tester.budget).findings()


def check_proof(tester: EnvTester) -> Iterator[Finding]:
    """The proof as a check. A failure at a group size that `sizes=` leaves out only warns."""
    env = tester.factory.build(tester.factory.sizes)
    unasked = env.layout.groups.keys() - tester.factory.sizes.keys()
    findings = Proof(env, (), tester.budget).findings()
    if unasked and (problems := [x for x in findings if isinstance(x, Problem)]):
        hint = "if the size is fixed by design, raise ValueError in the constructor for any other"
        findings = [replace(problem, severity="warning", hint=hint) for problem in problems]
        with suppress(Skip):  # its message says what is proved
            findings = Proof(env, unasked, tester.budget).findings()
    yield from findings


def _is_functional(tester: EnvTester) -> bool:
    return tester.traits is not None and tester.env.is_functional


CHECK = Check(
    "proof",
    one_experiment(check_proof, 200),
    needs=("outputs",),
    applies=_is_functional,
    waits_for_fixes=True,
)


class Proof:
    """Traces the hooks, and then again with each condition that a trace assumed made false."""

    def __init__(self, env: FunctionalEnv, pinned: Collection[str], budget: Budget) -> None:
        self.env, self.usual = env, counts_of(env.layout)
        self.pinned = dict.fromkeys(pinned, "its size was not varied")  # with the reason
        factory = EnvFactory(self._build, keywords(env.layout, self.usual), None)
        self.tester = EnvTester(factory, Options(), budget=budget)
        self.tester.traits = Traits.of(env, promises=[])

    def findings(self) -> list[Finding]:
        """The problems, or the finding that it is proved. A partial proof raises `Skip`."""
        try:
            self._explore()
        except SpecError as error:
            return [*error.problems]
        except Skip as reason:
            raise Skip(f"not proved: {reason}") from None
        if not self.pinned:
            return [Sets("proved", True)]
        free = [name for name in self.usual if name not in self.pinned]
        at = ", ".join(f"{name}={self.usual[name]}" for name in self.pinned)
        scope = f"proved for all counts of {', '.join(free)} at {at}" if free else "not proved"
        reasons = "; ".join(f"{name}: {why}" for name, why in self.pinned.items())
        raise Skip(f"{scope} ({reasons})")

    def _explore(self) -> None:
        if reason := self.env.batch_size and why_count_is_fixed(self.env):
            raise Skip(f"it cannot be built at other sizes, since {reason}")
        if not driver_of(self.env).plan.is_regular:
            raise Skip("unlike agents and entries that are not tensors have no one shape")
        if any(leaf.variable for leaf in self.env.layout.tensors.values()):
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
            self.tester.budget.spend()
            if done and set(counts.values()) == {1}:  # no size is a symbol, so a run is its proof
                self._confirm(counts, condition, line)
                continue
            result = trace(self.env, counts, recipes)
            if isinstance(result.error, UnsupportedTorch):
                raise Skip(str(result.error))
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
                except Undecided as unsettled:
                    raise Skip(f"could not settle whether always {unsettled}{_at(at)}") from None
                if other:
                    needed = f"works only when {show(loosened(guard, region, counts))}"
                    pending.insert(done + 1, (other, [*region, sympy.Not(guard)], needed, at))
                region.append(guard)
        return True

    def _starts(self) -> Iterator[tuple[Counts, str]]:
        """The counts to trace first. Symbols stand for 2 or more, so 1 is traced separately."""
        free = [name for name in self.usual if name not in self.pinned]
        spare = unused_primes(set(self.usual.values()))
        many = {
            n: next(spare) if size == 1 and n in free else size for n, size in self.usual.items()
        }
        lone = " and ".join(f"{name} == 1" for name in free if self.usual[name] == 1)
        yield many, lone and f"works only when {lone}"
        for ones in sets_of_ones(free):
            yield many | dict.fromkeys(ones, 1), _not_all_one(ones)

    def _read_constructor(self) -> tuple[dict[str, Recipe], list[Counts]]:
        """Infer from samples what the constructor derives from the sizes, as it is not traced."""
        own, samples, seen = attributes(self.env), [self.usual], [attributes(self.env)]
        free = [name for name in self.usual if name not in self.pinned]
        groups = [name for name in free if name in self.env.layout.groups]

        def refusal_of(names: list[str]) -> str:
            """Add samples that vary these sizes. Returns why they cannot be varied, or ""."""
            for counts in self._varied(names):
                try:
                    other = attributes(self._build(**keywords(self.env.layout, counts)))
                except Exception as error:
                    return f"the constructor raises {describe(error)}"
                changed = [k for k in own if outline(own[k]) != outline(other.get(k))]
                values = {k: [held.get(k) for held in (*seen, other)] for k in changed}
                if lost := [k for k in changed if not recipe(values[k], [*samples, counts])]:
                    return f"the constructor derives self.{lost[0]} from it"
                samples.append(counts)
                seen.append(other)
            return ""

        if len(groups) > 1 and not refusal_of(groups):  # all at once, each at its own count
            free = [name for name in free if name not in groups]
        for name in free:
            if reason := refusal_of([name]):
                self.pinned[name] = reason
        varying = [k for k in own if any(outline(held.get(k)) != outline(own[k]) for held in seen)]
        recipes = {k: recipe([held.get(k) for held in seen], samples) for k in varying}
        return {name: made for name, made in recipes.items() if made}, samples[1:]

    def _varied(self, names: list[str]) -> Iterator[Counts]:
        """Counts with these sizes small, then larger than any table made for the usual ones."""
        yield self.usual | dict(zip(names, unused_primes(set(self.usual.values()), 4)))
        large = dict(self.usual)
        for i, name in enumerate(names):
            is_group = name in self.env.layout.groups
            large[name] = 4 * self.usual[name] + 23 + i if is_group else LARGE_BATCH
        if self._affordable(large):
            yield large

    def _build(self, **sizes: Any) -> FunctionalEnv:
        layout = self.env.layout
        usual = keywords(layout, self.usual)
        args, kwargs = arguments_with(self.env, **{k: n for k, n in sizes.items() if n != usual[k]})
        env = type(self.env)(*args, **kwargs)
        driver = driver_of(env)  # values are the checker's job
        driver.plan = StepPlan(env.layout, env.device, "shapes", driver.plan.track)
        if GAME_STATE in driver.plan.track:  # this plan leaves it out, as its sizes are unnamed
            specs = build_specs(driver.plan.leaves, env.layout.nesting, {}, env.device)
            env.full_observation_spec = specs.observation
        return env

    def _affordable(self, counts: Counts) -> bool:
        leaves = layout_at(self.env.layout, counts).leaves.values()
        return counts == self.usual or sum(x.shape.numel() for x in leaves) <= MAX_REAL_ELEMENTS

    def _confirm(self, counts: Counts, condition: str, line: Location | None) -> None:
        """Play on real tensors, and raise what fails there."""
        sizes = Sizes(keywords(self.env.layout, counts))
        if not self._affordable(counts):
            raise Skip(f"it seems that it {condition}{_at(line)}, but {sizes} is too large to try")
        result = self.tester.run(self.tester.play(*STAGGERED, sizes=sizes), Capture(keep="flags"))
        if not result.faults or is_refused(result):
            return
        if counts == self.usual:
            raise SpecError(self.tester.problems_in(result))
        if len(ones := [n for n in counts if counts[n] == 1 != self.usual[n]]) > 1:
            for name in ones:  # one of them alone may be the cause
                self._confirm(self.usual | {name: 1}, _not_all_one([name]), None)
        found = explained(self.tester, result, result.faults[0])
        message = f"it {condition or 'depends on the sizes'}: with {sizes}, {found.message}"
        found = replace(found, code="size_dependent", message=message, severity="error", context="")
        location = line or found.location
        raise SpecError([replace(found, location=location, reproduce=str(sizes))])

    def _untraceable(self, error: Exception) -> str:
        if isinstance(error, Untraceable):
            return str(error)
        cause = describe(error)
        if needs_values(error):
            cause = "it branches on a tensor's values, or takes a size from them"
        elif isinstance(error, NeedsNumpy):
            cause = "it goes through NumPy"
        return f"{cause}{_at(raising_line(error))}"


def _not_all_one(names: Collection[str]) -> str:
    return "works only when " + " or ".join(f"{name} > 1" for name in names)


def _at(line: Location | None) -> str:
    return " at {}:{}".format(*line) if line else ""
