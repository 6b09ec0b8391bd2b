"""Fake tensors whose sizes are symbols, and the conditions that running code puts on them."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import sympy
from torch import Tensor
from torch.overrides import TorchFunctionMode

from marlspec._compat.versions import needs_torch_internals


def needs_values(error: BaseException) -> bool:
    """Whether it is what fake tensors raise where code needs their values."""
    kinds = ("DataDependentOutput", "DynamicOutputShape", "GuardOnDataDependent")
    return any(cls.__name__.startswith(kinds) for cls in type(error).__mro__)


class NeedsNumpy(Exception):
    """A fake tensor was turned into an array."""


class _OnFakeTensors(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.numpy, Tensor.__array__):
            raise NeedsNumpy
        if func is Tensor.clone and not kwargs:  # there are no values to copy, and this is faster
            return args[0].detach()
        return func(*args, **(kwargs or {}))


class _Guards(list[Any]):
    def __init__(self, notify: Callable[[Any], None]) -> None:
        self.notify = notify

    def append(self, guard: Any) -> None:
        super().append(guard)
        self.notify(guard.expr)


@contextmanager
def symbolic(hints: Mapping[str, int], on_guard: Callable[[Any], None]) -> Iterator[dict[str, Any]]:
    """Within it tensors are fake. It gives a symbol for each hint above 1, and 1 for the rest.

    Branches go the way that the hints do, and `on_guard` gets each condition that this assumes,
    as a SymPy relation between symbols of the hints' names.
    """
    with needs_torch_internals("prove"):
        from torch._dynamo.source import ConstantSource
        from torch._subclasses.fake_tensor import FakeTensorMode
        from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
    shapes: Any = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
    # Only torch's logs want the frame, and finding it imports the exporter, which takes a second.
    shapes._get_user_frame = lambda: None
    sizes: dict[str, Any] = dict(hints)
    names: dict[Any, Any] = {}
    for name, hint in hints.items():
        if hint > 1:
            symbol = shapes.create_symbol(
                hint, ConstantSource(f"size{len(names)}"), DimDynamic.DYNAMIC
            )
            sizes[name] = shapes.create_symintnode(symbol, hint=hint)
            names[symbol] = sympy.Symbol(name, integer=True, positive=True)
    shapes.guards = _Guards(lambda condition: on_guard(condition.xreplace(names)))
    log = logging.getLogger("torch._subclasses.fake_tensor")  # it prints each failure it raises
    was_disabled, log.disabled = log.disabled, True
    mode = FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True)
    mode.cache_enabled = False  # with symbols, filing a result takes longer than working it out
    try:
        with mode, _OnFakeTensors():
            yield sizes
    finally:
        log.disabled = was_disabled
    if any(shapes.deferred_runtime_asserts.values()):
        raise NotImplementedError("torch left a condition on sizes to be checked at run time")
