"""What marlspec relies on in torch.compile's caching."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch


def compile_apart(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compile with a cache of its own.

    Dynamo keeps a few graphs for each code object, then falls back to eager. Envs that shared
    one code object would use up that allowance between them.
    """
    code = function.__code__.replace()
    return torch.compile(FunctionType(code, function.__globals__), **options)
