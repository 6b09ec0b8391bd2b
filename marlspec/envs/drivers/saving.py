"""A driver's carry and random state, as an env's `state_dict` holds them."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from marlspec.envs.core import Carry
from marlspec.envs.drivers.eager import Driver
from marlspec.envs.packing.dicts import own
from marlspec.problems import refusal

FORMAT = 2


def save(driver: Driver) -> dict[str, Any]:
    carry = driver.carry
    tensors = {k: x for k, x in carry.shown.items() if isinstance(x, Tensor)}  # they load no code
    return {
        "format": FORMAT,
        "state": own(carry.state),
        "memory": own(carry.episode),
        "shown": own(tensors),
        "assigned": list(carry.assigned),
        "steps": carry.steps,
        "reseeded": carry.reseeded,
        "random": [state.clone() for state in driver.random.states],
        "groups": dict(driver.plan.layout.groups),
    }


def load(driver: Driver, env: Any, saved: dict[str, Any]) -> None:
    """Go on from `saved`, or refuse it and change nothing."""
    plan, hint = driver.plan, "build the env with the same layout and sizes"
    if saved["format"] > FORMAT:
        message = f"the state has format {saved['format']}, and this release reads up to {FORMAT}"
        raise refusal(message, "upgrade marlspec", code="bad_state")
    state, episode, shown = (
        {key: value.to(plan.device, copy=True) for key, value in saved.get(part, {}).items()}
        for part in ("state", "memory", "shown")
    )
    if not all(key in shown for key in plan.merged):  # an earlier release's, or with less tracked
        shown = {}
    assigned = tuple(saved.get("assigned", ()))
    carry = Carry(state, episode, None, saved["steps"], saved["reseeded"], shown, assigned)
    if episode:
        groups = dict(plan.layout.groups)
        if saved.get("groups", groups) != groups:
            message = f"the saved env had the agents {saved['groups']}, and this one has {groups}"
            raise refusal(message, hint, code="bad_state")
        if saved["format"] == 1:  # it kept no `alive` flags, so its next step can show no birth
            for key in plan.episodes.alive.values():
                episode[key] = plan.episodes.false.new_ones(plan.episodes.shapes[key])
        plan.episodes.check(episode)
        carry = driver.dynamics(env, plan).check_loaded(carry)
    driver.carry = carry
    driver.random.resume(saved["random"])
