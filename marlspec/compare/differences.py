"""A difference between a port and its original, in words."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from marlspec.compare.distributions import Bias
from marlspec.compare.judging import Mismatch
from marlspec.compare.masks import Forbidden
from marlspec.harness.states.examples import code_of, example_of, line_of
from marlspec.harness.states.hooks import Simulator
from marlspec.harness.states.transitions import Transitions
from marlspec.layout.endings import DONE
from marlspec.layout.leaves import Leaf
from marlspec.layout.validation.foreign import public
from marlspec.problems import Key, Problem, dotted

_ORDER = ("observation", "padding", "alive", "action_mask", "reward", "flag")  # cause before effect
_SIDE_BY_SIDE = 24  # the most elements of one agent's value that are shown whole
ENDING_HINT = (
    "a value is estimated past a truncation and not past a termination; a time limit truncates"
)


def place_in(leaf: Leaf, index: tuple[int, ...]) -> str:
    """Words such as "agent 2, element [4]" for an index into one env's value."""
    agent = [f"agent {index[0]}"] if leaf.group and index else []
    own, shape = index[len(agent) :], leaf.under(()).shape[len(agent) :]
    element = [f"element {list(own)}"] if shape.numel() != 1 else []
    return ", ".join([*agent, *element])


def shown(value: Tensor, leaf: Leaf) -> str:
    if value.ndim:
        return f"[{', '.join(shown(part, leaf) for part in value)}]"
    if leaf.dtype is torch.bool and not value.isnan():
        return str(bool(value))
    if value.dtype is torch.int64:
        return str(int(value))
    return f"{float(value):.7g}" if leaf.dtype.is_floating_point else f"{float(value):.15g}"


def difference(
    leaf: Leaf,
    index: tuple[int, ...],
    ours: Tensor,
    theirs: Tensor,
    other: str,
    also: Iterable[Key] = (),
) -> Problem:
    """The problem for one env's differing values. `other` is, for example, "the original"."""
    place = place_in(leaf, index)
    message = f"it is {shown(ours[index], leaf)}, and {shown(theirs[index], leaf)} in {other}"
    message = f"for {place}, {message}" if place else message
    if others := ", ".join(dotted(public(key)) for key in also if key != leaf.key):
        message += f"; {others} differ too" if "," in others else f"; {others} differs too"
    problem = Problem("differs", message, public(leaf.key))
    own = index[: bool(leaf.group)]
    if 1 < ours[own].numel() <= _SIDE_BY_SIDE:
        return replace(problem, expected=shown(theirs[own], leaf), got=shown(ours[own], leaf))
    return problem


class Differences:
    """Turns differences from the `other` into problems. `hint` says what to do about them."""

    def __init__(self, port: Simulator, other: str, hint: str) -> None:
        self.port, self.other, self.hint = port, other, hint

    def of_values(
        self, found: Mismatch, hint: str = "", severity: Literal["error", "warning"] = "error"
    ) -> Problem:
        outputs, steps = self.port.outputs, found.steps
        keys = [key for key, wrong in found.wrong.items() if wrong.any()]
        key = min(keys, key=lambda key: _ORDER.index(outputs[key].kind))
        index = tuple(found.wrong[key].nonzero()[0].tolist())
        ours, theirs = found.ours[key], steps.theirs[key][-1]
        problem = difference(outputs[key], index, ours, theirs, self.other, keys)
        message, blamed = problem.message, (key, index)
        if found.draws:
            message += f"; the port came near that in none of {found.draws:,} draws"
        if found.hidden:
            names = ", ".join(map(dotted, found.hidden))
            message += f"; it comes from the state's {names} after step {int(steps.age[0]) + 1}"
            blamed = next((k, tuple(x.nonzero()[0].tolist())) for k, x in found.hidden.items())
        horizon = self.port.layout.horizon
        if key == DONE and not hint:
            hint = f"{self.hint}; the layout's horizon is {horizon}, which replay does not apply"
        line = line_of(self.port, steps, *blamed, in_state=bool(found.hidden))
        problem = replace(problem, message=message, location=line, severity=severity)
        return self._with_example(problem, steps, hint)

    def of_chance(self, found: Bias) -> Problem:
        leaf, what, line = self.port.outputs[found.key], found.element, None
        if isinstance(what, int):
            index = tuple(map(int, torch.unravel_index(torch.tensor(what), leaf.shape)))
            what = place_in(leaf, index) or "its value"
            line = line_of(self.port, found.step, found.key, index, in_state=False)
        message = (
            f"it is drawn from another distribution: among the port's draws for {what}, that of "
            f"{self.other} is {found.way} in {found.hits:,} of {found.tries:,} steps, "
            f"where about {found.expected:,.0f} would be"
        )
        return self._with_example(Problem("differs", message, found.key, location=line), found.step)

    def of_mask(self, found: Forbidden) -> Problem:
        key = found.action.mask or ()
        place = place_in(self.port.outputs[key], found.element)
        message = (
            f"for {place}, it forbids a move that {self.other} makes, and that no legal one equals"
        )
        at_start = replace(found.step, actions=None)
        line = line_of(self.port, at_start, key, found.element, in_state=False)
        return self._with_example(Problem("differs", message, key, location=line), found.step)

    def _with_example(self, problem: Problem, steps: Transitions, hint: str = "") -> Problem:
        when = "at a start" if steps.actions is None else f"at step {int(steps.age[-1]) + 1}"
        example, code = example_of(self.port, steps), code_of(self.port, steps)
        return replace(
            problem, context=when, hint=hint or self.hint, example=example, reproduce=code
        )
