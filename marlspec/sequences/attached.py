"""The env that `Memory.attach` returns."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.envs import Compose, EnvBase, InitTracker, TensorDictPrimer, TransformedEnv

from marlspec._compat.env_base import holder_of, rollout_policy, through_wrappers
from marlspec.envs.drivers.collecting import batches
from marlspec.envs.env import Env
from marlspec.layout.axes import whole
from marlspec.layout.wrappers import load_whole_state, whole_state
from marlspec.problems import refusal

_UNDER_WAY = "marlspec_under_way"


class MemoryPrimer(TensorDictPrimer):
    """Declares a memory's state, which starts each episode as zeros."""


class _MarkingStarts:
    """A policy that writes `is_init` for itself, from a flag that is cleared like any memory."""

    def __init__(self, policy: Any) -> None:
        self.policy = policy

    def __call__(self, td: TensorDictBase) -> TensorDictBase:  # TorchRL goes by the name "td"
        never = torch.zeros_like(td["done"])
        td["is_init"] = ~td.get(_UNDER_WAY, never)
        td["next", "is_init"], td["next", _UNDER_WAY] = never, ~never
        return self.policy(td)  # type: ignore[no-any-return]


class SavedWhole(TransformedEnv):
    """Its `state_dict` holds the base env's too, which TorchRL's leaves out."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "state":
            setattr(holder_of(self.base_env, name), name, value)
        else:
            super().__setattr__(name, value)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        # Within another module, torch passes a destination, and loads each child by itself.
        return super().state_dict(*args, **kwargs) if args or kwargs else whole_state(self)

    def load_state_dict(self, state_dict: Any, **options: Any) -> Any:  # type: ignore[override]
        return load_whole_state(self, state_dict, **options)


class MemoryEnv(SavedWhole):
    """A marlspec env carries memory itself, so a compiled rollout leaves the transforms out."""

    _fused: tuple[Any, Any] = (None, None)  # the user's policy, and the one that was compiled

    def compile(self, *, policy: Any = None, **options: Any) -> Any:
        if policy is None:
            return super().compile(**options)
        if not self._only_carries_memory():
            message = "transforms cannot be compiled with a policy"
            raise refusal(message, "do their work in the env or the policy", code="bad_argument")
        acting = rollout_policy(self, policy, False)
        if "is_init" not in self.base_env.observation_spec.keys():
            acting = _MarkingStarts(acting)
        self.base_env.compile(policy=acting, **options)
        self._fused = policy, acting
        return self

    def eager(self) -> Any:
        if self._fused[0] is not None:
            self.base_env.eager()
        self._fused = None, None
        return super().eager()

    def rollout(self, max_steps: int, policy: Any = None, *args: Any, **options: Any) -> Any:
        if args or options != {"break_when_any_done": False} or not self._fuses(policy):
            return super().rollout(max_steps, policy, *args, **options)
        return _unmarked(self.base_env.rollout(max_steps, self._fused[1], **options))

    @through_wrappers
    def collect(
        self, policy: Any = None, steps: int = 100, after: TensorDictBase | None = None
    ) -> Iterator[TensorDictBase]:
        if not (isinstance(self, MemoryEnv) and self._fuses(policy)):  # it may be a wrapper
            return batches(self, policy, whole(steps, "steps"), after)
        if after is not None and isinstance(self._fused[1], _MarkingStarts):
            after = after.copy().set(("next", _UNDER_WAY), torch.ones_like(after["done"]))
        return map(_unmarked, self.base_env.collect(self._fused[1], steps, after))

    def _fuses(self, policy: Any) -> bool:
        return policy is not None and policy == self._fused[0] and self._only_carries_memory()

    def _only_carries_memory(self) -> bool:
        return all(
            isinstance(module, Compose | torch.nn.ModuleList | InitTracker | MemoryPrimer)
            for module in self.transform.modules()
        )


def transformable(env: EnvBase) -> TransformedEnv:
    """A new wrapper around `env`, for a memory's transforms."""
    if isinstance(env, MemoryEnv):
        return MemoryEnv(env.base_env, env.transform.clone())
    return MemoryEnv(env) if isinstance(env, Env) else SavedWhole(env)


def _unmarked(batch: TensorDictBase) -> TensorDictBase:
    return batch.exclude(_UNDER_WAY, ("next", _UNDER_WAY))
