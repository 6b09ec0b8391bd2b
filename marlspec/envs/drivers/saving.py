"""What an env's `state_dict` holds beside its buffers: the carry, the stream and its attributes."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from marlspec.envs.attributes import NOTHING_SAVED, keeping_attributes, trees_of
from marlspec.envs.attributes.trees import is_readable
from marlspec.envs.core import Carry
from marlspec.envs.drivers.eager import Driver
from marlspec.envs.drivers.random_state import default_device
from marlspec.envs.packing.dicts import own
from marlspec.problems import refusal

FORMAT = 3  # format 2 lacks the attributes, and format 1 the latest outputs too


def save(driver: Driver, env: Any) -> dict[str, Any]:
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
        "attributes": driver.changes.save(env),
        "lacks": driver.lacks,
        "is_seeded": driver.random.is_seeded,
    }


def load(driver: Driver, env: Any, saved: dict[str, Any], saves_more: bool) -> None:
    """Go on from `saved`, or refuse it and change nothing.

    `saves_more` says that the env's class saves the rest of its state itself.
    """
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
        for key in plan.episodes.turns if saved["format"] < 3 else ():  # an imported game's
            episode[key] = plan.episodes.false.new_ones(plan.episodes.shapes[key])
        plan.episodes.check(episode)
        for _, key in plan.episodes.totals:
            episode[key] = episode[key].to(plan.episodes.total_dtypes[key])
    attributes = saved.get("attributes", NOTHING_SAVED)
    lost = driver.changes.read(env, attributes)[1]
    if not plan.holds_state:
        lost += _left_out(env, saved)
    elif lost and not saves_more:
        message = f"the saved env had changed self.{lost[0]} to an object that this env lacks"
        hint = "assign that object before loading, or extend get_extra_state and set_extra_state"
        raise refusal(message, hint, code="bad_state")
    if episode and plan.holds_state:
        with keeping_attributes(env), default_device(plan.device):
            driver.changes.read(env, attributes)[0].apply()  # `observe` may read them
            carry = driver.dynamics(env, plan).check_loaded(carry)
    driver.changes.read(env, attributes)[0].apply()
    driver.carry, driver.lacks = carry, saved.get("lacks", "")
    if lost and not saves_more:
        driver.lacks = f"{type(env).__name__}.{lost[0]}"
    driver.random.resume(saved["random"])
    driver.random.is_seeded = saved.get("is_seeded", True)


def _left_out(env: Any, saved: dict[str, Any]) -> list[str]:
    """The attributes of an `Env` that may hold its game, and that were not saved."""
    if "attributes" in saved:
        return [k for k, x in saved["attributes"]["trees"].items() if not is_readable(x)]
    batch = env.batch_size
    return [
        name
        for name, (kind, content) in trees_of(env).items()
        if kind in ("unreadable", "instance")
        or (kind in ("tensor", "array") and content.shape[: len(batch)] == batch)
    ]
