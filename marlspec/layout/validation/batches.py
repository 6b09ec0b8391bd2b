"""`Layout.validate`: a step, a rollout or a replay sample against a layout."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDictBase
from torch import Tensor

from marlspec.layout.axes import UNBOUNDED, Axis, env_axes
from marlspec.layout.endings import DONE, TERMINATED, TRUNCATED
from marlspec.layout.flat import flatten, is_branch
from marlspec.layout.keys import Keys
from marlspec.layout.leaves import OBSERVED, Leaf
from marlspec.layout.nesting import Nesting
from marlspec.layout.shorthand import IrregularShorthand
from marlspec.layout.validation.forms import form_problem
from marlspec.layout.validation.rules import FlagsAgree, mask_rules, value_rules
from marlspec.layout.validation.validator import Validator
from marlspec.problems import Key, Problem


def batch_problems(nesting: Nesting, horizon: int | None, data: TensorDictBase) -> list[Problem]:
    """What is wrong with `data`, for the layout that has this nesting and horizon."""
    leaves = [leaf for leaf in nesting.leaves if leaf.is_tensor]
    if any(UNBOUNDED in leaf.shape for leaf in leaves) and (dim := lazy_dim(data)) is not None:
        # Its parts differ in length, so no tensor spans them.
        found: dict[tuple[str, Key | None], Problem] = {}
        for i, part in enumerate(data.unbind(dim)):
            for problem in batch_problems(nesting, horizon, part):
                context = f"{problem.context} at index {i} of axis {dim}".strip()
                found.setdefault((problem.code, problem.key), replace(problem, context=context))
        return list(found.values())
    batch = _batch_axes(nesting.batch_size, data.batch_size)
    leaves = [leaf.stored().under(batch) for leaf in leaves]

    def read(level: TensorDictBase) -> dict[Key, Any]:
        return IrregularShorthand(nesting).read(level, {}) if nesting.unlike else flatten(level)

    def problems(values: dict[Key, Any], required: set[str], context: str) -> list[Problem]:
        found = _level_problems(leaves, values, required, horizon, is_transition)
        found += _training_problems(nesting, batch, values)
        return [replace(problem, context=context) for problem in found]

    root, after = read(data.exclude("next")), data.get("next", None)
    if is_transition := isinstance(after, TensorDictBase):
        return [
            *problems(root, {*OBSERVED, "action"}, ""),
            *problems(read(after), {*OBSERVED, "reward", "flag"}, 'in "next"'),
        ]
    kinds: set[str] = {leaf.kind for leaf in leaves if leaf.key in root}
    if not kinds or kinds & set(OBSERVED) or {"flag"} < kinds:
        kinds.update(OBSERVED)
    return problems(root, kinds, "")


def _batch_axes(envs: torch.Size, batch_size: torch.Size) -> tuple[Axis, ...]:
    """Names for a batch: the env axes then time where they fit, or else a replay batch."""
    if batch_size[: len(envs)] == envs:
        return (*env_axes(envs), *(Axis("time", n, "time") for n in batch_size[len(envs) :]))
    return tuple(Axis("batch", n, "env") for n in batch_size)


def lazy_dim(data: TensorDictBase) -> int | None:
    """A batch axis along which `data`, or something inside it, is only lazily stacked."""
    if isinstance(data, LazyStackedTensorDict):
        return int(data.stack_dim)
    inner = (lazy_dim(value) for value in data.values() if is_branch(value))
    return next((dim for dim in inner if dim is not None and dim < data.ndim), None)


def _level_problems(
    leaves: Collection[Leaf],
    values: Mapping[Key, Any],
    required: Collection[str],
    horizon: int | None,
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
        dones = (x for x in leaves if x.kind == "flag" and x.key[-1] == "done")
        rules += [*mask_rules(leaves), *map(FlagsAgree, dones)]
    optional = [leaf.key for leaf in leaves if leaf.kind not in required or leaf.is_empty]
    # An env that never cuts an episode short, as many of TorchRL's, need not write `truncated`.
    done, terminated = values.get(DONE), values.get(TERMINATED)
    if horizon is None and isinstance(done, Tensor) and isinstance(terminated, Tensor):
        optional += [TRUNCATED] if done.equal(terminated) else []
    return Validator(leaves, rules, device, optional).problems(values, strict=False)


def _training_problems(
    nesting: Nesting, batch: tuple[Axis, ...], values: Mapping[Key, Any]
) -> Iterator[Problem]:
    """Advantages, values and per-agent flags that would broadcast against the rewards."""
    declared = {leaf.key for leaf in nesting.leaves if leaf.is_tensor and leaf.kind != "input"}
    for group in nesting.groups.values():
        axes = (*batch, Axis("agent", group.size, "agent"))
        shape = tuple(axis.size for axis in axes)
        added = Keys.of(group.name, group.key, nesting.leaves).per_agent
        # TorchRL's defaults are at the root, where one value for the team is right too.
        for key in (*added, *(key[-1:] for key in added if group.size > 1)):
            value = values.get(key)
            if not isinstance(value, Tensor) or key in declared or value.shape != shape:
                continue
            leaf = Leaf(key, "info", (*axes, Axis(None, 1)), value.dtype, group.name)
            if problem := form_problem(leaf, value):
                harm = "so it would broadcast against the rewards and mix the agents"
                yield replace(problem, message=f"{problem.message}, {harm}")
