"""Watching torch's operations, and reading what a failed tensordict write was given."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Operation:
    """One call of an ATen operator, not yet run."""

    def __init__(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._operator, self._args, self._kwargs = operator, args, kwargs

    def run(self) -> Any:
        return self._operator(*self._args, **self._kwargs)

    @property
    def name(self) -> str:
        return str(self._operator.overloadpacket.__name__)

    @property
    def arguments(self) -> dict[str, Any]:
        """By name, with defaults filled in."""
        declared = self._operator._schema.arguments
        given = dict(zip((a.name for a in declared), self._args)) | self._kwargs
        return {a.name: given.get(a.name, a.default_value) for a in declared}

    @property
    def inputs(self) -> list[Tensor]:
        return tensors_in((self._args, self._kwargs))

    @property
    def written(self) -> list[Tensor]:
        """The inputs that it changes in place."""
        declared = self._operator._schema.arguments
        names = [a.name for a in declared if a.alias_info and a.alias_info.is_write]
        return tensors_in([self.arguments[name] for name in names])

    @property
    def numbers(self) -> list[float]:
        return [arg for arg in self._args if type(arg) in (int, float)]

    @property
    def is_pointwise(self) -> bool:
        return torch.Tag.pointwise in self._operator.tags

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self._operator.tags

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
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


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
