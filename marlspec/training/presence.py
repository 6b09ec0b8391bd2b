"""Which frames of a batch are real and which agents are there, however TorchRL marks them."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marlspec.layout.endings import per_env
from marlspec.layout.layout import Layout

MASK = "mask"
LEFT_OUT = "left_out"  # in a group: True for an action that no loss is to learn from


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
    marks = [x.reshape(batch.shape) for x in marks if _is_mark(x, batch.shape)]
    return torch.stack(marks).all(0) if marks else None


def living(data: TensorDictBase, layout: Layout, group: str) -> Tensor | None:
    """`[..., agent, 1]`, at a step's root or under its "next"; None if nobody can leave."""
    keys = layout.keys(group)
    if keys.alive:
        alive, is_root = data[keys.alive], "next" in data.keys()
        # An agent that was truncated alone is alive in its last observation, and acts no more.
        done = data.get(keys.done, None) if is_root and keys.done in layout.leaves else None
        is_own = done is not None and done.numel() == alive.numel()
        return alive & ~done.bool().view_as(alive) if is_own else alive  # type: ignore[no-any-return,union-attr]
    if (done := data.get(keys.done, None)) is None:
        return None
    # A PettingZooWrapper lists the agents that act. In a game of turns the others only wait.
    if _is_mark(listed := data.get(keys.under(MASK), None), done.shape[:-1]):
        return listed.reshape(done.shape) | ~done  # type: ignore[no-any-return]
    # With flags alone, an agent has left if it is done both before a step and after it.
    if keys.done in layout.leaves and (still := data.get(("next", *keys.done), None)) is not None:
        shape = (*data.shape, -1, 1)
        has_left = done.bool().reshape(shape) & still.bool().reshape(shape)
        return ~has_left.expand(*data.shape, layout.groups[group], 1) if has_left.any() else None
    return None


def acting(data: TensorDictBase, layout: Layout, group: str) -> Tensor | None:
    """As `living`, less the agents that wait for their turn."""
    alive, key = living(data, layout, group), layout.keys(group).turn
    return alive if key is None else data[key] if alive is None else alive & data[key]


def agent_flags(after: TensorDictBase, layout: Layout, group: str) -> tuple[Tensor, Tensor]:
    """`done` and `terminated` as `[..., agent, 1]`: the agent's own, and its env's."""
    keys, shape = layout.keys(group), (*after.shape, layout.groups[group], 1)
    outermost = layout.endings.outermost
    # Flags that lie elsewhere stand for the env's where the group has none, and the root none.
    levels = [x for x in outermost if keys.prefix[: len(x.prefix)] == x.prefix] or outermost

    def read(name: str) -> Tensor:
        own = after.get(keys.under(name), None)
        outer = [per_env(x.done, after[x.flags.get(name, x.done).key]) for x in levels]
        flags = torch.cat(outer, -1).unsqueeze(-1)  # [..., flag, 1]
        if not all(x.done.group in (None, group) for x in levels) or flags.shape != shape:
            reduce = flags.all if layout.endings.needs_all else flags.any
            flags = reduce(-2, keepdim=True).expand(shape)
        return flags.clone() if own is None else flags | own.bool().reshape(*after.shape, -1, 1)

    return read("done"), read("terminated")


def _is_mark(value: object, shape: tuple[int, ...]) -> bool:
    is_boolean = isinstance(value, Tensor) and value.dtype is torch.bool
    return is_boolean and value.shape in (shape, (*shape, 1))  # type: ignore[attr-defined]
