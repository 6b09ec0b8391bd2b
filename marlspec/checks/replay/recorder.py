"""Watching an env's raw `_reset` and `_step` calls, and keeping the evidence of each fault."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase, SerialEnv, TransformedEnv

from marlspec._compat.tracing import refused_entry
from marlspec.checks.blame.frames import UserCode, describe
from marlspec.checks.blame.tape import Tape, Value
from marlspec.checks.replay.specs import EnvSpecs, reset_rows
from marlspec.checks.replay.validator import OutputValidator
from marlspec.checks.runner import Skip
from marlspec.layout.leaves import Leaf
from marlspec.problems import Key, Problem, SpecError
from marlspec.validation.forms import form_problem

OWNERSHIP = ("input_mutated", "output_overwritten")
# After any other error, what follows would only be its echo.
_SURVIVABLE = {
    *OWNERSHIP,
    "unknown_key",
    "wrong_dtype",
    "out_of_range",
    "done_mismatch",
    "empty_mask",
}
TAPED_CALLS = 4


class Halt(BaseException):
    """Ends a run. It is no `Exception`, so that the env's own handlers let it through."""


@dataclass
class Fault:
    """A problem with its evidence. `call` counts the run's resets and steps; 0 is the build."""

    problem: Problem
    call: int
    leaf: Leaf | None = None
    tensor: Tensor | None = None
    value: Value | None = None
    error: BaseException | None = None


@dataclass(frozen=True)
class Watch:
    """What a run looks at. With `tape_until`, it tapes the last calls up to that one, and ends."""

    outputs: bool = False
    draws: bool = False
    tape_until: int | None = None


@contextmanager
def own_work() -> Iterator[None]:
    """A failure in here is the checker's limit, and must not be reported as the env's crash."""
    try:
        yield
    except Exception as error:
        raise Skip(f"the checker cannot handle this env: {describe(error)}") from error


class CallRecorder:
    """The half of a `Play` that watches. `_shown` is the layer whose outputs are compared."""

    env: EnvBase
    specs: EnvSpecs
    _shown: EnvBase

    def __init__(self, user: UserCode, watch: Watch) -> None:
        self.user, self.watch, self.tape = user, watch, Tape(user, watch.tape_until or 0)
        self.faults: list[Fault] = []
        self.calls, self.when, self.halted = 0, "", False
        self._held: deque[dict[tuple[str, Key], Tensor]] = deque(maxlen=3)
        self._raw: dict[Key, Any] = {}
        self._leaves: dict[Key, Leaf] = {}

    def _taping(self) -> Any:
        until, self.tape.call = self.watch.tape_until, self.calls
        taped = until is not None and self.calls > until - TAPED_CALLS
        return self.tape.watching() if taped else nullcontext()

    def _tapped(
        self,
        layer: EnvBase,
        validator: OutputValidator,
        phase: str,
        call: Any,
        given: Any = None,
        **options: Any,
    ) -> Any:
        specs, name = validator.specs, f"{type(layer).__name__}._{phase}"
        inputs = {} if given is None or not self.watch.outputs else specs.read(given)
        is_core = not isinstance(layer, TransformedEnv | SerialEnv)
        held = {("input_mutated", key): value for key, value in inputs.items()}
        watched = [(label, v) for kept in (held, *self._held) for label, v in kept.items()]
        before = [(label, v, v.clone()) for label, v in watched if is_core and _is_dense(v)]
        self._leaves = specs.leaves
        with self._taping() if layer is self.env else nullcontext():
            output = call(given, **options)
        if not isinstance(output, TensorDictBase):
            message = f"expected a TensorDict, got {type(output).__name__}"
            self._found(Problem("not_a_tensor", message, None, "return one"), name)
            raise Halt
        if layer is self._shown and (layer is not self.env or self.watch.tape_until is not None):
            self._raw = specs.read(output)
        if not self.watch.outputs:
            return output
        values, count = specs.read(output), len(self.faults)
        if is_core:
            self._check_ownership(
                before, inputs, specs.read(given) if phase == "step" else {}, name
            )
            self._held.append(held | {("output_overwritten", k): v for k, v in values.items()})
        rows = reset_rows(inputs, specs.batch_size) if phase == "reset" else None
        with own_work():
            problems = list(validator.problems(output, values, phase, rows))
        for problem in problems:
            key = problem.key or ()
            self._found(problem, f"returned by {name}", specs.leaves.get(key), values.get(key))
        if any(map(_is_fatal, self.faults[count:])):
            self.halted = True
            raise Halt
        return output

    def _check_ownership(
        self, before: list[Any], inputs: dict[Key, Any], after: dict[Key, Any], name: str
    ) -> None:
        for (code, key), tensor, old in before:
            if key[-1].startswith("_") or _same(tensor, old):
                continue
            if code == "input_mutated":
                message = (
                    "the caller's tensor was changed in place, so the rollout records it wrong"
                )
                hint = "use an out-of-place operation, or .clone() it first"
            else:
                message = "a tensor that was already returned was later overwritten"
                hint = "return a .clone() of state that you update in place"
            self._found(Problem(code, message, key, hint), f"by {name}", None, tensor)
        for leaf in self.specs.actions:
            old, new = inputs.get(leaf.key), after.get(leaf.key)
            if _is_dense(old) and _is_dense(new) and not _same(old, new):
                message = "the caller's entry was replaced, so the rollout records another action"
                hint = "keep the changed action in a variable of your own"
                self._found(Problem("input_mutated", message, leaf.key, hint), f"by {name}")

    def _found(
        self, problem: Problem, who: str, leaf: Leaf | None = None, tensor: Any = None
    ) -> None:
        for known in self.faults:
            same = (known.problem.code, known.problem.key) == (problem.code, problem.key)
            if same and problem.severity in ("warning", known.problem.severity):
                return
        context = problem.context or ", ".join(filter(None, (who, self.when))).replace(
            "_reset, reset", "_reset"
        )
        fault = Fault(replace(problem, context=context), self.calls, leaf)
        if _is_dense(tensor):
            fault.tensor = tensor
            fault.value = None if self.watch.tape_until is None else self.tape.value(tensor)
        self.faults.append(fault)

    def crashed(self, error: Exception) -> None:
        """Turn an exception into faults, naming the key and the mistake where it tells them."""
        self.halted, count, user = True, len(self.faults), self.user
        leaves = self._leaves
        if isinstance(error, SpecError):
            for problem in error.problems:
                key = problem.key or ()
                leaf = leaves.get(key)
                self._found(problem, "", leaf and leaf.frame(), error.values.get(key))
        elif (refused := refused_entry(error)) and (named := _named(leaves, *refused)):
            self._found(named[0], "put in a TensorDict", named[1], refused[1])
        elif not any(f.call == self.calls and f.problem.severity == "error" for f in self.faults):
            message, hint = f"it raised {describe(error)}", "see the traceback"
            problem = Problem("crash", message, None, hint, traceback=user.traceback(error))
            self._found(problem, "" if self.calls else "while building the env")
        for fault in self.faults[count:]:
            fault.error = error


def _is_fatal(fault: Fault) -> bool:
    problem, leaf, tensor = fault.problem, fault.leaf, fault.tensor
    if leaf and leaf.kind == "flag":  # TorchRL fills in a missing one, and reshapes the rest
        shape = leaf.shape if tensor is None else tensor.shape
        if problem.code == "missing_key" or (
            shape != leaf.shape and shape.numel() == leaf.shape.numel()
        ):
            return False
    return problem.severity == "error" and problem.code not in _SURVIVABLE


def _named(
    leaves: dict[Key, Leaf], name: str, value: Tensor, batch: torch.Size
) -> tuple[Problem, Leaf] | None:
    """The mistake in a value that a tensordict of this batch size refused under `name`."""
    fitting = [x for x in leaves.values() if x.key[-1] == name and x.shape[: x.lead] == batch]
    problem = form_problem(fitting[0], value) if len(fitting) == 1 else None
    return (problem, fitting[0]) if problem else None


def _is_dense(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and not value.is_nested and value.layout is torch.strided


def _same(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a, b) or (
        a.shape == b.shape and bool(((a == b) | (a != a) & (b != b)).all())
    )
