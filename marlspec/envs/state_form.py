"""The form that a FunctionalEnv's state must keep, read from its first value."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from marlspec.layout.axes import UNBOUNDED, Axis, env_axes
from marlspec.layout.layout import Layout
from marlspec.layout.leaves import Leaf
from marlspec.layout.validation.validator import Validator
from marlspec.problems import Key


def state_form(state: Mapping[Key, Any], layout: Layout, device: torch.device) -> Validator:
    batch, leaves = env_axes(layout.batch_size), []
    may_grow = any(UNBOUNDED in leaf.shape for leaf in layout.tensors.values())
    for key, value in state.items():
        shape = tuple(value.shape) if isinstance(value, torch.Tensor) else ()
        rank = len(batch)
        if shape[:rank] == layout.batch_size:
            shape = shape[rank:]
        elif shape[1 : rank + 1] == layout.batch_size:  # then the validator names the swap
            shape = (shape[0], *shape[rank + 1 :])
        axes = (*batch, *(Axis(None, UNBOUNDED if may_grow else size) for size in shape))
        dtype = value.dtype if isinstance(value, torch.Tensor) else torch.float32
        leaves.append(Leaf(key, "observation", axes, dtype))
    return Validator(leaves, (), device)
