"""The env at other sizes: each distinct from every axis, and 1."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from marlspec.checks.locating import blame
from marlspec.checks.locating.frames import describe
from marlspec.checks.locating.tape import ancestors
from marlspec.checks.outputs import tour
from marlspec.checks.probing.lab import SHAPES, Lab, Script
from marlspec.checks.probing.run import Run
from marlspec.checks.probing.subject import Sizes, Skip
from marlspec.checks.probing.witness import Fault, Watch
from marlspec.checks.specs import spec_problems
from marlspec.problems import Problem, SpecError

_HINT = "look for a missing keepdim or unsqueeze, a bare squeeze(), or a hard-coded size"

# A lone agent has no neighbours and no spread, so these need not be slips at size 1.
_NEEDS_TWO = ("size_dependent", "non_finite", "out_of_range", "done_after_reset", "empty_mask")


def unused_primes(taken: Collection[int], above: int = 2) -> Iterator[int]:
    """Sizes that no axis has, and that no product of axes can have."""
    for n in itertools.count(above + 1):
        if n not in taken and all(n % d for d in range(2, int(n**0.5) + 1)):
            yield n


def check_sizes(lab: Lab) -> None:
    usual = lab.subject.sizes
    if not usual:
        given = "pass a factory and sizes=" if lab.subject.instance is not None else "pass sizes="
        raise Skip(f"{given}, to expose the swaps and broadcasts that equal sizes hide")
    distinct, before = _distinct(lab), len(lab.found)
    limit = min(lab.length, 40)
    accepted, thorough = distinct, tour({"random": limit, "idle": limit}, [])
    run = lab.play(thorough, distinct, Watch(outputs=True))
    if run.halted:  # one size at a time tells which is to blame, or which the env refuses
        accepted = dict(usual)
        for name in usual:
            if _try(lab, {**usual, name: distinct[name]}, tour({"highest": limit}, [])):
                accepted[name] = distinct[name]
            elif any(problem.code in SHAPES for problem in lab.found):
                return
        if accepted == usual:
            if len(lab.found) > before:
                return
            raise Skip("the env takes no other size")
    if not _try(lab, accepted, thorough, None if run.halted else run):
        return
    lab.sizes = accepted
    for name, size in usual.items():
        one = (1,) * len(size) if isinstance(size, tuple) else 1
        if size != one and not any(p.severity == "error" for p in lab.found[before:]):
            _try(lab, {**accepted, name: one}, tour({"highest": limit}, []))


def _distinct(lab: Lab) -> dict[str, Any]:
    contract, chosen = lab.contract, {}
    taken = {n for leaf in (*contract.leaves.values(), *contract.actions) for n in leaf.shape}

    def other(size: int, counts_envs: bool) -> int:
        # Larger is safer for a grid or a horizon; a large env count only costs time.
        found = next(unused_primes(taken | {size}, 4 if counts_envs else max(size, 2)))
        taken.add(found)
        return found

    for name, size in lab.subject.sizes.items():
        if isinstance(size, tuple):
            chosen[name] = tuple(other(n, True) for n in size)
        else:
            chosen[name] = other(size, size in contract.batch_size)  # type: ignore[assignment]
    return chosen


def _try(lab: Lab, sizes: Sizes, script: Script, run: Run | None = None) -> bool:
    """Whether the env runs soundly at these sizes. Reports what is new if it does not."""
    run = run or lab.play(script, sizes, Watch(outputs=True))
    changed = {name: size for name, size in sizes.items() if size != lab.subject.sizes[name]}
    where = "with " + ", ".join(f"{name}={size}" for name, size in changed.items())
    error = run.faults[0].error if run.faults and not run.calls else None
    if error and (isinstance(error, SpecError) or lab.subject.user.meant(error)):
        lab.report.skipped[f"sizes {where}"] = f"the constructor refuses: {describe(error)}"
        return False
    problems = list(spec_problems(run.env, run.contract)) if run.calls else []
    known = {(problem.code, problem.key) for problem in lab.found}
    for fault in run.faults:
        if (fault.problem.code, fault.problem.key) not in known:
            problems.append(explained(lab, run, script, fault))
    for problem in problems:
        lab.add(replace(problem, context=f"{problem.context}, {where}".lstrip(", ")), sizes)
    return not run.halted


def explained(lab: Lab, run: Run, script: Script, fault: Fault) -> Problem:
    """The fault with its line and, for a crash, the key that depends on that line."""
    problem, op = fault.problem, None
    again, same = lab.replay(run, script, fault)
    reference = lab.play(script, lab.subject.sizes, Watch(tape_until=max(fault.call, 2)))
    if same and run.calls and (same.value or problem.code == "crash"):
        failed = [op for op in again.tape.ops[-1:] if op.failed]
        suspects = [same.value] if same.value else [v for op in failed for v in op.inputs]
        if problem.code not in ("non_finite", "out_of_range", "wrong_dtype"):
            op = blame.size_slip(suspects, reference.tape, _moved(lab, run))
    location = (op and op.location) or lab.locate(run, script, fault)
    problem = replace(problem, location=location)
    if problem.code == "crash":
        outputs = reference.last.values if reference.calls and not reference.faults else {}
        fed = {
            key: value
            for key, value in outputs.items()
            if any(x.location == location for x in ancestors([value], reference.calls))
        }
        key = next(iter(lab.contract.ranked(fed)), None) if location else None
        problem = replace(problem, code="size_dependent", key=key, hint=_HINT)
    alone = any(size == 1 != lab.subject.sizes[name] for name, size in run.sizes.items())
    one_env = bool(run.calls) and run.all.shape != lab.contract.batch_size and 1 in run.all.shape
    if alone and not (one_env or op) and problem.code in _NEEDS_TWO:
        hint = (
            f"if the env needs at least 2, raise ValueError in its constructor; else {problem.hint}"
        )
        problem = replace(problem, severity="warning", hint=hint)
    return problem


def _moved(lab: Lab, run: Run) -> list[tuple[int, int, int]]:
    """The position, usual size and present size of each env or agent axis that changed."""
    old, new = lab.contract, run.contract
    axes = [(at, *sizes) for at, sizes in enumerate(zip(old.batch_size, new.batch_size))]
    axes += [(len(old.batch_size), n, new.groups.get(g, n)) for g, n in old.groups.items()]
    return [axis for axis in axes if axis[1] != axis[2] and axis[1] > 1]
