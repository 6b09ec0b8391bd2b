"""Finds the observer, the user's function that computes an observation, and calls it again."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marlspec._frames import Location
from marlspec.harness.agents.sample import is_per_agent
from marlspec.harness.plays.result import Frame
from marlspec.harness.snapshot import as_tensor
from marlspec.harness.tape.following import is_users, on_calls
from marlspec.layout.validation.foreign import EnvSpecs
from marlspec.layout.validation.tolerance import same
from marlspec.problems import Key

Returned = list[Tensor]  # flat copies of the tensors and arrays that a call returned
_RESUMED = inspect.CO_GENERATOR | inspect.CO_COROUTINE


@dataclass
class Call:
    """One call of a function of the user's. `caller` is None if a library made it."""

    function: FunctionType
    args: list[Any]
    kwargs: dict[str, Any]
    caller: Location | None
    returned: Returned = field(default_factory=list)

    @classmethod
    def of(cls, frame: FrameType) -> Call:
        code, given, back = frame.f_code, inspect.getargvalues(frame), frame.f_back
        values, count = given.locals, code.co_argcount
        cells = tuple(CellType(values.get(name)) for name in code.co_freevars)
        args = [
            *(values[name] for name in given.args[:count]),
            *values.get(given.varargs or "", ()),
        ]
        kwargs = {name: values[name] for name in given.args[count:]} | values.get(
            given.keywords or "", {}
        )
        caller = (back.f_code.co_filename, back.f_lineno) if back and is_users(back) else None
        return cls(FunctionType(code, frame.f_globals, closure=cells), args, kwargs, caller)

    def again(self) -> Returned | None:
        """What the function returns now. None if it fails, or if two calls disagree."""
        try:
            first, second = (tensors_of(self.function(*self.args, **self.kwargs)) for _ in range(2))
        except Exception:
            return None
        return first if same(first, second) else None


@contextmanager
def noting_calls(note: Callable[[Call], object], only: CodeType | None = None) -> Iterator[None]:
    """A context in which `note` gets each call that returns tensors or arrays, as it returns."""
    running: dict[FrameType, Call] = {}

    def handle(frame: FrameType, event: str, result: Any) -> None:
        code = frame.f_code
        if event == "call" and (code == only or (only is None and is_users(frame))):
            if not code.co_flags & _RESUMED and ".0" not in code.co_varnames:  # a comprehension
                running[frame] = Call.of(frame)
        elif event == "return" and (call := running.pop(frame, None)):
            call.returned = tensors_of(result)
            if call.returned:
                note(call)

    with on_calls(handle):
        yield


def tensors_of(result: Any, depth: int = 3) -> Returned:
    if isinstance(result, dict | list | tuple):
        items = result.values() if isinstance(result, dict) else result
        return [x for item in items for x in tensors_of(item, depth - 1)] if depth else []
    tensor = as_tensor(np.array(result) if isinstance(result, np.ndarray) else result)
    if tensor is None or tensor.is_complex():
        return []
    return [tensor.detach().to("cpu", torch.float32, copy=True).flatten()]


class Observations:
    """The observations of one frame, whole and by agent, flattened as in `Returned`."""

    def __init__(self, specs: EnvSpecs, frame: Frame) -> None:
        self._by_size: dict[int, list[tuple[Key, Tensor]]] = {}
        for leaf in specs.of("observation"):
            if (value := frame.tensors.get(leaf.key)) is not None and value.shape == leaf.shape:
                parts = [value, *(value.unbind(leaf.lead - 1) if is_per_agent(leaf) else ())]
                for part in (x.float().flatten() for x in parts):
                    if (part != part[:1]).any() or (part.numel() == 1 and part.frac().any()):
                        self._by_size.setdefault(part.numel(), []).append((leaf.key, part))

    def keys_in(self, returned: Returned) -> dict[int, Key]:
        """The key of each returned tensor that is an observation, by the tensor's index."""
        candidates = (
            (i, x, known) for i, x in enumerate(returned) for known in self._by_size.get(len(x), ())
        )
        return {i: key for i, part, (key, value) in candidates if same(part, value)}


def observers(calls: list[Call], seen: Observations) -> list[CodeType]:
    """The functions that returned an observation which they were not given, the earliest first."""
    codes = (
        call.function.__code__
        for call in calls
        if seen.keys_in(call.returned) and not _passes_on(call, seen)
    )
    return list(dict.fromkeys(codes))


def _passes_on(call: Call, seen: Observations) -> bool:
    given = seen.keys_in(tensors_of(call.args, 1))
    return set(seen.keys_in(call.returned).values()) <= set(given.values())
