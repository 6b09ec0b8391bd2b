"""Runs the env at other sizes: with each size 1, and with each different from all other axes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from marlspec.harness.experiments import Check, Experiment, Plan
from marlspec.harness.findings import DoesNotApply, Finding, NotRun, Skip
from marlspec.harness.plays.actions import Style
from marlspec.harness.plays.play import STAGGERED, Sizes, in_styles
from marlspec.harness.plays.result import VALIDATING, PlayResult
from marlspec.harness.resizing import explained, is_refused, unused_primes
from marlspec.harness.tester import EnvTester
from marlspec.layout.validation.spec_problems import spec_problems
from marlspec.problems import describe
from marlspec.report.codes import SHAPES

STEPS = 40  # in each style; most sizes go wrong at once


def check_sizes(tester: EnvTester) -> Plan:
    """Sets the tester's sizes outside any experiment, so that a time budget cannot drop that."""
    usual, before = tester.factory.sizes, set(tester.report.problems)
    if not usual:
        given = "pass sizes=" if tester.factory.instance is None else "pass a factory and sizes="
        raise Skip(f"{given}, to expose the swaps and broadcasts that equal sizes hide")
    accepted = distinct = _distinct(tester)
    if _tried(tester, distinct).halted:
        accepted = usual  # one size at a time shows which is to blame, or which the env refuses
        for name in usual:
            yield from _findings(
                tester, result := _tried(tester, usual.but({name: distinct[name]}))
            )
            if not result.halted:
                accepted = accepted.but({name: distinct[name]})
            elif tester.has(*SHAPES):
                yield from tester.hidden_by(*SHAPES)
                return
    if accepted != usual:
        yield from _adopt(tester, accepted)
        if tester.sizes == accepted:
            in_episodes = partial(_adopt, tester, accepted, "random", "idle")
            yield Experiment("in longer play", 2 * STEPS, in_episodes)
        if tester.sizes != accepted:
            return
    elif not set(tester.report.problems) - before:
        raise DoesNotApply("the env takes no other size")
    for name, size in usual.items():
        one = (1,) * len(size) if isinstance(size, tuple) else 1
        if size != one and not set(tester.report.errors) - before:
            lone = partial(_with_one, tester, accepted.but({name: one}))
            yield Experiment(f"with {name}={one}", STEPS, lone)
    taken = {n for x in tester.specs_at_sizes.leaves.values() for n in x.shape}
    for name, size in tester.factory.named_sizes.items():
        other = next(unused_primes(taken, size))
        yield Experiment(f"with {name}={other}", STEPS, partial(_with_named, tester, name, other))


def _with_named(tester: EnvTester, name: str, size: int) -> Iterator[Finding]:
    """An env need not follow a name such as "xy=2". But if it does, its layout must do so too."""
    result = _tried(tester, sizes := tester.sizes.but({name: size}), "random")
    for fault in result.faults[:1] if result.halted else ():
        key, usual = fault.problem.key or (), tester.specs_at_sizes.leaves
        is_fixed = (
            result.specs and key in usual and result.specs.leaves[key].shape == usual[key].shape
        )
        if not (is_fixed and fault.problem.code == "wrong_shape"):
            yield NotRun(f"with {name}={size}", "the env takes only the size that it declares")
            return
        message = f"the env follows {name}={size} here, and its layout does not"
        hint = f'declare that size by its name, as in "{name}+1", or refuse it in the constructor'
        problem = replace(fault.problem, code="size_dependent", message=message, hint=hint)
        yield tester.found_at(sizes, replace(problem, severity="warning"))


def _adopt(tester: EnvTester, sizes: Sizes, *styles: Style) -> Iterator[Finding]:
    """The later checks play at these sizes, unless the env fails at them."""
    result = _tried(tester, sizes, *styles)
    tester.sizes = tester.factory.sizes if result.halted else sizes
    yield from _findings(tester, result)
    if result.halted:
        yield from tester.hidden_by(*(problem.code for problem in tester.report.errors))


def _with_one(tester: EnvTester, sizes: Sizes) -> Iterator[Finding]:
    return _findings(tester, _tried(tester, sizes, "highest"))


def _distinct(tester: EnvTester) -> Sizes:
    specs, chosen = tester.specs, Sizes()
    taken = {n for leaf in (*specs.leaves.values(), *specs.actions) for n in leaf.shape}

    def other(size: int, counts_envs: bool) -> int:
        # Larger is safer for a grid or a horizon; a large env count only costs time.
        found = next(unused_primes(taken | {size}, 4 if counts_envs else max(size, 2)))
        taken.add(found)
        return found

    for name, size in tester.factory.sizes.items():
        if isinstance(size, tuple):
            chosen[name] = tuple(other(n, True) for n in size)
        else:
            chosen[name] = other(size, size in specs.batch_size)
    return chosen


def _tried(tester: EnvTester, sizes: Sizes, *styles: Style) -> PlayResult:
    limits = dict.fromkeys(styles, tester.at_most(STEPS))
    return tester.result(tester.play(*STAGGERED, *in_styles(limits), sizes=sizes), VALIDATING)


def _findings(tester: EnvTester, result: PlayResult) -> Iterator[Finding]:
    """The problems that are new at the sizes of this result."""
    sizes, usual = result.play.sizes, tester.factory.sizes
    where = f"with {Sizes({name: size for name, size in sizes.items() if size != usual[name]})}"
    if result.build_error and is_refused(result):
        yield NotRun(where, f"the constructor refuses: {describe(result.build_error)}")
        return
    known = {(problem.code, problem.key) for problem in tester.report.problems}
    problems = list(spec_problems(result.outer_specs)) if result.outer_specs else []
    for fault in result.faults:
        if (fault.problem.code, fault.problem.key) not in known:
            problems.append(explained(tester, result, fault))
    for problem in problems:
        context = f"{problem.context}, {where}".lstrip(", ")
        yield tester.found_at(sizes, replace(problem, context=context))


CHECK = Check("sizes", check_sizes, needs=("outputs",), reads=("ownership",))
