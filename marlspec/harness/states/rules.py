"""Tests a `FunctionalEnv`'s rules on states and steps."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marlspec._frames import Location
from marlspec._objects import map_tensors
from marlspec.envs.episodes import Values
from marlspec.envs.packing.dicts import own
from marlspec.envs.preflight import keeping_torch_state
from marlspec.envs.rules import rules_of
from marlspec.harness.findings import Skip
from marlspec.harness.states.examples import code_of, example_of
from marlspec.harness.states.hooks import Hooks, Simulator
from marlspec.harness.states.transitions import Transitions
from marlspec.harness.tape.following import on_calls
from marlspec.harness.tape.lines import raising_line, user_traceback
from marlspec.layout.axes import signature
from marlspec.layout.flat import nest
from marlspec.problems import Problem, describe

HOLDS = ("holds",)
SINGLY = 512  # the most calls of a rule in one round, if it must be called on one env at a time
BY_CHANCE = 8  # random steps for which seeds are tried, until one breaks the rule again
BROKEN_HINT = "fix the env, or the rule"


class BadRule(Exception):
    """A rule raised, or returned something other than booleans."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem


class Rule:
    """A user's rule. `line` is where it last returned, if `verdict` was told to `follow` it."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name, self.function = name, function
        self.code = getattr(inspect.unwrap(getattr(function, "func", function)), "__code__", None)
        self.line: Location | None = self.code and (self.code.co_filename, self.code.co_firstlineno)

    def takes(self, count: int) -> bool:
        try:
            inspect.signature(self.function).bind(*[None] * count)
        except TypeError:
            return False
        return True

    def verdict(self, *arguments: Any, follow: bool = False) -> Tensor:
        try:
            with on_calls(self._note_return) if follow else nullcontext():
                result = self.function(*arguments)
        except Exception as error:
            self.line = raising_line(error) or self.line
            problem = self.problem(f"raised {describe(error)}", "return False where it is broken")
            raise BadRule(replace(problem, traceback=user_traceback(error))) from error
        if isinstance(result, bool | np.bool_ | np.ndarray) and np.asarray(result).dtype == bool:
            return torch.tensor(np.array(result))
        if isinstance(result, Tensor) and result.dtype is torch.bool:
            return result
        got = (
            signature(result.dtype, result.shape)
            if isinstance(result, Tensor)
            else f"{result!r:.40}"
        )
        raise BadRule(self.problem(f"returned {got}", "return a boolean, or a tensor of them"))

    def problem(self, what: str, hint: str) -> Problem:
        return Problem(
            "broken_rule", f"the rule {self.name} {what}", None, hint, location=self.line
        )

    def broken(self, holds: Tensor) -> Problem:
        """The problem for one env, for which the rule returned `holds`."""
        place = f" at {(~holds).nonzero()[0].tolist()}" if holds.numel() > 1 else ""
        return self.problem(f"gave False{place}", BROKEN_HINT)

    def _note_return(self, frame: FrameType, event: str, result: Any) -> None:
        if event == "return" and frame.f_code is self.code:
            self.line = (frame.f_code.co_filename, frame.f_lineno)


class Rules:
    """The env's rules. Each gives one problem at most, and is then called no more."""

    def __init__(self, sim: Simulator) -> None:
        self.sim = sim
        self.open = [Rule(name, method) for name, method in rules_of(sim.env).items()]

    def problems(self, transitions: Transitions) -> Iterator[Problem]:
        for rule in list(self.open):
            if problem := self._problem(rule, transitions):
                self.open.remove(rule)
                yield problem

    def _problem(self, rule: Rule, transitions: Transitions) -> Problem | None:
        if not callable(rule.function) or not (rule.takes(1) or rule.takes(3)):
            return rule.problem(
                "takes other arguments", "take (self, state) or (self, state, action, step)"
            )
        if transitions.actions is None and not rule.takes(1):
            return None
        every = transitions.earliest(torch.ones(len(transitions), dtype=torch.bool))
        try:
            holds = self._in_batches(rule, transitions)
        except Skip:  # as when Python branches on a tensor under vmap
            spread = every[:: -(-len(every) // SINGLY)]
            return next(
                filter(None, (self._alone(rule, transitions[row[None]]) for row in spread)), None
            )
        if holds.all():
            return None
        suspects = transitions.earliest(~holds)
        tries: Iterable[tuple[int | None, Tensor]] = ((None, row) for row in suspects)
        if self.sim.draws(transitions[suspects[:1]]):
            tries = zip(range(SINGLY), itertools.cycle(suspects[:BY_CHANCE]))
        for seed, row in tries:
            if problem := self._alone(rule, transitions[row[None]], seed):
                return problem
        problem = rule.problem("gave False in a batch, though not when called again", BROKEN_HINT)
        return self._with_example(problem, transitions[suspects[:1]], None)

    def _in_batches(self, rule: Rule, transitions: Transitions) -> Tensor:
        """`[row]`: whether the rule holds. One value for a whole batch counts for each row."""

        def of_batch(hooks: Hooks, state: Values, actions: Values) -> tuple[Values]:
            ask = partial(self._ask, hooks, rule, transitions.actions is not None, False)
            holds = hooks.dynamics.for_every_env(ask, state, actions)[0][HOLDS]
            if holds.shape[: len(hooks.batch)] != hooks.batch:
                return ({HOLDS: holds.all().expand(hooks.batch)},)
            return ({HOLDS: holds.unsqueeze(-1).flatten(len(hooks.batch)).all(-1)},)

        return self.sim.map(
            of_batch, len(transitions), transitions.state, transitions.actions or {}
        )[0][HOLDS]

    def _ask(
        self, hooks: Hooks, rule: Rule, is_step: bool, follow: bool, state: Values, actions: Values
    ) -> tuple[Values]:
        rule.function = getattr(hooks.dynamics.env, rule.name)  # it may ask for the batch's shape
        if not is_step:
            return ({HOLDS: rule.verdict(nest(state), follow=follow)},)
        step = hooks.dynamics.call_transition(own(state), own(actions))
        if rule.takes(3):
            given = nest(state), nest(actions, hooks.plan.action_paths), step
            return ({HOLDS: rule.verdict(*given, follow=follow)},)
        return ({HOLDS: rule.verdict(map_tensors(torch.clone, step.state), follow=follow)},)

    def _alone(self, rule: Rule, single: Transitions, seed: int | None = None) -> Problem | None:
        """Test one step as `replay` would take it, so that the example breaks the rule again."""
        hooks, device = self.sim.as_built, self.sim.env.device
        given = (
            {k: v[0].to(device, copy=True) for k, v in x.items()}
            for x in (single.state, single.actions or {})
        )
        ask = partial(self._ask, hooks, rule, single.actions is not None, True)
        with self.sim.guarded(), keeping_torch_state(), torch.no_grad():
            if seed is not None:
                torch.manual_seed(seed)
            try:
                holds = hooks.dynamics.for_one_env(ask, *given)[0][HOLDS]
            except BadRule as error:
                return self._with_example(replace(error.problem, location=rule.line), single, seed)
        return None if holds.all() else self._with_example(rule.broken(holds), single, seed)

    def _with_example(self, problem: Problem, single: Transitions, seed: int | None) -> Problem:
        when = "at a start" if single.actions is None else f"at step {int(single.age[0]) + 1}"
        code = code_of(self.sim, single, seed)
        return replace(problem, context=when, example=example_of(self.sim, single), reproduce=code)
