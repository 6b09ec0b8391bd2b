"""A FunctionalEnv's step, its validation and the masked reset as one compiled graph."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marlspec._compat.compiling import compile_apart
from marlspec.envs.exchange import nest, own
from marlspec.envs.ledger import Values
from marlspec.envs.rows import Rows
from marlspec.layout.axes import whole
from marlspec.problems import Problem, SpecError
from marlspec.validation.rules import DONE, InRange

GRAPH_CHECK_EVERY = 64


class CompiledStep:
    """Two graphs with no branch on values, which mark faults in a tensor.

    Checked at every step, a fault is diagnosed in full and the step is not kept. Checked less
    often, nothing is read back: every step draws a reset, and the device records the first step
    at which each rule broke.
    """

    def __init__(
        self, env: Any, cuda_graph: bool, check_every: int | None, options: dict[str, Any]
    ) -> None:
        self.env, self.cuda_graph = env, cuda_graph
        default = GRAPH_CHECK_EVERY if cuda_graph else 1
        self.check_every = default if check_every is None else whole(check_every, "check_every")
        self.advance, self.restart = (
            compile_apart(graph, cuda_graph, options) for graph in (_advance, _restart)
        )
        self.first_faults: Tensor | None = None  # for each rule, the step, or 0
        self.unchecked = 0

    def __call__(self, tensordict: TensorDictBase) -> tuple[Values, Values, Rows | None]:
        env = self.env
        plan, run = env._plan, env._run
        actions = plan.action_tree.read(tensordict, {})
        given = actions | {key: run.memory.get(key) for key in plan.ledger.masks}
        if not (run.memory and plan.actions.well_formed(given)):
            env._actions(tensordict, None)
        for key, action in actions.items():
            if action.requires_grad:
                given[key] = action.detach()
        if run.state_form is None:  # lost in a move or a load, and no graph can set it
            env._checked_state(run.state, "step", "transition")
        with run.stream:
            if self.check_every == 1:
                return self._checked(tensordict, given)
            return self._deferred(given)

    def _checked(self, tensordict: Any, given: Values) -> tuple[Values, Values, Rows | None]:
        env = self.env
        plan, run = env._plan, env._run
        state, memory, out, frames, marks = self._run(self.advance, run.state, run.memory, given)
        *faults, some, every = marks.tolist()
        if any(faults):
            run.stream.rewind()
            env._actions(tensordict, None)
            env._refuse(plan.step, out | frames, "step", None)
        run.state, run.memory = state, memory
        run.steps += 1
        if not some:
            return out, out, None
        rows = Rows(out[DONE])
        state, memory, following, frames, marks = self._run(self.restart, state, memory, out)
        if any(marks.tolist()):
            env._refuse(
                plan.reset, {k: following[k] for k in plan.reset.leaves} | frames, "reset", rows
            )
        run.state, run.memory = state, memory
        if every:
            run.steps = 0
        return out, following, None if every else rows

    def _deferred(self, given: Values) -> tuple[Values, Values, Rows | None]:
        run = self.env._run
        state, memory, out, _, stepped = self._run(self.advance, run.state, run.memory, given)
        run.state, run.memory, following, _, begun = self._run(self.restart, state, memory, out)
        run.steps += 1
        now, earlier = torch.cat([stepped[:-2], begun[:-1]]) * run.steps, self.first_faults
        self.first_faults = now if earlier is None else torch.where(earlier > 0, earlier, now)
        self.unchecked += 1
        if self.unchecked >= self.check_every:
            self.settle()
        return out, following, Rows(out[DONE] & ~stepped[-1], eager=False)

    def _run(self, graph: Any, *inputs: Values) -> Any:
        if not self.cuda_graph:
            return graph(self.env, *inputs)
        torch.compiler.cudagraph_mark_step_begin()
        *results, marks = graph(self.env, *inputs)
        return *map(own, results), marks.clone()  # the next replay overwrites its outputs

    def settle(self) -> None:
        """Read the recorded faults back, and raise the earliest."""
        steps = [] if self.first_faults is None else self.first_faults.tolist()
        self.first_faults, self.unchecked = None, 0
        if not any(steps):
            return
        plan, first = self.env._plan, min(filter(None, steps))
        stages = {"given to": plan.actions, "returned by": plan.step, "reset by": plan.reset}
        rules = [(verb, rule) for verb, stage in stages.items() for rule in stage.rules]
        problems: dict[Any, Problem] = {}
        for (verb, rule), step in zip(rules, steps):
            if step == first:
                context = f"{verb} {type(self.env).__name__}, step {step}"
                hint = "rerun without check_every or cuda_graph to see the env, agent and value"
                problem = Problem(rule.code, rule.message, rule.key, hint, context=context)
                problems.setdefault(rule.key, problem)
        raise SpecError(problems.values())


def _advance(env: Any, state: Values, memory: Values, given: Values) -> tuple[Any, ...]:
    plan = env._plan
    marks = [rule.faults(given).any() for rule in plan.actions.rules]
    actions = own(given)
    for rule in plan.actions.rules:
        if isinstance(rule, InRange) and not rule.leaf.dtype.is_floating_point:
            # A wild index would abort the kernel before its fault could be read.
            actions[rule.key] = actions[rule.key].clamp(rule.low, rule.high)
    raw, state = env._transit(own(state), actions)
    if not plan.step.well_formed(raw):
        env._refuse(plan.step, raw, "step", None)
    out = own(raw)
    frames = {key: out[key] for key, _, _ in plan.ledger.stacks}
    memory = plan.ledger.record_step(out, memory)
    marks += [rule.faults(out | frames).any() for rule in plan.step.rules]
    return state, memory, out, frames, torch.stack([*marks, out[DONE].any(), out[DONE].all()])


def _restart(env: Any, state: Values, memory: Values, out: Values) -> tuple[Any, ...]:
    plan, rows = env._plan, Rows(out[DONE], eager=False)
    state = env._merged(rows, env._fresh(state, whole=False), state)
    raw = plan.collect(env.observe(nest(state)), None, None, None, None)
    plan.fill_info(raw)
    if not plan.reset.well_formed(raw):
        env._refuse(plan.reset, raw, "reset", None)
    following = own(raw)
    marks = [rows.clear_others(rule.faults(following)).any() for rule in plan.reset.rules]
    frames = {key: following[key] for key, _, _ in plan.ledger.stacks}
    memory = plan.ledger.record_reset(following, memory, rows)
    for key in plan.merged:
        following[key] = rows.pick(following[key], out[key])
    # The last mark is never set: a stack cannot be empty.
    return state, memory, following, frames, torch.stack([*marks, rows.mask.new_zeros(())])
