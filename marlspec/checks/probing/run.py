"""One fresh env, driven as a collector would, with its raw `_reset` and `_step` in view."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeGuard

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase, SerialEnv, TransformedEnv

from marlspec._compat.env_base import complete_flags, may_start_done, tap
from marlspec._compat.tracing import refused_entry
from marlspec.checks.locating.frames import describe
from marlspec.checks.locating.tape import Tape, Value
from marlspec.checks.probing.actions import Actions
from marlspec.checks.probing.contract import Contract
from marlspec.checks.probing.draws import noting_draws, seed_globals
from marlspec.checks.probing.judge import Judge
from marlspec.checks.probing.subject import Sizes, Subject, close, core, layers
from marlspec.envs.env import Env
from marlspec.envs.preflight import keeping_random_state
from marlspec.layout.leaves import Leaf
from marlspec.problems import Key, Problem, SpecError
from marlspec.validation.forms import form_problem
from marlspec.validation.rules import align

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


@dataclass
class Frame:
    """Copies of what one reset or step gave. `draws` and `values` are filled only on request."""

    tensors: dict[Key, Tensor]
    when: str
    call: int
    ended: Tensor
    draws: list[int] = field(default_factory=list)
    values: dict[Key, Value] = field(default_factory=dict)


@dataclass(frozen=True)
class Watch:
    """What a run looks at. With `tape_until`, it tapes the last calls up to that one, and ends."""

    outputs: bool = False
    draws: bool = False
    tape_until: int | None = None


class Run:
    def __init__(self, subject: Subject, sizes: Sizes, seed: int, watch: Watch) -> None:
        self.subject, self.sizes, self.seed, self.watch = subject, sizes, seed, watch
        self.faults: list[Fault] = []
        self.tape = Tape(subject.user)
        self.calls = self.steps = self.clock = 0
        self.when, self.halted = "", False
        self._held: deque[dict[tuple[str, Key], Tensor]] = deque(maxlen=3)
        self._raw: dict[Key, Any] = {}
        self._env: EnvBase | None = None

    def start(self) -> None:
        seed_globals(self.seed)
        with self._taping():
            self._env = self.env = env = self.subject.build(self.sizes)
        self.contract = Contract(env)
        self.all = torch.ones(env.batch_size, dtype=torch.bool)
        self._template = env.full_action_spec.zero()
        # Transforms such as VecNorm pool the rows by design, so runs are compared beneath them.
        self._shown = core(env) if _pools_rows(env) else env
        self.shown = self.contract if self._shown is env else Contract(self._shown)
        overrides = type(core(env)).rand_action not in (EnvBase.rand_action, Env._legal_action)
        self._own_sampler = overrides and not any(leaf.mask for leaf in self.contract.actions)
        for layer in layers(env):
            if self.watch.tape_until is None and not self.watch.outputs and self._shown is env:
                break  # nothing looks at raw calls
            contract = self.contract if layer is env else Contract(layer)
            judge = Judge(contract, layer.device, may_start_done(layer))
            for phase in ("reset", "step"):
                tap(layer, f"_{phase}", partial(self._tapped, layer, judge, phase))
            if isinstance(layer, Env):  # it raises on a bad value, which the tape must see
                tap(layer, "_refuse", self._refusing)

    def close(self) -> None:
        if self._env is not None:
            close(self._env)

    # What scripts call

    def reseed(self, salt: int = 0, noise: int = 0) -> None:
        """Seed the env. `noise` sets the global generators first, which should not matter."""
        seed_globals(self.seed + 1000 * salt + 77 * noise + 1)
        self.env.set_seed(self.seed + 1000 * salt)
        self.clock = 0

    def reset(self, rows: Tensor | None = None) -> Frame:
        """Reset every env afresh, or the given `rows` through TorchRL's `_reset` mask."""
        self.when = f"reset after step {self.steps}".removesuffix(" after step 0")
        with self._call() as frame:
            if rows is None or not rows.ndim:
                self.data = self.env.reset()
            else:
                for key, (flag, *_) in zip(self.env.reset_keys, self.env.done_keys_groups):
                    like = self.data.get(flag)
                    self.data.set(key, align(rows.to(like.device), like).expand(like.shape).clone())
                self.data = self.env.reset(self.data, select_reset_only=True)
        return self._frame(frame, self.data)

    def step(self, actions: Actions) -> Frame:
        self.steps, self.clock = self.steps + 1, self.clock + 1
        self.when = f"step {self.steps}, {actions}"
        given = self._act(actions)
        with self._call() as frame:
            stepped = self.env.step(given) if self.watch.outputs else self._bare_step(given)
        self._frame(frame, stepped.get("next"))
        self.data = self.env.step_mdp(stepped)
        return frame

    # Around each call

    def _bare_step(self, given: TensorDictBase) -> TensorDictBase:
        """`step`, less the reshaping of outputs that are known by now to be well formed."""
        output = self.env._step(given)
        if any(output.get(key, None) is None for key in self.env.done_keys):
            complete_flags(self.env, output)
        return given.set("next", output)

    def _act(self, actions: Actions) -> TensorDictBase:
        # A copy, so that a write to the input can be told from one to an earlier output.
        given = self.data.clone() if self.watch.outputs else self.data
        chosen = self._template.clone()
        if self._own_sampler or "action" in self.contract.opaque.values():
            with keeping_random_state():
                seed_globals(hash((self.seed, self.clock, actions.salt)) % 2**32)
                if self._own_sampler:
                    return self.env.rand_action(given)
                chosen = self.env.full_action_spec.rand()
        observed, slots = self._observed, self.contract.read(chosen)
        for i, leaf in enumerate(self.contract.actions):
            slots[leaf.key].copy_(actions.choose(leaf, observed, hash((self.seed, i)), self.clock))
        return given.update(chosen)

    @property
    def steers(self) -> bool:
        """Whether the run chooses the actions; not so where only the env knows the legal ones."""
        return bool(self.contract.actions) and not self._own_sampler

    def _taping(self) -> Any:
        until, self.tape.call = self.watch.tape_until, self.calls
        taped = until is not None and self.calls > until - TAPED_CALLS
        return self.tape.watching() if taped else nullcontext()

    @contextmanager
    def _call(self) -> Iterator[Frame]:
        if self.calls == self.watch.tape_until:
            raise Halt
        self.calls += 1
        frame = Frame({}, self.when, self.calls, ~self.all)
        with ExitStack() as stack:
            if self.watch.draws:
                stack.enter_context(noting_draws(self.env, frame.draws))
            yield frame

    def _frame(self, frame: Frame, data: TensorDictBase) -> Frame:
        self._observed = values = self.contract.read(data)
        flags = [leaf.key for leaf in self.contract.of("flag") if leaf.key[-1] == "done"]
        for key in [("done",)] if ("done",) in flags else flags:
            frame.ended = (
                frame.ended | values[key].reshape(*self.all.shape, -1).any(-1).cpu().bool()
            )
        for key, value in (values if self._shown is self.env else self._raw).items():
            if key in self.shown.leaves and isinstance(value, Tensor) and not value.is_nested:
                frame.tensors[key] = value.detach().to("cpu", copy=True)
        if self.watch.tape_until is not None:
            tensors = {k: v for k, v in self._raw.items() if isinstance(v, Tensor)}
            frame.values = {key: self.tape.value(value) for key, value in tensors.items()}
        self.last = frame
        return frame

    def _tapped(
        self, layer: EnvBase, judge: Judge, phase: str, call: Any, given: Any = None, **options: Any
    ) -> Any:
        contract, name = judge.contract, f"{type(layer).__name__}._{phase}"
        inputs = {} if given is None or not self.watch.outputs else contract.read(given)
        is_core = not isinstance(layer, TransformedEnv | SerialEnv)
        held = {("input_mutated", key): value for key, value in inputs.items()}
        watched = [(label, v) for kept in (held, *self._held) for label, v in kept.items()]
        before = [(label, v, v.clone()) for label, v in watched if is_core and _is_dense(v)]
        self._judge = judge
        with self._taping() if layer is self.env else nullcontext():
            output = call(given, **options)
        if not isinstance(output, TensorDictBase):
            message = f"expected a TensorDict, got {type(output).__name__}"
            self._found(Problem("not_a_tensor", message, None, "return one"), name)
            raise Halt
        if layer is self._shown and (layer is not self.env or self.watch.tape_until is not None):
            self._raw = contract.read(output)
        if not self.watch.outputs:
            return output
        values, count = contract.read(output), len(self.faults)
        if is_core:
            self._check_ownership(
                before, inputs, contract.read(given) if phase == "step" else {}, name
            )
            self._held.append(held | {("output_overwritten", k): v for k, v in values.items()})
        rows = _reset_rows(inputs, contract.batch_size) if phase == "reset" else None
        for problem in judge.problems(output, values, phase, rows):
            key = problem.key or ()
            self._found(problem, f"returned by {name}", contract.leaves.get(key), values.get(key))
        fatal = (f.problem for f in self.faults[count:] if f.problem.severity == "error")
        if any(p.code not in _SURVIVABLE and (p.key or [0])[-1] != "truncated" for p in fatal):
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
        for leaf in self.contract.actions:
            old, new = inputs.get(leaf.key), after.get(leaf.key)
            if _is_dense(old) and _is_dense(new) and not _same(old, new):
                message = "the caller's entry was replaced, so the rollout records another action"
                hint = "keep the changed action in a variable of your own"
                self._found(Problem("input_mutated", message, leaf.key, hint), f"by {name}")

    def _refusing(self, refuse: Any, validator: Any, values: Any, *more: Any) -> None:
        self._raw = dict(values)
        refuse(validator, values, *more)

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
        self.halted, count, user = True, len(self.faults), self.subject.user
        leaves = self._judge.contract.leaves if self.calls and hasattr(self, "_judge") else {}
        if isinstance(error, SpecError):
            for problem in error.problems:
                key = problem.key or ()
                leaf = leaves.get(key)
                self._found(problem, "", leaf and leaf.frame(), self._raw.get(key))
        elif (refused := refused_entry(error)) and (named := _named(leaves, *refused)):
            self._found(named[0], "put in a TensorDict", named[1], refused[1])
        elif not any(f.call == self.calls and f.problem.severity == "error" for f in self.faults):
            message, hint = f"it raised {describe(error)}", "see the traceback"
            problem = Problem("crash", message, None, hint, traceback=user.traceback(error))
            self._found(problem, "" if self.calls else "while building the env")
        for fault in self.faults[count:]:
            fault.error = error


def _named(
    leaves: dict[Key, Leaf], name: str, value: Tensor, batch: torch.Size
) -> tuple[Problem, Leaf] | None:
    """The mistake in a value that a tensordict of this batch size refused under `name`."""
    fitting = [x for x in leaves.values() if x.key[-1] == name and x.shape[: x.lead] == batch]
    problem = form_problem(fitting[0], value) if len(fitting) == 1 else None
    return (problem, fitting[0]) if problem else None


def _reset_rows(inputs: dict[Key, Any], batch: torch.Size) -> Tensor | None:
    masks = [value for key, value in inputs.items() if key[-1] == "_reset"]
    mask = inputs.get(("_reset",), masks[0] if masks else None)
    return None if mask is None else mask.reshape(*batch, -1).any(-1)


def _pools_rows(env: EnvBase) -> bool:
    pooling = ("VecNorm", "TrajCounter", "Timer", "RandomTruncation", "NoopReset", "BatchNorm")
    parts = env.transform.modules() if isinstance(env, TransformedEnv) else ()
    return any(type(part).__name__.startswith(pooling) for part in parts)


def _is_dense(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and not value.is_nested and value.layout is torch.strided


def _same(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a, b) or (
        a.shape == b.shape and bool(((a == b) | (a != a) & (b != b)).all())
    )
