"""Building and reading TensorDicts without their checks, for data already validated."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

import torch
from tensordict import TensorDict

entries = attrgetter("_tensordict")
"""A plain TensorDict's own dict of entries."""


def unchecked(data: dict[str, Any], batch_size: torch.Size, device: torch.device | None) -> Any:
    """A TensorDict that takes over `data` as it is: `_new_unsafe`, less its options."""
    tensordict = TensorDict.__new__(TensorDict)
    tensordict._tensordict, tensordict._td_dim_names = data, None
    tensordict._batch_size, tensordict._device = batch_size, device
    return tensordict


def is_plain(data: Any) -> bool:
    """Whether `data` is an unlocked TensorDict with no dimension names."""
    return type(data) is TensorDict and not data._is_locked and data._td_dim_names is None
