"""Tracing a function into a graph, and compiling that with no guards."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from marlspec._compat import cpu_tuning


@contextmanager
def _as_compiling() -> Iterator[None]:
    """As under `torch.compile`, libraries then leave out checks that read a tensor's values."""
    validating = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        with torch.compiler._compile_session_context():
            yield
    finally:
        Distribution.set_default_validate_args(validating)


def trace(
    function: Callable[..., list[Tensor]], inputs: Sequence[Tensor]
) -> tuple[torch.fx.GraphModule, list[int], list[Tensor]]:
    """The graph, which of `inputs` it takes, and the tensors that it takes after those.

    The last are the tensors that `function` found elsewhere, such as weights.
    """
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx

    # With no ShapeEnv, an operation whose shape depends on values raises, at the user's line.
    with FakeTensorMode(allow_non_fake_inputs=True) as mode, _as_compiling():
        module = make_fx(function)(*(mode.from_tensor(x).clone() for x in inputs))
    graph = module.graph
    graph.eliminate_dead_code()
    given = graph.find_nodes(op="placeholder")
    lifted: dict[int, tuple[Tensor, torch.fx.Node]] = {}
    last = given[-1]
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(tensor := attrgetter(node.target)(module), Tensor):
            if id(tensor) not in lifted:
                with graph.inserting_after(last):
                    last = graph.placeholder(f"constant{len(lifted)}")
                last.meta["val"] = mode.from_tensor(tensor)
                lifted[id(tensor)] = tensor, last
            node.replace_all_uses_with(lifted[id(tensor)][1])
            graph.erase_node(node)
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.lift_fresh_copy.default):
        node.target = torch.ops.aten.clone.default
    used = [i for i, node in enumerate(given) if node.users]
    for node in given:
        if not node.users:
            graph.erase_node(node)
    graph.set_codegen(torch.fx.graph.CodeGen())
    module = torch.fx.GraphModule(module, graph)
    if inputs[0].is_cpu:
        cpu_tuning.split_rows(module)
    return module, used, [tensor for tensor, _ in lifted.values()]


def compile_graph(
    function: Callable[..., list[Tensor]],
    inputs: Sequence[Tensor],
    windows: Sequence[Tensor],
    dim: int,
    options: dict[str, Any],
) -> Callable[..., list[Tensor]]:
    """Compile a function of tensors like `inputs` and `windows`, with `torch.compile`'s options.

    Each window is a slice, along `dim`, of a contiguous tensor of any length.
    """
    from torch._dynamo.backends.registry import lookup_backend
    from torch._dynamo.source import LocalSource
    from torch._guards import TracingContext, tracing
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

    backend = options.get("backend", "inductor")
    if backend in ("eager", "aot_eager"):
        return function
    shapes, device = ShapeEnv(), inputs[0].device

    def any_stride(name: str, example: int) -> Any:
        symbol = shapes.create_symbol(example, LocalSource(name), DimDynamic.DYNAMIC)
        return shapes.create_symintnode(symbol, hint=example, source=LocalSource(name))

    strides: list[Any] = [x.stride() for x in inputs]
    for i, x in enumerate(windows):
        free = (any_stride(f"window{i}_{d}", 64 * x.stride(d)) for d in range(dim))
        strides.append((*free, *x.stride()[dim:]))
    with FakeTensorMode(shape_env=shapes) as mode:
        fakes: list[Any] = [
            torch.empty_strided(x.shape, stride, dtype=x.dtype, device=x.device)
            for x, stride in zip([*inputs, *windows], strides)
        ]
    on_cpu = device.type == "cpu"
    module = make_fx(function, cpu_tuning.DECOMPOSITIONS if on_cpu else {}, "symbolic")(*fakes)
    with tracing(TracingContext(mode)), cpu_tuning.vectors_only_where_full():
        if backend != "inductor":
            return lookup_backend(backend)(module, fakes)  # type: ignore[return-value]
        settings = torch._inductor.list_mode_options(options.get("mode", "default"))
        settings = settings | {"triton.cudagraphs": False}  # the caller replays whole chunks
        settings |= {"size_asserts": False} | (cpu_tuning.settings(module) if on_cpu else {})
        return torch._inductor.compile(module, fakes, settings | options.get("options", {}))  # type: ignore[no-any-return]


def has_cpp_compiler() -> bool:
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except RuntimeError:
        return False
    return True
