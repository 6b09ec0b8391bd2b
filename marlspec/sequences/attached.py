"""The env that `Memory.attach` returns."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data import Categorical, Composite
from torchrl.envs import Compose, EnvBase, InitTracker, TensorDictPrimer, TransformedEnv

from marlspec._compat.env_base import (
    MergingHook,
    StoppingHook,
    holder_of,
    rollout_policy,
    through_wrappers,
)
from marlspec.envs.drivers.collecting import batches
from marlspec.envs.drivers.resetting import mark_ended, merge_outside_flags
from marlspec.envs.env import Env
from marlspec.layout.axes import whole
from marlspec.layout.endings import joined_masks
from marlspec.layout.flat import flatten
from marlspec.layout.layout import Layout
from marlspec.layout.wrappers import SavesWholeState
from marlspec.problems import bad_argument

_UNDER_WAY = "marlspec_under_way"


class MemoryPrimer(TensorDictPrimer):
    """Declares a memory's state, which starts each episode as zeros."""

    def _reset(
        self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase
    ) -> TensorDictBase:
        """TorchRL keeps the rows that go on. Its own primer cannot choose among several masks."""
        batch = tensordict_reset.shape
        return tensordict_reset.update(self.primers.zero(batch[: len(batch) - self.primers.ndim]))


class EnvInitTracker(InitTracker):
    """Writes `is_init` as `[env, 1]` at the root, where TorchRL's would put it beside the flags."""

    init_keys = ("is_init",)

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        return next_tensordict.set("is_init", _for_each_env(next_tensordict, False))

    def _reset(
        self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase
    ) -> TensorDictBase:
        masks = [x for key in self.reset_keys if (x := tensordict.get(key, None)) is not None]
        masks = masks or [_for_each_env(tensordict_reset, True)]
        each = joined_masks(masks, tensordict_reset.shape)
        envs = each.any(-1, keepdim=True)
        if "_reset" not in self.reset_keys and (envs & ~each).any():
            message = "with no flags at the root, TorchRL restarts the agents one by one, and a "
            message += "Memory is cleared for a whole env"
            raise bad_argument(message, "give the env flags at the root")
        return tensordict_reset.set("is_init", envs)

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        shape, device = (*self.parent.batch_size, 1), observation_spec.device
        return observation_spec.set("is_init", Categorical(2, shape, device, torch.bool))


def _for_each_env(data: TensorDictBase, value: bool) -> torch.Tensor:
    like = next(x for x in flatten(data).values() if isinstance(x, torch.Tensor))
    return like.new_full((*data.shape, 1), value, dtype=torch.bool)


class _MarkingStarts:
    """A policy that writes `is_init` for itself, from a flag that is cleared like any memory."""

    def __init__(self, policy: Any) -> None:
        self.policy = policy

    def __call__(self, td: TensorDictBase) -> TensorDictBase:  # TorchRL goes by the name "td"
        never = _for_each_env(td, False)
        td["is_init"] = ~td.get(_UNDER_WAY, never)
        td["next", "is_init"], td["next", _UNDER_WAY] = never, ~never
        return self.policy(td)  # type: ignore[no-any-return]


class SavedWhole(SavesWholeState, MergingHook, StoppingHook, TransformedEnv):
    """It restarts whole envs as the layout `ends_as` says, where the root lacks the usual flags."""

    ends_as: Layout

    def any_done(self, tensordict: TensorDictBase) -> bool:
        return mark_ended(self, self.ends_as, tensordict)

    def __marlspec_before_merge__(self, old: TensorDictBase, fresh: TensorDictBase) -> None:
        merge_outside_flags(self, self.ends_as, old, fresh)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "state":  # the base env's to take, or to refuse
            setattr(holder_of(self.base_env, name), name, value)
        else:
            super().__setattr__(name, value)


class MemoryEnv(SavedWhole):
    """A marlspec env carries memory itself, so a compiled rollout leaves the transforms out."""

    _fused: tuple[Any, Any] = (None, None)  # the user's policy, and the one that was compiled

    def compile(self, *, policy: Any = None, **options: Any) -> Any:
        if policy is None:
            return super().compile(**options)
        if not self._only_carries_memory():
            message = "transforms cannot be compiled with a policy"
            raise bad_argument(message, "do their work in the env or the policy")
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
            after = after.copy().set(("next", _UNDER_WAY), _for_each_env(after, True))
        return map(_unmarked, self.base_env.collect(self._fused[1], steps, after))

    def _fuses(self, policy: Any) -> bool:
        return policy is not None and policy == self._fused[0] and self._only_carries_memory()

    def _only_carries_memory(self) -> bool:
        return all(
            isinstance(module, Compose | torch.nn.ModuleList | InitTracker | MemoryPrimer)
            for module in self.transform.modules()
        )


def transformable(env: EnvBase, layout: Layout) -> TransformedEnv:
    """A new wrapper around `env`, for a memory's transforms."""
    if isinstance(env, MemoryEnv):
        wrapped = MemoryEnv(env.base_env, env.transform.clone())
    else:
        wrapped = MemoryEnv(env) if isinstance(env, Env) else SavedWhole(env)
    wrapped.ends_as = layout
    return wrapped


def _unmarked(batch: TensorDictBase) -> TensorDictBase:
    return batch.exclude(_UNDER_WAY, ("next", _UNDER_WAY))
