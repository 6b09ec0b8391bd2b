"""The loop behind `collect`, and how it goes on after the user has changed the env."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDictBase, unravel_key
from torchrl.envs import EnvBase, ExplorationType, exploration_type, set_exploration_type

from marlspec._compat.env_base import HookedEnv
from marlspec.envs.core import Carry
from marlspec.envs.drivers.eager import driver_of
from marlspec.envs.drivers.rollouts import guarded_policy, run_nonstop
from marlspec.envs.episodes import CLOCK, Values
from marlspec.envs.hooks import start_anew
from marlspec.envs.packing.dicts import own
from marlspec.envs.plan import StepPlan
from marlspec.layout.flat import flatten, nest
from marlspec.layout.leaves import public
from marlspec.layout.validation.rules import align
from marlspec.layout.wrappers import base_envs, innermost, transforms_of
from marlspec.problems import dotted


def batches(
    outer: EnvBase, policy: Any, steps: int, after: TensorDictBase | None
) -> Iterator[TensorDictBase]:
    """`Env.collect` for any TorchRL env, such as a marlspec env under transforms."""
    last = None if after is None else after.clone()
    while True:
        with torch.no_grad(), set_exploration_type(exploration_type() or ExplorationType.RANDOM):
            if isinstance(outer, HookedEnv) and driver_of(outer).direct:
                start = _reset(outer) if last is None else driver_of(outer).resume(outer, last)
                batch = driver_of(outer).run(outer, steps, policy, start)
                driver_of(outer).settle(outer)
            else:
                start = _reset(outer) if last is None else outer.maybe_reset(outer.step_mdp(last))
                batch = run_nonstop(outer, steps, guarded_policy(outer, policy), start)
        last, before = batch[..., -1].clone(), carry_of(outer)
        yield batch
        last = caught_up(outer, last, before)


def carry_of(outer: EnvBase) -> Carry | None:
    """None unless a marlspec env lies beneath the wrappers."""
    env = innermost(outer)
    return driver_of(env).carry if isinstance(env, HookedEnv) else None


def caught_up(outer: EnvBase, last: TensorDictBase, before: Carry | None) -> TensorDictBase | None:
    """The `last` step, with what an assigned state shows. None if only a reset can follow it."""
    now = carry_of(outer)
    if now is before or now is None or before is None:
        return last
    # Only an assignment leaves the clock in place.
    is_played = now.episode.get(CLOCK) is not before.episode[CLOCK]
    if not now.shown or is_played or now.reseeded > before.reseeded:
        return None
    if not now.assigned:
        return last
    changed = {key: x for key, x in now.shown.items() if not _same(x, before.shown[key])}
    plan = driver_of(innermost(outer)).plan
    stored = plan.step_tree.read(last["next"], {})
    read = {unravel_key((key,)) for part in transforms_of(outer) for key in part.in_keys}
    for key in changed:
        held = stored.get(key)
        if unravel_key(public(key)) in read or held is None or not _same(held, before.shown[key]):
            message = (
                f"the state was assigned between two batches, and a transform reads {dotted(key)}"
            )
            warnings.warn(f"{message}, so new episodes start from the entries given", stacklevel=3)
            return None
    if plan.ended(last["next"]).any() and type(innermost(outer)).restart is start_anew:
        warnings.warn(
            "the state was assigned as some episodes ended, and initial() replaces it there. "
            "To keep an entry from one episode to the next, return it from restart(self, state).",
            stacklevel=3,
        )
    _clear_memory(outer, plan, last["next"], before.shown, now.shown)
    last["next"].update(plan.layout.nesting.tensordict(stored | own(changed), last.shape, None))
    return last


def _clear_memory(
    outer: EnvBase, plan: StepPlan, after: TensorDictBase, old: Values, new: Values
) -> None:
    """Zero what the policy has stored under "next" for each agent that has just been born."""
    written = [key for part in transforms_of(outer) for key in part.out_keys or ()]
    memory = after.exclude(*(public(leaf.key) for leaf in plan.leaves), *written)
    for leaf in (x for x in plan.leaves if x.kind == "alive"):
        born, prefix = (
            (new[leaf.key] & ~old[leaf.key]).squeeze(-1),
            plan.layout.key_of(leaf.group or ""),
        )
        for key, value in flatten(memory).items():
            if (
                key[: len(prefix)] == prefix
                and getattr(value, "shape", ())[: born.ndim] == born.shape
            ):
                after[key] = value.masked_fill(align(born, value), 0)


def _same(first: Any, second: Any) -> bool:
    is_tensor = isinstance(first, torch.Tensor)
    return bool(first.equal(second) if is_tensor else first.tolist() == second.tolist())


def reseed(outer: EnvBase, seed: int, keep: bool) -> None:
    """Seed the env. With `keep`, or once a state was given, its `restart` still gets the last."""
    drivers = [driver_of(env) for env in base_envs(outer) if isinstance(env, HookedEnv)]
    before = [(driver.was_assigned, driver.random.is_seeded) for driver in drivers]
    outer.set_seed(seed)
    for driver, (was_assigned, is_seeded) in zip(drivers, before):
        driver.was_assigned, driver.random.is_seeded = was_assigned, is_seeded
        driver.carry = driver.carry._replace(reseeded=not (keep or was_assigned))


def warn_of_lost_state(outer: EnvBase, cause: str, hint: str) -> None:
    """Before something that would discard what the user has just assigned."""
    if (carry := carry_of(outer)) is None or not carry.assigned:
        return
    has_restart = type(innermost(outer)).restart is not start_anew
    if has_restart and carry.reseeded:
        cause, hint = "the reset after set_seed", "call set_seed first, and then give the state"
    if carry.reseeded or not has_restart:
        message = f"{cause} replaces the state that was given for "
        warnings.warn(f"{message}{', '.join(map(dotted, carry.assigned))}; {hint}", stacklevel=3)


def _reset(outer: EnvBase) -> TensorDictBase:
    """New episodes, from any entries of the state that the user has just given."""
    if (carry := carry_of(outer)) is None or not carry.assigned:
        return outer.reset()
    return outer.reset(state=nest({key: carry.state[key] for key in carry.assigned}))
