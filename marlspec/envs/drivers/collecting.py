"""The loop behind `collect`."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase, ExplorationType, exploration_type, set_exploration_type

from marlspec._compat.env_base import HookedEnv, WrappingEnv, rollout_policy
from marlspec.envs.drivers.eager import driver_of
from marlspec.envs.drivers.rollouts import run_nonstop
from marlspec.layout.reading import base_of


def batches(
    outer: EnvBase, policy: Any, steps: int, after: TensorDictBase | None
) -> Iterator[TensorDictBase]:
    """`Env.collect` for any TorchRL env, such as a marlspec env under transforms."""
    env, last = base_of(outer, WrappingEnv), None if after is None else after.clone()

    def carry() -> Any:
        return driver_of(env).carry if isinstance(env, HookedEnv) else None

    while True:
        with torch.no_grad(), set_exploration_type(exploration_type() or ExplorationType.RANDOM):
            if isinstance(outer, HookedEnv) and driver_of(outer).direct:
                start = outer.reset() if last is None else driver_of(outer).resume(outer, last)
                batch = driver_of(outer).run(outer, steps, policy, start)
                driver_of(outer).settle(outer)
            else:
                start = outer.reset() if last is None else outer.maybe_reset(outer.step_mdp(last))
                batch = run_nonstop(outer, steps, rollout_policy(outer, policy, False), start)
        last, before = batch[..., -1].clone(), carry()
        yield batch
        if (now := carry()) is not before:  # `last` no longer shows what the env holds
            last = None
            if now.episode is before.episode and now.state is not before.state:
                warnings.warn(
                    "env.state was set between two batches, so the next starts with a reset, "
                    "which keeps only what restart() does.",
                    stacklevel=2,
                )
