"""From one step's tensordict to the next, with the memory that a policy writes under "next"."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marlspec._compat.tensordicts import entries
from marlspec.envs.env_mask import EnvMask
from marlspec.envs.episodes import Values
from marlspec.envs.plan import StepPlan


def write_outputs(plan: StepPlan, source: TensorDictBase, out: Values) -> TensorDictBase | None:
    """Put a step's outputs under "next", and return the memory that the policy had put there."""
    held, outputs = entries(source), plan.step_tree.build(out, source.device)
    if (memory := held.get("next")) is not None:
        memory = memory.exclude(*out)
        outputs.update(memory)
    held["next"] = outputs
    return memory


def next_inputs(
    plan: StepPlan,
    stepped: TensorDictBase,
    memory: TensorDictBase | None,
    following: Values,
    done: Tensor,
    cleared: EnvMask | None,
) -> TensorDictBase:
    """What the policy gets next. Its memory is zero in the envs that were `done`."""
    inputs = plan.reset_tree.carry(stepped, following, cleared, stepped.device)
    if memory is not None:
        inputs.update(memory.apply(EnvMask(done, eager=False).clear))
    return inputs


def start_memory(data: TensorDictBase) -> None:
    """Give a first step the zero memory that its policy began with, so that all steps stack."""
    if (memory := data.get("next", None)) is not None:
        data.update(memory.exclude(*data.keys(True, True)).apply(torch.zeros_like))
