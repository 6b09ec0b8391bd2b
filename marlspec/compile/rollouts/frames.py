"""The tensors that a compiled rollout fills, one for each entry of a step's tensordict."""

from __future__ import annotations

import math
import weakref

import numpy as np
import torch

from marlspec.compile.rollouts.step import RolloutStep
from marlspec.compile.rollouts.values import Named
from marlspec.problems import Key

PAGED_BYTES = 2**17  # from this size, malloc may give freed memory back to the system
# By key and size in bytes: the memory, and its view that lives as long as any tensor on it.
Blocks = dict[tuple[Key, int], tuple[np.ndarray, "weakref.ref[np.ndarray]"]]


def never_set(step: RolloutStep) -> list[Key]:
    """The flags that end an episode, on a step's input side."""
    flags = step.dynamics.plan.flags
    return [("data", *key) for key in flags.keys if key not in flags.lasting]


class FrameAllocator:
    """Reuses the memory of the last two batches, where no tensor refers to it any more.

    Paging in new memory can cost more than filling it. Two, since a loop holds its last batch while
    the next is made.
    """

    def __init__(self) -> None:
        self.older: Blocks = {}
        self.last: Blocks = {}

    def empty(self, step: RolloutStep, steps: int) -> Named:
        """Each tensor has a time axis after the env axes."""
        dim, device, zeros = step.like.ndim, step.dynamics.plan.device, never_set(step)
        known = (*self.older.items(), *self.last.items())
        free = {name: block for name, (block, view) in known if view() is None}
        self.older, self.last = {k: x for k, x in self.last.items() if x[1]() is not None}, {}
        frames: Named = {}
        for key, (shape, dtype) in step.forms.items():
            if key[0] != "data":
                continue
            size = (*shape[:dim], steps, *shape[dim:])
            count = math.prod(size) * dtype.itemsize
            if key in zeros:
                frames[key] = torch.zeros(size, dtype=dtype, device=device)
            elif device.type == "cpu" and count >= PAGED_BYTES:
                # NumPy asks for huge pages, and torch does not.
                block = free[key, count] if (key, count) in free else np.empty(count, np.uint8)
                self.last[key, count] = block, weakref.ref(view := block[:])
                frames[key] = torch.from_numpy(view).view(dtype).view(size)
            else:
                frames[key] = torch.empty(size, dtype=dtype, device=device)
        return frames
