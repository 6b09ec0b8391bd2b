"""What the core asks of a kind of env."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tensordict import TensorDictBase

from marlspec.envs.env_mask import EnvMask
from marlspec.envs.episodes import Values
from marlspec.envs.plan import StepPlan
from marlspec.layout.habits import Habit
from marlspec.layout.validation.validator import Validator
from marlspec.problems import Key

if TYPE_CHECKING:
    from marlspec.envs.core import Carry
    from marlspec.envs.gate import Gate

Raw = dict[Key, Any]
"""What hooks returned, flattened and not yet validated."""


class Dynamics:
    """Calls one env's hooks. It holds nothing of its own, and is made anew for each call."""

    holds_state = False  # whether the game's state is in the carry
    cannot_take: tuple[Habit, ...] = ()
    state_hint = "the state is a dict of tensors that start with the env axes and keep their form"

    def __init__(self, env: Any, plan: StepPlan) -> None:
        self.env, self.plan = env, plan

    def reset(
        self,
        gate: Gate,
        carry: Carry,
        chosen: EnvMask | None,
        source: TensorDictBase | None,
        options: dict[str, Any],
    ) -> tuple[Values, Validator | None, Raw]:
        """The new state, the form that it must keep, and the first outputs."""
        raise NotImplementedError

    def step(
        self,
        gate: Gate,
        carry: Carry,
        actions: Values,
        chosen: EnvMask | None,
        source: TensorDictBase | None,
    ) -> tuple[Values, Raw]:
        """The new state and the outputs. The `actions` are valid, and the hooks' to keep."""
        raise NotImplementedError

    def hook(self, phase: str, key: Key | None) -> str:
        """The name of the method that returns `key` in a "reset" or a "step"."""
        raise NotImplementedError

    def reset_request(self, out: Values) -> TensorDictBase | None:
        """The `source` of the automatic reset after a step with these outputs."""
        return None

    def as_written(
        self, validator: Validator, values: Mapping[Key, Any]
    ) -> tuple[Validator, Mapping[Key, Any]]:
        """Expected and returned forms in the terms of the hooks' author, for a message."""
        return validator, values

    def try_out(self, carry: Carry, actions: Values) -> None:
        """Warn, in the preflight, of what only this kind of env can get wrong."""

    def check_loaded(self, carry: Carry) -> Carry:
        """A saved carry, ready to go on from, or a `SpecError` if its state does not fit."""
        return carry
