"""Which frames of a batch are real and which agents are there, however TorchRL marks them."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marlspec.layout.layout import Layout

MASK = "mask"


def real_frames(batch: TensorDictBase, layout: Layout) -> Tensor | None:
    """Booleans in the batch's shape, False for padding; None if nothing marks any."""
    keys = [
        (MASK,),  # split_trajectories, at the root or beside the trajectories' ids
        ("collector", MASK),  # also the slice samplers
        *((name, MASK) for name in batch.keys() if (name, "traj_ids") in batch.keys(True)),
        ("masks", "done"),  # pad_sequence, which has a mask for each entry
        ("shifted_valid",),  # value estimators with shifted=True
    ]
    marks = [batch.get(key, None) for key in keys if key not in layout.tensors]
    return _all_of([x for x in marks if _is_mark(x, batch.shape)], batch.shape)


def living(data: TensorDictBase, layout: Layout, group: str) -> Tensor | None:
    """`[..., agent, 1]`, at a step's root or under its "next"; None if nobody can leave."""
    if alive := layout.keys(group).alive:
        return data[alive]  # type: ignore[no-any-return]
    # A PettingZooWrapper lists the agents that act. In a game of turns the others only wait.
    listed, done = data.get((group, MASK), None), data.get((group, "done"), None)
    if done is None or not _is_mark(listed, done.shape[:-1]):
        return None
    return listed.reshape(done.shape) | ~done  # type: ignore[no-any-return]


def _is_mark(value: object, shape: tuple[int, ...]) -> bool:
    is_boolean = isinstance(value, Tensor) and value.dtype is torch.bool
    return is_boolean and value.shape in (shape, (*shape, 1))  # type: ignore[attr-defined]


def _all_of(marks: list[Tensor], shape: torch.Size) -> Tensor | None:
    return torch.stack([mark.reshape(shape) for mark in marks]).all(0) if marks else None
