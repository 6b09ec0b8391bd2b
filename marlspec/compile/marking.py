"""Validation inside a graph: faults are marked in a tensor, and explained afterwards."""

from __future__ import annotations

from tensordict import TensorDictBase
from torch import Tensor

from marlspec.envs.core import Dynamics
from marlspec.envs.env_mask import EnvMask
from marlspec.envs.episodes import Values
from marlspec.envs.gate import Gate, Raw
from marlspec.layout.validation.rules import InRange, IsLegal
from marlspec.layout.validation.validator import Validator


class MarkingGate(Gate):
    """Never branches on a value. Forms are known while tracing, and are still refused at once."""

    quick = False

    def __init__(self, dynamics: Dynamics) -> None:
        super().__init__(dynamics, 0)
        self.faulty = self.plan.episodes.false.new_zeros(())  # whether any rule has been broken

    def actions(self, given: Raw, chosen: EnvMask | None, source: TensorDictBase | None) -> Values:
        actions = super().actions(given, chosen, source)
        # A wild or forbidden index could abort the kernel before its mark was read.
        for rule in self.plan.actions.rules:
            action = actions[rule.key]
            if isinstance(rule, InRange) and not rule.leaf.dtype.is_floating_point:
                actions[rule.key] = action.clamp(*rule.bounds)
            elif isinstance(rule, IsLegal) and not rule.leaf.one_hot:
                legal = rule.leaf.slots(actions[rule.mask]).int().argmax(-1).to(action.dtype)
                actions[rule.key] = legal.where(rule.faults(given), action)
        return actions

    def check_values(
        self, validator: Validator, values: Values, phase: str, chosen: EnvMask | None
    ) -> None:
        for rule in validator.rules:
            if all(key in values for key in rule.needs):
                faults = rule.faults(values)
                if chosen is not None:  # by env first, so that no mark is stored for each element
                    faults = faults.reshape(*chosen.envs.shape, -1).any(-1) & chosen.envs
                self.mark(faults)

    def mark(self, faults: Tensor) -> None:
        self.faulty = self.faulty | faults.any()


def explain_step(dynamics: Dynamics, steps: int, given: Values, out: Values) -> None:
    """Raise what the eager step after `steps` steps would, given actions with their masks."""
    gate, plan = Gate(dynamics, steps), dynamics.plan
    gate.check_values(plan.actions, given, "actions", None)
    gate.check_values(plan.agreeing, out, "step", None)
    gate.check_values(plan.step, plan.episodes.newest(out), "step", None)


def explain_reset(dynamics: Dynamics, steps: int, following: Values, finished: Tensor) -> None:
    """Raise what an eager reset of the `finished` envs would."""
    gate, plan = Gate(dynamics, steps), dynamics.plan
    gate.check_values(plan.reset, plan.episodes.newest(following), "reset", EnvMask(finished))
