"""A `FunctionalEnv`'s rules, asked of states and steps."""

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
from marlspec.harness.states.hooks import Hooks, Port
from marlspec.harness.states.transitions import Transitions
from marlspec.harness.tape.following import on_calls
from marlspec.harness.tape.lines import raising_line, user_traceback
from marlspec.layout.axes import signature
from marlspec.layout.flat import nest
from marlspec.problems import Problem, describe

HOLDS = ("holds",)
SINGLY = 512  # times in a round that a rule is asked of one env at a time
BY_CHANCE = 8  # steps that draw, for which seeds are tried until one breaks the rule again
BROKEN_HINT = "mend the env, or the rule"


class BadRule(Exception):
    """A rule gave no verdict."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem


class Rule:
    """A function that returns booleans. `line` is where it last returned, if that was followed."""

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
        """For one env's verdict."""
        place = f" at {(~holds).nonzero()[0].tolist()}" if holds.numel() > 1 else ""
        return self.problem(f"gave False{place}", BROKEN_HINT)

    def _note_return(self, frame: FrameType, event: str, result: Any) -> None:
        if event == "return" and frame.f_code is self.code:
            self.line = (frame.f_code.co_filename, frame.f_lineno)


class Rules:
    """Each gives one problem at most, and is then asked no more."""

    def __init__(self, port: Port) -> None:
        self.port = port
        self.open = [Rule(name, method) for name, method in rules_of(port.env).items()]
        self.has_any = bool(self.open)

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
        if self.port.draws(transitions[suspects[:1]]):
            tries = zip(range(SINGLY), itertools.cycle(suspects[:BY_CHANCE]))
        for seed, row in tries:
            if problem := self._alone(rule, transitions[row[None]], seed):
                return problem
        problem = rule.problem("gave False in a batch, though not when asked again", BROKEN_HINT)
        return self._with_example(problem, transitions[suspects[:1]], None)

    def _in_batches(self, rule: Rule, transitions: Transitions) -> Tensor:
        """`[row]`. One verdict for a whole batch counts for each of its rows."""

        def of_batch(hooks: Hooks, state: Values, actions: Values) -> tuple[Values]:
            ask = partial(self._ask, hooks, rule, transitions.actions is not None, False)
            holds = hooks.dynamics.for_every_env(ask, state, actions)[0][HOLDS]
            if holds.shape[: len(hooks.batch)] != hooks.batch:
                return ({HOLDS: holds.all().expand(hooks.batch)},)
            return ({HOLDS: holds.unsqueeze(-1).flatten(len(hooks.batch)).all(-1)},)

        return self.port.map(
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

    def _alone(self, rule: Rule, case: Transitions, seed: int | None = None) -> Problem | None:
        """As `replay` would take the step, so that the example breaks the rule again."""
        hooks, device = self.port.as_built, self.port.env.device
        given = (
            {k: v[0].to(device, copy=True) for k, v in x.items()}
            for x in (case.state, case.actions or {})
        )
        ask = partial(self._ask, hooks, rule, case.actions is not None, True)
        with self.port.guarded(), keeping_torch_state(), torch.no_grad():
            if seed is not None:
                torch.manual_seed(seed)
            try:
                holds = hooks.dynamics.for_one_env(ask, *given)[0][HOLDS]
            except BadRule as error:
                return self._with_example(replace(error.problem, location=rule.line), case, seed)
        return None if holds.all() else self._with_example(rule.broken(holds), case, seed)

    def _with_example(self, problem: Problem, case: Transitions, seed: int | None) -> Problem:
        when = "at a start" if case.actions is None else f"at step {int(case.age[0]) + 1}"
        code = code_of(self.port, case, seed)
        return replace(problem, context=when, example=example_of(self.port, case), reproduce=code)
