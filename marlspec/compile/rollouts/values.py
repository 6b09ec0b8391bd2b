"""A carry and a step's tensordict as one flat dict of tensors, which is what a graph takes."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marlspec._compat.tensordicts import unchecked
from marlspec.envs.core import Carry
from marlspec.layout.flat import flatten
from marlspec.problems import Key, refusal

Named = dict[Key, Tensor]
"""Under keys that start with "state", "episode", "data" or "spare"."""

ENDED = ("data", "next", "_ended")  # [env, 1]; beside the step's own entries, and not handed out


def joined(**parts: Named) -> Named:
    """One dict, in which each key starts with the name of its part."""
    return {(name, *key): v for name, values in parts.items() for key, v in values.items()}


def part(named: Named, *prefix: str) -> Named:
    """The inverse of `joined`."""
    return {key[len(prefix) :]: v for key, v in named.items() if key[: len(prefix)] == prefix}


def named(carry: Carry, data: Named) -> Named:
    return joined(state=carry.state, episode=carry.episode, data=data)


def flat(data: TensorDictBase) -> Named:
    values = flatten(data)
    for key, value in values.items():
        if not isinstance(value, Tensor) or not _lies_in_tensordicts(data, key):
            message = "a compiled rollout holds only tensors"
            raise refusal(message, "leave it out", key, "untraceable")
    return values


def _lies_in_tensordicts(data: TensorDictBase, key: Key) -> bool:
    """Not so in a tensorclass, which `nested` could not build again."""
    return all(isinstance(data.get(key[:depth]), TensorDictBase) for depth in range(1, len(key)))


def nested(like: TensorDictBase, values: Named, steps: int = 0) -> Any:
    """`values` in the nesting of `like`, with a time axis after the envs' if there are `steps`."""
    return _nested(like, values, (steps,) if steps else (), like.ndim, ())


def _nested(like: Any, values: Named, time: tuple[int, ...], dim: int, key: Key) -> Any:
    if key in values:
        return values[key]
    data = {name: _nested(x, values, time, dim, (*key, name)) for name, x in like.items()}
    size = like.batch_size
    return unchecked(data, torch.Size((*size[:dim], *time, *size[dim:])), like.device)


def forms(values: Named) -> dict[Key, tuple[torch.Size, torch.dtype]]:
    return {key: (value.shape, value.dtype) for key, value in values.items()}
