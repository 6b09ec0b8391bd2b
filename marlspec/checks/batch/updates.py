"""A write by index that puts unequal values in one place keeps only one; on a GPU, at random."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from marlspec._compat.tracing import Operation
from marlspec._frames import Location
from marlspec.harness.agents.tampering import tampered
from marlspec.harness.agents.taped_step import TAPE_COST, is_in_torch, taped_step
from marlspec.harness.experiments import Check, one_experiment
from marlspec.harness.findings import Finding, own_work
from marlspec.harness.pairs import first_difference
from marlspec.harness.tape.lines import current_line
from marlspec.harness.tester import EnvTester
from marlspec.layout.validation.tolerance import unequal
from marlspec.problems import Problem

STEPS = 12
_WRITES = ("scatter", "index_put", "index_copy")
_HINT = (
    "add them up with scatter_add or index_put(accumulate=True), or pick one with scatter_reduce"
)


def check_updates(tester: EnvTester) -> Iterator[Finding]:
    taped = taped_step(tester)
    writes = (op for op in taped.tape.ops if op.location and op.name.strip("_") in _WRITES)
    if not any(x.data.dtype in (torch.int64, torch.int32) for op in writes for x in op.inputs[1:]):
        return
    sizes, steps, usual, noting = taped.player.sizes, tester.at_most(STEPS), [], _Writes(None)
    with tester.player(sizes) as player:
        usual = tampered(player, noting, steps)
    for line in noting.lossy if usual else ():
        # What is lost in a place that nobody reads, such as a spare last slot, does no harm.
        with tester.player(sizes) as player:
            if found := first_difference(
                tester.specs, usual, tampered(player, _Writes(line), steps)
            ):
                message = (
                    "several updates go to one index in a single write, and all but one are lost"
                )
                problem = Problem("lost_update", message, found.keys[0], _HINT, "warning", line)
                yield tester.found_at(sizes, problem)


class _Writes:
    """Notes the lines that lose an update. At the `repaired` line, it writes the lost value."""

    def __init__(self, repaired: Location | None) -> None:
        self.repaired, self.lossy = repaired, dict[Location, None]()
        self._read: Tensor | None = None  # the last read by index, as `x[i] += 1` starts with
        self._added: Tensor | None = None

    def __call__(self, operation: Operation) -> Any:
        if operation.name.strip("_") in _WRITES and (line := current_line()):
            old, result = operation.inputs[0].detach().clone(), operation.run()
            with own_work():
                self._after_write(operation, line, old, result)
            return result
        result = operation.run()
        if operation.name == "index":
            self._read = result
        elif operation.name in ("add_", "sub_") and operation.inputs[0] is self._read:
            # Only a constant counts. An amount read from the same place may be meant to count once.
            self._added = self._read if operation.numbers else None
        return result

    def _after_write(self, operation: Operation, line: Location, old: Tensor, new: Tensor) -> None:
        if (written := _written(operation)) is None:
            return
        places, values = written
        kept, before = new.detach().flatten()[places], old.flatten()[places]
        if operation.inputs[-1] is self._added:
            values = old.flatten().index_add(0, places, values - before)[places]
        if (is_lost := unequal(values, kept)).any():
            self.lossy[line] = None
            if line == self.repaired:
                new.detach()[torch.unravel_index(places[is_lost], new.shape)] = values[is_lost]


def _written(operation: Operation) -> tuple[Tensor, Tensor] | None:
    """The flat place and the value of each update; None if they are combined, or all the same."""
    given, target = operation.arguments, operation.inputs[0]
    if given.get("accumulate") or given.get("reduce") or "value" in given or not target.ndim:
        return None
    cells = torch.arange(target.numel(), device=target.device).view(target.shape)
    values = operation.inputs[-1].detach().to(target)
    if "indices" in given:
        places = cells[tuple(slice(None) if x is None else x for x in given["indices"])]
        values = values.reshape(values.shape[max(values.ndim - places.ndim, 0) :])
    elif "source" in given:
        places = cells.index_select(given["dim"], given["index"])
    else:
        places = cells.gather(given["dim"], given["index"])
        values = values[tuple(map(slice, places.shape))]
    return places.flatten(), values.expand(places.shape).flatten()


CHECK = Check(
    "updates",
    one_experiment(check_updates, TAPE_COST),
    applies=is_in_torch,
    codes=("lost_update",),
    waits_for_fixes=True,
)
