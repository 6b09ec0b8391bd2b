"""Rewrites of a graph, and Inductor settings, that pay on the CPU for envs and small policies."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

aten = torch.ops.aten

NARROW, VECTOR = 8, 16  # lengths of a last axis
VECTOR_LOOP_ELEMENTS = 2048
BLOCK_ELEMENTS, MOST_BLOCKS = 2**16, 16

# The rational function that Eigen and XLA use, highest power first.
_TANH_ABOVE = (-2.76076847742355e-16, 2.00018790482477e-13, -8.60467152213735e-11,
               5.12229709037114e-08, 1.48572235717979e-05, 6.37261928875436e-04,
               4.89352455891786e-03)  # fmt: skip
_TANH_BELOW = (1.19825839466702e-06, 1.18534705686654e-04, 2.26843463243900e-03,
               4.89352518554385e-03)  # fmt: skip


def quick_tanh(x: Tensor) -> Any:
    """Inductor's own calls a library for each element or vector, and is several times slower."""
    if x.dtype is not torch.float32:
        return NotImplemented
    x = x.clamp(-9, 9)
    square = x * x
    above, below = (reduce(lambda y, c: y * square + c, cs) for cs in (_TANH_ABOVE, _TANH_BELOW))
    return (x * above / below).clamp(-1, 1)


def tiny_addmm(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    """A tiny layer as plain arithmetic, which fuses with its neighbours where BLAS cannot."""
    if max(b.shape) > NARROW or beta != 1 or alpha != 1:
        return NotImplemented
    return sum((a[:, i : i + 1] * b[i] for i in range(len(b))), bias)


def one_sample(weights: Tensor, count: int, replacement: bool = False, **options: Any) -> Any:
    """`multinomial` as a race of exponential draws, since the C++ caller cannot call torch's."""
    if count != 1:
        return NotImplemented
    times = -torch.rand(weights.shape, device=weights.device).clamp(min=1e-30).log()
    return (weights / times).argmax(-1, keepdim=True)


DECOMPOSITIONS: dict[Any, Any] = {
    aten.multinomial.default: one_sample,
    aten.addmm.default: tiny_addmm,
    aten.tanh.default: quick_tanh,
}


def settings(module: GraphModule) -> dict[str, Any]:
    """A C++ caller, and no vector code at all if every tensor is small."""
    values = (node.meta.get("val") for node in module.graph.nodes)
    large = any(isinstance(x, Tensor) and x.numel() >= 4 * VECTOR_LOOP_ELEMENTS for x in values)
    return {"cpp_wrapper": True, "cpp.simdlen": None if large else 1}


@contextmanager
def vectors_only_where_full() -> Iterator[None]:
    """While compiling, leave a loop scalar unless its innermost axis is long enough.

    Inductor vectorises every loop or none. Across the short last axes of envs, such as x and y,
    it gathers and transposes, which costs more than it gains; a policy's layers need the vectors.
    """
    from torch._inductor.codegen.cpp import TilingSelect

    usual = TilingSelect.select_tiling

    def select_tiling(self: Any, functions: Any, sizes: Any) -> Any:
        factors, axes, *rest = usual(self, functions, sizes)
        kept, reduced = max(sizes, key=lambda size: len(size[1]))
        lengths = (*kept, *reduced)
        is_full = len(axes) == 1 and axes[0] % len(lengths) == len(lengths) - 1
        is_full = is_full and (lengths[-1] % VECTOR == 0 or lengths[-1] >= 4 * VECTOR)
        pays = is_full and math.prod(lengths) >= VECTOR_LOOP_ELEMENTS
        return (factors, axes, *rest) if pays else ([], [], *rest)

    TilingSelect.select_tiling = select_tiling  # type: ignore[method-assign,assignment]
    try:
        yield
    finally:
        TilingSelect.select_tiling = usual  # type: ignore[method-assign]


def split_rows(module: GraphModule) -> None:
    """Run each MLP over many rows a block at a time, so that its layers stay in the cache."""
    graph, done = module.graph, set()
    for first in graph.find_nodes(op="call_function", target=aten.addmm.default):
        if first in done or len(chain := _layers_from(first)) < 2:
            continue
        done.update(chain)
        layers = [node.meta["val"] for node in chain if node.target is aten.addmm.default]
        blocks = min(max(x.numel() for x in layers) // BLOCK_ELEMENTS, MOST_BLOCKS)
        if blocks < 4:
            continue
        rows, results = len(layers[0]), []
        size = -(-rows // blocks)
        with graph.inserting_before(chain[-1]):
            for start in range(0, rows, size):
                x = graph.call_function(aten.slice.Tensor, (first.args[1], 0, start, start + size))
                for node in chain:
                    at = 1 if node.target is aten.addmm.default else 0
                    args = (*node.args[:at], x, *node.args[at + 1 :])
                    x = graph.call_function(node.target, args, node.kwargs)  # type: ignore[arg-type]
                results.append(x)
            chain[-1].replace_all_uses_with(graph.call_function(aten.cat.default, (results,)))
    graph.eliminate_dead_code()
    module.recompile()


def _layers_from(first: Node) -> list[Node]:
    """The layers and activations that follow one another from `first`, up to the last layer."""
    chain, length, node = [], 0, first
    rows = len(first.meta["val"])
    previous = first.args[1]
    while True:
        if node.target is aten.addmm.default:
            bias, given, weight = node.args
            is_layer = given is previous and previous not in (bias, weight)
            if not (is_layer and len(node.meta["val"]) == rows and bias.meta["val"].ndim == 1):  # type: ignore[union-attr]
                break
            chain.append(node)
            length = len(chain)
        elif torch.Tag.pointwise in getattr(node.target, "tags", ()):
            if node.all_input_nodes != [previous] or list(node.args).count(previous) != 1:
                break
            if node.args[0] is not previous or node.is_impure():
                break
            chain.append(node)
        elif node.target is not aten.view.default:
            break
        if len(node.users) != 1:
            break
        previous, node = node, next(iter(node.users))
    return chain[:length]
