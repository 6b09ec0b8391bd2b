"""The dynamics of a `FunctionalEnv`: `initial`, `transition`, `observe` and `restart`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tensordict import TensorDictBase
from torch import Tensor

from marlspec._objects import map_tensors
from marlspec.envs.core import Carry, Dynamics
from marlspec.envs.env_mask import EnvMask
from marlspec.envs.episodes import Values
from marlspec.envs.gate import Gate, Raw
from marlspec.envs.packing.dicts import own
from marlspec.envs.preflight import keeping_random_state
from marlspec.layout.flat import nest
from marlspec.layout.habits import Habit
from marlspec.layout.validation.validator import Validator
from marlspec.problems import Key, SpecError, bad_argument, refusal

Hook = Callable[..., tuple[Any, ...]]


class Step(NamedTuple):
    """What `transition` returns.

    Attributes:
        state: The new state, with the keys, shapes and dtypes of the old one.
        reward: A dict that mirrors the layout's rewards, or one tensor if it has only one.
        terminated: `[env, 1]` booleans; False when left out.
        truncated: The same. The layout's horizon is applied for you.
        info: A dict that mirrors the layout's info.
    """

    state: Mapping[str, Any]
    reward: Any = None
    terminated: Tensor | bool | None = None
    truncated: Tensor | bool | None = None
    info: Any = None


def start_anew(self: Any, state: dict[str, Any]) -> Mapping[str, Any]:
    """The state that follows an episode which ended in `state`.

    Override it to keep values across episodes. After `set_seed`, the next reset of every env
    goes back to `initial`.
    """
    return self.initial()  # type: ignore[no-any-return]


class HookDynamics(Dynamics):
    """Hooks are handed copies of the carry's state, so they may write to what they are given."""

    holds_state = True
    cannot_take: tuple[Habit, ...] = ("inputs",)
    keeps_envs_apart = False  # whether no env's results can depend on another's

    def reset(
        self,
        gate: Gate,
        carry: Carry,
        chosen: EnvMask | None,
        source: TensorDictBase | None,
        options: dict[str, Any],
    ) -> tuple[Values, Validator | None, Raw]:
        for name in options:
            if name != "state":
                hint = "its one option is state=; to seed the env, call env.set_seed(seed) first"
                raise bad_argument(f"reset() has no option {name!r}", hint)
        plan, form = self.plan, carry.form
        anew = not carry.episode or (chosen is None and carry.reseeded)
        if anew or type(self.env).restart is start_anew:
            hook, state = "initial", self.initial(gate)
        else:
            hook, state = "restart", self.restart(gate, own(carry.state))
        # A reset of every env may give the state a new form, unless the specs hold it.
        if plan.tracked_form is not None:
            form = plan.tracked_form
        elif plan.checks_forms and chosen is None and not (form and form.well_formed(state)):
            form = plan.state_form(state)
        self._check(gate, form, state, "reset", hook)
        if options.get("state") is not None:  # it may name only some entries
            state = state | plan.plain.read(options["state"], {})
            self._check(gate, form, state, "reset", "")
        state = own(state) if chosen is None else self._merged(chosen, state, carry.state)
        return state, form, plan.pad(self.observe(gate, state))

    def step(
        self,
        gate: Gate,
        carry: Carry,
        actions: Values,
        chosen: EnvMask | None,
        source: TensorDictBase | None,
    ) -> tuple[Values, Raw]:
        state, results = self.transition(gate, own(carry.state), actions)
        if not (gate.quick and carry.form is not None and carry.form.passes(state)):
            self._check(gate, carry.form, state, "step", "transition")
        raw = self.observe(gate, state) | results
        if self.plan.ragged or self.plan.empty:
            self.plan.pad(raw)
        return state if chosen is None else self._merged(chosen, state, carry.state), raw

    def with_state(self, carry: Carry, state: Values) -> Carry:
        """A carry with another state, and the outputs, masks and history that follow from it."""
        plan, gate = self.plan, Gate(self, carry.steps)
        raw = plan.pad(self.observe(gate, own(state)))
        last = plan.episodes.newest(carry.shown) if carry.shown else {}
        raw |= {x.key: last[x.key] for x in plan.infos if x.key in last and x.key not in raw}
        plan.fill_info(raw)
        gate.check_forms(plan.reset, raw, "reset", None)
        out = own(raw)
        episode = plan.episodes.record_change(out, carry.episode)
        plan.show_state(out, state)
        flags = {key: last.get(key, plan.flags.false[key]) for key in plan.flags.keys}
        if last:
            plan.flags.follow_alive(flags, last, out)
        return carry._replace(state=state, episode=episode, shown=plan.carried(out | flags))

    def for_every_env(self, hook: Hook, *inputs: Values) -> tuple[Any, ...]:
        """Call a function that is written as the hooks are, on a batch."""
        return hook(*inputs)

    def for_one_env(
        self, hook: Hook, *inputs: Values, pick: Callable[[Tensor], Tensor] | None = None
    ) -> tuple[Any, ...]:
        """The same on one env's values. The function wants a batch, so each env gets a copy.

        `pick` takes one env's row from each result; by default, the first.
        """
        batch = self.plan.layout.batch_size

        def spread(values: Values) -> Values:
            return {key: x.expand(*batch, *x.shape).clone() for key, x in values.items()}

        def first(value: Tensor) -> Tensor:
            if value.shape[: len(batch)] != batch:
                return value
            return pick(value) if pick else value[(0,) * len(batch)]

        return tuple(map_tensors(first, part) for part in hook(*map(spread, inputs)))

    def call_transition(self, state: Values, actions: Values, steps: int = 0) -> Step:
        step = self.env.transition(nest(state), self.plan.nest_actions(actions))
        if not isinstance(step, Step):
            message, hint = f"expected an ms.Step, got {type(step).__name__}", "return ms.Step(...)"
            context = Gate(self, steps).context("step", None, "transition")
            raise refusal(message, hint, code="bad_state", context=context)
        return step

    # Each hook, from flat values to flat values

    def initial(self, gate: Gate) -> Raw:
        return self.plan.plain.read(self.env.initial(), {})

    def restart(self, gate: Gate, state: Values) -> Raw:
        return self.plan.plain.read(self.env.restart(nest(state)), {})

    def observe(self, gate: Gate, state: Values) -> Raw:
        return self.plan.observed.read(self.env.observe(nest(state)), {})

    def transition(self, gate: Gate, state: Values, actions: Values) -> tuple[Raw, Raw]:
        """The new state, and the rewards, flags and info."""
        step = self.call_transition(state, actions, gate.steps)
        return self.plan.plain.read(step.state, {}), self.plan.results(*step[1:], self.flag)

    def flag(self, value: bool) -> Tensor:
        """A flag that a hook gave as True or False."""
        return self.plan.flags.filled(value)

    def hook(self, phase: str, key: Key | None) -> str:
        leaf = self.plan.layout.leaves.get(key or ())
        if phase == "reset" or (leaf and leaf.kind not in ("reward", "flag", "info")):
            return "observe"
        return "transition" if leaf else "transition or observe"

    def check_loaded(self, carry: Carry) -> Carry:
        """Only the hooks know the state's sizes, so see what `observe` makes of it."""
        plan, gate = self.plan, Gate(self, carry.steps)
        form = plan.state_form(carry.state) if plan.checks_forms else None
        try:
            self._check(gate, form, carry.state, "reset", "")
            with keeping_random_state():
                seen = self.with_state(carry, carry.state)
        except Exception as error:
            cause = error.problems[0].headline if isinstance(error, SpecError) else repr(error)
            message = f"the state does not fit this env: {cause}"
            hint = "build the env with the same layout and sizes"
            raise refusal(message, hint, code="bad_state") from error
        return carry._replace(form=form, shown=carry.shown or seen.shown)

    def _check(self, gate: Gate, form: Validator | None, state: Raw, phase: str, hook: str) -> None:
        if form is not None:
            if gate.quick and form.passes(state):
                return
            gate.check_state(form, state, phase, hook)
        for key, value in state.items():
            if getattr(value, "requires_grad", False):  # or each step's graph would hold the last
                state[key] = value.detach()

    def _merged(self, chosen: EnvMask, new: Values, old: Values) -> Values:
        for key in new if self.plan.episodes.unbounded else ():
            if new[key].shape != old[key].shape:
                message = "a state that changes shape cannot be kept for only some envs"
                hint = "keep a buffer of fixed size and a length, or use envs=None"
                raise refusal(message, hint, key, "bad_state")
        return chosen.merge(new, old)
