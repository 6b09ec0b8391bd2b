"""The driver that runs whole rollouts of one policy, in a compiled loop."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import exploration_type
from torchrl.modules import recurrent_mode

from marlspec._compat.versions import needs_torch_internals
from marlspec.compile._compat.loops import has_cpp_compiler
from marlspec.compile.marking import explain_reset, explain_step
from marlspec.compile.rollouts.frames import FrameAllocator
from marlspec.compile.rollouts.loop import FAILED, Loop, identity_of, loop_for
from marlspec.compile.rollouts.spares import USED
from marlspec.compile.rollouts.step import RolloutStep, keeping_values
from marlspec.compile.rollouts.values import ENDED, Named, flat, named, nested, part
from marlspec.compile.steps import CompiledDriver
from marlspec.envs.core import Carry
from marlspec.envs.drivers.random_state import default_device
from marlspec.envs.drivers.rollouts import guarded_policy
from marlspec.envs.hooks import start_anew
from marlspec.problems import Problem, SpecError, bad_argument, refusal

KEPT_TRACES = 6  # enough for two exploration types, in train and eval mode
WARN_AT_TRACE = 8
OPTIONS = {"backend", "mode", "options", "fullgraph", "dynamic", "warmup"}


class StepFailed(SpecError, IndexError, RuntimeError):
    """An operation would have raised in an eager step. It is caught as any such error is."""


class FusedDriver(CompiledDriver):
    """A graph has no guards, so each rollout first asks whether what it froze still holds."""

    def fuse(self, env: Any, policy: Any, cuda_graph: bool, options: dict[str, Any]) -> None:
        for key in self.plan.episodes.unbounded:
            message = "an axis that grows cannot be part of a compiled rollout"
            raise refusal(message, 'give it a limit, as in "time<=50"', key, "untraceable")
        for name in options.keys() - OPTIONS:
            message = f"a compiled rollout has no option {name!r}"
            raise bad_argument(message, "use backend=, mode= or options=")
        if options.get("backend", "inductor") == "inductor" and not has_cpp_compiler():
            hint = (
                "install g++ (apt install g++, or conda install cxx-compiler), Xcode's command line"
                " tools or Visual Studio's build tools; or set CXX to the compiler's path"
            )
            raise bad_argument("compiling needs a C++ compiler, and none was found", hint)
        cuda_graph = cuda_graph or options.get("mode") == "reduce-overhead"
        self.policy, self.act = policy, guarded_policy(env, policy)
        self.cuda_graph, self.options = cuda_graph, options
        self.traced: list[tuple[Any, RolloutStep, Loop]] = []
        self.traces, self.frames = 0, FrameAllocator()

    def run(
        self, env: Any, steps: int, policy: Any, start: TensorDictBase, trust_policy: bool = False
    ) -> TensorDictBase:
        # A bound method is equal to itself, and not the same.
        is_fused = self.direct and policy == self.policy
        # Only a reset of every env heeds a new seed, and a graph cannot branch on that.
        if not is_fused or (self.carry.reseeded and type(env).restart is not start_anew):
            return super().run(env, steps, policy, start, trust_policy)
        carry = self.carry
        with torch.no_grad(), default_device(self.plan.device), needs_torch_internals():
            values = named(carry, flat(start))
            step, loop = self._prepared(env, start, values)
            frames = self.frames.empty(step, steps)
            with self.random, keeping_values(step.trace.written, only_on_error=True):
                values = self._fill(env, step, loop, start, values, frames)
        batch = part(frames, "data")
        count = _steps_after(carry.steps, frames[ENDED])
        state, episode = part(values, "state"), part(values, "episode")
        shown = self.plan.carried(part(batch, "next"))
        shown = {key: value.select(start.ndim, -1).clone() for key, value in shown.items()}
        self.carry = Carry(state, episode, carry.form, count, shown=shown)
        return nested(step.like, batch, steps).refine_names(..., "time")

    def _prepared(self, env: Any, start: TensorDictBase, values: Named) -> tuple[RolloutStep, Loop]:
        device = self.plan.device.type
        autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        dtype, threads = torch.get_default_dtype(), torch.get_num_threads()
        settings = (exploration_type(), recurrent_mode(), dtype, autocast, threads)
        for traced_with, step, loop in self.traced:
            if traced_with == settings and step.fits(values):
                return step, loop
        self.traces += 1
        if self.traces == WARN_AT_TRACE:
            cause = self.traced[0][1].changed() if self.traced else None
            warnings.warn(
                f"The rollout has been traced {self.traces} times, now because "
                f"{cause or 'a setting'} changed. Keep it in a tensor, change that in place, "
                "and use it only in arithmetic with other tensors.",
                stacklevel=4,
            )
        dynamics: Any = self.dynamics(env, self.plan)
        step = RolloutStep(dynamics, self.act, self.carry, start)
        known = (
            x
            for kept, _, x in self.traced
            if (kept[-1], x.identity) == (threads, identity_of(step))
        )
        loop = next(known, None) or loop_for(step, self.cuda_graph, self.options)
        self.traced = [(settings, step, loop), *self.traced[: KEPT_TRACES - 1]]
        return step, loop

    def _fill(
        self, env: Any, step: RolloutStep, loop: Loop, start: Any, values: Named, frames: Named
    ) -> Named:
        """Write every step into `frames`, and return the last values."""
        steps, on_cpu, t = frames[ENDED].shape[start.ndim], self.plan.device.type == "cpu", 0
        values = _as_if_stepped(step, values)
        if any(key not in values for key in step.needs):  # the policy reads what it last wrote
            values, t = values | step.first(self.carry, start.copy()), 1
            for key, frame in frames.items():
                frame.select(start.ndim, 0).copy_(values[key])
        with step.without_autocast():
            while t < steps and not (on_cpu and values.get(FAILED)):
                if step.making and (values[USED] & values[ENDED]).any():
                    values |= step.spares()
                values, t = loop.run(step, values, frames, t)
        if values.get(FAILED):
            self._explain(env, step.trace.checks[int(values[FAILED]) - 1], frames, t)
        return values

    def _explain(self, env: Any, check: Any, frames: Named, steps: int) -> None:
        """Raise the first fault, as the eager path would."""
        if check is not None:
            message, location = check
            hint = "run it without compiling to see the values"
            context = f"in {type(env).__name__} with its policy"
            problem = Problem("out_of_range", message, None, hint, "error", location, context)
            raise StepFailed([problem])
        dynamics, dim = self.dynamics(env, self.plan), len(self.plan.layout.batch_size)
        count, done = self.carry.steps, self.plan.episodes.false
        for t in range(steps):
            frame = {key: value.select(dim, t) for key, value in part(frames, "data").items()}
            explain_reset(dynamics, count, frame, done)
            count = 0 if done.all() else count
            explain_step(dynamics, count, frame, part(frame, "next"))
            count, done = count + 1, frame[ENDED[1:]]
        message = "a reset or a step broke a rule, and the policy then wrote over the entry"
        raise refusal(message, "run it without policy= to see which", code="out_of_range")


def _as_if_stepped(step: RolloutStep, values: Named) -> Named:
    """A rollout's first inputs, as the outputs of a step after which no env is reset."""
    values = dict(values)
    for key in (*step.needs, ENDED):
        if key[:2] == ("data", "next"):
            held = values.get(("data", *key[2:]))
            values[key] = torch.zeros_like(step.example[key]) if held is None else held
        elif key[0] == "spare":
            values[key] = step.example[key]
    return values | ({USED: step.dynamics.plan.episodes.true} if step.making else {})


def _steps_after(before: int, done: Tensor) -> int:
    """The steps since every env was last reset together, after a batch with these flags."""
    steps = done.shape[-2]
    together = done.reshape(-1, steps).all(0)[:-1].nonzero()
    return steps - 1 - int(together[-1]) if len(together) else before + steps
