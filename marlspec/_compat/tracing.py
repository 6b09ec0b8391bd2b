"""Watching torch's operations, and reading what a failed tensordict write was given."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


class _Schema(NamedTuple):
    name: str
    defaults: dict[str, Any]
    written: list[str]
    is_pointwise: bool
    is_random: bool


@cache  # reading it takes longer than most operations do
def _schema(operator: Any) -> _Schema:
    declared = operator._schema.arguments
    return _Schema(
        operator.overloadpacket.__name__,
        {argument.name: argument.default_value for argument in declared},
        [x.name for x in declared if x.alias_info and x.alias_info.is_write],
        torch.Tag.pointwise in operator.tags,
        torch.Tag.nondeterministic_seeded in operator.tags,
    )


class Operation:
    """One call of an ATen operator, not yet run."""

    def __init__(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._operator, self._args, self._kwargs = operator, args, kwargs

    def run(self) -> Any:
        return self._operator(*self._args, **self._kwargs)

    def run_on(self, first: Tensor) -> Any:
        """With another first operand."""
        return self._operator(first, *self._args[1:], **self._kwargs)

    @property
    def name(self) -> str:
        return _schema(self._operator).name

    @property
    def arguments(self) -> dict[str, Any]:
        """By name, with defaults filled in."""
        defaults = _schema(self._operator).defaults
        return defaults | dict(zip(defaults, self._args)) | self._kwargs

    @property
    def inputs(self) -> list[Tensor]:
        return tensors_in([*self._args, *self._kwargs.values()])

    @property
    def written(self) -> list[Tensor]:
        """The inputs that it changes in place."""
        return tensors_in([self.arguments[name] for name in _schema(self._operator).written])

    @property
    def numbers(self) -> list[float]:
        return [arg for arg in self._args if type(arg) in (int, float)]

    @property
    def is_pointwise(self) -> bool:
        return _schema(self._operator).is_pointwise

    @property
    def is_random(self) -> bool:
        return _schema(self._operator).is_random

    @property
    def reads_scalar(self) -> bool:
        """Whether it hands a value to Python, as `item`, `bool` and `equal` do."""
        return self.name in ("_local_scalar_dense", "equal", "allclose", "is_nonzero")


class Watching(TorchDispatchMode):
    """Within it, `handler` is given each operation, and must run it."""

    def __init__(self, handler: Callable[[Operation], Any]) -> None:
        super().__init__()
        self.handler = handler

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # else the first operation imports the compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.handler(Operation(func, args, kwargs or {}))


def tensors_in(nested: Any) -> list[Tensor]:
    """Operators take and give tensors alone, or in lists and tuples."""
    if isinstance(nested, list | tuple):
        return [tensor for item in nested for tensor in tensors_in(item)]
    return [nested] if isinstance(nested, Tensor) else []


def storage_id(tensor: Tensor) -> int:
    """The same for a tensor and its views."""
    return int(tensor.untyped_storage()._cdata) if tensor.layout is torch.strided else id(tensor)


def failed_calls(error: BaseException) -> list[tuple[torch.nn.Module, list[Tensor]]]:
    """The modules that were running when `error` was raised, outermost first, and their inputs."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    calls = (frame.f_locals for frame in frames if frame.f_code.co_name == "_call_impl")
    return [(c["self"], [arg for arg in c["args"] if isinstance(arg, Tensor)]) for c in calls]


def refused_entry(error: BaseException) -> tuple[str, Tensor, torch.Size] | None:
    """The name and value that a tensordict refused, and its batch size, if that is the error."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        holder, key, value = map(frame.f_locals.get, ("self", "key", "value"))
        if isinstance(holder, TensorDictBase) and isinstance(value, Tensor) and key:
            if value.shape[: holder.ndim] == holder.batch_size:
                return None
            return key if isinstance(key, str) else key[-1], value, holder.batch_size
    return None
