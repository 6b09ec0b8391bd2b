"""What a module keeps outside torch's `state_dict`: saving it, and putting it back."""

from __future__ import annotations

import copy
import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torchrl.envs import EnvBase

from marlspec._compat.env_base import own_attributes
from marlspec._objects import Held, captured, contents, walk
from marlspec.envs.attributes.restoring import Restorer, Unfit
from marlspec.envs.attributes.trees import (
    GENERATORS,
    Met,
    Tree,
    digest,
    digests,
    is_numeric,
    is_readable,
    tree_of,
)

_NOT_THE_USERS = {*vars(nn.Module()), "layout", "group_map"}
_LIBRARIES = ("torch", "torchrl", "tensordict", "marlspec")
NOTHING_SAVED: dict[str, Any] = {"trees": {}, "changed": [], "in_place": [], "arguments": None}


def is_of_a_library(module: nn.Module) -> bool:
    return type(module).__module__.partition(".")[0] in _LIBRARIES


def values_of(owner: nn.Module) -> dict[str, Any]:
    """The plain attributes that users' classes have set. A child module's are "child.name"."""
    children = (x for x in owner.named_modules() if x[0] and not isinstance(x[1], EnvBase))
    return {
        f"{path}.{name}".removeprefix("."): value
        for path, module in [("", owner), *(x for x in children if not is_of_a_library(x[1]))]
        for name, value in own_attributes(module).items()
        if name not in _NOT_THE_USERS and not name.startswith("__marlspec")
    }


def holder_of(owner: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The module that has an attribute or a buffer, and its name there."""
    path, _, own = name.rpartition(".")
    return owner.get_submodule(path), own


def arrays_of(owner: nn.Module) -> dict[str, Any]:
    """Its buffers, and those of its attributes that are tensors or NumPy arrays of numbers."""
    held = (values_of(owner) | dict(owner.named_buffers())).items()
    return {name: x for name, x in held if is_array(x)}


def is_array(value: Any) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, np.ndarray) and is_numeric(value))


def held_by(owner: nn.Module, with_attributes: bool = True) -> Iterator[Any]:
    """What its attributes hold, and what its own methods refer to, nearest first."""

    def inside(held: Held) -> Any:
        return () if is_array(held.value) else [*contents(held.value), *captured(held.value)]

    classes = [x for x in type(owner).__mro__ if x.__module__.partition(".")[0] not in _LIBRARIES]
    roots = [*values_of(owner).values(), *owner.buffers()] if with_attributes else []
    roots += [value for cls in classes[:-1] for value in vars(cls).values()]
    return (held.value for held in walk(roots, inside, {id(owner)}, limit=1000))


def generator_states(owner: nn.Module | None = None, with_torch: bool = True) -> list[int]:
    """Digests of Python's and NumPy's global generators, and of those that the object can reach."""
    kinds = GENERATORS.keys() - (() if with_torch else {torch.Generator})
    own = (x for x in (() if owner is None else held_by(owner)) if type(x) in kinds)
    return [hash(random.getstate()), *(digest(tree_of(x)) for x in (np.random.get_state(), *own))]


def trees_of(owner: nn.Module, met: Met | None = None) -> dict[str, Tree]:
    (met := {} if met is None else met)[id(owner)] = "", owner
    return {name: tree_of(value, name, met) for name, value in values_of(owner).items()}


def digests_of(trees: dict[str, Tree]) -> dict[str, int]:
    """By the attributes' names, and by the places within them."""
    found: dict[str, int] = {}
    for name, tree in trees.items():
        digests(tree, name, found)
    return found


class Changes:
    """Saves a module's attributes, and tells what play has changed from what it was built with.

    Args:
        owner: The module, as it was built.
        arguments: What it was built from. None if that is not known.
    """

    def __init__(self, owner: nn.Module, arguments: Any = None) -> None:
        self.at_first = digests_of(trees_of(owner))
        self.identities = {name: id(value) for name, value in values_of(owner).items()}
        is_known = arguments is not None and is_readable(tree := tree_of(arguments))
        self.arguments = digest(tree) if is_known else None

    def save(self, owner: nn.Module) -> dict[str, Any]:
        trees = trees_of(owner)
        return {
            "trees": copy.deepcopy(trees),
            "changed": self._changed(digests_of(trees)),
            "in_place": self._not_replaced(owner),
            "arguments": self.arguments,
        }

    def read(self, owner: nn.Module, saved: dict[str, Any]) -> tuple[Restorer, list[str]]:
        """What to apply, and the changed attributes that cannot be restored.

        If the two were built from different arguments, only what either has changed since is
        restored. So a new setting is used.
        """
        met: Met = {}
        values, now = values_of(owner), digests_of(trees_of(owner, met))
        then = digests_of(saved["trees"])
        changed = {*saved["changed"], *self._changed(now)}
        is_alike = self.arguments is not None and self.arguments == saved["arguments"]
        # Others may hold such an object too, as a trainer holds a curriculum's dict.
        in_place = set(saved["in_place"]).intersection(self._not_replaced(owner))

        def is_kept(place: str) -> bool:
            is_setting = place in now and not (is_alike or place in changed)
            return is_setting or now.get(place) == then[place]

        shared, unfit = {id(x) for x in held_by(owner, with_attributes=False)}, []
        restorer = Restorer(owner, arrays_of(owner).values(), is_kept, met.values(), shared)
        for name, tree in saved["trees"].items():
            try:
                holder, own = holder_of(owner, name)
                new = restorer.read(tree, getattr(holder, own, None), name, name in in_place)
                restorer.writes.append(partial(vars(holder).__setitem__, own, new))
            except (Unfit, AttributeError):  # or a child module that the owner lacks
                unfit += [name] * (name in saved["changed"])
        for name in values.keys() - saved["trees"].keys() - self.at_first.keys():
            holder, own = holder_of(owner, name)
            if saved is not NOTHING_SAVED and hasattr(type(holder), own):  # it had its class's
                restorer.writes.append(partial(delattr, holder, own))
        return restorer, unfit

    def _changed(self, now: dict[str, int]) -> list[str]:
        return [place for place, x in now.items() if x != self.at_first.get(place)]

    def _not_replaced(self, owner: nn.Module) -> list[str]:
        return [k for k, x in values_of(owner).items() if id(x) == self.identities.get(k)]


@contextmanager
def keeping_buffers(module: nn.Module) -> Iterator[None]:
    """Leave the buffers of a module, and of its children, as they were."""
    buffers = ((part, *x) for part in module.modules() for x in part.named_buffers(recurse=False))
    kept = [(part, name, x, x.clone()) for part, name, x in buffers if not is_lazy(x)]
    try:
        yield
    finally:
        for part, name, buffer, value in kept:
            if dict(part.named_buffers(recurse=False)).get(name) is not buffer:
                setattr(part, name, buffer)
            if buffer.shape == value.shape and not (buffer.is_meta or buffer.equal(value)):
                buffer.detach().copy_(value)


@contextmanager
def keeping_attributes(owner: nn.Module) -> Iterator[None]:
    """Leave a module's buffers and plain attributes as they were."""
    values, changes = values_of(owner), Changes(owner)
    saved = changes.save(owner)
    try:
        with keeping_buffers(owner):
            yield
    finally:
        for name in values_of(owner).keys() | values.keys():
            holder, own = holder_of(owner, name)
            if name in values:
                vars(holder)[own] = values[name]
            else:
                delattr(holder, own)
        changes.read(owner, saved)[0].apply()
