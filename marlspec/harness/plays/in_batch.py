"""An env that takes any batch, as an env with a fixed one."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.envs import EnvBase

from marlspec.layout.leaves import SPECS


class InBatch(EnvBase):
    """Hands a batch of tensordicts to an env with no batch size, whose `batch_locked` is False."""

    def __init__(self, env: EnvBase, envs: int) -> None:
        super().__init__(batch_size=[envs], device=env.device)
        self.env = env
        for name in (f"full_{name}_spec" for name in SPECS):
            setattr(self, name, getattr(env, name).expand(envs).clone())
        # Some such envs start a batch only from parameters that the caller must know.
        self._starts_batches = env.reset(self._empty()).shape == self.batch_size

    def _empty(self) -> TensorDictBase:
        return TensorDict(batch_size=self.batch_size, device=self.device)

    def _reset(self, tensordict: TensorDictBase | None, **options: Any) -> TensorDictBase:
        if self._starts_batches:
            return self.env._reset(self._empty() if tensordict is None else tensordict)
        return torch.stack([self.env.reset() for _ in range(self.batch_size[0])])

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self.env._step(tensordict)

    def _set_seed(self, seed: int | None) -> None:
        self.env.set_seed(seed)

    def close(self, **options: Any) -> None:
        self.env.close()
        super().close(**options)
