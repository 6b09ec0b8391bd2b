"""A log of torch operations: the line that ran each, and where its inputs came from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from marlspec._compat.tracing import Operation, storage_id, tensors_in, watching
from marlspec._frames import Location
from marlspec.harness.tape.lines import current_line

MAX_BYTES = 2**28
# These read their first argument's shape or type only.
_BLIND = ("_like", "new_zeros", "new_ones", "new_full", "new_empty", "fill_", "zero_")
_OPTIONS = ("dim", "dims", "keepdim", "size")
_COPIES = ("clone", "_to_copy", "copy_", "detach", "alias", "view", "_unsafe_view")


@dataclass(eq=False)
class Value:
    """A copy of a tensor as an op saw it. `source` made it, or last wrote to its memory."""

    data: Tensor
    source: Op | None
    memory: int = 0  # the same for a tensor and its views


@dataclass(eq=False, repr=False)
class Op:
    """One operation. `mark` identifies it on another run's tape, counting calls from the end."""

    name: str
    location: Location | None
    mark: tuple[Any, ...]
    call: int
    inputs: list[Value]
    options: dict[str, Any]
    written: list[Tensor]
    earlier: Op | None  # what last wrote to the memory that this one writes to
    outputs: list[Tensor] = field(default_factory=list)
    scalar: Any = None
    failed: bool = False
    index: int = 0
    is_pointwise: bool = False
    is_random: bool = False
    numbers: list[float] = field(default_factory=list)  # the operands that are no tensors


class Tape:
    """Set `call` before each watched call. A tape that outgrows MAX_BYTES stops, and is `full`."""

    def __init__(self, last_call: int = 0) -> None:
        self.call, self.last_call = 0, last_call
        self.ops: list[Op] = []
        self.marked: dict[tuple[Any, ...], Op] = {}
        self._made: dict[int, tuple[Tensor, Op]] = {}  # holds the tensor, so its id stays unique
        self._wrote: dict[int, Op] = {}
        self._seen: Counter[tuple[Any, ...]] = Counter()
        self._bytes = 0

    @property
    def full(self) -> bool:
        return self._bytes > MAX_BYTES

    def watching(self) -> AbstractContextManager[None]:
        return watching(self._log)

    def value(self, tensor: Tensor) -> Value:
        made = self._made.get(id(tensor))
        sources = [op for op in (made and made[1], self._wrote.get(storage_id(tensor))) if op]
        latest = None if self.full else max(sources, key=lambda op: op.index, default=None)
        return Value(self._copy(tensor), latest, storage_id(tensor))

    def latest(self) -> list[Value]:
        """The last operation's inputs if it failed, and else its outputs."""
        return [
            value
            for op in self.ops[-1:]
            for value in (op.inputs if op.failed else [Value(x, op) for x in op.outputs])
        ]

    def counterpart(self, op: Op) -> Op | None:
        """The operation on this tape that matches one from another run's tape."""
        own = self.marked.get(op.mark)
        counts = len(op.inputs), len(op.outputs)
        return own if own and (len(own.inputs), len(own.outputs)) == counts else None

    def maker(self, tensor: Tensor) -> Op | None:
        """The operation that last returned this very tensor."""
        return self._made.get(id(tensor), (None, None))[1]

    def _copy(self, tensor: Tensor) -> Tensor:
        self._bytes += tensor.numel() * tensor.element_size() + 500
        return tensor.detach().clone()

    def _log(self, operation: Operation) -> Any:
        if self.full:
            return operation.run()
        name, written = operation.name, operation.written
        place = (self.call - self.last_call, current_line(), name)
        self._seen[place] += 1
        inputs = [self.value(tensor) for tensor in operation.inputs]
        earlier = self.value(written[0]).source if written else None
        if written:
            earlier = self._wrote.get(storage_id(written[0]), earlier)
        options = {k: v for k, v in operation.arguments.items() if k in _OPTIONS}
        mark = (*place, self._seen[place])
        if name.endswith(_BLIND):
            inputs = inputs[1:]
        op = Op(name, place[1], mark, self.call, inputs, options, written, earlier, failed=True)
        op.index, self.marked[mark] = len(self.ops), op
        op.is_pointwise, op.numbers = operation.is_pointwise, operation.numbers
        op.is_random = operation.is_random
        self.ops.append(op)
        result = operation.run()
        op.failed, op.scalar = False, result if operation.reads_scalar else None
        for tensor in tensors_in(result):
            op.outputs.append(self._copy(tensor))
            self._made[id(tensor)] = (tensor, op)
        for tensor in written:
            self._wrote[storage_id(tensor)] = op
        return result


def origin(value: Value, is_bad: Callable[[Op, int, Tensor], bool]) -> Op | None:
    """The operation that made a bad value from good inputs. None if it is not on the tape.

    `is_bad` is asked about an operation's inputs, numbered from 0, and outputs, from -1 down.
    """
    op = value.source
    while op is not None:
        if not any(is_bad(op, -1 - i, data) for i, data in enumerate(op.outputs)):
            op = op.earlier  # it wrote to a good part of the same memory
        elif bad := [v for i, v in enumerate(op.inputs) if is_bad(op, i, v.data)]:
            op = bad[0].source
        else:
            return op
    return None


def ancestors(values: Iterable[Value], since: int = 0, stop: Collection[Op] = ()) -> Iterator[Op]:
    """Every operation that the values depend on, back to call number `since` or an op in `stop`."""
    pending, seen = [value.source for value in values], set()
    while pending:
        op = pending.pop()
        if op is not None and op not in seen and op.call >= since:
            seen.add(op)
            if op not in stop:
                pending += [op.earlier, *(value.source for value in op.inputs)]
            yield op


def copies_behind(value: Value) -> list[Op]:
    """The operation that computed a value, and those that have only copied it since."""
    ops = [value.source] if value.source else []
    while ops and ops[-1].name in _COPIES and (source := ops[-1].inputs[-1].source):
        ops.append(source)
    return [op for op in ops if op.call == ops[0].call]
