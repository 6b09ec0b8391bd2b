"""The dynamics of an `Env`, whose subclass holds the state and writes `_reset` and `_step`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tensordict import TensorDict, TensorDictBase

from marlspec.envs.core import Carry, Dynamics
from marlspec.envs.env_mask import EnvMask
from marlspec.envs.episodes import Values
from marlspec.envs.gate import Gate, Raw
from marlspec.envs.plan import StepPlan
from marlspec.envs.waiting import step_some
from marlspec.problems import Key, refusal

Method = Callable[..., Any]


def validate_calls(cls: type, name: str, checked: Method) -> None:
    """Send calls of a class's `_step` or `_reset` to `checked`, since transforms call them too.

    A call through `super()` still reaches the method as it was written.
    """
    method = getattr(cls, name)
    if getattr(method, "__isabstractmethod__", False):
        return
    if name not in vars(cls) and written(method) is not method:
        return

    @functools.wraps(method)
    def outermost(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = checked if getattr(type(self), name) is outermost else method
        return call(self, *args, **kwargs)

    vars(outermost)["written"] = method
    setattr(cls, name, outermost)


def written(method: Method) -> Method:
    """A class's `_step` or `_reset` without the validation."""
    return getattr(method, "written", method)


class PortedDynamics(Dynamics):
    def __init__(self, env: Any, plan: StepPlan, step: Method | None = None) -> None:
        self.env, self.plan, self.compiled_step = env, plan, step

    def reset(
        self,
        gate: Gate,
        carry: Carry,
        chosen: EnvMask | None,
        source: TensorDictBase | None,
        options: dict[str, Any],
    ) -> tuple[Values, None, Raw]:
        self._check_inputs(gate, source, chosen)
        output = written(type(self.env)._reset)(self.env, source, **options)
        return {}, None, self._flat(gate, output, "reset")

    def step(
        self, gate: Gate, carry: Carry, actions: Values, chosen: EnvMask | None, source: Any
    ) -> tuple[Values, Raw]:
        self._check_inputs(gate, source, chosen)
        if type(source) is TensorDict and self.plan.is_regular:
            given = self.plan.action_tree.carry(source, actions, None, source.device)
        else:
            given = source.clone()
            if self.plan.waits:
                given.update(self.plan.action_tree.build(actions, source.device))
        step = written(type(self.env)._step)
        if chosen is None or chosen.mask.all():
            output = (self.compiled_step or step)(self.env, given)
        else:
            ended = self.plan.ended(carry.shown) if carry.shown else self.plan.episodes.false
            output = step_some(self.env, step, given, chosen, ended)
        return {}, self._flat(gate, output, "step")

    def hook(self, phase: str, key: Key | None) -> str:
        return f"_{phase}"

    def reset_request(self, out: Values) -> TensorDictBase:
        done = self.plan.ended(out)
        return TensorDict({"_reset": done.clone()}, done.shape[:-1], device=self.plan.device)

    def _check_inputs(self, gate: Gate, source: Any, chosen: EnvMask | None) -> None:
        plan = self.plan
        if plan.inputs.leaves and source is not None:
            given = plan.input_tree.read(source, {})
            gate.check_forms(plan.inputs, given, "actions", chosen)
            gate.check_values(plan.inputs, given, "actions", chosen)

    def _flat(self, gate: Gate, output: Any, phase: str) -> Raw:
        if not isinstance(output, TensorDictBase | dict):
            message = f"expected a TensorDict, got {type(output).__name__}"
            hint, context = "return self.pack(...)", gate.context(phase, None)
            raise refusal(message, hint, code="not_a_tensor", context=context)
        values = self.plan.outputs.read(output, {})
        # A hook that builds on a copy of its input hands TorchRL's masks back.
        return self.plan.pad({k: v for k, v in values.items() if k[-1] not in ("_reset", "_step")})
