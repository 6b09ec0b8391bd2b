"""Validates each entry that a policy writes, against what its name implies."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from marlspec.layout.axes import Axis, signature
from marlspec.layout.leaves import Leaf
from marlspec.layout.validation.forms import form_problem, key_problems
from marlspec.layout.validation.rules import IsLegal, value_rules
from marlspec.policy.inputs import Batch, Inputs, Values
from marlspec.problems import Key, Problem, did_you_mean, dotted

_VALUES: tuple[str, ...] = ("state_value", "value", "state_action_value", "chosen_action_value")
_VALUES += ("advantage", "value_target")
_PER_OPTION = ("action_value", "logits", "probs", "q_values")
_ONE = Axis(None, 1)


def _forms(inputs: Inputs, key: Key, batch: Batch) -> list[tuple[Axis, ...]]:
    """The shapes that TorchRL's losses take under this key, the usual one first."""
    key = key[key[0] == "next" :]
    owners = [group] if (group := inputs.owner(key)) else [None, *inputs.groups]
    forms = []
    for owner in owners:
        lead = (*batch, *([Axis("agent", inputs.groups[owner], "agent")] if owner else []))
        own = [a.under(batch) for a in inputs.actions if a.group == owner]
        slots = [a.slot_axes for a in own]
        if key[-1].endswith("log_prob"):
            forms.append(lead)
        elif key[-1] in _VALUES:
            forms += [
                (*lead, _ONE),
                *(r.under(batch).axes for r in inputs.rewards if r.group == owner),
            ]
            forms += [(*axes, _ONE) for axes in slots if key[-1] == "chosen_action_value"]
        elif key[-1] in _PER_OPTION and len(own) == 1 and isinstance(own[0].n, int):
            options = Axis("choice", own[0].n)
            forms += [(*slots[0], options), (*slots[0], Axis("atom", -1), options)]
            if slots[0][len(lead) :] == (_ONE,):
                forms.append((*lead, options))
    return forms


def shape_problem(inputs: Inputs, key: Key, value: Tensor, batch: Batch) -> Problem | None:
    """What is wrong with the shape of one entry."""
    action = next((leaf.under(batch) for leaf in inputs.actions if leaf.key == key), None)
    group = inputs.owner(key[key[0] == "next" :])
    agents = [Axis("agent", inputs.groups[group], "agent")] if group else []
    lead = (*batch, *agents)
    if action:
        leaves = [action]
    else:
        forms = _forms(inputs, key, batch)
        if not forms and value.shape[: len(lead)] == tuple(axis.size for axis in lead):
            return None
        forms = forms or [(*lead, *(Axis(None, n) for n in value.shape[-1:]))]
        leaves = [Leaf(key, "info", axes, value.dtype) for axes in forms]
    problems = [form_problem(leaf, value) for leaf in leaves]
    if not all(problems) or (problem := problems[0]) is None:
        return None
    size = tuple(axis.size for axis in batch)
    problem = replace(problem, got=signature(value.dtype, inputs.name(value.shape, batch)))
    if value.shape[: len(size)] != size and problem.code != "swapped_axes":
        message = f"the batch is lost: it got {' x '.join(map(str, size))} samples"
        hint = "pool over agents or nodes within each sample, and avoid squeeze() and fixed sizes"
        return replace(problem, code="batch_collapsed", message=message, hint=hint)
    if key[-1].endswith("log_prob"):
        hint = "give one number per agent: sum over the action's own axes, as Independent does"
        return replace(problem, hint=hint)
    return problem


def output_problems(
    inputs: Inputs, given: Values, written: dict[Key, Any], batch: Batch
) -> Iterator[Problem]:
    valid = dict(given)
    for key, value in written.items():
        if problem := shape_problem(inputs, key, value, batch):
            yield problem
        else:
            valid[key] = value
            if value.is_floating_point() and value.isnan().any():
                hint = "look for a division by zero, or a log or root of zero or less"
                yield Problem("non_finite", "the value is NaN", key, hint)
    acted = [a.under(batch) for a in inputs.actions if a.key in written and a.key in valid]
    for leaf in acted:
        constraints = list(value_rules([leaf], valid[leaf.key].device))
        mask = valid.get(leaf.mask or ())
        if leaf.mask and mask is not None:
            constraints.append(IsLegal(leaf, leaf.mask))
            mask = (mask != 0).reshape(*leaf.slot_shape, -1)
        for constraint in constraints:
            if problem := constraint.problem({leaf.key: valid[leaf.key], leaf.mask or (): mask}):  # type: ignore[dict-item]
                yield _for_a_policy(problem, leaf)
                break


def _for_a_policy(problem: Problem, leaf: Leaf) -> Problem:
    if problem.code == "illegal_action":
        hint = f"give {dotted(leaf.mask or ())} to the distribution, and to any exploration module"
        return replace(problem, code="mask_ignored", hint=hint)
    if problem.code == "out_of_range" and not leaf.n:
        return replace(problem, hint="squash the action into its bounds, as TanhNormal does")
    return problem


def missing_actions(inputs: Inputs, written: dict[Key, Any]) -> Iterator[Problem]:
    """Find missing actions. A policy may leave out whole groups, but not a part of one."""
    acting = {leaf.group for leaf in inputs.actions if leaf.key in written}
    wanted = [leaf.key for leaf in inputs.actions if leaf.group in acting]
    yield from key_problems(wanted, written, wanted, strict=False)
    if acting or any(key[-1] in (*_VALUES, *_PER_OPTION) for key in written):
        return
    names = {leaf.key[-1]: leaf.key for leaf in inputs.actions}
    stray = next((key for key in written if key[-1] in names or key[-1] == "action"), None)
    hint = did_you_mean(dotted(stray or next(iter(written), ())), map(dotted, names.values()))
    if stray or not written:
        yield Problem("missing_key", "the policy writes no declared action", stray, hint)
    else:
        message = "the policy writes no action or value that is known by name, so few checks apply"
        yield Problem("missing_key", message, None, hint, "warning")
