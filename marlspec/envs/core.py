"""Reset, step and auto-reset, written once, as functions from one carry to the next.

They change nothing that they are given, so a call that raises leaves its carry whole. What a
game does comes from its `Dynamics`; what happens to a wrong value comes from the `Gate`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from tensordict import TensorDictBase

from marlspec.envs.env_mask import EnvMask
from marlspec.envs.episodes import Values
from marlspec.envs.gate import Gate, Producer, Raw
from marlspec.layout.habits import Habit
from marlspec.layout.validation.validator import Validator
from marlspec.problems import Key


class Carry(NamedTuple):
    """All that marlspec keeps from one call to the next, but for the random state."""

    state: Values  # the game's own; empty where the subclass holds it
    episode: Values  # clocks, masks, history and totals; empty until the first reset
    form: Validator | None = None  # the keys, shapes and dtypes that the state must keep
    steps: int = 0  # since every env was last reset together
    reseeded: bool = False  # the next reset of every env forgets the earlier episodes
    shown: Values = {}  # the latest outputs, which an env repeats while it waits
    assigned: tuple[Key, ...] = ()  # entries of the state that the user gave, and no step has read


class Dynamics(Producer):
    """Calls one env's hooks. It holds nothing of its own, and is made anew for each call."""

    holds_state = False  # whether the game's state is in the carry
    cannot_take: tuple[Habit, ...] = ()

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

    def reset_request(self, out: Values) -> TensorDictBase | None:
        """The `source` of the automatic reset after a step with these outputs."""
        return None

    def try_out(self, carry: Carry, actions: Values) -> None:
        """Refuse, in the preflight, what only this kind of env can get wrong."""

    def check_loaded(self, carry: Carry) -> Carry:
        """A saved carry, ready to go on from, or a `SpecError` if its state does not fit."""
        return carry


def reset(
    dynamics: Dynamics,
    gate: Gate,
    carry: Carry,
    chosen: EnvMask | None = None,
    source: TensorDictBase | None = None,
    options: dict[str, Any] | None = None,
) -> tuple[Carry, Values]:
    """Start an episode in the `chosen` envs, or in all. `source` is the caller's tensordict.

    The other envs show what they showed before.
    """
    plan = dynamics.plan
    state, form, raw = dynamics.reset(gate, carry, chosen, source, options or {})
    if plan.infos:
        plan.fill_info(raw)
    is_merged = chosen is not None and bool(carry.shown)  # which copies
    out = gate.reset_output(raw, chosen, copy=not is_merged)
    episode = plan.episodes.record_reset(out, carry.episode, chosen)
    plan.show_state(out, state)
    if chosen is None:
        return Carry(state, episode, form, shown=out), out
    for key in plan.merged if is_merged else ():
        out[key] = chosen.pick(out[key], carry.shown[key])
    return Carry(state, episode, form, carry.steps, carry.reseeded, out), out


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
    if episodes.turns:
        actions = dynamics.plan.ignoring_waits(actions, carry.episode)
    state, raw = dynamics.step(gate, carry, actions, chosen, source)
    out = gate.step_output(raw, carry.episode, chosen)
    episode = episodes.record_step(out, carry.episode)
    if dynamics.plan.tracked_form is not None:
        dynamics.plan.show_state(out, state)
    if chosen is not None:  # the other envs wait, as under rollout(break_when_all_done=True)
        episode = chosen.merge(episode, carry.episode)
        # Not from `source`, where a transform may have changed them.
        held = dynamics.plan.carried(carry.shown or out)
        for key, value in out.items():
            if key in held:
                out[key] = chosen.pick(value, held[key])
            elif key in dynamics.plan.rewards:
                out[key] = chosen.clear_others(value)
    return Carry(state, episode, carry.form, carry.steps + 1, carry.reseeded, out), out


def auto_reset(
    dynamics: Dynamics, gate: Gate, carry: Carry, out: Values, finished: EnvMask | None
) -> tuple[Carry, Values]:
    """The inputs that follow a step's `out`, with new episodes in the `finished` envs, or all."""
    request = dynamics.reset_request(out)
    carry, following = reset(dynamics, gate, carry._replace(shown=out), finished, request)
    if finished is not None:
        for key in dynamics.plan.flags.lasting:
            following[key] = finished.clear(out[key])
    return carry, following
