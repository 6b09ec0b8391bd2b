"""Validation at every step for an env that was written with TorchRL alone."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from marlspec._compat.env_base import WrappingEnv, may_start_done, sample_actions_with
from marlspec.layout.layout import Layout
from marlspec.problems import Problem, SpecError, refusal
from marlspec.validation.foreign import EnvSpecs, reset_rows
from marlspec.validation.outputs import OutputValidator
from marlspec.validation.rules import IsLegal, value_rules
from marlspec.validation.validator import Validator


def validated(env: EnvBase) -> EnvBase:
    """The env, with its specs and trajectories unchanged, refusing bad actions and bad outputs.

    Outputs are checked as `_step` and `_reset` return them, before TorchRL reshapes them or fills
    in flags. Change the env's specs, if you must, before you wrap it.

    Args:
        env: Any TorchRL env.

    Returns:
        An env that raises `SpecError` at the first fault. It has the `layout` that the specs
        describe and the `base_env` that it wraps, whose attributes it passes on.

    Raises:
        SpecError: If `env` is not a TorchRL env.

    Examples:
        >>> from torchrl.envs import PendulumEnv
        >>> validated(PendulumEnv()).rollout(3).batch_size
        torch.Size([3])
    """
    if not isinstance(env, EnvBase):
        hint = "pass an EnvBase instance; from_parallel_env takes a PettingZoo env"
        raise refusal(
            f"expected a TorchRL env, got {type(env).__name__}", hint, None, "bad_argument"
        )
    return ValidatedEnv(env)


def _base_action(env: ValidatedEnv, tensordict: TensorDictBase | None = None) -> TensorDictBase:
    return env.base_env.rand_action(tensordict)


class ValidatedEnv(WrappingEnv):
    def __init__(self, env: EnvBase) -> None:
        super().__init__(env)
        self._steps = 0
        self._read_specs()
        if type(env).rand_action is not EnvBase.rand_action:
            sample_actions_with(self, _base_action)

    def _read_specs(self) -> None:
        env = self.base_env
        self._specs = specs = EnvSpecs(env)
        self._outputs = OutputValidator(specs, env.device, may_start_done(env))
        self._actions = Validator(specs.actions, value_rules(specs.actions, env.device))
        self._legal = [(IsLegal(x, x.mask), x.mask) for x in specs.actions if x.mask]

    @cached_property
    def layout(self) -> Layout:
        return Layout.from_env(self.base_env)

    def to(self, device: Any) -> EnvBase:  # type: ignore[override]
        super().to(device)
        self._read_specs()
        return self

    def _reset(self, tensordict: TensorDictBase | None = None, **options: Any) -> TensorDictBase:
        inputs = {} if tensordict is None else self._specs.read(tensordict)
        rows = reset_rows(inputs, self.batch_size)
        output = self.reset_base(tensordict, options)
        when = f"reset after step {self._steps}" if self._steps else ""
        self._check(output, "reset", rows, when)
        if rows is None or rows.all():
            self._steps = 0
        return output

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        when, rows = f"step {self._steps + 1}", tensordict.get("_step", None)
        if rows is not None:
            rows = rows.reshape(self.batch_size)
        if problems := self._action_problems(self._specs.read(tensordict), rows):
            context = f"given to {type(self.base_env).__name__}, {when}"
            raise SpecError(replace(problem, context=context) for problem in problems)
        output = self.step_base(tensordict)
        self._check(output, "step", rows, when)
        self._steps += 1
        return output

    def _action_problems(self, given: dict[Any, Any], rows: torch.Tensor | None) -> list[Problem]:
        validator = self._actions
        actions = {key: given[key] for key in validator.leaves if key in given}
        sound = validator.well_formed(actions) and all(r.holds(actions) for r in validator.rules)
        if not sound and (problems := validator.problems(given, rows=rows, strict=False)):
            return problems
        for rule, key in self._legal:
            mask, legal = self._specs.leaves[key], given.get(key)
            if mask.kind == "action_mask" and legal is not None and legal.shape == mask.shape:
                values = {rule.key: actions[rule.key]}
                values[mask.key] = legal.bool().view(*rule.leaf.slot_shape, -1)
                if not rule.holds(values) and (problem := rule.problem(values, rows)):
                    return [problem]
        return []

    def _check(self, output: Any, phase: str, rows: torch.Tensor | None, when: str) -> None:
        if isinstance(output, TensorDictBase):
            found = self._outputs.problems(output, self._specs.read(output), phase, rows)
            errors = [problem for problem in found if problem.severity == "error"]
        else:
            message = f"expected a TensorDict, got {type(output).__name__}"
            errors = [Problem("not_a_tensor", message, None, "return one")]
        if errors:
            context = f"returned by {type(self.base_env).__name__}._{phase}, {when or 'reset'}"
            raise SpecError(replace(problem, context=context) for problem in errors)
