"""One step compiled inside a C++ loop, and kept on disk for the next process.

Inductor lowers `while_loop`, and can write into a loop's inputs in place; the front end of
`torch.compile` allows no such writes. So the step goes through the front end alone, and the loop
is put around it afterwards.
"""

from __future__ import annotations

import copy
import hashlib
import io
import operator
import platform
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule

from marlspec._compat.versions import needs_torch_internals
from marlspec.compile._compat import cpu_tuning
from marlspec.layout.files import replace_file

aten = torch.ops.aten
Form = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # the shape, the strides and the dtype
Compiled = Callable[..., list[Tensor]]


def form_of(tensor: Tensor) -> Form:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype


def compile_loop(
    step: GraphModule, forms: Sequence[Form], options: dict[str, Any], announce: Any
) -> Compiled:
    """A function of CPU tensors that repeats `step`, which works on them in place.

    The first input is True. The step's one result replaces it, and says whether to go on.
    `announce()` is a context that is entered only if there is compiling to do.
    """
    with needs_torch_internals():
        for node, (shape, _, dtype) in zip(step.graph.find_nodes(op="placeholder"), forms):
            node.meta["val"] = torch.empty(shape, dtype=dtype, device="meta")
        cpu_tuning.use_onednn(step)
        settings = cpu_tuning.settings(step) | inductor_settings(options)
        path = _folder() / _key(step, forms, settings)
        if (call := _stored(path, settings)) is None:
            with announce():
                compiled = _compile(step, forms, settings)
            _store(path, compiled)
            call = compiled.current_callable
    return lambda *tensors: call(list(tensors))  # type: ignore[no-any-return]


def compile_step(step: GraphModule, inputs: Sequence[Tensor], options: dict[str, Any]) -> Compiled:
    """The step alone, with `torch.compile`'s options."""
    backend = options.get("backend", "inductor")
    if backend in ("eager", "aot_eager"):
        return step
    with needs_torch_internals():
        from torch._dynamo.backends.registry import lookup_backend
        from torch._guards import TracingContext, tracing
        from torch._inductor.compile_fx import compile_fx, compile_fx_inner

        mode, fakes = _fakes(list(map(form_of, inputs)), [x.device for x in inputs])

    def inner(lowered: GraphModule, inputs: Sequence[Any], **given: Any) -> Any:
        return compile_fx_inner(_reading_before_writing(lowered), inputs, **given)

    with tracing(TracingContext(mode)):
        if backend != "inductor":
            return lookup_backend(backend)(copy.deepcopy(step), fakes)  # type: ignore[return-value]
        settings = inductor_settings(options) | {"triton.cudagraphs": False}  # the caller replays
        return compile_fx(copy.deepcopy(step), fakes, inner, settings)  # type: ignore[return-value]


def inductor_settings(options: dict[str, Any]) -> dict[str, Any]:
    of_mode = torch._inductor.list_mode_options(options.get("mode", "default"))
    usual = {"size_asserts": False, "emulate_precision_casts": True}  # `.half()` must round
    return usual | of_mode | options.get("options", {})  # type: ignore[no-any-return]


def has_cpp_compiler() -> bool:
    with needs_torch_internals():
        from torch._inductor.cpp_builder import get_cpp_compiler
    try:
        get_cpp_compiler()
    except RuntimeError:
        return False
    return True


def _fakes(forms: Sequence[Form], devices: Sequence[Any]) -> tuple[Any, list[Any]]:
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    with FakeTensorMode(shape_env=ShapeEnv()) as mode:
        return mode, [
            torch.empty_strided(shape, strides, dtype=dtype, device=device)
            for (shape, strides, dtype), device in zip(forms, devices)
        ]


def _compile(step: GraphModule, forms: Sequence[Form], settings: dict[str, Any]) -> Any:
    from torch._guards import TracingContext, tracing
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner
    from torch._inductor.decomposition import select_decomp_table

    results = []

    def with_loop(lowered: GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
        body = _reading_before_writing(cpu_tuning.without_duplicates(lowered))
        results.append(compile_fx_inner(_looped(body), inputs, **options))
        return results[-1]

    mode, fakes = _fakes(forms, ["cpu"] * len(forms))
    for node in step.graph.nodes:
        node.meta = {}  # most of it is of the trace's fake mode
    with (
        tracing(TracingContext(mode)),
        torch._functorch.config.patch(enable_autograd_cache=False),  # type: ignore[attr-defined]
        torch._inductor.config.patch(settings | {"fx_graph_cache": False}),
        cpu_tuning.vectors_only_where_full(),
        cpu_tuning.storing_what_is_broadcast(),
    ):
        compile_fx(step, fakes, with_loop, None, select_decomp_table() | cpu_tuning.DECOMPOSITIONS)
    return results[0]


def _reading_before_writing(module: GraphModule) -> GraphModule:
    """Make what is copied into each input a result of its own, worked out before any is written.

    Inductor drops a plain clone, so `older.copy_(old); old.copy_(new)` would give both the new.
    """
    graph: Any = module.graph
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    for write in writes:
        target, source = write.args[:2]
        is_put = source.target in (aten._unsafe_index_put.default, aten.index_put.default)
        if not (is_put and source.args[0] is target):  # which is done in place
            with graph.inserting_before(writes[0]):
                is_same = graph.call_function(aten.eq.Tensor, (source, source))
                kept = graph.call_function(aten.where.self, (is_same, source, source))
            value = source.meta["val"]
            is_same.meta["val"], kept.meta["val"] = value == value, value.clone()
            write.update_arg(1, kept)
    graph.lint()
    module.recompile()
    return module


def _looped(body: GraphModule) -> GraphModule:
    inputs = body.graph.find_nodes(op="placeholder")
    body.graph.output_node().meta.clear()  # its strides are for the loop to settle

    def with_inputs() -> tuple[Graph, list[Any]]:
        graph = Graph()
        return graph, [graph.node_copy(node) for node in inputs]

    test, given = with_inputs()
    goes_on = test.call_function(aten.clone.default, (given[0],))
    goes_on.meta["val"] = given[0].meta["val"].clone()
    test.output((goes_on,))
    graph, given = with_inputs()
    parts = graph.get_attr("test"), graph.get_attr("body"), (given[0],), (*given[1:],)
    loop = graph.call_function(torch.ops.higher_order.while_loop, parts)
    last = graph.call_function(operator.getitem, (loop, 0))
    last.meta["val"] = given[0].meta["val"].clone()
    loop.meta["val"] = (last.meta["val"],)
    graph.output((last,))
    return GraphModule({"test": GraphModule({}, test), "body": body}, graph)


def _folder() -> Path:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return Path(cache_dir(), "marlspec")


def _key(step: GraphModule, forms: Sequence[Form], settings: dict[str, Any]) -> str:
    """Of all that the generated code depends on, this module's and the tuning's source included."""
    sources = [
        Path(module.__file__ or "").read_bytes() for module in (sys.modules[__name__], cpu_tuning)
    ]
    machine = platform.machine(), torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
    torch_settings = (
        torch.__version__,
        torch.get_default_dtype(),
        torch._inductor.config.save_config_portable(),
    )
    described = step.code, forms, sorted(settings.items()), machine, torch_settings, sources
    return hashlib.sha256(repr(described).encode()).hexdigest()


def _store(path: Path, compiled: Any) -> None:
    """After its SHA-256, since `torch.load` does not notice a changed byte."""
    torch.save((compiled.source_code, dict(compiled.constants or {})), file := io.BytesIO())
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, hashlib.sha256(file.getvalue()).digest() + file.getvalue())


def _stored(path: Path, settings: dict[str, Any]) -> Any:
    """The generated module finds its own built library in Inductor's cache."""
    from torch._inductor.codecache import PyCodeCache

    if not path.exists() or torch._inductor.config.force_disable_caches:
        return None
    # Whatever is wrong with a stored loop, compiling anew replaces it.
    with suppress(Exception), torch._inductor.config.patch(settings):
        checksum, content = (stored := path.read_bytes())[:32], stored[32:]
        if hashlib.sha256(content).digest() == checksum:
            source, constants = torch.load(io.BytesIO(content), weights_only=True)
            return PyCodeCache.load_by_key_path(*PyCodeCache.write(source), attrs=constants).call
    return None
