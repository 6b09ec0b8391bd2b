"""Several traced steps as one compiled call, which writes its frames straight into the batch."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marlspec._compat.graphs import compile_graph
from marlspec.envs.drivers.fused.step import FAULTY, Named, RolloutStep
from marlspec.validation.rules import DONE, TERMINATED, TRUNCATED

# More steps to a graph spread the cost of a call, and take longer to compile.
MOST_STEPS, MOST_NODES, MOST_ELEMENTS = 8, 2000, 2**20
HUGE_BYTES = 2**22
_NEVER_SET = [("data", *flag) for flag in (DONE, TERMINATED, TRUNCATED)]  # on a step's input side


def empty_frames(step: RolloutStep, steps: int) -> Named:
    """A tensor with a time axis for each entry of a step's tensordict."""
    dim, device = step.like.ndim, step.dynamics.plan.device
    frames: Named = {}
    for key, (shape, dtype) in step.forms.items():
        if key[0] != "data":
            continue
        size = (*shape[:dim], steps, *shape[dim:])
        if key in _NEVER_SET:
            frames[key] = torch.zeros(size, dtype=dtype, device=device)
        elif (
            device.type == "cpu" and (count := steps * shape.numel() * dtype.itemsize) >= HUGE_BYTES
        ):
            # NumPy asks for huge pages. Without them, paging in costs more than filling does.
            frames[key] = torch.from_numpy(np.empty(count, np.uint8)).view(dtype).view(size)
        else:
            frames[key] = torch.empty(size, dtype=dtype, device=device)
    return frames


class Chunk:
    """`length` steps. It serves any later trace that gives the same graph."""

    def __init__(
        self, step: RolloutStep, steps: int, cuda_graph: bool, options: dict[str, Any]
    ) -> None:
        self.identity, self.length = _identity(step), _length(step, steps)
        self.dim, self.device = step.like.ndim, step.dynamics.plan.device
        self.kept = [key for key in step.names if key[0] != "data" or key in step.needs]
        self.columns = [key for key in step.names if key[0] == "data" and key not in _NEVER_SET]
        self.passed = [1 + self.kept.index(key) for key in step.needs]
        frames = empty_frames(step, self.length)
        window, inputs = [frames[key] for key in self.columns], [*step.example, *step.constants]

        def play(*tensors: Tensor) -> list[Tensor]:
            values, played = dict(zip(step.needs, tensors)), []
            constants = tensors[len(step.needs) : len(inputs)]
            for _ in range(self.length):
                played.append(values := step(values, constants))
            for key, column in zip(self.columns, tensors[len(inputs) :]):
                column.copy_(torch.stack([frame[key] for frame in played], self.dim))
            kept = (values[key].clone(memory_format=torch.contiguous_format) for key in self.kept)
            return [values[FAULTY].any(), *kept]

        with _progress(f"{type(step.dynamics.env).__name__} with its policy"):
            self.call = compile_graph(play, inputs, window, self.dim, options)
        if cuda_graph and self.device.type == "cuda":
            self.call = CudaReplay(self.call, len(step.needs), len(window))

    def serves(self, step: RolloutStep) -> bool:
        return bool(self.identity == _identity(step))

    def run(self, step: RolloutStep, values: Named, frames: Named, t: int) -> tuple[Named, int]:
        """Play as many whole chunks as fit after time `t`. Returns the last values and time."""
        dim, length, on_cpu = self.dim, self.length, self.device.type == "cpu"
        inputs = [values[key].contiguous() for key in step.needs]
        columns = [frames[key] for key in self.columns]
        count = (columns[0].shape[dim] - t) // length
        windows = (x.narrow(dim, t, count * length).unsafe_split(length, dim) for x in columns)
        for window in zip(*windows):
            outputs = self.call(*inputs, *step.constants, *window)
            inputs, t = [outputs[i] for i in self.passed], t + length
            if on_cpu and outputs[0]:  # elsewhere, looking would wait for the device
                break
        return dict(zip(self.kept, outputs[1:])), t


class CudaReplay:
    """A chunk's call as one CUDA graph, which works on tensors of its own. Untested on a GPU."""

    def __init__(self, call: Any, inputs: int, columns: int) -> None:
        self.call, self.inputs, self.columns = call, inputs, columns
        self.addresses: list[int] | None = None

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        given, window = tensors[: self.inputs], tensors[-self.columns :]
        constants = tensors[self.inputs : -self.columns]
        if (addresses := [x.data_ptr() for x in constants]) != self.addresses:
            self._capture(given, constants, window)
            self.addresses = addresses
        for own, value in zip(self.given, given):
            own.copy_(value)
        self.graph.replay()
        for column, own in zip(window, self.window):
            column.copy_(own)
        return [output.clone() for output in self.outputs]  # the next replay overwrites them

    def _capture(self, given: Any, constants: Any, window: Any) -> None:
        self.given, self.constants = [x.clone() for x in given], constants
        self.window = [x.new_empty(x.shape) for x in window]
        with torch.random.fork_rng([given[0].device]):  # kernels load at their first call
            self.call(*self.given, *(x.clone() for x in constants), *self.window)
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.outputs = self.call(*self.given, *constants, *self.window)


def _identity(step: RolloutStep) -> Any:
    return step.graph.code, step.names, step.needs, step.forms, step.constant_forms


def _length(step: RolloutStep, steps: int) -> int:
    """As many steps as pay, and a divisor of `steps` if one is near: the rest run uncompiled."""
    elements = sum(shape.numel() for shape, _ in step.forms.values())
    most = min(MOST_STEPS, MOST_NODES // len(step.graph.graph.nodes), MOST_ELEMENTS // elements)
    most = min(max(most, 2), steps)
    return next((n for n in range(most, most // 2, -1) if steps % n == 0), most)


@contextmanager
def _progress(name: str) -> Iterator[None]:
    begun = time.perf_counter()
    print(f"marlspec: compiling {name} ...", end="", file=sys.stderr, flush=True)
    try:
        yield
    finally:
        print(f" {time.perf_counter() - begun:.0f} s", file=sys.stderr)
