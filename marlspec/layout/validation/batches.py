"""`Layout.validate`: a step, a rollout or a replay sample against a layout."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDictBase
from torch import Tensor

from marlspec.layout.axes import UNBOUNDED, Axis, env_axes
from marlspec.layout.flat import flatten, is_branch
from marlspec.layout.layout import Layout
from marlspec.layout.leaves import FLAGS, OBSERVED, Leaf
from marlspec.layout.shorthand import IrregularShorthand
from marlspec.layout.validation.forms import form_problem
from marlspec.layout.validation.rules import FlagsAgree, mask_rules, value_rules
from marlspec.layout.validation.validator import Validator
from marlspec.problems import Key, Problem, SpecError, refusal


def validate_batch(layout: Layout, data: TensorDictBase) -> None:
    if not isinstance(data, TensorDictBase):
        message = f"expected a TensorDict, got {type(data).__name__}"
        raise refusal(message, "use TensorDict(data, batch_size)", code="bad_argument")
    if problems := _batch_problems(layout, data):
        raise SpecError(problems)


def batch_axes(layout: Layout, batch_size: torch.Size) -> tuple[Axis, ...]:
    """Names for a batch: the env axes then time where they fit, or else a replay batch."""
    rank = len(layout.batch_size)
    if batch_size[:rank] == layout.batch_size:
        return (*env_axes(batch_size[:rank]), *(Axis("time", n, "time") for n in batch_size[rank:]))
    return tuple(Axis("batch", n, "env") for n in batch_size)


def _batch_problems(layout: Layout, data: TensorDictBase) -> list[Problem]:
    leaves = [leaf for leaf in layout.all_leaves if leaf.is_tensor]
    if any(UNBOUNDED in leaf.shape for leaf in leaves) and (dim := lazy_dim(data)) is not None:
        # Its parts differ in length, so no tensor spans them.
        found: dict[tuple[str, Key | None], Problem] = {}
        for i, part in enumerate(data.unbind(dim)):
            for problem in _batch_problems(layout, part):
                context = f"{problem.context} at index {i} of axis {dim}".strip()
                found.setdefault((problem.code, problem.key), replace(problem, context=context))
        return list(found.values())
    batch = batch_axes(layout, data.batch_size)
    leaves = [leaf.stored().under(batch) for leaf in leaves]
    read: Callable[[Any], dict[Key, Any]] = flatten
    if layout.nesting.unlike:
        read = partial(_read_unlike, IrregularShorthand(layout))
    root = read(data.exclude("next"))
    level = partial(_level_problems, layout, batch, leaves)
    if isinstance(after := data.get("next", None), TensorDictBase):
        return [
            *level(root, {*OBSERVED, "action"}, "", True),
            *level(read(after), {*OBSERVED, "reward", "flag"}, 'in "next"', True),
        ]
    kinds: set[str] = {leaf.kind for leaf in leaves if leaf.key in root}
    if not kinds or kinds & set(OBSERVED) or {"flag"} < kinds:
        kinds.update(OBSERVED)
    return level(root, kinds, "", False)


def _read_unlike(shorthand: IrregularShorthand, data: TensorDictBase) -> dict[Key, Any]:
    return shorthand.read(data, {})


def lazy_dim(data: TensorDictBase) -> int | None:
    """A batch axis along which `data`, or something inside it, is only lazily stacked."""
    if isinstance(data, LazyStackedTensorDict):
        return int(data.stack_dim)
    inner = (lazy_dim(value) for value in data.values() if is_branch(value))
    return next((dim for dim in inner if dim is not None and dim < data.ndim), None)


def _level_problems(
    layout: Layout,
    batch: tuple[Axis, ...],
    leaves: Collection[Leaf],
    values: Mapping[Key, Any],
    required: Collection[str],
    context: str,
    is_transition: bool,
) -> list[Problem]:
    device = next((v.device for v in values.values() if isinstance(v, Tensor)), None)
    # Of the leaves that share a key, the one that this level needs counts.
    order = sorted(
        leaves, key=lambda x: (x.kind in required, x.kind == "action", x.kind != "input")
    )
    chosen = {leaf.key: leaf for leaf in order}
    leaves = [leaf for leaf in leaves if chosen[leaf.key] is leaf]
    rules = list(value_rules(leaves, device))
    if is_transition:  # elsewhere the action may be the last step's, beside a newer mask
        rules += [*mask_rules(leaves), *(FlagsAgree(x) for x in leaves if _is_done(x))]
    optional = [leaf.key for leaf in leaves if leaf.kind not in required or leaf.is_empty]
    optional += _implied_flags(layout, values)
    problems = Validator(leaves, rules, device, optional).problems(values, context, strict=False)
    added = _training_problems(layout, batch, values)
    return [*problems, *(replace(problem, context=context) for problem in added)]


def _is_done(leaf: Leaf) -> bool:
    return leaf.kind == "flag" and leaf.key[-1] == "done"


def _implied_flags(layout: Layout, values: Mapping[Key, Any]) -> list[Key]:
    """An env that never cuts an episode short, as many of TorchRL's, need not say so."""
    done, terminated, truncated = ((name,) for name in FLAGS)
    ends = values.get(done), values.get(terminated)
    all_terminal = all(isinstance(flag, Tensor) for flag in ends) and torch.equal(*ends)  # type: ignore[arg-type]
    return [truncated] if layout.horizon is None and all_terminal else []


def _training_problems(
    layout: Layout, batch: tuple[Axis, ...], values: Mapping[Key, Any]
) -> Iterator[Problem]:
    """Advantages, values and per-agent flags that would broadcast against the rewards."""
    for group, agents in layout.groups.items():
        axes = (*batch, Axis("agent", agents, "agent"))
        shape = tuple(axis.size for axis in axes)
        added = layout.keys(group).per_agent
        # TorchRL's defaults are at the root, where one value for the team is right too.
        for key in (*added, *(key[-1:] for key in added if agents > 1)):
            value = values.get(key)
            if not isinstance(value, Tensor) or key in layout.tensors or value.shape != shape:
                continue
            leaf = Leaf(key, "info", (*axes, Axis(None, 1)), value.dtype, group)
            if problem := form_problem(leaf, value):
                harm = "so it would broadcast against the rewards and mix the agents"
                yield replace(problem, message=f"{problem.message}, {harm}")
