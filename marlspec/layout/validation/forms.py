"""Naming what is wrong with a tensor's form: its key, shape, dtype or device."""

from __future__ import annotations

import difflib
import math
from collections.abc import Collection, Sequence
from itertools import combinations, permutations
from typing import Any

import torch
from torch import Tensor

from marlspec.layout.axes import UNBOUNDED, Axis, signature
from marlspec.layout.leaves import FLAGS, Leaf
from marlspec.problems import Key, Problem, dotted

_FLAG_HINT = (
    "declare it with flags=, on the Layout for the root's and on a group for each agent's own; "
    "an agent that dies also needs mortal=True and alive"
)


def fits(axes: Sequence[Axis], shape: Sequence[int]) -> bool:
    return len(axes) == len(shape) and all(a.size in (n, UNBOUNDED) for a, n in zip(axes, shape))


def form_problem(leaf: Leaf, value: Any, device: torch.device | None = None) -> Problem | None:
    """The first of type, shape, dtype and device that is wrong: one cause often spoils all."""
    if isinstance(value, Problem):  # left by an earlier stage, to be reported with the rest
        return value
    if not leaf.is_tensor:
        return None
    if not isinstance(value, Tensor):
        hint = f"use torch.as_tensor(value, dtype={leaf.dtype})"
        got = type(value).__name__
        return Problem(
            "not_a_tensor", "it is not a tensor", leaf.key, hint, expected=str(leaf), got=got
        )
    expected, got = str(leaf), signature(value.dtype, value.shape)
    if not fits(leaf.axes, value.shape):
        code, message, hint = name_shape(leaf, tuple(value.shape))
    elif value.dtype != leaf.dtype:
        code, message = "wrong_dtype", f"the dtype is {value.dtype}, not {leaf.dtype}"
        hint = f"use .to({leaf.dtype})"
        if value.dtype is torch.float64:
            hint += "; NumPy arrays and float64 tables promote whatever they touch"
    elif device is not None and value.device != device:
        code, message = "wrong_device", f"it is on {value.device}, not {device}"
        hint = "create it with device=self.device, or use .to(env.device)"
    else:
        return None
    return Problem(code, message, leaf.key, hint, expected=expected, got=got)


def name_shape(leaf: Leaf, shape: tuple[int, ...]) -> tuple[str, str, str]:
    """The code, message and hint of the likeliest mistake that gives `shape`."""
    axes = leaf.axes
    sizes = ", ".join(str(axis.size) for axis in axes)

    def without(*roles: str) -> bool:
        kept = [axis for axis in axes if axis.role not in roles]
        return len(kept) < len(axes) and fits(kept, shape)

    lead = leaf.shape[: leaf.lead]
    if len(lead) > 1 and leaf.shape[leaf.lead :] == shape and shape[: leaf.lead] == lead:
        message = "the feature is declared with the env and agent axes, which the layout adds again"
        return "missing_env_axis", message, "declare only one agent's part, or one env's"
    if encoding := _name_encoding(leaf, shape):
        return ("wrong_encoding", *encoding)
    if len(axes) > leaf.lead and axes[-1].size == 1 and fits(axes[:-1], shape):
        hint = "use .unsqueeze(-1), or keepdim=True where you reduce"
        return "missing_trailing_one", "the trailing axis of size 1 is missing", hint
    no_env, no_agent = without("env", "time"), without("agent")
    per_agent = f".unsqueeze({leaf.lead - 1}).expand({sizes})"
    if no_env and no_agent:
        hint = f"use .expand({sizes}) if envs share this value, or {per_agent} if agents do"
        return "missing_env_axis", "the env axis or the agent axis is missing (same size)", hint
    if no_env:
        hint = f"if every env shares this value, use .expand({sizes})"
        return "missing_env_axis", "the env axis is missing", hint
    if no_agent:
        hint = f"if every agent shares this value, use {per_agent}"
        return "missing_agent_axis", "the agent axis is missing", hint
    if without("env", "time", "agent"):
        hint = f"if all of them share this value, use .expand({sizes})"
        return "missing_env_axis", "the env and agent axes are missing", hint
    if reordering := _name_reordering(axes, shape):
        return ("swapped_axes", *reordering)
    if (extra := len(shape) - len(axes)) > 0:
        if leaf.kind == "flag" and not leaf.group and fits(axes, shape[:-2] + shape[-1:]):
            hint = "an episode ends for a whole env: reduce over agents with .any(-2) or .all(-2)"
            return "extra_axis", "there is an extra axis before the trailing 1", hint
        if fits(axes, shape[extra:]):
            hint = "use .squeeze(0)" if shape[:extra] == (1,) else "look for a stack or a broadcast"
            return "extra_axis", "there is an extra leading axis", hint
        for i in reversed(range(len(shape))):
            if fits(axes, shape[:i] + shape[i + 1 :]):
                hint = f"use .squeeze({i})" if shape[i] == 1 else "look for an unmeant broadcast"
                return "extra_axis", f"there is an extra axis at position {i}", hint
    return ("wrong_shape", *_name_sizes(axes, shape))


def _name_reordering(axes: Sequence[Axis], shape: tuple[int, ...]) -> tuple[str, str] | None:
    """One axis moved, or two swapped. Equal sizes allow several readings, and each is given."""
    if len(axes) != len(shape):
        return None
    readings: dict[tuple[int, ...], tuple[str, str]] = {}
    for i, j in permutations(range(len(axes)), 2):
        order = list(range(len(axes)))
        order.insert(j, order.pop(i))
        if abs(i - j) > 1:
            message = f"the {_called(axes, i)} axis is at position {j}, not {i}"
            readings[tuple(order)] = message, f".movedim({j}, {i})"
    for i, j in combinations(range(len(axes)), 2):
        order = list(range(len(axes)))
        order[i], order[j] = j, i
        message = f"the {_called(axes, i)} and {_called(axes, j)} axes are swapped"
        readings[tuple(order)] = message, f".transpose({i}, {j})"

    def disturbed(order: tuple[int, ...]) -> int:
        """How many pairs of axes changed sides: the simplest mistake is the likeliest."""
        return sum(a > b for a, b in combinations(order, 2))

    fitting = [order for order in readings if fits([axes[k] for k in order], shape)]
    if not fitting:
        return None
    (message, fix), *others = (readings[order] for order in sorted(fitting, key=disturbed))
    hint = f"use {fix}; .reshape would mix the rows"
    return message, hint + "".join(f"\nor, if {other}, use {call}" for other, call in others)


def _called(axes: Sequence[Axis], i: int) -> str:
    return axes[i].name or f"#{i}"


def _name_encoding(leaf: Leaf, shape: tuple[int, ...]) -> tuple[str, str] | None:
    if not leaf.n or leaf.kind == "action_mask":
        return None
    if isinstance(leaf.n, tuple):
        other = [*leaf.axes[:-1], Axis(None, len(leaf.n) if leaf.one_hot else sum(leaf.n))]
    else:
        other = [*leaf.axes[:-1]] if leaf.one_hot else [*leaf.axes, Axis(None, leaf.n)]
    if not fits(other, shape):
        return None
    if leaf.one_hot:
        fix = f"use torch.nn.functional.one_hot(x, {leaf.n})"
        if isinstance(leaf.n, tuple):
            fix = f"use torch.cat([*map(torch.nn.functional.one_hot, x.unbind(-1), {leaf.n})], -1)"
        return "it holds indices where one-hot is declared", fix
    fix = ".argmax(-1)"
    if isinstance(leaf.n, tuple):
        fix = f"torch.stack([slot.argmax(-1) for slot in x.split({leaf.n}, -1)], -1)"
    return "it looks one-hot where an index is declared", f"use {fix}; or declare one_hot=True"


def _name_sizes(axes: Sequence[Axis], shape: tuple[int, ...]) -> tuple[str, str]:
    if len(axes) == len(shape):
        wrong = [i for i, axis in enumerate(axes) if not fits([axis], [shape[i]])]
        if len(wrong) == 1:
            i = wrong[0]
            hint = "take sizes from the layout, not from a constant"
            if shape[i] == 1:
                hint = "if the value is shared along it, use .expand; else look for a reduction"
            return f"axis {_called(axes, i)} has size {shape[i]}, not {axes[i].size}", hint
    if math.prod(shape) == math.prod(axis.size for axis in axes):
        return "axes were merged, split or reordered", "check each flatten, squeeze and reshape"
    return "the shape is wrong", "produce the expected shape, or change the declaration"


def key_problems(
    expected: Collection[Key], got: Collection[Key], required: Collection[Key], strict: bool = True
) -> list[Problem]:
    """Unknown and missing keys. A misspelt key is one problem, not one of each.

    Without `strict`, unknown keys are let through and serve only as hints.
    """
    missing = {dotted(key): key for key in required if key not in got}
    unknown = {dotted(key): key for key in got if key not in expected}
    problems = []
    for key in unknown.values() if strict else ():
        meant = _closest(key, missing)
        hint = f"did you mean {meant!r}?" if meant else "declare it, or leave it out"
        if meant:
            del missing[meant]
        elif key[-1] in FLAGS:
            hint = _FLAG_HINT
        elif near := _closest(key, {dotted(k): k for k in expected}):
            hint = f"did you mean {near!r}? If not, {hint}"
        problems.append(Problem("unknown_key", "this key is not declared", key, hint))
    for key in missing.values():
        found = None if strict else _closest(key, unknown)
        hint = f"found {found!r}: did you mean this key?" if found else "write it, or undeclare it"
        problems.append(Problem("missing_key", "this key is missing", key, hint))
    return problems


def _closest(key: Key, others: dict[str, Key]) -> str | None:
    """The other key most like `key`, judged without the prefix that they share."""
    scores = {}
    for name, other in others.items():
        same = next((i for i, (a, b) in enumerate(zip(key, other)) if a != b), 0)
        ratio = difflib.SequenceMatcher(None, dotted(key[same:]), dotted(other[same:])).ratio()
        abridged = str(other[-1]).startswith(str(key[-1])) or key == other[: len(key)]
        scores[name] = max(ratio, 0.6 * abridged)
    best = max(scores, key=scores.__getitem__, default=None)
    return best if best and scores[best] >= 0.6 else None
