"""The private hooks of `EnvBase` that marlspec's envs rely on."""

from __future__ import annotations

from typing import Any

from tensordict import TensorDictBase
from torchrl.envs import EnvBase


class HookedEnv(EnvBase):
    """An `EnvBase` that sees both sides of a reset before TorchRL merges them."""

    def _before_merge(self, old: TensorDictBase, fresh: TensorDictBase) -> None:
        raise NotImplementedError

    def _reset_proc_data(self, tensordict: Any, tensordict_reset: TensorDictBase) -> TensorDictBase:
        if tensordict is not None and "_reset" in tensordict.keys():  # noqa: SIM118
            self._before_merge(tensordict, tensordict_reset)
        return super()._reset_proc_data(tensordict, tensordict_reset)
