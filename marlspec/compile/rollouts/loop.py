"""A traced step, repeated until a batch is full, a check fails or the spares run out."""

from __future__ import annotations

import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from marlspec.compile._compat.cpu_tuning import store_once
from marlspec.compile._compat.loops import compile_loop, compile_step, form_of
from marlspec.compile.rollouts.frames import never_set
from marlspec.compile.rollouts.spares import USED
from marlspec.compile.rollouts.step import RolloutStep
from marlspec.compile.rollouts.values import ENDED, Named
from marlspec.problems import Key

aten = torch.ops.aten
WIDE = 32  # values for one env; so many are quicker to store and copy than to work out twice
ANY_ROWS = 2**40  # what the compiler is told of a batch's length, so that one kernel serves all
FAILED = ("failed",)  # the number of the trace's first check to fail, or 0
GOES_ON, TIME, STEPS = ("goes on",), ("time",), ("steps",)


def identity_of(step: RolloutStep) -> Any:
    """Equal for two traces that one loop can serve."""
    constants = [(*form_of(x), x.device) for x in step.trace.constants]
    return step.trace.graph.code, step.names, step.needs, step.forms, constants


def loop_for(step: RolloutStep, cuda_graph: bool, options: dict[str, Any]) -> Loop:
    on_cpu = step.dynamics.plan.device.type == "cpu"
    if on_cpu and options.get("backend", "inductor") == "inductor":
        try:
            return NativeLoop(step, options)
        except Exception as error:  # Inductor's C++ caller lacks some of what its Python one has
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            warnings.warn(
                f"torch {torch.__version__} cannot compile this step inside a loop, so it is "
                f"called from Python, which is slower. {cause}",
                stacklevel=5,
            )
    return PythonLoop(step, cuda_graph, options)


class Loop:
    """Plays steps into the frames of a batch."""

    def __init__(self, step: RolloutStep) -> None:
        self.identity, self.dim = identity_of(step), step.like.ndim
        self.announce = partial(_progress, f"{type(step.dynamics.env).__name__} with its policy")
        zeros = never_set(step)
        self.columns = [key for key in step.names if key[0] == "data" and key not in zeros]

    def run(self, step: RolloutStep, values: Named, frames: Named, t: int) -> tuple[Named, int]:
        """Play at least the step at time `t`. Returns the last values, and the time after them."""
        raise NotImplementedError


class PythonLoop(Loop):
    """Calls the compiled step from Python. Off the CPU it plays on past a fault, with no wait."""

    def __init__(self, step: RolloutStep, cuda_graph: bool, options: dict[str, Any]) -> None:
        super().__init__(step)
        inputs = [*(step.example[key] for key in step.needs), *step.trace.constants]
        with self.announce(), step.without_autocast():
            self.call = compile_step(step.trace.graph, inputs, options)
        if cuda_graph and inputs[0].is_cuda:
            self.call = CudaReplay(self.call, len(step.needs))

    def run(self, step: RolloutStep, values: Named, frames: Named, t: int) -> tuple[Named, int]:
        results = self.call(
            *(values[key].contiguous() for key in step.needs), *step.trace.constants
        )
        new = dict(zip(step.names, results))
        for key in self.columns:
            frames[key].select(self.dim, t).copy_(new[key])
        # A result may be a view of a buffer, which the next step changes.
        new = {key: x.clone() if step.trace.written else x for key, x in new.items()}
        failed, earlier = results[len(step.names)], values.get(FAILED)
        new[FAILED] = failed if earlier is None else earlier.where(earlier > 0, failed)
        return values | new, t + 1


class NativeLoop(Loop):
    """The whole loop is C++. Each step writes its frame into the batch, and its values in place."""

    def __init__(self, step: RolloutStep, options: dict[str, Any]) -> None:
        super().__init__(step)
        is_read = {*step.needs, ENDED}
        self.carried = [key for key in step.names if key[0] != "data" or key in is_read]
        self.spares = [key for key in step.needs if key[0] == "spare"]
        self.envs = step.like.numel()
        self.widths = {key: step.example[key].numel() // self.envs for key in self.columns}
        given = self._inputs(step, step.example, 0, 1)
        forms = {name: form_of(tensor) for name, tensor in given.items()}
        for key, width in self.widths.items():
            forms[("column", *key)] = (ANY_ROWS, width), (max(width, 1), 1), step.example[key].dtype
        graph = self._graph(step, list(forms))
        with step.without_autocast():
            self.call = compile_loop(graph, list(forms.values()), options, self.announce)

    def run(self, step: RolloutStep, values: Named, frames: Named, t: int) -> tuple[Named, int]:
        steps = frames[ENDED].shape[self.dim]
        given = self._inputs(step, values, t, steps)
        columns = (frames[key].view(self.envs * steps, width) for key, width in self.widths.items())
        self.call(*given.values(), *columns)
        return values | {key: given[key] for key in (*self.carried, FAILED)}, int(given[TIME])

    def _inputs(self, step: RolloutStep, values: Named, t: int, steps: int) -> Named:
        return (
            {GOES_ON: torch.tensor(True), TIME: torch.tensor(t), STEPS: torch.tensor(steps)}
            | {FAILED: torch.tensor(0)}
            | {
                key: values[key].clone(memory_format=torch.contiguous_format)
                for key in self.carried
            }
            | {key: values[key].contiguous() for key in self.spares}
            | {("constant", str(i)): tensor for i, tensor in enumerate(step.trace.constants)}
        )

    def _graph(self, step: RolloutStep, names: list[Key]) -> GraphModule:
        """The step, as a function of `_inputs` and the columns that says whether to go on."""
        graph, source = Graph(), step.trace.graph.graph
        given = {name: graph.placeholder(f"input{i}") for i, name in enumerate(names)}
        inputs = [
            *(given[key] for key in step.needs),
            *(x for k, x in given.items() if k[0] == "constant"),
        ]
        results: Any = graph.graph_copy(
            source, dict(zip(source.find_nodes(op="placeholder"), inputs))
        )

        def op(target: Any, *args: Any, **kwargs: Any) -> Node:
            return graph.call_function(target, args, kwargs)

        stored: dict[Node, Node] = {}
        for key, node in zip(step.names, results):
            if self.widths.get(key, 0) >= WIDE and node.op != "placeholder" and node not in stored:
                stored[node] = store_once(node, step.example[key])
        results = [stored.get(node, node) for node in results]
        # Copies, since a result may be a view of an input that is about to be overwritten.
        new = {key: op(aten.clone.default, x) for key, x in zip((*step.names, FAILED), results)}
        new[TIME] = op(aten.add.Tensor, given[TIME], 1)
        numbers = op(aten.arange.default, self.envs, device="cpu")
        rows = op(aten.add.Tensor, op(aten.mul.Tensor, numbers, given[STEPS]), given[TIME])
        for key, width in self.widths.items():
            column = given[("column", *key)]
            frame = op(aten.reshape.default, new[key], [self.envs, width])
            written = op(aten._unsafe_index_put.default, column, [rows], frame)
            op(aten.copy_.default, column, written)
        stops = op(aten.ge.Tensor, new[TIME], given[STEPS])
        lacking = [op(aten.bitwise_and.Tensor, new[USED], new[ENDED])] if USED in new else []
        for reasons in (new[FAILED], *lacking):
            stops = op(aten.bitwise_or.Tensor, stops, op(aten.any.default, reasons))
        for key in (*self.carried, FAILED, TIME):
            op(aten.copy_.default, given[key], new[key])
        graph.output((op(aten.logical_not.default, stops),))
        return GraphModule(step.trace.graph, graph)


class CudaReplay:
    """A step as one CUDA graph, which works on inputs of its own. Untested on a GPU."""

    def __init__(self, call: Any, inputs: int) -> None:
        self.call, self.inputs = call, inputs
        self.addresses: list[int] | None = None

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        given, constants = tensors[: self.inputs], tensors[self.inputs :]
        with torch.cuda.device(given[0].device):  # a graph belongs to the current device
            if (addresses := [x.data_ptr() for x in constants]) != self.addresses:
                self._capture(given, constants)
                self.addresses = addresses
            for own, value in zip(self.given, given):
                own.copy_(value)
            self.graph.replay()
        return [output.clone() for output in self.outputs]  # the next replay overwrites them

    def _capture(self, given: Any, constants: Any) -> None:
        self.given, self.constants = [x.clone() for x in given], constants
        # Kernels and workspaces load at their first call, which torch wants on another stream.
        stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        stream.wait_stream(torch.cuda.current_stream())
        with torch.random.fork_rng([given[0].device]), torch.cuda.stream(stream):
            self.call(*(x.clone() for x in (*given, *constants)))
        torch.cuda.current_stream().wait_stream(stream)
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, stream=stream):
            self.outputs = self.call(*self.given, *constants)


@contextmanager
def _progress(name: str) -> Iterator[None]:
    begun = time.perf_counter()
    print(f"marlspec: compiling {name} ...", end="", file=sys.stderr, flush=True)
    try:
        yield
    finally:
        print(f" {time.perf_counter() - begun:.0f} s", file=sys.stderr)
