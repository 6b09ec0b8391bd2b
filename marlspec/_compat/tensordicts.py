"""Building and reading TensorDicts without their checks, for data already validated."""

from __future__ import annotations

from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import torch
from tensordict import TensorDict

entries = attrgetter("_tensordict")
"""A plain TensorDict's own dict of entries."""

device_of, batch_size_of = attrgetter("_device"), attrgetter("_batch_size")
"""A plain TensorDict's, without the call that its properties cost."""


def unchecked(data: dict[str, Any], batch_size: torch.Size, device: torch.device | None) -> Any:
    """A TensorDict that takes over `data` as it is: `_new_unsafe`, less its options."""
    tensordict = TensorDict.__new__(TensorDict)
    tensordict._tensordict, tensordict._td_dim_names = data, None
    tensordict._batch_size, tensordict._device = batch_size, device
    return tensordict


def writes_to(data: Any, keys: Iterable[tuple[str, ...]]) -> list[tuple[Any, Any, int]]:
    """Each key that a plain TensorDict has a tensor under, the tensor, and its count of writes."""
    found = []
    for key in keys:
        try:
            tensor = data
            for name in key:
                tensor = tensor._tensordict[name]
            found.append((key, tensor, tensor._version))
        except (KeyError, AttributeError, RuntimeError):  # an inference tensor keeps no count
            pass
    return found


def first_written(counted: Iterable[tuple[Any, Any, int]]) -> Any:
    """The key of a tensor that was changed in place since `writes_to`, or None."""
    for key, tensor, count in counted:
        if tensor._version != count:
            return key
    return None


def is_batch_of(data: Any, batch_size: torch.Size, device: torch.device) -> bool:
    """Whether `data` is plain, has this batch size, and is on this device or on none."""
    return (
        type(data) is TensorDict
        and not data._is_locked
        and data._td_dim_names is None
        and data._batch_size == batch_size
        and data._device in (None, device)
    )


def is_plain(data: Any) -> bool:
    """Whether `data` is an unlocked TensorDict with no dimension names."""
    return type(data) is TensorDict and not data._is_locked and data._td_dim_names is None
