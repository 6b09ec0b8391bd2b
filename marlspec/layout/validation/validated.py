"""Validation at every step for an env that was written with TorchRL alone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from marlspec._compat.env_base import WrappingEnv, key_cache, may_start_done, sample_actions_with
from marlspec.layout.layout import Layout
from marlspec.layout.validation.foreign import EnvSpecs, reset_rows
from marlspec.layout.validation.outputs import OutputValidator
from marlspec.layout.validation.rules import IsLegal, value_rules
from marlspec.layout.validation.validator import Validator
from marlspec.layout.wrappers import SavesWholeState
from marlspec.problems import Problem, SpecError, bad_argument


def validated(env: EnvBase) -> EnvBase:
    """The env, with its specs and trajectories unchanged, refusing bad actions and bad outputs.

    Outputs are checked as `_step` and `_reset` return them, before TorchRL reshapes them or fills
    in flags.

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
        got = f"the class {env.__name__}" if isinstance(env, type) else type(env).__name__
        hint = "pass an EnvBase instance; from_parallel_env takes a PettingZoo env"
        raise bad_argument(f"expected a TorchRL env, got {got}", hint)
    return ValidatedEnv(env)


def _base_action(env: ValidatedEnv, tensordict: TensorDictBase | None = None) -> TensorDictBase:
    return env.base_env.rand_action(tensordict)


class ValidatedEnv(SavesWholeState, WrappingEnv):
    def __init__(self, env: EnvBase) -> None:
        super().__init__(env)
        self._steps = 0
        if type(env).rand_action is not EnvBase.rand_action:
            sample_actions_with(self, _base_action)

    @cached_property
    def layout(self) -> Layout:
        return Layout.from_env(self.base_env)

    def compile(self, **options: Any) -> Any:
        if "policy" in options:
            hint = "compile the FunctionalEnv itself, which validates every step"
            raise bad_argument("a wrapper cannot be compiled with a policy", hint)
        self.base_env.compile(**options)
        return self

    def eager(self) -> Any:
        self.base_env.eager()
        return self

    def around_reset(
        self, reset: Callable[..., Any], tensordict: Any = None, **options: Any
    ) -> Any:
        checks = self._checks_for(tensordict)
        inputs = {} if tensordict is None else checks.specs.read(tensordict)
        rows = reset_rows(inputs, checks.specs.batch_size)
        output = reset(tensordict, **options)
        when = f"reset after step {self._steps}" if self._steps else ""
        self._check(self._checks_for(output), output, "reset", rows, when)
        if rows is None or rows.all():
            self._steps = 0
        return output

    def around_step(self, step: Callable[..., Any], tensordict: TensorDictBase) -> Any:
        checks = self._checks_for(tensordict)
        when, rows = f"step {self._steps + 1}", tensordict.get("_step", None)
        if rows is not None:
            rows = rows.reshape(checks.specs.batch_size)
        if problems := checks.action_problems(checks.specs.read(tensordict), rows):
            context = f"given to {type(self.base_env).__name__}, {when}"
            raise SpecError(replace(problem, context=context) for problem in problems)
        output = step(tensordict)
        # A TransformedEnv hands back what the policy wrote under "next", such as its memory.
        passed = [
            key
            for key in checks.specs.read(tensordict.get("next", {}))
            if key not in checks.outputs.known
        ]
        own = output.exclude(*passed) if passed and isinstance(output, TensorDictBase) else output
        self._check(checks, own, "step", rows, when)
        self._steps += 1
        return output

    def _checks_for(self, data: Any) -> _Checks:
        """An env that is not batch-locked takes any batch. A change of spec clears the cache."""
        self.follow_specs()
        batch, cache = self.batch_size, key_cache(self)
        if not self.batch_locked and isinstance(data, TensorDictBase):
            batch = data.batch_size
        checks: _Checks | None = cache.get(_Checks.__name__)
        if checks is None or checks.specs.batch_size != batch:
            checks = cache[_Checks.__name__] = _Checks(self.base_env, batch)
        return checks

    def _check(
        self, checks: _Checks, output: Any, phase: str, rows: Tensor | None, when: str
    ) -> None:
        if isinstance(output, TensorDictBase):
            found = checks.outputs.problems(output, checks.specs.read(output), phase, rows)
            errors = [problem for problem in found if problem.severity == "error"]
        else:
            message = f"expected a TensorDict, got {type(output).__name__}"
            errors = [Problem("not_a_tensor", message, None, "return one")]
        if errors:
            context = f"returned by {type(self.base_env).__name__}._{phase}, {when or 'reset'}"
            raise SpecError(replace(problem, context=context) for problem in errors)


class _Checks:
    """Of an env's actions and outputs, at one batch size."""

    def __init__(self, env: EnvBase, batch: torch.Size) -> None:
        self.specs = specs = EnvSpecs(env, batch)
        self.outputs = OutputValidator(specs, env.device, may_start_done(env))
        self._actions = Validator(specs.actions, value_rules(specs.actions, env.device))
        self._legal = [(IsLegal(x, x.mask), x.mask) for x in specs.actions if x.mask]

    def action_problems(self, given: dict[Any, Any], rows: Tensor | None) -> list[Problem]:
        validator = self._actions
        actions = {key: given[key] for key in validator.leaves if key in given}
        sound = validator.well_formed(actions) and all(r.holds(actions) for r in validator.rules)
        if not sound and (problems := validator.problems(given, rows=rows, strict=False)):
            return problems
        for rule, key in self._legal:
            mask, legal = self.specs.leaves[key], given.get(key)
            if mask.kind == "action_mask" and legal is not None and legal.shape == mask.shape:
                values = {x: given[x] for x in (rule.key, rule.leaf.turn) if x and x in given}
                values[mask.key] = legal.bool().view(*rule.leaf.slot_shape, -1)
                if not rule.holds(values) and (problem := rule.problem(values, rows)):
                    return [problem]
        return []
