"""Labels the result of each operation that an env runs, and notes what the labels cannot follow."""

from __future__ import annotations

import math
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from marlspec._compat.tracing import Exports, Operation, tensors_in, watching, whole_of
from marlspec._frames import Location, owner
from marlspec.harness.findings import own_work
from marlspec.harness.labels.rules import rule_for
from marlspec.harness.labels.store import (
    ENV_BITS,
    EXTREME,
    FIRST_LINE,
    MAX_LINES,
    UNSURE,
    VARIES,
    WHOLE_DRAW,
    Labels,
    LabelStore,
    across,
    is_mixed,
)
from marlspec.harness.snapshot import is_dense
from marlspec.harness.tape.lines import current_line

MAX_DEPTH = 8  # of decompositions within decompositions, since one may call its own operator
_LEAVES = "a value leaves the tensors"
# What envs have in common may drop out of these, if it is in so many of their operands.
_CANCELLING = {"_softmax": 1, "_log_softmax": 1, "sub": 2, "div": 2}
_EXTREMES = ("max", "min", "amax", "amin", "aminmax")
# `x.max() + 1` on a diagonal is meant to lose a comparison. So the batch's extreme may drop out
# of the operations below, if only some elements of an operand were computed from it.
_COMPARING = (
    *_EXTREMES,
    *("argmax", "argmin", "topk", "sort", "kthvalue", "lt", "le", "gt", "ge"),
    *("maximum", "minimum", "clamp", "clamp_min", "clamp_max", "hardtanh", "relu"),
)


class Read(NamedTuple):
    """A number that Python read from a tensor, with its label and the line that read it."""

    location: Location | None
    label: int
    value: Any


class Tracker:
    """Follows the operations within `following`.

    Attributes:
        labels_draws: Whether the env axis of a random draw can be told by its size.
        doubts: Why the labels may lack a dependence, each with the first line at which it showed.
        lines: The line for each of a label's line bits, in the order in which they first ran.
    """

    def __init__(self, batch: torch.Size) -> None:
        self.store, self.labels_draws = LabelStore(batch), False
        self.doubts: dict[str, Location | None] = {}
        self.reads: list[Read] = []
        self.lines: list[Location | None] = [None]
        self._exports = Exports(self._export)
        self._picks = WeakIdKeyDictionary()
        self._picked_rows: dict[Location | None, set[int]] = {}
        self._decomposing: list[str] = []
        self._decomposed_line: Location | None = None
        self._is_working = False

    @contextmanager
    def following(self) -> Iterator[None]:
        with self._exports, watching(self._run):
            yield

    def line_in(self, labels: Labels) -> Location | None:
        """The first line at which a value with one of these labels left its env."""
        label = across(labels).item()
        lines = (x for i, x in enumerate(self.lines) if x and label & FIRST_LINE << i)
        return next(lines, None)

    def _run(self, operation: Operation) -> Any:
        is_labelled = any(map(self.store.has, operation.inputs))
        if not (is_labelled or operation.is_random or operation.calls_functions):
            return operation.run()
        was_working, self._is_working = self._is_working, True
        try:
            # An operation may overwrite its operands, so their labels are read first.
            is_passive = operation.is_view or operation.reads_scalar
            labels = [] if is_passive else self._labels_of(operation)
            result = operation.run()
            with own_work():
                self._note(operation, result, labels)
            return result
        finally:
            self._is_working = was_working

    def _labels_of(self, operation: Operation) -> list[Labels]:
        """The labels of each result, or one array for all. Empty if they cannot be told."""
        with suppress(Exception):  # operands that torch will refuse too, or that no rule expects
            if operation.name == "_foreach_copy_":  # as in a tensordict's `update_`
                return list(map(self.store.of, operation.arguments["src"]))
            if rule := rule_for(operation):
                return [x for x in [rule(operation, self.store, self._doubt)] if x is not None]
            if len(self._decomposing) < MAX_DEPTH and not operation.calls_functions:
                self._decomposed_line = self._line()
                self._decomposing.append(operation.name)
                try:
                    with watching(self._run):
                        parts = operation.run_in_parts()
                finally:
                    self._decomposing.pop()
                return [self.store.of(x) for x in tensors_in(parts)]
        return []

    def _note(self, operation: Operation, result: Any, labels: list[Labels]) -> None:
        store, results = self.store, tensors_in(result) or operation.written
        if operation.reads_scalar:
            self._read(operation.inputs, result)
        elif operation.is_view:
            old = operation.inputs[0]
            self._note_picks(operation, results)
            for view in (x for x in results if store.is_batched(x)):
                if not store.is_batched(old) or view.stride(0) != old.stride(0):
                    self._note_line(operation, store.writable(view))
        else:
            self._note_picks(operation, results)
            for i, tensor in enumerate(results):
                self._assign(operation, tensor, labels[i % len(labels)] if labels else None)

    def _note_picks(self, operation: Operation, results: list[Tensor]) -> None:
        """Remember the line that took one env's row, as `x[0]` does, for what is made of it."""
        if len(results) != 1 or self.store.is_batched(result := results[0]):
            return
        if operation.name in ("select", "slice") and self.store.is_batched(operation.inputs[0]):
            self._picks[result] = line = self._line()
            self._picked_rows.setdefault(line, set()).add(int(result.storage_offset()))
        elif line := self._pick_in(operation):
            self._picks[result] = line

    def _pick_in(self, operation: Operation) -> Location | None:
        """The line that took an operand from one fixed env, and not from each in a loop."""
        lines = (self._picks[x] for x in operation.inputs if x in self._picks)
        return next((line for line in lines if len(self._picked_rows[line]) == 1), None)

    def _assign(self, operation: Operation, tensor: Tensor, labels: Labels | None) -> None:
        store, fitted = self.store, None
        if labels is not None and is_dense(tensor):
            with suppress(ValueError):
                fitted = _fitted(labels, tuple(tensor.shape))
        if fitted is None:
            self._doubt(f"no rule follows the operation {(*self._decomposing, operation.name)[0]}")
        if not is_dense(tensor):
            return
        own = store.writable(tensor)
        own[...] = VARIES if fitted is None else fitted
        if operation.is_random and self.labels_draws and operation.name != "randperm":
            store.label_draw(tensor)
        elif (is_pooled := own & WHOLE_DRAW == WHOLE_DRAW).any():
            own[is_pooled] |= ENV_BITS
        if operation.written and not tensor.untyped_storage().resizable() and own.any():
            self._doubt("a tensor shares its memory with NumPy")
        if store.is_batched(own):
            own[own & ENV_BITS == store.own(own.ndim)] &= ~UNSURE  # back in its own row
        if is_mixed(own).any() and self._may_unmix(operation, own):
            own[is_mixed(own)] |= UNSURE
        if operation.name in _EXTREMES and not store.is_batched(own):
            own[is_mixed(own)] |= EXTREME
        elif operation.name.removesuffix("_") in _CANCELLING and store.is_batched(own):
            operands = filter(store.is_batched, operation.inputs)
            if not any((store.of(x) & EXTREME).any() for x in operands):
                own &= ~EXTREME  # `x / x.max()` normalises, and is not meant to lose
        is_part = not store.is_batched(tensor) and store.is_batched(whole := whole_of(tensor))
        self._note_line(operation, store.writable(whole) if is_part else own)

    def _may_unmix(self, operation: Operation, result: Labels) -> bool:
        """Whether the envs that meet in this result may yet come apart, by their values."""
        store = self.store
        mixed = [x for x in operation.inputs if is_mixed(store.of(x)).any()]
        if not mixed:  # in one list of all envs' agents, weights of zero may keep the envs apart
            is_merged = result.ndim > 0 and len(result) % math.prod(store.batch) == 0
            return is_merged and not store.is_batched(result)
        if operation.name.removesuffix("_") in _COMPARING:
            fillers = (store.of(x) & EXTREME for x in mixed)
            return any(x.any() and not x.all() for x in fillers) and not _is_trusted()
        # A statistic of the whole batch cancels only from values that are each env's own.
        return sum(map(store.is_batched, mixed)) >= _CANCELLING.get(operation.name, math.inf)

    def _note_line(self, operation: Operation, labels: Labels) -> None:
        """Add the running line's bit where envs have just met, or have moved to another row."""
        strays = self.store.foreign(labels) if self.store.is_batched(labels) else is_mixed(labels)
        if strays.any() and (is_new := (strays != 0) & (labels < FIRST_LINE)).any():
            line = self._pick_in(operation) or self._line()
            if line not in self.lines and len(self.lines) < MAX_LINES:
                self.lines.append(line)
            labels[is_new] |= FIRST_LINE << (self.lines.index(line) if line in self.lines else 0)

    def _line(self) -> Location | None:
        return self._decomposed_line if self._decomposing else current_line()

    def _export(self, tensor: Tensor) -> None:
        if not self._is_working:
            self._read([tensor], None)

    def _read(self, tensors: list[Tensor], value: Any) -> None:
        label = 0
        for tensor in tensors:
            label |= across(self.store.of(tensor)).item()
        if label & ENV_BITS and not (self._exports.is_validating or _is_trusted()):
            self.doubts.setdefault(_LEAVES, line := self._line())
            self.reads.append(Read(line, label, value))

    def _doubt(self, reason: str) -> None:
        if reason not in self.doubts and not _is_trusted():
            self.doubts[reason] = self._line()


def _fitted(labels: Labels, shape: tuple[int, ...]) -> Labels:
    if labels.shape == shape or labels.size == np.prod(shape):
        return labels.reshape(shape)
    return np.broadcast_to(labels, shape)


def _is_trusted() -> bool:
    """Whether the running code is marlspec's own, or torch's validation of a distribution."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module, whose = frame.f_globals.get("__name__", ""), owner(frame.f_code.co_filename)
        if module == "torch.distributions.distribution":
            return True
        is_torch = module.partition(".")[0] in ("torch", "tensordict")
        if not (is_torch or whose == "checker" or module == watching.__module__):
            return whose != "user" and module.startswith("marlspec.")
    return False
