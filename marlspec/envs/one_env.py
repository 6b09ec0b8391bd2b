"""One env's state and actions, as a user picks them out of a rollout."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marlspec.envs.attributes import generator_states, held_by, is_array
from marlspec.envs.attributes.trees import digest
from marlspec.envs.drivers.eager import driver_of
from marlspec.envs.drivers.random_state import accelerator_states, default_device
from marlspec.envs.episodes import Values
from marlspec.envs.gate import Gate
from marlspec.envs.packing.dicts import own
from marlspec.envs.preflight import keeping_random_state
from marlspec.layout.leaves import Leaf
from marlspec.layout.shorthand import IrregularShorthand, Shorthand
from marlspec.layout.validation.tolerance import unequal
from marlspec.layout.validation.validator import Validator
from marlspec.problems import Key, SpecError, bad_argument

_HINT = "give one env's values, with no env or time axis: of a rollout, data[env, step]"


def form_of(env: Any) -> Validator:
    """The form of a `FunctionalEnv`'s state, whether or not it has been reset."""
    driver = driver_of(env)
    if driver.carry.form is not None:
        return driver.carry.form
    dynamics, plan = driver.dynamics(env, driver.plan), driver.plan
    gate = Gate(dynamics, 0)
    with keeping_random_state(), default_device(plan.device):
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
    actions = _admit(env, leaves, given, method)
    turns = {
        k: action.get(k, None) for k in plan.episodes.turns if isinstance(action, TensorDictBase)
    }
    has_turns = bool(turns) and all(x is not None for x in turns.values())
    return plan.ignoring_waits(actions, turns) if has_turns else actions


def row_picker(env: Any, index: Any) -> Callable[[Tensor], Tensor]:
    """Takes env `index` from a result. With no index, the envs' rows must be interchangeable."""
    batch, hint = env.batch_size, "pass index=, the number of the env that took the step"
    if index is not None:
        try:
            row = int(torch.arange(batch.numel()).view(batch)[index])
        except (IndexError, TypeError, ValueError, RuntimeError):
            raise bad_argument(f"a batch of {list(batch)} has no env {index!r}", hint) from None
        return lambda value: value.reshape(batch.numel(), *value.shape[len(batch) :])[row]
    generators = _generators(env)

    def differs(value: Any) -> bool:
        rows = torch.as_tensor(value).reshape(batch.numel(), *value.shape[len(batch) :])
        return bool(unequal(rows, rows[:1].expand_as(rows)).any())

    def first(value: Tensor) -> Tensor:
        # Random draws make the rows differ too. Then only a table shows that the rules do.
        tables = (x for x in held_by(env) if is_array(x) and x.shape[: len(batch)] == batch)
        if differs(value) and (_generators(env) == generators or any(map(differs, tables))):
            raise bad_argument("transition treats the envs of the batch differently", hint)
        return value[(0,) * len(batch)]

    return first


def _generators(env: Any) -> Any:
    return digest([torch.get_rng_state(), *accelerator_states()]), generator_states(env)


def _admit(env: Any, leaves: Iterable[Leaf], given: Mapping[Key, Any], method: str) -> Values:
    values = {k: v.to(env.device) if isinstance(v, Tensor) else v for k, v in given.items()}
    validator = Validator([leaf.under(()) for leaf in leaves], (), env.device)
    if problems := validator.problems(values, f"given to {method}"):
        raise SpecError(replace(p, hint=f"{p.hint}\n{_HINT}") for p in problems)
    return own(values)
