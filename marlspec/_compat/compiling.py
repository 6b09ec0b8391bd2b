"""What marlspec relies on in torch.compile's caching."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torchrl import compile_with_warmup


def compile_apart(
    function: Callable[..., Any], cuda_graph: bool, options: dict[str, Any]
) -> Callable[..., Any]:
    """Compile with a cache of its own, and with settings that suit many small tensors.

    Dynamo keeps a few graphs for each code object, then falls back to eager. Envs that shared
    one code object would use up that allowance between them.

    What the function's first argument holds must never change, and is not guarded.
    """
    first = function.__code__.co_varnames[0]
    settings: dict[str, Any] = {"guard_filter_fn": partial(_guards_to_keep, first)}
    if options.get("backend", "inductor") == "inductor":
        settings |= {
            "fallback_random": True,  # faster on the CPU, and seeded runs draw as in eager mode
            "cpp.simdlen": 1,  # vectorising last axes of 2 or 4 costs more than it gains
            "size_asserts": False,  # the guards have checked them
            "triton.cudagraphs": cuda_graph,
        }
    if "mode" not in options:
        options = options | {"options": settings | options.get("options", {})}
    apart = FunctionType(function.__code__.replace(), function.__globals__)
    return compile_after_warmup(apart, **{"dynamic": False, **options})


def compile_after_warmup(function: Any, warmup: int | None = None, **options: Any) -> Any:
    """`torch.compile`, with TorchRL's option to make the first calls uncompiled."""
    if warmup is None:
        return torch.compile(function, **options)
    return compile_with_warmup(function, warmup=warmup, **options)


def _guards_to_keep(first: str, guards: Sequence[Any]) -> list[bool]:
    """Every guard stays but those on what is reached through the first argument."""
    try:
        from torch._dynamo.source import get_local_source_name

        sources = (guard.orig_guard.originating_source for guard in guards)
        return [get_local_source_name(source) != first for source in sources]
    except (ImportError, AttributeError):  # with every guard, a call is only slower
        return [True] * len(guards)
