"""Sizes that tell axes apart, and why an env that works at its author's sizes fails at others."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import count

from marlspec.harness.findings import if_time
from marlspec.harness.plays.locating import located, replay
from marlspec.harness.plays.result import Capture, Fault, PlayResult, last_calls
from marlspec.harness.tape import finders
from marlspec.harness.tape.lines import is_meant
from marlspec.harness.tape.tape import ancestors
from marlspec.harness.tester import EnvTester
from marlspec.problems import Problem, SpecError

_HINT = "look for a missing keepdim or unsqueeze, a bare squeeze(), or a hard-coded size"
# A single agent has no neighbours and no variance, so at size 1 these need not be mistakes.
_NEEDS_TWO = ("size_dependent", "non_finite", "out_of_range", "done_after_reset", "empty_mask")


def unused_primes(taken: Collection[int], above: int = 2) -> Iterator[int]:
    """Primes that are not `taken`. An axis of such a size is no other axis, nor a product."""
    for n in count(above + 1):
        if n not in taken and all(n % d for d in range(2, int(n**0.5) + 1)):
            yield n


def is_refused(result: PlayResult) -> bool:
    """Whether the constructor rejected these sizes on purpose."""
    error = result.build_error
    return error is not None and (isinstance(error, SpecError | SystemExit) or is_meant(error))


def explained(tester: EnvTester, result: PlayResult, fault: Fault) -> Problem:
    """The fault as a problem with its line and, for a crash, the key that depends on that line."""
    problem, has_mistake = if_time(_traced, tester, result, fault) or (fault.problem, False)
    if problem.code == "crash":
        problem = replace(problem, code="size_dependent", hint=_HINT)
    usual, batch = tester.factory.sizes, result.specs.batch_size if result.specs else ()
    is_alone = any(size == 1 != usual[name] for name, size in result.play.sizes.items())
    is_one_env = 1 in batch and batch != tester.specs.batch_size
    if is_alone and not (is_one_env or has_mistake) and problem.code in _NEEDS_TWO:
        hint = "if the env needs at least 2, raise ValueError in its constructor"
        problem = replace(problem, severity="warning", hint=f"{hint}; else {problem.hint}")
    return problem


def _traced(tester: EnvTester, result: PlayResult, fault: Fault) -> tuple[Problem, bool]:
    """The problem as the tapes at both sizes explain it, and whether they show a wrong op."""
    play, code, op = result.play, fault.problem.code, None
    player, same = replay(tester.player, play, fault)
    capture = Capture(keep="flags", tape=last_calls(max(fault.call, 2)))
    usual = tester.run(replace(play, sizes=tester.factory.sizes), capture)
    if same and result.specs and (same.value or code == "crash"):
        suspects = [same.value] if same.value else player.monitor.tape.latest()
        if code not in ("non_finite", "out_of_range", "wrong_dtype"):
            op = finders.size_mistake(suspects, usual.tape, _moved(tester, result))
        elif code == "out_of_range" and same.value:
            op = finders.fixed_count(same.value, _moved(tester, result))
    location = (op and op.location) or located(tester.player, play, fault).location
    problem = replace(fault.problem, location=location)
    if code == "crash" and location and usual.frames and not usual.faults:
        last = usual.frames[-1]
        fed = {
            key: value
            for key, value in last.values.items()
            if any(x.location == location for x in ancestors([value], last.call))
        }
        problem = replace(problem, key=next(iter(tester.specs.ranked(fed)), None))
    return problem, op is not None


def _moved(tester: EnvTester, result: PlayResult) -> list[tuple[int, int, int]]:
    """The position, usual size and new size of each env or agent axis that was resized."""
    old, new = tester.specs, result.specs or tester.specs
    axes = [(at, *sizes) for at, sizes in enumerate(zip(old.batch_size, new.batch_size))]
    axes += [(len(old.batch_size), n, new.groups.get(g, n)) for g, n in old.groups.items()]
    return [axis for axis in axes if axis[1] != axis[2] and axis[1] > 1]
