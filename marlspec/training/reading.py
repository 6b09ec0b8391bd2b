"""Any TorchRL env, as the training scripts need it."""

from __future__ import annotations

from typing import Any

from torchrl.envs import (
    Compose,
    EnvBase,
    InitTracker,
    PettingZooWrapper,
    RewardSum,
    StepCounter,
    TensorDictPrimer,
    TransformedEnv,
    UnsqueezeTransform,
)

from marlspec.layout.axes import whole
from marlspec.layout.flat import flatten
from marlspec.layout.habits import refuse_habits
from marlspec.layout.layout import Layout
from marlspec.layout.reading import group_sizes, require_env
from marlspec.layout.wrappers import first_base, innermost, transforms_of
from marlspec.problems import bad_argument
from marlspec.training.presence import MASK

BOOKKEEPING = (InitTracker, RewardSum, StepCounter, TensorDictPrimer)


def read_env(env: EnvBase, device: Any = None) -> tuple[EnvBase, Layout]:
    """The env on `device`, and its layout less what transforms add for their own records."""
    require_env(env)
    env = marking_absent(env if device is None else env.to(device))
    kept = [x.clone() for x in transforms_of(env) if not isinstance(x, BOOKKEEPING)]
    base = innermost(env)
    layout = Layout.from_env(TransformedEnv(base, Compose(*kept)) if kept else base)
    if not layout.groups:
        hint = "nest each group's specs in a Composite that has an agent axis"
        raise bad_argument("the env has no group of agents", hint)
    refuse_habits(layout, "a training script", "unlike")
    for key in flatten(env.full_action_spec):
        if key not in layout.tensors:
            hint = "put agents whose actions differ in separate groups, and encode text as numbers"
            raise bad_argument("one network cannot write this action", hint, key)
    return env, layout


def marking_absent(env: EnvBase) -> EnvBase:
    """The env, with `alive` flags if it marks its absent agents in another way."""
    observed = flatten(env.full_observation_spec)
    groups = [x for x in group_sizes(env) if (x, MASK) in observed and (x, "alive") not in observed]
    if groups and _lists_the_living(env):
        listed, alive = ([(group, name) for group in groups] for name in (MASK, "alive"))
        marking = UnsqueezeTransform(-1, in_keys=listed, out_keys=alive)
        env = TransformedEnv(env, marking, auto_unwrap=False)  # which would copy the transforms
    return env


def _lists_the_living(env: EnvBase) -> bool:
    """Whether a parallel `PettingZooWrapper` lies beneath. Others list only the mover."""
    with first_base(env) as base:
        return isinstance(base, PettingZooWrapper) and bool(base.parallel and base.use_mask)


def steps_of(env: EnvBase, frames_per_batch: int | None, default: int) -> int:
    """How many steps each env takes in one batch."""
    if frames_per_batch is None:
        return default
    envs = env.batch_size.numel()
    steps, rest = divmod(whole(frames_per_batch, "frames_per_batch"), envs)
    if rest:
        message = f"a batch of {frames_per_batch} frames does not divide between {envs} envs"
        raise bad_argument(message, f"use frames_per_batch={(steps + 1) * envs}")
    return steps
