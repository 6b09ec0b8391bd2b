"""One dense batch from steps whose features differ in length."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from tensordict import TensorDict, TensorDictBase

from marlspec.envs.env_mask import grow
from marlspec.layout.flat import is_branch
from marlspec.layout.validation.batches import lazy_dim
from marlspec.problems import Key


def pad_rollout(data: TensorDictBase) -> TensorDictBase:
    """A rollout with every unbounded axis padded with zeros to its greatest length.

    Each `<key>_mask` is padded with False, so it still tells data from padding.

    Args:
        data: A rollout, whose steps may be stacked lazily.

    Returns:
        One dense tensordict; `data` itself if it is dense already.
    """
    if (dim := lazy_dim(data)) is None:
        return data
    parts = [pad_rollout(part) for part in data.unbind(dim)]
    return _stack(parts, dim, data)


def pad_transitions(data: TensorDictBase, keys: Sequence[Key]) -> TensorDictBase:
    """`pad_rollout`, with each of `keys` as long under "next" as at the root, as GAE needs."""
    data = pad_rollout(data).copy()
    levels = (data, data["next"])
    padded = _stack([level.select(*keys) for level in levels], 0, data)
    for level, same_length in zip(levels, padded.unbind(0)):
        for key in keys:
            level[key] = same_length[key]
    return data


def _stack(parts: list[TensorDictBase], dim: int, like: TensorDictBase) -> TensorDictBase:
    size = (*parts[0].shape[:dim], len(parts), *parts[0].shape[dim:])
    dense = TensorDict(batch_size=size, device=like.device)
    for name in parts[0].keys():
        values = [part.get(name) for part in parts]
        if is_branch(values[0]):
            dense[name] = _stack(values, dim, like)
        elif isinstance(values[0], torch.Tensor):
            widest = [max(sizes) for sizes in zip(*(value.shape for value in values))]
            dense[name] = torch.stack([grow(value, widest) for value in values], dim)
        else:
            dense.set(name, torch.stack(values, dim))
    return dense
