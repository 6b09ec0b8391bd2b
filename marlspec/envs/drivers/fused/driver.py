"""The driver that runs whole rollouts of one policy, several steps to a call."""

from __future__ import annotations

import copy
import warnings
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import exploration_type

from marlspec._compat.env_base import rollout_policy
from marlspec._compat.graphs import has_cpp_compiler
from marlspec.envs.core import Carry
from marlspec.envs.drivers.compiled import CompiledDriver
from marlspec.envs.drivers.fused.chunks import Chunk, empty_frames
from marlspec.envs.drivers.fused.step import (
    FAULTY,
    NEXT_DONE,
    Named,
    RolloutStep,
    flat,
    named,
    nested,
    part,
)
from marlspec.envs.drivers.marking import explain_reset, explain_step
from marlspec.envs.drivers.rollouts import run_nonstop
from marlspec.envs.hooks import start_anew
from marlspec.problems import refusal

KEPT_TRACES = 6  # enough for two exploration types, in train and eval mode
WARN_AT_TRACE = 8


class FusedDriver(CompiledDriver):
    """A graph has no guards, so each rollout first asks whether what it froze still holds."""

    def fuse(self, env: Any, policy: Any, cuda_graph: bool, options: dict[str, Any]) -> None:
        for key in self.plan.episodes.unbounded:
            message = "an axis that grows cannot be part of a compiled rollout"
            raise refusal(message, 'give it a limit, as in "time<=50"', key, "untraceable")
        for name in options.keys() - {"backend", "mode", "options", "fullgraph", "dynamic"}:
            message = f"a compiled rollout has no option {name!r}"
            raise refusal(message, "use backend=, mode= or options=", code="bad_argument")
        if options.get("backend", "inductor") == "inductor" and not has_cpp_compiler():
            hint = (
                "install g++ (apt install g++, or conda install cxx-compiler), Xcode's command line"
                " tools or Visual Studio's build tools; or set CXX to the compiler's path"
            )
            raise refusal(
                "compiling needs a C++ compiler, and none was found", hint, None, "bad_argument"
            )
        cuda_graph = cuda_graph or options.get("mode") == "reduce-overhead"
        self.policy, self.act = policy, rollout_policy(env, policy, False)
        self.cuda_graph, self.options = cuda_graph, options
        self.traced: list[tuple[Any, RolloutStep, Chunk]] = []
        self.traces = 0

    def run(
        self, env: Any, steps: int, policy: Any, start: TensorDictBase, trust_policy: bool = False
    ) -> TensorDictBase:
        is_fused = policy == self.policy  # a bound method is equal to itself, and not the same
        # Only a reset of every env heeds a new seed, and a graph cannot branch on that.
        if not is_fused or (self.carry.reseeded and type(env).restart is not start_anew):
            return super().run(env, steps, policy, start, trust_policy)
        try:
            return self._run_graph(env, steps, start)
        except (IndexError, RuntimeError):
            # A bad value may have crashed a later step before its mark was read.
            twin = copy.copy(env)
            twin.is_closed = True  # or its __del__ closes what it shares with the env
            with torch.no_grad():
                run_nonstop(twin, steps, self.act, start)
            raise

    def _run_graph(self, env: Any, steps: int, start: TensorDictBase) -> TensorDictBase:
        carry = self.carry
        with torch.no_grad():
            values = named(carry, flat(start))
            step, chunk = self._prepared(env, steps, start, values)
            frames = empty_frames(step, steps)
            with self.random:
                values = self._fill(env, step, chunk, start, values, frames)
        batch = part(frames, "data")
        count = _steps_after(carry.steps, frames[NEXT_DONE])
        state, episode = part(values, "state"), part(values, "episode")
        shown = {
            k: v.select(start.ndim, -1).clone()
            for k, v in self.plan.carried(part(batch, "next")).items()
        }
        self.carry = Carry(state, episode, carry.form, count, shown=shown)
        return nested(step.like, batch, steps).refine_names(..., "time")

    def _prepared(
        self, env: Any, steps: int, start: TensorDictBase, values: Named
    ) -> tuple[RolloutStep, Chunk]:
        device = self.plan.device.type
        settings = exploration_type(), torch.get_default_dtype(), torch.is_autocast_enabled(device)
        for traced_with, step, chunk in self.traced:
            if traced_with == settings and step.fits(values):
                return step, chunk
        self.traces += 1
        if self.traces == WARN_AT_TRACE:
            cause = self.traced[0][1].watch.changed() if self.traced else None
            warnings.warn(
                f"The rollout has been traced {self.traces} times, now because "
                f"{cause or 'a setting'} changed. Keep it in a tensor, and change that in place.",
                stacklevel=5,
            )
        step = RolloutStep(self.dynamics(env, self.plan), self.act, self.carry, start)
        known = (chunk for _, _, chunk in self.traced if chunk.serves(step))
        chunk = next(known, None) or Chunk(step, steps, self.cuda_graph, self.options)
        self.traced = [(settings, step, chunk), *self.traced[: KEPT_TRACES - 1]]
        return step, chunk

    def _fill(
        self, env: Any, step: RolloutStep, chunk: Chunk, start: Any, values: Named, frames: Named
    ) -> Named:
        """Write every step into `frames`, and return the last values."""
        dim, t = start.ndim, 0
        steps = frames[NEXT_DONE].shape[dim]
        values = _as_if_stepped(step, values)
        while t < steps and not (self.plan.device.type == "cpu" and t and values[FAULTY].any()):
            if any(key not in values for key in step.needs):  # the policy reads what it last wrote
                values = step.first(self.carry, start.copy())[1]
            elif steps - t >= chunk.length:
                values, t = chunk.run(step, values, frames, t)
                continue
            else:
                values = step(values)
            for key, frame in frames.items():
                frame.select(dim, t).copy_(values[key])
            t += 1
        if values[FAULTY].any():
            self._explain(env, part(frames, "data"), t)
        return values

    def _explain(self, env: Any, batch: Named, steps: int) -> None:
        """Find the first fault among the frames, and raise it as the eager path would."""
        dynamics, dim = self.dynamics(env, self.plan), len(self.plan.layout.batch_size)
        count, done = self.carry.steps, self.plan.episodes.false
        for t in range(steps):
            frame = {key: value.select(dim, t) for key, value in batch.items()}
            explain_reset(dynamics, count, frame, done)
            count = 0 if done.all() else count
            explain_step(dynamics, count, frame, part(frame, "next"))
            count, done = count + 1, frame[NEXT_DONE[1:]]
        message = "a reset or a step broke a rule, and the policy then wrote over the entry"
        raise refusal(message, "run it without policy= to see which", code="out_of_range")


def _as_if_stepped(step: RolloutStep, values: Named) -> Named:
    """A rollout's first inputs, as the outputs of a step after which no env is reset."""
    values = values | {FAULTY: step.dynamics.plan.episodes.false}
    for key, example in zip(step.needs, step.example):
        if key[:2] == ("data", "next"):
            held = values.get(("data", *key[2:]))
            values[key] = torch.zeros_like(example) if held is None else held
    return values


def _steps_after(before: int, done: Tensor) -> int:
    """The steps since every env was last reset together, after a batch with these flags."""
    steps = done.shape[-2]
    together = done.reshape(-1, steps).all(0)[:-1].nonzero()
    return steps - 1 - int(together[-1]) if len(together) else before + steps
