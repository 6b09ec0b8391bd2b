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
    """The graph has no branch on values: it always draws a reset, and marks faults in a tensor.

    Checked at every step, a fault is diagnosed in full and the step is not kept. Checked less
    often, the device records only the first step at which each rule broke.
    """

    def __init__(
        self, env: Any, cuda_graph: bool, check_every: int | None, options: dict[str, Any]
    ) -> None:
        self.env, self.cuda_graph = env, cuda_graph
        default = GRAPH_CHECK_EVERY if cuda_graph else 1
        self.check_every = default if check_every is None else whole(check_every, "check_every")
        if cuda_graph:
            options = {"mode": "reduce-overhead", **options}
        self.graph = compile_apart(_tick, **{"dynamic": False, **options})
        self.first_faults: Tensor | None = None  # for each rule, the step, or 0
        self.unchecked = 0

    def __call__(self, tensordict: TensorDictBase) -> tuple[Values, Values, Rows | None]:
        env = self.env
        plan, run = env._plan, env._run
        actions = env._actions(tensordict, None, values=False)
        if run.state_form is None:  # lost in a move or a load, and no graph can set it
            env._checked_state(run.state, "step", "transition")
        random = run.stream.states
        with run.stream, torch.no_grad():
            if self.cuda_graph:
                torch.compiler.cudagraph_mark_step_begin()
            *results, partial, marks = self.graph(env, run.state, run.memory, actions)
        if self.cuda_graph:  # the next replay overwrites the graph's outputs
            results, partial = [own(values) for values in results], partial.clone()
        state, memory, out, following, stepped, begun = results
        if self.check_every == 1:
            *faults, is_partial = marks.tolist()
            if any(faults):
                run.stream.states = random
                env._actions(tensordict, None)
                env._refuse(plan.step, out | stepped, "step", None)
                run.steps += 1
                frames = {key: following[key] for key in plan.reset.leaves} | begun
                env._refuse(plan.reset, frames, "reset", Rows(out[DONE]))
        run.state, run.memory = state, memory
        run.steps += 1
        if self.check_every == 1:
            return out, following, Rows(partial) if is_partial else None
        now = marks[:-1] * run.steps
        earlier = self.first_faults
        self.first_faults = now if earlier is None else torch.where(earlier > 0, earlier, now)
        self.unchecked += 1
        if self.unchecked >= self.check_every:
            self.settle()
        return out, following, Rows(partial, eager=False)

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


def _tick(env: Any, state: Values, memory: Values, actions: Values) -> tuple[Any, ...]:
    plan = env._plan
    ledger = plan.ledger
    marks = [rule.faults(actions | memory).any() for rule in plan.actions.rules]
    actions = own(actions)
    for rule in plan.actions.rules:
        if isinstance(rule, InRange) and not rule.leaf.dtype.is_floating_point:
            # A wild index would abort the kernel before its fault could be read.
            actions[rule.key] = actions[rule.key].clamp(rule.low, rule.high)

    raw, state = env._transit(own(state), actions)
    if plan.checks_forms and not plan.step.well_formed(raw):
        env._refuse(plan.step, raw, "step", None)
    out = own(raw)
    clock = ledger.end_step(out, memory)
    marks += [rule.faults(out).any() for rule in plan.step.rules]
    stepped = {key: out[key] for key, _, _ in ledger.stacks}  # the frames, for a diagnosis
    memory = ledger.record_step(out, memory, clock)

    done = out[DONE]
    rows = Rows(done, eager=False)
    state = env._merged(rows, env._fresh(state, whole=False), state)
    raw = plan.collect(env.observe(nest(state)), None, None, None, None)
    plan.fill_info(raw)
    if plan.checks_forms and not plan.reset.well_formed(raw):
        env._refuse(plan.reset, raw, "reset", None)
    following = own(raw)
    marks += [rows.clear_others(rule.faults(following)).any() for rule in plan.reset.rules]
    begun = {key: following[key] for key, _, _ in ledger.stacks}
    memory = ledger.record_reset(following, memory, rows)
    for key in plan.merged:
        following[key] = rows.pick(following[key], out[key])

    partial = done & ~done.all()
    marks.append(partial.any())
    return state, memory, out, following, stepped, begun, partial, torch.stack(marks)
