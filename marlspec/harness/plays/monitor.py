"""Watching an env's raw `_reset` and `_step` calls, and keeping the evidence of each fault."""

from __future__ import annotations

from collections import deque
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase, SerialEnv, TransformedEnv

from marlspec._compat.env_base import may_start_done, tap
from marlspec._compat.tracing import refused_entry
from marlspec.harness.findings import own_work
from marlspec.harness.plays.result import USUAL, Capture, Fault
from marlspec.harness.snapshot import is_dense
from marlspec.harness.tape.lines import raising_line, user_traceback
from marlspec.harness.tape.tape import Tape
from marlspec.layout.leaves import Leaf
from marlspec.layout.validation.foreign import EnvSpecs, reset_rows
from marlspec.layout.validation.forms import form_problem
from marlspec.layout.validation.outputs import OutputValidator
from marlspec.layout.validation.tolerance import EXACT, same
from marlspec.problems import Key, Problem, SpecError, describe
from marlspec.report.codes import SURVIVABLE

_PAID_AT_RESET = Problem(
    "unknown_key",
    "a reset pays no reward, and TorchRL cannot stack this step with the next",
    hint="leave it out of what a reset returns",
)
_CHANGED = {
    "input_mutated": (
        "the caller's tensor was changed in place, so the rollout records it wrong",
        "use an out-of-place operation, or .clone() it first",
    ),
    "output_overwritten": (
        "a tensor that was already returned was later overwritten",
        "return a .clone() of state that you update in place",
    ),
}


class Halt(BaseException):
    """Ends a run. It is no `Exception`, so that the env's own handlers let it through."""


class _Layer(NamedTuple):
    """An env, or one that it wraps. Frames hold the outputs of the one that `is_shown`."""

    env: EnvBase
    specs: EnvSpecs
    validator: OutputValidator | None
    is_outermost: bool
    is_shown: bool

    @property
    def is_innermost(self) -> bool:
        return not isinstance(self.env, TransformedEnv | SerialEnv)


class Monitor:
    """Sees what `_reset` and `_step` return, before TorchRL reshapes it or fills in flags.

    Attributes:
        calls: The number of resets and steps so far. The player sets it, and names each in `when`.
        raw: The latest outputs of the shown layer.
    """

    def __init__(self, capture: Capture) -> None:
        self.capture, self.tape = capture, Tape(max(capture.tape, default=0))
        self.faults: list[Fault] = []
        self.calls, self.when, self.halted = 0, "", False
        self.raw: dict[Key, Any] = {}
        # Inputs and outputs of the last few calls, each under the code to report if it changes.
        self._held: deque[dict[tuple[str, Key], Tensor]] = deque(maxlen=3)
        self._leaves: dict[Key, Leaf] = {}

    def watch(self, env: EnvBase, specs: EnvSpecs, is_outermost: bool, is_shown: bool) -> None:
        validator = None
        if self.capture.outputs:
            validator = OutputValidator(specs, env.device, may_start_done(env))
        layer = _Layer(env, specs, validator, is_outermost, is_shown)
        for phase in ("reset", "step"):
            tap(env, f"_{phase}", partial(self._tapped, layer, phase))

    def taping(self) -> Any:
        self.tape.call = self.calls
        return self.tape.watching() if self.calls in self.capture.tape else nullcontext()

    def _tapped(
        self, layer: _Layer, phase: str, call: Any, given: Any = None, **options: Any
    ) -> Any:
        specs, name = layer.specs, f"{type(layer.env).__name__}._{phase}"
        self._leaves = specs.leaves
        watches_memory = layer.validator is not None and layer.is_innermost
        with own_work():
            inputs = {} if given is None or layer.validator is None else specs.read(given)
            held = {("input_mutated", key): value for key, value in inputs.items()}
            watched = [x for kept in (held, *self._held) for x in kept.items() if watches_memory]
            before = [(label, value, value.clone()) for label, value in watched if is_dense(value)]
        with self.taping() if layer.is_outermost else nullcontext():
            output = call(given, **options)
        if not isinstance(output, TensorDictBase):
            message = f"expected a TensorDict, got {type(output).__name__}"
            self._found(Problem("not_a_tensor", message, None, "return one"), name)
            self.halted = True
            raise Halt
        with own_work():
            values, count = specs.read(output), len(self.faults)
            if layer.is_shown:
                self.raw = values
            if watches_memory:
                self._check_memory(before, name)
                self._check_actions(
                    specs, inputs, specs.read(given) if phase == "step" else {}, name
                )
                self._held.append(held | {("output_overwritten", k): v for k, v in values.items()})
            if layer.validator is not None:
                rows = reset_rows(inputs, specs.batch_size) if phase == "reset" else None
                for leaf in specs.of("reward") if phase == "reset" and layer.is_outermost else ():
                    if leaf.key in values:
                        self._found(replace(_PAID_AT_RESET, key=leaf.key), f"returned by {name}")
                for problem in layer.validator.problems(output, values, phase, rows):
                    key, who = problem.key or (), f"returned by {name}"
                    if _is_mended(problem, specs.leaves.get(key), layer.is_outermost):
                        problem = replace(problem, severity="warning")
                    self._found(problem, who, specs.leaves.get(key), values.get(key))
        if any(_is_fatal(x) and not specs.is_spare(x.problem.key) for x in self.faults[count:]):
            self.halted = True
            raise Halt
        return output

    def _check_memory(
        self, before: list[tuple[tuple[str, Key], Tensor, Tensor]], name: str
    ) -> None:
        for (code, key), tensor, old in before:
            if not (key[-1].startswith("_") or same(tensor, old, EXACT)):
                message, hint = _CHANGED[code]
                self._found(Problem(code, message, key, hint), f"by {name}", None, tensor)

    def _check_actions(
        self, specs: EnvSpecs, before: dict[Key, Any], after: dict[Key, Any], name: str
    ) -> None:
        for leaf in specs.actions:
            old, new = before.get(leaf.key), after.get(leaf.key)
            if is_dense(old) and is_dense(new) and not same(old, new.to(old), EXACT):
                message = "the caller's entry was replaced, so the rollout records another action"
                hint = "keep the changed action in a variable of your own"
                self._found(Problem("input_mutated", message, leaf.key, hint), f"by {name}")

    def _found(
        self, problem: Problem, who: str, leaf: Leaf | None = None, tensor: Any = None
    ) -> None:
        for known in self.faults:
            is_same = (known.problem.code, known.problem.key) == (problem.code, problem.key)
            if is_same and problem.severity in ("warning", known.problem.severity):
                return
        context = ", ".join(filter(None, (who, self.when))).replace("_reset, reset", "_reset")
        fault = Fault(replace(problem, context=problem.context or context), self.calls, leaf)
        if is_dense(tensor):
            fault.tensor = tensor
            fault.value = self.tape.value(tensor) if self.capture.tape else None
        self.faults.append(fault)

    def state_failed(self, error: Exception) -> None:
        """An imported game's `state()` has raised. Play goes on without that output."""
        if self.capture.outputs:
            self.crashed(error, ("state",))

    def crashed(self, error: BaseException, output: Key | None = None) -> None:
        """Turn an exception into faults, naming the key and the mistake where it tells them."""
        self.halted, count, leaves = output is None, len(self.faults), self._leaves
        if isinstance(error, SpecError):
            for problem in error.problems:
                key = problem.key or ()
                leaf = leaves.get(key)
                self._found(problem, "", leaf and leaf.frame(), error.values.get(key))
        elif (refused := refused_entry(error)) and (named := _named(leaves, *refused)):
            self._found(named[0], "put in a TensorDict", named[1], refused[1])
        elif not any(_may_crash(fault, self.calls) for fault in self.faults):
            message, hint = f"it raised {describe(error)}", "see the traceback"
            problem = Problem("crash", message, output, hint, traceback=user_traceback(error))
            self._found(problem, "" if self.when else "while building the env")
        for fault in self.faults[count:]:
            fault.error = error


def problems_of(error: BaseException, context: str = "") -> list[Problem]:
    """An exception from an env's code as problems, each with its line."""
    monitor = Monitor(USUAL)
    monitor.when = context
    monitor.crashed(error)
    problems = [fault.problem for fault in monitor.faults]
    return [replace(x, location=x.location or raising_line(error)) for x in problems]


def _is_mended(problem: Problem, leaf: Leaf | None, is_outermost: bool) -> bool:
    """TorchRL adds the trailing axis to a flag. A reward gets it only after any wrapper."""
    kinds = ("flag", "reward") if is_outermost else ("flag",)
    return problem.code == "missing_trailing_one" and leaf is not None and leaf.kind in kinds


def _may_crash(fault: Fault, call: int) -> bool:
    """Whether a crash in this call may follow from the fault."""
    is_near = fault.call == call or _is_fatal(fault)
    return is_near and fault.problem.severity == "error" and fault.error is None


def _is_fatal(fault: Fault) -> bool:
    problem, leaf, tensor = fault.problem, fault.leaf, fault.tensor
    if leaf and leaf.kind == "flag":  # TorchRL fills in a missing one, and reshapes the rest
        shape = leaf.shape if tensor is None else tensor.shape
        if problem.code == "missing_key" or (
            shape != leaf.shape and shape.numel() == leaf.shape.numel()
        ):
            return False
    return problem.severity == "error" and problem.code not in SURVIVABLE


def _named(
    leaves: dict[Key, Leaf], name: str, value: Tensor, batch: torch.Size
) -> tuple[Problem, Leaf] | None:
    """The mistake in a value that a tensordict of this batch size refused under `name`."""
    fitting = [x for x in leaves.values() if x.key[-1] == name and x.shape[: x.lead] == batch]
    problem = form_problem(fitting[0], value) if len(fitting) == 1 else None
    return (problem, fitting[0]) if problem else None
