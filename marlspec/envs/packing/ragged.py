"""Padding what users return for a feature of variable length, and making its mask."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from marlspec.envs.env_mask import grow
from marlspec.layout.axes import UNBOUNDED, signature
from marlspec.layout.leaves import Leaf
from marlspec.layout.validation.forms import form_problem
from marlspec.problems import Key, Problem

Index = tuple[int, ...]


def pad_into(values: dict[Key, Any], leaf: Leaf, mask: Leaf, device: torch.device) -> None:
    """Replace a short tensor, or nested lists of them, by the padded tensor and its mask."""
    if leaf.key not in values or isinstance(values[leaf.key], Problem):
        return
    pieces = list(_pieces(values[leaf.key], leaf, ()))
    for index, piece in pieces:
        if problem := _problem(leaf, index, piece, device):
            values[leaf.key] = values[mask.key] = problem
            return
    shape = [
        max(piece.shape[i - len(index)] for index, piece in pieces) if n == UNBOUNDED else n
        for i, n in enumerate(leaf.shape)
    ]
    rank = len(mask.axes)
    padded = torch.zeros(shape, dtype=leaf.dtype, device=device)
    present = torch.zeros(shape[:rank], dtype=torch.bool, device=device)
    for index, piece in pieces:
        place: tuple[Any, ...] = (*index, *(slice(0, n) for n in piece.shape))
        padded[place] = piece.detach()
        present[place[:rank]] = True
    if mask.key in values:  # the user's own padding, under a mask as long as their data
        given, used = values[mask.key], shape if pieces[0][0] else pieces[0][1].shape
        axes = tuple(a._replace(size=n, padded=False) for a, n in zip(mask.axes, used))
        if problem := form_problem(replace(mask, axes=axes), given, device):
            values[leaf.key] = values[mask.key] = problem
            return
        present &= grow(given, present.shape)
        padded.masked_fill_(~present.reshape(*present.shape, *[1] * (padded.ndim - rank)), 0)
    values[leaf.key], values[mask.key] = padded, present


def default_mask_into(values: dict[Key, Any], leaf: Leaf, padding: Leaf) -> None:
    """Where a pointer's mask is left out, let it point at every entry that is not padding."""
    present = values.get(padding.key)
    if leaf.key in values or present is None:
        return
    if isinstance(present, Tensor):
        between = [1] * (len(leaf.axes) - present.ndim)
        present = present.reshape(*present.shape[:-1], *between, -1).expand(leaf.shape)
    values[leaf.key] = present


def _pieces(value: Any, leaf: Leaf, index: Index) -> Iterator[tuple[Index, Any]]:
    if isinstance(value, Tensor) and value.is_nested:
        value = value.unbind()
    depth = len(index)
    if isinstance(value, list | tuple) and depth < leaf.lead and len(value) == leaf.shape[depth]:
        for i, part in enumerate(value):
            yield from _pieces(part, leaf, (*index, i))
    else:
        yield index, value


def _problem(leaf: Leaf, index: Index, piece: Any, device: torch.device) -> Problem | None:
    axes = leaf.axes[len(index) :]
    place = ", ".join(f"{axis.name} {i}" for axis, i in zip(leaf.axes, index))
    place = place and f" at {place}"
    if isinstance(piece, list | tuple) and len(index) < leaf.lead:
        message = f"the list has {len(piece)} entries{place}, not one for each of {axes[0]}"
        return Problem("wrong_shape", message, leaf.key, "nest lists by env, then by agent")
    free = tuple(axis._replace(size=UNBOUNDED) if axis.padded else axis for axis in axes)
    expected = signature(leaf.dtype, axes)
    if problem := form_problem(replace(leaf, axes=free), piece, device):
        return replace(problem, message=problem.message + place, expected=expected)
    for axis, size in zip(axes, piece.shape):
        if axis.padded and size > axis.size:
            message = f"axis {axis.name} has length {size}{place}, past its limit of {axis.size}"
            hint = f'raise the limit, cut the data, or declare "{axis.name}=?"'
            got = signature(piece.dtype, piece.shape)
            return Problem("too_long", message, leaf.key, hint, expected=expected, got=got)
    return None
