"""One env's state and actions, as a user picks them out of a rollout."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor

from marlspec.envs.drivers.eager import driver_of
from marlspec.envs.episodes import Values
from marlspec.envs.gate import Gate
from marlspec.envs.packing.dicts import own
from marlspec.envs.preflight import keeping_random_state
from marlspec.layout.leaves import Leaf
from marlspec.layout.shorthand import IrregularShorthand, Shorthand
from marlspec.layout.validation.validator import Validator
from marlspec.problems import Key, SpecError

_HINT = "give one env's values, with no env or time axis: of a rollout, data[env, step]"


def form_of(env: Any) -> Validator:
    """The form of a `FunctionalEnv`'s state, whether or not it has been reset."""
    driver = driver_of(env)
    if driver.carry.form is not None:
        return driver.carry.form
    dynamics, plan = driver.dynamics(env, driver.plan), driver.plan
    gate = Gate(dynamics, 0)
    with keeping_random_state():
        state = dynamics.initial(gate)  # type: ignore[attr-defined]
    form = plan.state_form(state)
    gate.check_state(form, state, "reset", "initial")
    return form


def read_state(env: Any, state: Any, method: str) -> Values:
    """A copy of one env's state, which must have the form of this env's."""
    return _admit(env, form_of(env).leaves.values(), Shorthand().read(state, {}), method)


def read_actions(env: Any, action: Any, method: str) -> Values:
    """The same for its actions: as `transition` takes them, or in a step's tensordict."""
    plan = driver_of(env).plan
    leaves = [leaf for leaf in env.layout.tensors.values() if leaf.kind == "action"]
    if not isinstance(action, TensorDictBase):
        given = plan.acted.read(action, {})
    elif plan.unlike_actions:
        shorthand = IrregularShorthand(env.layout.resize(envs=None).nesting)
        found = shorthand.read(action.exclude("next"), {})
        given = {x.key: found[x.key] for x in leaves if x.key in found}
    else:
        given = plan.action_tree.read(action, {})
    return _admit(env, leaves, given, method)


def _admit(env: Any, leaves: Iterable[Leaf], given: Mapping[Key, Any], method: str) -> Values:
    values = {k: v.to(env.device) if isinstance(v, Tensor) else v for k, v in given.items()}
    validator = Validator([leaf.under(()) for leaf in leaves], (), env.device)
    if problems := validator.problems(values, f"given to {method}"):
        raise SpecError(replace(p, hint=f"{p.hint}\n{_HINT}") for p in problems)
    return own(values)
