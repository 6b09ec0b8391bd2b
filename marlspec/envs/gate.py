"""Where values enter and leave the hooks: they are validated, and copied."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tensordict import TensorDictBase

from marlspec.envs.env_mask import EnvMask
from marlspec.envs.episodes import Values
from marlspec.envs.packing.dicts import own
from marlspec.envs.plan import StepPlan
from marlspec.layout.flat import flatten
from marlspec.layout.validation.validator import Validator
from marlspec.problems import Key, SpecError, refusal

Raw = dict[Key, Any]
"""What hooks returned, flattened and not yet validated."""


class Producer:
    """The env whose values a gate checks, and how a message should describe its hooks."""

    state_hint = "the state is a dict of tensors that start with the env axes and keep their form"

    def __init__(self, env: Any, plan: StepPlan) -> None:
        self.env, self.plan = env, plan

    def hook(self, phase: str, key: Key | None) -> str:
        """The name of the method that returns `key` in a "reset" or a "step"."""
        raise NotImplementedError

    def as_written(
        self, validator: Validator, values: Mapping[Key, Any]
    ) -> tuple[Validator, Mapping[Key, Any]]:
        """Expected and returned forms in the terms of the hooks' author, for a message."""
        return validator, values


class Gate:
    """Raises at the first fault. Subclasses change the methods that start with `check`."""

    quick = True  # whether values that are plainly right may pass those by

    def __init__(self, producer: Producer, steps: int) -> None:
        self.producer, self.plan, self.steps = producer, producer.plan, steps

    def actions(self, given: Raw, chosen: EnvMask | None, source: TensorDictBase | None) -> Values:
        validator = self.plan.actions
        if self.quick and (actions := validator.admit(given)) is not None:
            return actions
        if not validator.well_formed(given) and source is not None:
            known = {leaf.key for leaf in self.plan.leaves}  # any other key may be a misspelling
            given = given | {k: v for k, v in flatten(source).items() if k not in known}
        self.check_forms(validator, given, "actions", chosen)
        self.check_values(validator, given, "actions", chosen)
        return own(given)

    def step_output(self, raw: Raw, episode: Values, chosen: EnvMask | None) -> Values:
        plan = self.plan
        is_quick = self.quick and raw.keys().isdisjoint(plan.flags.checked)
        if is_quick and (out := plan.step.admit(raw)) is not None:
            return out
        self.check_forms(plan.step, raw, "step", chosen)
        out = own(raw)
        flagged = dict(out)  # a finished env may have an empty mask, so the rules need the flags
        plan.episodes.end_step(flagged, episode)
        if any(key in raw for key in plan.flags.checked):
            self.check_values(plan.agreeing, flagged, "step", chosen)
        self.check_values(plan.step, flagged, "step", chosen)
        return out

    def reset_output(self, raw: Raw, chosen: EnvMask | None, copy: bool) -> Values:
        plan = self.plan
        is_quick = self.quick and raw.keys().isdisjoint(plan.flags.false)
        if is_quick and (out := plan.reset.admit(raw, copy)) is not None:
            return out
        for key in (key for key in plan.rewards if key in raw):
            message, hint = "a reset pays no reward", "leave it out of what a reset returns"
            raise refusal(message, hint, key, "unknown_key", context=self.context("reset", key))
        self.check_forms(plan.reset, raw, "reset", chosen)
        self.check_values(plan.cleared, raw, "reset", chosen)
        self.check_values(plan.reset, raw, "reset", chosen)
        return own(raw)

    def check_forms(
        self, validator: Validator, values: Mapping[Key, Any], phase: str, chosen: EnvMask | None
    ) -> None:
        if validator.well_formed(values):
            return
        if phase != "actions":
            validator, values = self.producer.as_written(validator, values)
        self.refuse(validator, values, phase, chosen, strict=phase != "actions")

    def check_values(
        self, validator: Validator, values: Values, phase: str, chosen: EnvMask | None
    ) -> None:
        self.refuse(validator, values, phase, chosen, strict=False)

    def check_state(self, form: Validator, state: Raw, phase: str, hook: str) -> None:
        """`hook` is the method that returned the state; empty if it was given to `reset`."""
        if not form.well_formed(state):
            context = f"the state {self.context(phase, None, hook)}" if hook else "given to reset"
            written, shown = self.producer.as_written(form, state) if hook else (form, state)
            problems, hint = written.problems(shown), self.producer.state_hint
            raise SpecError(replace(p, context=context, hint=f"{p.hint}\n{hint}") for p in problems)

    def refuse(
        self,
        validator: Validator,
        values: Mapping[Key, Any],
        phase: str,
        chosen: EnvMask | None,
        strict: bool,
    ) -> None:
        """Raise what a close look finds. It may find nothing, say in envs that do not count."""
        envs = None if chosen is None else chosen.envs
        if found := validator.problems(values, rows=envs, strict=strict):
            error = SpecError(replace(p, context=self.context(phase, p.key)) for p in found)
            error.values = values
            raise error

    def context(self, phase: str, key: Key | None, hook: str = "") -> str:
        """Who produced a value, and when."""
        name = type(self.producer.env).__name__
        if phase == "reset":
            when = f"reset after step {self.steps}" if self.steps else "reset"
        else:
            when = f"step {self.steps + 1}"
        if phase == "actions":
            return f"given to {name}, {when}"
        return f"returned by {name}.{hook or self.producer.hook(phase, key)}, {when}"
