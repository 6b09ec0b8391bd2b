"""Telling when a tensor needs no defensive copy, because nobody else can reach its memory."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def _holders(values: Mapping[Any, Any], key: Any) -> tuple[int, int, int]:
    return (
        sys.getrefcount(values[key]),
        values[key]._use_count(),
        torch._C._storage_Use_Count(values[key].untyped_storage()._cdata),
    )


# Measured, since the counts for a lone tensor differ between releases of Python and torch.
_ALONE = _holders({0: torch.empty(1)}, 0)


def held_only_by(values: Mapping[Any, Any], key: Any) -> bool:
    """Whether `values[key]` is a whole tensor that no other name, view or array refers to."""
    return (
        type(values.get(key)) is Tensor
        and values[key].is_contiguous()
        and _holders(values, key) == _ALONE
        and values[key].untyped_storage().resizable()  # not so if NumPy or a buffer shares it
    )
