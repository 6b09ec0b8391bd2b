"""The drivers that run one step, and the reset after it, through `torch.compile`."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marlspec._compat.compiling import compile_apart
from marlspec.compile.marking import MarkingGate, explain_reset, explain_step
from marlspec.compile.rollouts.values import Named, joined, part
from marlspec.envs import core
from marlspec.envs.core import Carry
from marlspec.envs.drivers.eager import Driver
from marlspec.envs.env_mask import EnvMask
from marlspec.envs.episodes import Values
from marlspec.envs.packing.dicts import own


def _step(fixed: Any, env: Any, state: Values, episode: Values, given: Values) -> tuple[Any, ...]:
    plan, make_dynamics, form = fixed
    dynamics = make_dynamics(env, plan)
    gate = MarkingGate(dynamics)
    carry, out = core.step(dynamics, gate, Carry(state, episode, form), given)
    return carry.state, carry.episode, out, gate.faulty


def _restart(fixed: Any, env: Any, state: Values, episode: Values, out: Values) -> tuple[Any, ...]:
    plan, make_dynamics, form = fixed
    dynamics, finished = make_dynamics(env, plan), EnvMask(plan.ended(out), eager=False)
    gate = MarkingGate(dynamics)
    carry, following = core.auto_reset(dynamics, gate, Carry(state, episode, form), out, finished)
    return carry.state, carry.episode, following, gate.faulty


class CompiledDriver(Driver):
    """Reads each graph's mark at once. Calls that the graphs do not cover run eagerly."""

    def compile(self, cuda_graph: bool, check_every: int, options: dict[str, Any]) -> None:
        self.check_every = check_every
        self.replays = cuda_graph or "mode" in options  # a mode may turn CUDA graphs on
        self.step_graph, self.restart_graph = (
            compile_apart(function, cuda_graph, options) for function in (_step, _restart)
        )

    def advance(self, env: Any, source: TensorDictBase, chosen: EnvMask | None) -> Values:
        if chosen is not None or (given := self.well_formed_actions(source)) is None:
            return super().advance(env, source, chosen)
        carry = self.carry
        state, episode, out, faulty = self.call(self.step_graph, env, given)
        if faulty:
            explain_step(self.dynamics(env, self.plan), carry.steps, carry.episode | given, out)
        self.carry = Carry(state, episode, carry.form, carry.steps + 1, carry.reseeded, out)
        return out

    def restart(self, env: Any, out: Values, finished: EnvMask | None) -> Values:
        if finished is None:  # a reset of every env may follow a new seed, or change the form
            return super().restart(env, out, finished)
        carry = self.carry
        state, episode, following, faulty = self.call(self.restart_graph, env, out)
        if faulty:
            explain_reset(self.dynamics(env, self.plan), carry.steps, following, finished.mask)
        self.carry = Carry(state, episode, carry.form, carry.steps, carry.reseeded, following)
        return following

    def well_formed_actions(self, source: TensorDictBase) -> Values | None:
        plan, episode = self.plan, self.carry.episode
        given = plan.action_tree.read(source, {})
        masks = {key: episode.get(key) for key in plan.episodes.masks}
        if not (episode and plan.actions.well_formed(given | masks)):
            return None
        return {k: v.detach() if v.requires_grad else v for k, v in given.items()}

    def call(self, graph: Any, env: Any, values: Values) -> Any:
        carry = self.carry
        inputs = (self.plan, self.dynamics, carry.form), env, carry.state, carry.episode, values
        if not self.replays:
            return graph(*inputs)
        torch.compiler.cudagraph_mark_step_begin()
        *results, faulty = graph(*inputs)
        return *map(own, results), faulty.clone()  # the next replay overwrites its outputs


class DeferringDriver(CompiledDriver):
    """Reads nothing back between checks: the device keeps the values of the first faulty step."""

    unchecked = 0
    evidence: Named | None = None

    def step_and_reset(self, env: Any, source: TensorDictBase) -> TensorDictBase:
        given, before, plan = self.well_formed_actions(source), self.carry, self.plan
        if given is None or before.reseeded or plan.episodes.unbounded:
            self.settle(env)
            return super().step_and_reset(env, source)
        with self.random:
            state, episode, out, faulty = self.call(self.step_graph, env, given)
            self.carry = Carry(state, episode, before.form, before.steps + 1, shown=out)
            memory = plan.write_outputs(source, out)
            done, following = plan.ended(out), out
            if not done.is_cpu or done.any():  # on the CPU, looking costs nothing
                state, episode, following, marked = self.call(self.restart_graph, env, out)
                steps = 0 if done.is_cpu and done.all() else before.steps + 1
                self.carry = Carry(state, episode, before.form, steps, shown=following)
                faulty = faulty | marked
        masks = {key: before.episode[key] for key in plan.episodes.masks}
        starts = {key: following[key] for key in plan.merged}
        self.record(faulty, before.steps, joined(given=given | masks, out=out, following=starts))
        if self.unchecked >= self.check_every:
            self.settle(env)
        cleared = EnvMask(done & ~done.all(), eager=False)
        return plan.next_inputs(source, memory, following, done, cleared)

    def record(self, faulty: Tensor, steps: int, new: Named) -> None:
        new["faulty",], new["steps",] = faulty, faulty.new_full((), steps, dtype=torch.int64)
        kept = self.evidence or new
        self.evidence = {key: torch.where(kept["faulty",], kept[key], x) for key, x in new.items()}
        self.unchecked += 1

    def settle(self, env: Any) -> None:
        kept, self.evidence, self.unchecked = self.evidence, None, 0
        if kept is None or not kept["faulty",]:
            return
        dynamics, steps, out = self.dynamics(env, self.plan), int(kept["steps",]), part(kept, "out")
        explain_step(dynamics, steps, part(kept, "given"), out)
        explain_reset(dynamics, steps + 1, part(kept, "following"), self.plan.ended(out))
