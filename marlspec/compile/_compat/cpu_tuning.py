"""Rewrites of a graph, and Inductor settings, that pay on the CPU for envs and small policies."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import reduce
from itertools import accumulate
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

aten = torch.ops.aten

NARROW, VECTOR = 8, 16  # lengths of a last axis
VECTOR_LOOP_ELEMENTS = 2048
MANY_READS = 4  # of each element, which repay a pass to store it
FREE_OPS = 2  # a load and a cast, which storing would not save
_CONTIGUOUS: Any = {"memory_format": torch.contiguous_format}
LARGE_LAYER = 3 * 2**20  # multiplications, which outweigh the 40 µs of a call to oneDNN

# The rational function that Eigen and XLA use, highest power first.
_TANH_ABOVE = (-2.76076847742355e-16, 2.00018790482477e-13, -8.60467152213735e-11,
               5.12229709037114e-08, 1.48572235717979e-05, 6.37261928875436e-04,
               4.89352455891786e-03)  # fmt: skip
_TANH_BELOW = (1.19825839466702e-06, 1.18534705686654e-04, 2.26843463243900e-03,
               4.89352518554385e-03)  # fmt: skip
_TANH_REACH = 7.90531110763549805  # it gives exactly 1 here, and no more than 1 below


def quick_tanh(x: Tensor) -> Any:
    """Inductor's own calls a library for each element or vector, and is several times slower."""
    if x.dtype is not torch.float32:
        return NotImplemented
    x = x.clamp(-_TANH_REACH, _TANH_REACH)
    square = x * x
    above, below = (reduce(lambda y, c: y * square + c, cs) for cs in (_TANH_ABOVE, _TANH_BELOW))
    return x * above / below


def tiny_addmm(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    """A tiny layer as plain arithmetic, which fuses with its neighbours where BLAS cannot."""
    if max(b.shape) > NARROW or beta != 1 or alpha != 1:
        return NotImplemented
    return sum((a[:, i : i + 1] * b[i] for i in range(len(b))), bias)


def one_sample(weights: Tensor, count: int, replacement: bool = False, **options: Any) -> Any:
    """`multinomial` from one uniform draw, since the C++ caller cannot call torch's."""
    if count != 1:
        return NotImplemented
    weights = weights.to(torch.promote_types(weights.dtype, torch.float32))
    if weights.shape[-1] <= VECTOR:  # written out, since cumsum is a call that fuses with nothing
        sums = torch.stack(list(accumulate(weights.unbind(-1))), -1)
    else:
        sums = weights.cumsum(-1)
    total = sums[..., -1:]
    drawn = total * torch.rand(total.shape, dtype=total.dtype, device=total.device)
    return ((sums <= drawn) & (sums < total)).sum(-1, keepdim=True)  # the draw may round up


def tiny_sort(x: Tensor, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    """A stable sort of a few values by counting, where torch's costs 100 ns for each row."""
    if not x.ndim or not 0 < x.shape[dim] <= NARROW or x.dtype is torch.bool:
        return NotImplemented

    def precedes(a: Tensor, b: Tensor) -> Tensor:
        a, b = (b, a) if descending else (a, b)
        return (a < b) | (b.isnan() & ~a.isnan()) if x.is_floating_point() else a < b

    x = x.movedim(dim, -1)
    places = torch.arange(x.shape[-1], device=x.device)
    # [..., item, other]
    item, other = x.unsqueeze(-1), x.unsqueeze(-2)
    is_before = precedes(other, item) | (~precedes(item, other) & (places < places[:, None]))
    order = ((is_before.sum(-1).unsqueeze(-2) == places[:, None]) * places).sum(-1)
    return x.gather(-1, order).movedim(-1, dim), order.movedim(-1, dim)


def floor_divide(a: Any, b: Any, rounding_mode: str | None = "floor") -> Any:
    """As in Python and eager torch. Inductor floors a rounded quotient, so its 0.5 // 0.1 is 5."""
    if rounding_mode != "floor" or not torch.result_type(a, b).is_floating_point:
        return NotImplemented
    rest = torch.fmod(a, b)  # which is exact
    whole = ((a - rest) / b).round() - (rest / b < 0).to(rest.dtype)
    return whole.where(rest.isfinite(), (a / b).floor())


DECOMPOSITIONS: dict[Any, Any] = {
    aten.floor_divide.default: lambda a, b: torch.div(a, b, rounding_mode="floor"),
    aten.div.Tensor_mode: floor_divide,
    aten.multinomial.default: one_sample,
    aten.sort.default: tiny_sort,
    aten.sort.stable: tiny_sort,
    aten.addmm.default: tiny_addmm,
    aten.tanh.default: quick_tanh,
}


def _fills_vectors(lengths: Sequence[int]) -> bool:
    if math.prod(lengths) < VECTOR_LOOP_ELEMENTS:
        return False
    return bool(lengths[-1] % VECTOR == 0 or lengths[-1] >= 4 * VECTOR)


def settings(module: GraphModule) -> dict[str, Any]:
    """A C++ caller, and no vector code, which compiles slowly, unless there is a wide layer."""
    nodes = (x for x in module.graph.nodes if torch.Tag.pointwise in getattr(x.target, "tags", ()))
    values = (node.meta.get("val") for node in nodes)
    is_wide = any(isinstance(x, Tensor) and x.ndim > 1 and _fills_vectors(x.shape) for x in values)
    return {
        "cpp_wrapper": True,
        # The caller only allocates, and optimising it in full takes minutes for a long step.
        "cpp_wrapper_build_separate": True,
        "cpp.simdlen": None if is_wide else 1,
        "pattern_matcher": False,  # its patterns are for large networks, and take seconds to seek
        "max_fusion_buffer_group_pairwise_attempts": 8,
        "fallback_random": True,  # torch's own generator is the faster on a CPU
        "realize_opcount_threshold": 24,  # a longer formula is stored, if it has two readers
        "assert_indirect_indexing": False,  # `SafeOperands` has put every index in its range
    }


def without_duplicates(module: GraphModule) -> GraphModule:
    """A hook's own loop is unrolled, and repeats all that does not change within it.

    The graph must write to its inputs only at its end. Torch's own pass would also merge two
    draws of any distribution that it does not list.
    """
    known: dict[str, Node] = {}
    for node in list(module.graph.nodes):
        op: Any = node.target
        is_pure = getattr(op, "namespace", "") in ("aten", "prims") and not (
            op._schema.is_mutable or torch.Tag.nondeterministic_seeded in op.tags
        )
        # A node's text is its name, and a number's tells 1 from 1.0 and from True.
        if (
            is_pure
            and (first := known.setdefault(f"{op}{node.args}{node.kwargs}", node)) is not node
        ):
            node.replace_all_uses_with(first)
            module.graph.erase_node(node)
    return module


def store_once(node: Node, value: Tensor) -> Node:
    """Make Inductor keep a wide result, which it would work out anew for each of its readers."""
    with node.graph.inserting_before(node.next):
        dense = node.graph.call_function(aten.clone.default, (node,), _CONTIGUOUS)
        kept = node.graph.call_function(
            aten.as_strided.default, (dense, value.shape, value.stride())
        )
    node.replace_all_uses_with(kept, lambda user: user is not dense)
    return kept


def vectors_only_where_full() -> AbstractContextManager[Any]:
    """While compiling, leave a loop scalar unless its innermost axis is long enough.

    Inductor vectorises every loop or none. Across the short last axes of envs, such as x and y,
    it gathers and transposes, which costs more than it gains; a policy's layers need the vectors.
    """
    from torch._inductor.codegen.cpp import CppKernelProxy
    from torch._inductor.cpu_vec_isa import invalid_vec_isa

    usual = CppKernelProxy.codegen_nodes

    def codegen_nodes(self: Any, nodes: Any) -> Any:
        kept, reduced = max((node.group[1] for node in nodes), key=lambda size: len(size[1]))
        # A vector of booleans is stored one element at a time, ten times slower than a plain loop.
        stores_flags = any(x.node.get_dtype() is torch.bool and not x.is_reduction() for x in nodes)
        if stores_flags or not _fills_vectors((*kept, *reduced)):
            self.picked_vec_isa = invalid_vec_isa
        return usual(self, nodes)

    return patch.object(CppKernelProxy, "codegen_nodes", codegen_nodes)


def storing_what_is_broadcast() -> AbstractContextManager[Any]:
    """While compiling, work out what each agent has once, and not again for each pair of agents."""
    from torch._inductor.ir import Pointwise, StorageBox

    usual = StorageBox.mark_reuse

    def mark_reuse(self: Any, users: int, **options: Any) -> None:
        is_reused = users >= MANY_READS and isinstance(self.data, Pointwise)
        if is_reused and self.num_reads() and self.data.inner_fn_opcount().num_ops > FREE_OPS:
            self.realize()
        usual(self, users, **options)

    return patch.object(StorageBox, "mark_reuse", mark_reuse)


# An operator of our own, since Inductor calls oneDNN's only for weights that never change.
# A call through `torch.library.custom_op` takes longer than a small layer does.
torch.library.define("marlspec::layer", "(Tensor rows, Tensor weight, Tensor bias) -> Tensor")


@torch.library.impl("marlspec::layer", "cpu")
def _layer(rows: Tensor, weight: Tensor, bias: Tensor) -> Any:
    """The activation is left to Inductor: with AVX2, oneDNN's tanh takes six times as long."""
    return torch.ops.mkldnn._linear_pointwise(rows, weight.T, bias.contiguous(), "none", [], "")


@torch.library.register_fake("marlspec::layer")
def _(rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return rows.new_empty(len(rows), weight.shape[1])


def use_onednn(module: GraphModule) -> None:
    """Give each large layer to oneDNN, which is quicker there than BLAS."""
    layers = module.graph.find_nodes(op="call_function", target=aten.addmm.default)
    for node in layers if torch.backends.mkldnn.is_available() else ():
        bias, rows, weight = node.args
        b, x, w = (operand.meta["val"] for operand in node.args)
        is_plain = b.shape == w.shape[1:] and x.dtype is torch.float32 and not node.kwargs
        if is_plain and x.numel() * w.shape[1] >= LARGE_LAYER:
            node.target, node.args = torch.ops.marlspec.layer.default, (rows, weight, bias)
    module.recompile()
