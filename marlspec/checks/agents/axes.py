"""Operations that misuse an agent axis, seen on a tape where that axis has a unique size."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from marlspec.harness.agents.sizing import (
    ENV_COUNTS,
    UNTOLD,
    distinct_groups,
    keywords,
    require_distinct,
)
from marlspec.harness.agents.taped_step import TAPE_COST, TapedStep, taped_at, taped_step
from marlspec.harness.experiments import Check, one_experiment
from marlspec.harness.findings import Finding, Skip
from marlspec.harness.resizing import unused_primes
from marlspec.harness.tape.scrambles import scrambles
from marlspec.harness.tape.tape import Op, Value, ancestors
from marlspec.harness.tester import EnvTester, has_groups
from marlspec.problems import Problem

_SCRAMBLED = Problem(
    "agents_scrambled",
    "the agent axis is reshaped into another place, so agents get each other's values",
    hint="move axes with transpose or stack, not view or cat; use repeat_interleave, not repeat",
)
_CANCELS = Problem(
    "pair_transposed",
    "a table of agents by agents is summed twice along the same axis, and the two sums cancel",
    hint="sum along one axis for what each agent gives, and along the other for what it gets",
    severity="warning",
)
_DIVISOR = Problem(
    "size_dependent",
    "a sum over the agents is divided by {number} however many they are",
    hint="use mean, or take the count from the tensor's shape",
    severity="warning",
)


def check_axes(tester: EnvTester) -> Iterator[Finding]:
    if not tester.env.library:
        require_distinct(tester)
    taped = taped_step(tester)
    if not (groups := distinct_groups(tester, taped.player.specs)):
        raise Skip(UNTOLD)
    for group, count in groups.items():
        usual = tester.specs.groups.get(group, count)
        for problem, op, value in _misuses(taped, count, usual):
            found = _with_key(taped, problem, op, value) if op.location else None
            if found and _recurs(tester, taped, group, found):
                yield tester.found_at(taped.player.sizes, found)
                break


def _recurs(tester: EnvTester, taped: TapedStep, group: str, problem: Problem) -> bool:
    """Whether the problem recurs at another agent count, so that no other axis was mistaken."""
    counts, keyword = taped.player.specs.groups, keywords(tester).groups.get(group)
    if problem.code != _SCRAMBLED.code or keyword is None:
        return True
    count = next(unused_primes({*ENV_COUNTS, *counts.values()}, counts[group]))
    other = tester.shared(taped_at, taped.player.sizes.but({keyword: count}))
    return other is None or any(
        x.location == problem.location for x, _ in scrambles(other.tape, count)
    )


def _misuses(taped: TapedStep, agents: int, usual: int) -> Iterator[tuple[Problem, Op, Value]]:
    tape = taped.tape
    for op, value in scrambles(tape, agents):
        yield _SCRAMBLED, op, value
    for op in tape.ops:
        sums = [_summed(value, agents) for value in op.inputs]
        if op.name == "sub" and len(sums) == 2 and (a := sums[0]) and (b := sums[1]):
            table, other = a.inputs[0], b.inputs[0]
            is_same = table.memory == other.memory and table.source is other.source
            is_pairwise = list(table.data.shape).count(agents) == 2
            if is_same and is_pairwise and _axes(a) == _axes(b) and len(_axes(a)) == 1:
                yield _CANCELS, op, op.inputs[0]
        # Dividing by 2 is more likely a scale than an agent count.
        elif op.name == "div" and sums[0] and op.numbers[:1] == [usual] and agents != usual > 2:
            message = _DIVISOR.message.format(number=usual)
            yield replace(_DIVISOR, message=message), op, op.inputs[0]


def _axes(total: Op) -> set[int]:
    return {axis % total.inputs[0].data.ndim for axis in total.options.get("dim") or ()}


def _summed(value: Value, agents: int) -> Op | None:
    """The sum along an agent axis that made this value."""
    op = value.source
    if op is None or op.name != "sum" or not op.inputs[0].data.ndim:
        return None
    return op if any(op.inputs[0].data.shape[axis] == agents for axis in _axes(op)) else None


def _with_key(taped: TapedStep, problem: Problem, op: Op, misread: Value) -> Problem | None:
    """The problem under the action or output that it spoils; None if it spoils neither."""
    outputs = taped.last.values
    problem = replace(problem, location=op.location)
    latest = next((x for x in reversed(taped.tape.ops) if x.mark[1:] == op.mark[1:]), op)
    misread = latest.inputs[op.inputs.index(misread)]
    actions = taped.actions_in(misread) if problem.severity == "error" else []
    if len(actions) == 1 and latest in ancestors(taped.new.values(), latest.call):
        return replace(problem, key=actions[0])
    fed = {key: None for key, value in outputs.items() if latest in ancestors([value], latest.call)}
    fed = {key: None for key in fed if not taped.player.shown.is_info(key)}
    if fed or latest in ancestors(taped.new.values()):
        return replace(problem, key=next(iter(taped.player.shown.ranked(fed)), None))
    return None


CHECK = Check(
    "axes",
    one_experiment(check_axes, TAPE_COST),
    applies=has_groups,
    codes=("agents_scrambled",),
    waits_for_fixes=True,
)
