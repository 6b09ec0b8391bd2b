"""Whole-env resets within TorchRL's loop, for layouts that lack the usual flags at the root."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from marlspec._compat.env_base import HookedEnv
from marlspec.envs.drivers.eager import driver_of
from marlspec.layout.endings import joined_masks
from marlspec.layout.layout import Layout
from marlspec.layout.validation.rules import align
from marlspec.layout.wrappers import innermost


def mark_ended(env: EnvBase, layout: Layout, data: TensorDictBase) -> bool:
    """As `EnvBase.any_done`, except that one agent's death does not reset its env."""
    endings = layout.endings
    if not endings.needs_all:
        return EnvBase.any_done(env, data)  # type: ignore[no-any-return]
    if not (endings.are_in(data) and (ended := endings.ended(data).squeeze(-1)).any()):
        return False
    for level in endings.outermost:
        flag = data[level.done.key]
        data[level.reset_key] = align(ended, flag).expand(flag.shape).clone()
    return True


def merge_outside_flags(
    env: EnvBase, layout: Layout, old: TensorDictBase, fresh: TensorDictBase
) -> None:
    """Give `old` the new episodes' values that TorchRL drops: those in no Composite with flags."""
    levels = layout.endings.outermost
    if not levels[0].prefix:
        return
    if isinstance(base := innermost(env), HookedEnv):
        driver_of(base).is_unmerged = False
    outside = fresh.exclude(*(level.prefix for level in levels))
    masks = [old.get(level.reset_key, None) for level in levels]
    if all(mask is not None for mask in masks):
        envs = joined_masks(masks, old.shape).any(-1)
        for key, new in list(outside.items(True, True)):
            if isinstance(kept := old.get(key, None), torch.Tensor):
                outside[key] = new.where(align(envs, new), kept)
    old.update(outside)
