"""The env at other sizes: each distinct from every axis, and 1."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from marlspec.checks.agents.sizing import unused_primes
from marlspec.checks.blame import finders
from marlspec.checks.blame.frames import describe
from marlspec.checks.blame.tape import ancestors
from marlspec.checks.env.outputs import tour
from marlspec.checks.env.specs import spec_problems
from marlspec.checks.replay import locating
from marlspec.checks.replay.factory import Sizes
from marlspec.checks.replay.play import Play
from marlspec.checks.replay.recorder import Fault, Watch
from marlspec.checks.replay.tester import SHAPES, EnvTester, Script
from marlspec.checks.runner import Check, Skip
from marlspec.problems import Problem, SpecError

_HINT = "look for a missing keepdim or unsqueeze, a bare squeeze(), or a hard-coded size"

# A lone agent has no neighbours and no spread, so these need not be slips at size 1.
_NEEDS_TWO = ("size_dependent", "non_finite", "out_of_range", "done_after_reset", "empty_mask")


def check_sizes(tester: EnvTester) -> None:
    usual = tester.factory.sizes
    if not usual:
        given = (
            "pass a factory and sizes=" if tester.factory.instance is not None else "pass sizes="
        )
        raise Skip(f"{given}, to expose the swaps and broadcasts that equal sizes hide")
    distinct, before = _distinct(tester), len(tester.found)
    limit = min(tester.length, 40)
    accepted, thorough = distinct, tour({"random": limit, "idle": limit}, [])
    play = tester.play(thorough, distinct, Watch(outputs=True))
    if play.halted:  # one size at a time tells which is to blame, or which the env refuses
        accepted = dict(usual)
        for name in usual:
            if _try(tester, {**usual, name: distinct[name]}, tour({"highest": limit}, [])):
                accepted[name] = distinct[name]
            elif any(problem.code in SHAPES for problem in tester.found):
                return
        if accepted == usual:
            if len(tester.found) > before:
                return
            raise Skip("the env takes no other size")
    if not _try(tester, accepted, thorough, None if play.halted else play):
        return
    tester.sizes = accepted
    for name, size in usual.items():
        one = (1,) * len(size) if isinstance(size, tuple) else 1
        if size != one and not any(p.severity == "error" for p in tester.found[before:]):
            _try(tester, {**accepted, name: one}, tour({"highest": limit}, []))


def _distinct(tester: EnvTester) -> dict[str, Any]:
    specs, chosen = tester.specs, {}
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
            chosen[name] = other(size, size in specs.batch_size)  # type: ignore[assignment]
    return chosen


def _try(tester: EnvTester, sizes: Sizes, script: Script, play: Play | None = None) -> bool:
    """Whether the env runs soundly at these sizes. Reports what is new if it does not."""
    play = play or tester.play(script, sizes, Watch(outputs=True))
    changed = {name: size for name, size in sizes.items() if size != tester.factory.sizes[name]}
    where = "with " + ", ".join(f"{name}={size}" for name, size in changed.items())
    error = play.faults[0].error if play.faults and not play.calls else None
    if error and (isinstance(error, SpecError) or tester.factory.user.meant(error)):
        tester.report.skipped[f"sizes {where}"] = f"the constructor refuses: {describe(error)}"
        return False
    problems = list(spec_problems(play.env, play.specs)) if play.calls else []
    known = {(problem.code, problem.key) for problem in tester.found}
    for fault in play.faults:
        if (fault.problem.code, fault.problem.key) not in known:
            problems.append(tester.if_time(explained, tester, play, script, fault) or fault.problem)
    for problem in problems:
        tester.add(replace(problem, context=f"{problem.context}, {where}".lstrip(", ")), sizes)
    return not play.halted


def explained(tester: EnvTester, play: Play, script: Script, fault: Fault) -> Problem:
    """The fault with its line and, for a crash, the key that depends on that line."""
    problem, op = fault.problem, None
    again, same = locating.replay(tester, play, script, fault)
    reference = tester.play(script, tester.factory.sizes, Watch(tape_until=max(fault.call, 2)))
    if same and play.calls and (same.value or problem.code == "crash"):
        suspects = [same.value] if same.value else again.tape.latest()
        if problem.code not in ("non_finite", "out_of_range", "wrong_dtype"):
            op = finders.size_slip(suspects, reference.tape, _moved(tester, play))
        elif problem.code == "out_of_range" and same.value:
            op = finders.fixed_count(same.value, _moved(tester, play))
    location = (op and op.location) or locating.locate(tester, play, script, fault)
    problem = replace(problem, location=location)
    if problem.code == "crash":
        outputs = reference.last.values if reference.calls and not reference.faults else {}
        fed = {
            key: value
            for key, value in outputs.items()
            if any(x.location == location for x in ancestors([value], reference.calls))
        }
        key = next(iter(tester.specs.ranked(fed)), None) if location else None
        problem = replace(problem, code="size_dependent", key=key, hint=_HINT)
    alone = any(size == 1 != tester.factory.sizes[name] for name, size in play.sizes.items())
    one_env = bool(play.calls) and play.all.shape != tester.specs.batch_size and 1 in play.all.shape
    if alone and not (one_env or op) and problem.code in _NEEDS_TWO:
        hint = (
            f"if the env needs at least 2, raise ValueError in its constructor; else {problem.hint}"
        )
        problem = replace(problem, severity="warning", hint=hint)
    return problem


def _moved(tester: EnvTester, play: Play) -> list[tuple[int, int, int]]:
    """The position, usual size and present size of each env or agent axis that changed."""
    old, new = tester.specs, play.specs
    axes = [(at, *sizes) for at, sizes in enumerate(zip(old.batch_size, new.batch_size))]
    axes += [(len(old.batch_size), n, new.groups.get(g, n)) for g, n in old.groups.items()]
    return [axis for axis in axes if axis[1] != axis[2] and axis[1] > 1]


CHECK = Check("sizes", check_sizes, needs=("ownership",), share=0.2)
