"""Watching torch's operations, and reading what a failed tensordict write was given."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

# These hand a tensor's values to Python or to another library, and dispatch no operator.
_EXPORTS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr}
_EXPORTS |= {Tensor.__reduce_ex__}
_FROM_LISTS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}


class _Schema(NamedTuple):
    name: str
    defaults: dict[str, Any]
    written: list[str]
    tags: Any


def _calls_functions(operator: Any) -> bool:
    """Whether it is a higher-order operator, which belongs to no family of overloads."""
    return not hasattr(operator, "overloadpacket")


@cache  # reading it takes longer than most operations do
def _schema(operator: Any) -> _Schema:
    if _calls_functions(operator):
        return _Schema(operator.name(), {}, [], ())
    declared, name = operator._schema.arguments, operator.overloadpacket.__name__
    return _Schema(
        name if operator.namespace == "aten" else f"{operator.namespace}.{name}",
        {argument.name: argument.default_value for argument in declared},
        [x.name for x in declared if x.alias_info and x.alias_info.is_write],
        frozenset(operator.tags),
    )


@cache
def _is_composite(operator: Any) -> bool:
    """Whether torch defines it by other operators. Only without autograd is it seen whole."""
    return bool(operator.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd))


class Operation:
    """One call of an ATen operator, not yet run."""

    def __init__(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._operator, self._args, self._kwargs = operator, args, kwargs

    def run(self) -> Any:
        return self._operator(*self._args, **self._kwargs)

    def run_on(self, first: Tensor) -> Any:
        """With another first operand."""
        return self._operator(first, *self._args[1:], **self._kwargs)

    def run_mapped(self, change: Callable[[Tensor], Tensor], **options: Any) -> Any:
        """With every operand changed, and with these `options` in place of the given ones."""

        def changed(x: Any) -> Any:
            if isinstance(x, list | tuple):
                return list(map(changed, x))
            return change(x) if isinstance(x, Tensor) else x

        return self._operator(**{k: changed(x) for k, x in self.arguments.items()} | options)

    def run_in_parts(self) -> Any:
        """Through simpler operators, on copies of what it writes. None if torch knows no way."""
        from torch._decomp import decomposition_table

        parts = decomposition_table.get(self._operator, getattr(self._operator, "impl_aten", None))
        parts = self._operator.decompose if _is_composite(self._operator) else parts

        def spared(x: Any) -> Any:
            return x.clone() if any(x is target for target in self.written) else x

        options = {name: spared(x) for name, x in self._kwargs.items()}
        return parts and parts(*map(spared, self._args), **options)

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
        return torch.Tag.pointwise in _schema(self._operator).tags

    @property
    def is_reduction(self) -> bool:
        return torch.Tag.reduction in _schema(self._operator).tags

    @property
    def is_view(self) -> bool:
        """Whether it gives another view of its first operand's elements."""
        if self.calls_functions or _is_composite(self._operator):  # `reshape` may copy
            return False
        is_in_place = torch.Tag.inplace_view in _schema(self._operator).tags
        is_unmarked = self.name in ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
        return bool(self._operator.is_view or is_in_place or is_unmarked)

    @property
    def calls_functions(self) -> bool:
        """Whether it runs the caller's functions unwatched, as `torch.while_loop` does."""
        return _calls_functions(self._operator)

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in _schema(self._operator).tags

    @property
    def reads_scalar(self) -> bool:
        """Whether it hands a value to Python, as `item`, `bool` and `equal` do."""
        return self.name in ("_local_scalar_dense", "equal", "allclose", "is_nonzero")


class _Dispatching(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, handler: Callable[[Operation], Any]) -> None:
        super().__init__()
        self.handler = handler

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # else the first operation imports the compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _calls_functions(func) and func.name() == "cond":
            condition, if_true, if_false, operands = args
            with self:
                return (if_true if condition else if_false)(*operands)
        return self.handler(Operation(func, args, kwargs or {}))


@contextmanager
def watching(handler: Callable[[Operation], Any]) -> Iterator[None]:
    """Within it, `handler` is given each operation, and must run it.

    Compiled functions run eagerly meanwhile. Otherwise torch would never compile them again.
    """
    may_compile = "torch._dynamo" in sys.modules
    eager = torch.compiler.set_stance("force_eager") if may_compile else nullcontext()
    with eager, _Dispatching(handler):
        yield


class Exports(TorchFunctionMode):
    """Within it, `handler` is given each tensor whose values leave torch with no operation.

    Attributes:
        is_validating: Whether torch is reading values only to refuse bad ones.
    """

    def __init__(self, handler: Callable[[Tensor], object]) -> None:
        super().__init__()
        self.handler, self.is_validating = handler, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_one_hot = func is torch.nn.functional.one_hot
        self.is_validating = is_one_hot and kwargs.get("num_classes", (*args, -1)[1]) != -1
        try:
            result = func(*args, **kwargs)
        finally:
            self.is_validating = False
        lists = [x for x in args if isinstance(x, list | tuple)] if func in _FROM_LISTS else []
        for tensor in args[:1] if func in _EXPORTS else tensors_in(lists):
            self.handler(tensor)
        return result


def whole_of(view: Tensor) -> Tensor:
    """The tensor that this one is a view of, or else itself."""
    return view if view._base is None else view._base


def tensors_in(nested: Any) -> list[Tensor]:
    """Operators take and give tensors alone, or in lists and tuples."""
    if isinstance(nested, list | tuple):
        return [tensor for item in nested for tensor in tensors_in(item)]
    return [nested] if isinstance(nested, Tensor) else []


def storage_id(tensor: Tensor) -> int:
    """The same for a tensor and its views."""
    return id(tensor.untyped_storage()) if tensor.layout is torch.strided else id(tensor)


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
