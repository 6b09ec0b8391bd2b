"""An operation across the env axis must affect no env's outputs, even in a rare event.

This finds what labels cannot: a result that Python reads, or that is written under an empty mask.
The tape gives the suspects. Each is then fed other values for all envs but one, whose outputs
must not change. So `if mask.any():` passes where it only skips work.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from marlspec._compat.tracing import Operation
from marlspec._frames import Location
from marlspec.harness.agents.sizing import ENV_COUNTS, keywords
from marlspec.harness.agents.tampering import drew_alike, tampered
from marlspec.harness.agents.taped_step import TAPE_COST, TapedStep, taped_step
from marlspec.harness.experiments import Check, one_experiment
from marlspec.harness.findings import Finding, NotRun, Skip
from marlspec.harness.leaks import MIXED
from marlspec.harness.pairs import Difference, first_difference
from marlspec.harness.plays.actions import Rows
from marlspec.harness.plays.play import Sizes
from marlspec.harness.tape.lines import current_line
from marlspec.harness.tape.tape import Op, ancestors
from marlspec.harness.tester import EnvTester
from marlspec.layout.validation.tolerance import REORDERING

KEPT = Rows((2,))  # neither the first env nor the last, which a fixed index would pick
MAX_SUSPECTS = 12
MAX_TIMES = 64  # that one operation's input is replaced in a step, since a loop may wait on it
_ALONG = ("roll", "flip", "cumsum", "cumprod", "cummax", "cummin", "sort", "_softmax")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


@dataclass(frozen=True)
class _Misleading:
    """The other envs' operands of one operation are set to `value`, or with None raised by one."""

    location: Location
    name: str
    value: float | None


def check_reductions(tester: EnvTester) -> Iterator[Finding]:
    if tester.report.independent:  # so no operation across the env axis reaches an output
        return
    if (keyword := keywords(tester).envs) is None:
        raise Skip("pass the number of envs in sizes=, so that their axis can be told by its size")
    taped = taped_step(tester)
    sizes, (envs,) = taped.player.sizes, taped.player.specs.batch_size
    suspects = _suspects(taped, envs)
    if len(suspects) > MAX_SUSPECTS:
        yield NotRun(f"past {MAX_SUSPECTS} operations", "no more are tried")
    attempts = [x for op in suspects[:MAX_SUSPECTS] for x in _attempts(taped, op)]
    # Repeat at another env count, in case another axis only happened to have the same size.
    again = sizes.but({keyword: next(n for n in ENV_COUNTS if n != envs)})
    for attempt, _ in _noticed(tester, sizes, attempts):
        for _, found in _noticed(tester, again, [attempt]):
            message = (
                f"it changes in {found.row} when only other envs' values go into {attempt.name}"
            )
            problem = replace(MIXED, key=found.keys[0], message=message, location=attempt.location)
            yield tester.found_at(again, problem)
            return


def _suspects(taped: TapedStep, envs: int) -> list[Op]:
    """The ops across the env axis, one for each line and name. Those only Python reads are last."""
    ops = [op for op in taped.tape.ops if op.call == taped.last.call and op.location]
    times = Counter((op.location, op.name) for op in ops)
    feeding = set(ancestors([*taped.last.values.values(), *taped.new.values()], taped.last.call))
    found: dict[tuple[Any, ...], Op] = {}
    tested: set[int] = set()
    for op in (op for op in ops if _crosses(op, envs)):
        if op.name not in ("select", "slice"):
            tested.update(x.memory for y in ancestors(op.inputs, op.call) for x in y.inputs)
        # A loop selects every env in turn, and one env may stand for all after a test of them all.
        elif times[op.location, op.name] >= envs or op.inputs[0].memory in tested:
            continue
        if (op.location, op.name) not in found:
            sources = [op.inputs[0], *(x for y in ancestors(op.inputs, op.call) for x in y.inputs)]
            if any(_differs_by_env(x.data, envs) for x in sources):  # else it is a constant
                found[op.location, op.name] = op
    return sorted(found.values(), key=lambda op: op not in feeding)


def _crosses(op: Op, envs: int) -> bool:
    if (
        op.written
        or not (op.inputs and op.outputs)
        or envs not in (shape := op.inputs[0].data.shape)
    ):
        return False
    axes = op.options.get("dim", op.options.get("dims"))
    if axes is None or axes == []:
        return op.outputs[0].numel() == 1 and op.name not in ("index", "masked_select", "nonzero")
    is_along = any(
        shape[i] == envs for i in ([axes] if isinstance(axes, int) else axes) if i < len(shape)
    )
    is_smaller = sum(x.numel() for x in op.outputs) < shape.numel()
    return is_along and (is_smaller or op.name in _ALONG)


def _differs_by_env(data: Tensor, envs: int) -> bool:
    return envs in data.shape and not torch.equal(data, data.roll(1, data.shape.index(envs)))


def _attempts(taped: TapedStep, op: Op) -> list[_Misleading]:
    """The values to feed the op: True and False, or +1 and both sides of any threshold on it."""
    assert op.location
    values: list[float | None] = [1, 0]
    if op.inputs[0].data.dtype is not torch.bool:
        users = (x for x in taped.tape.ops[op.index :] if x.inputs and x.inputs[0].source is op)
        limits = [n for x in users if x.name in _COMPARISONS for n in x.numbers]
        values = [None, *(limit + side for limit in limits[:1] for side in (-1, 1))]
    return [_Misleading(op.location, op.name, value) for value in values]


def _noticed(
    tester: EnvTester, sizes: Sizes, attempts: list[_Misleading]
) -> Iterator[tuple[_Misleading, Difference]]:
    if not attempts:
        return
    usual, due = [], list(attempts)
    with tester.player(sizes) as player:
        usual = tampered(player, None, 1)
    while usual and due:  # an assertion in the env may end a play; a fresh env then goes on
        with tester.player(sizes) as player:
            while due:
                handle = _misleading(attempt := due.pop(0), usual[0].ended.numel())
                frames = tampered(player, handle, 1)
                found = first_difference(tester.specs, usual, frames, KEPT, tolerance=REORDERING)
                if found and drew_alike(usual, frames):
                    yield attempt, found


def _misleading(attempt: _Misleading, envs: int) -> Any:
    times = iter(range(MAX_TIMES))

    def handle(operation: Operation) -> Any:
        if operation.name != attempt.name or current_line() != attempt.location:
            return operation.run()
        if envs not in (old := operation.inputs[0]).shape or next(times, None) is None:
            return operation.run()
        new = old + 1 if attempt.value is None else torch.full_like(old, attempt.value)
        axis, (kept,) = old.shape.index(envs), KEPT.numbers
        return operation.run_on(
            new.to(old.dtype).select_scatter(old.select(axis, kept), axis, kept)
        )

    return handle


def _is_torch_batch(tester: EnvTester) -> bool:
    return (
        tester.traits is not None and len(tester.specs.batch_size) == 1 and not tester.env.library
    )


CHECK = Check(
    "reductions",
    one_experiment(check_reductions, TAPE_COST),
    needs=("independence",),
    applies=_is_torch_batch,
    waits_for_fixes=True,
)
