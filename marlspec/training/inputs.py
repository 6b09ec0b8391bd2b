"""What a network reads: features as one float vector, or as a dict in their declared shapes."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from marlspec.layout.axes import UNBOUNDED
from marlspec.layout.flat import nest
from marlspec.layout.leaves import Leaf
from marlspec.problems import Key, bad_argument
from marlspec.training.distribution import width


class Vector(nn.Module):
    """Features end to end as floats, with index choices one-hot."""

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        super().__init__()
        self.leaves, self.keys = leaves, [leaf.key for leaf in leaves]
        for leaf in leaves:
            if UNBOUNDED in leaf.shape:
                hint = 'write "name<=limit", or read it with inputs="structured"'
                raise bad_argument("it has no fixed width", hint, leaf.key)
        self.width = sum(width(x) if x.n else x.shape[x.lead :].numel() for x in leaves)

    def forward(self, *values: Tensor) -> Tensor:
        parts = []
        for leaf, value in zip(self.leaves, values):
            lead = value.shape[: value.ndim - len(leaf.axes) + leaf.lead]
            if leaf.n and not leaf.one_hot:
                one_hot = dataclasses.replace(leaf, one_hot=True, dtype=torch.float32)
                value = one_hot.encode(value.long())
            parts.append(value.reshape(*lead, -1).float())
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


class Pooled(nn.Module):
    """Every agent's vector end to end, with zeros for the dead."""

    def __init__(self, vector: Vector, alive: Key | None) -> None:
        super().__init__()
        self.vector, self.mortal = vector, alive is not None
        self.keys = [*vector.keys, alive] if alive else vector.keys

    def forward(self, *values: Tensor) -> Tensor:
        vectors: Tensor = self.vector(*values[: len(self.vector.keys)])
        return (vectors.masked_fill(~values[-1], 0) if self.mortal else vectors).flatten(-2)


class CriticInputs(TensorDictModuleBase):
    """Each agent's vector, then the state and the agent's action where those are given."""

    def __init__(
        self, own: Vector, state: Vector | Pooled | None, action: Key | None, out_key: Key
    ) -> None:
        super().__init__()
        self.own, self.state, self.action = own, state, action
        reads = [*own.keys, *(state.keys if state else ()), *([action] if action else ())]
        self.in_keys, self.out_keys = list(dict.fromkeys(reads)), [out_key]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        parts = [self.own(*(tensordict[key] for key in self.own.keys))]
        agents = parts[0].shape[:-1]
        if self.state:
            state = self.state(*(tensordict[key] for key in self.state.keys))
            parts.append(state.unsqueeze(-2).expand(*agents, -1))
        if self.action:
            parts.append(tensordict[self.action].reshape(*agents, -1).float())
        return tensordict.set(self.out_keys[0], torch.cat(parts, -1))


class Structured(nn.Module):
    """Calls a network on a nested dict of the first values. Any others follow as arguments."""

    def __init__(self, network: nn.Module, paths: Mapping[Key, Key]) -> None:
        super().__init__()
        self.network, self.paths = network, list(paths.values())

    def forward(self, *values: Tensor) -> Any:
        seen = nest(dict(zip(self.paths, values)))
        return self.network(seen, *values[len(self.paths) :])
