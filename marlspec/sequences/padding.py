"""One dense batch from steps whose features differ in length."""

from __future__ import annotations

import torch
from tensordict import TensorDict, TensorDictBase

from marlspec.envs.env_mask import grow
from marlspec.validation.batches import lazy_dim


def pad_rollout(data: TensorDictBase) -> TensorDictBase:
    """A rollout with every unbounded axis padded with zeros to its greatest length.

    Each `<key>_mask` is padded with False, so it still tells data from padding.
    """
    if (dim := lazy_dim(data)) is None:
        return data
    parts = [pad_rollout(part) for part in data.unbind(dim)]
    return _stack(parts, dim, data)


def _stack(parts: list[TensorDictBase], dim: int, like: TensorDictBase) -> TensorDictBase:
    size = (*parts[0].shape[:dim], len(parts), *parts[0].shape[dim:])
    dense = TensorDict(batch_size=size, device=like.device)
    for name in parts[0].keys():
        values = [part.get(name) for part in parts]
        if isinstance(values[0], TensorDictBase):
            dense[name] = _stack(values, dim, like)
        elif isinstance(values[0], torch.Tensor):
            widest = [max(sizes) for sizes in zip(*(value.shape for value in values))]
            dense[name] = torch.stack([grow(value, widest) for value in values], dim)
        else:
            dense.set(name, torch.stack(values, dim))
    return dense
