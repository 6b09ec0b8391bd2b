"""Reset, step and auto-reset, written once, as functions from one carry to the next.

They change nothing that they are given, so a call that raises leaves its carry whole. What a
game does comes from its `Dynamics`; what happens to a wrong value comes from the `Gate`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from tensordict import TensorDictBase

from marlspec.envs.dynamics import Dynamics
from marlspec.envs.env_mask import EnvMask
from marlspec.envs.episodes import Values
from marlspec.envs.gate import Gate
from marlspec.problems import Key
from marlspec.validation.rules import DONE
from marlspec.validation.validator import Validator


class Carry(NamedTuple):
    """All that marlspec keeps from one call to the next, but for the random state."""

    state: Values  # the game's own; empty where the subclass holds it
    episode: Values  # clocks, masks, history and totals; empty until the first reset
    form: Validator | None = None  # the keys, shapes and dtypes that the state must keep
    steps: int = 0  # since every env was last reset together
    reseeded: bool = False  # the next reset of every env forgets the earlier episodes


def reset(
    dynamics: Dynamics,
    gate: Gate,
    carry: Carry,
    chosen: EnvMask | None = None,
    source: TensorDictBase | None = None,
    options: dict[str, Any] | None = None,
    copy: bool = True,
) -> tuple[Carry, Values]:
    """Start an episode in the `chosen` envs, or in all. `source` is the caller's tensordict.

    Without `copy`, the outputs may be the hooks' own tensors.
    """
    plan = dynamics.plan
    state, form, raw = dynamics.reset(gate, carry, chosen, source, options or {})
    plan.fill_info(raw)
    out = gate.reset_output(raw, chosen, copy)
    episode = plan.episodes.record_reset(out, carry.episode, chosen)
    plan.show_state(out, state)
    if chosen is None:
        return Carry(state, episode, form), out
    return Carry(state, episode, form, carry.steps, carry.reseeded), out


def step(
    dynamics: Dynamics,
    gate: Gate,
    carry: Carry,
    given: dict[Key, Any],
    chosen: EnvMask | None = None,
    source: TensorDictBase | None = None,
) -> tuple[Carry, Values]:
    """Play the `given` actions in the `chosen` envs, or in all."""
    episodes = dynamics.plan.episodes
    if episodes.masks:
        given = given | {key: carry.episode[key] for key in episodes.masks}
    actions = gate.actions(given, chosen, source)
    state, raw = dynamics.step(gate, carry, actions, chosen, source)
    out = gate.step_output(raw, carry.episode, chosen)
    episode = episodes.record_step(out, carry.episode)
    dynamics.plan.show_state(out, state)
    if chosen is not None:  # the other envs wait, as under rollout(break_when_all_done=True)
        episode = chosen.merge(episode, carry.episode)
        held = dynamics.plan.reset_tree.read(source, {})
        out = {
            key: chosen.pick(value, held[key]) if key in held else chosen.clear_others(value)
            for key, value in out.items()
        }
    return Carry(state, episode, carry.form, carry.steps + 1, carry.reseeded), out


def auto_reset(
    dynamics: Dynamics, gate: Gate, carry: Carry, out: Values, finished: EnvMask | None
) -> tuple[Carry, Values]:
    """The inputs that follow a step's `out`, with new episodes in the `finished` envs, or all."""
    request = dynamics.reset_request(out[DONE])
    carry, following = reset(dynamics, gate, carry, finished, request, copy=finished is None)
    if finished is not None:
        for key in dynamics.plan.merged:
            following[key] = finished.pick(following[key], out[key])
    return carry, following
