"""What an env's specs promise, as leaves, and its tensordicts read in the same terms."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, is_tensor_collection
from tensordict.utils import is_non_tensor
from torchrl.data import Composite, NonTensor, Stacked, StackedComposite, TensorSpec
from torchrl.envs import EnvBase

from marlspec.checks.replay.factory import core
from marlspec.envs.env import Env
from marlspec.layout.leaves import Kind, Leaf
from marlspec.layout.reading import group_sizes, read_leaf
from marlspec.problems import Key

_MEMBER = re.compile(r"#\d+")
# For envs with no layout: TorchRL fixes no name for a mask, but these words are customary.
_MASK_WORDS = {"action", "actions", "legal", "avail", "available", "move", "moves"}
_OTHER_WORDS = {"illegal", "invalid", "unavailable", "disallowed", "forbidden", "blocked"}
_OTHER_WORDS |= {"last", "prev", "previous"}


def public(key: Key) -> Key:
    """A key without the numbers of a stacked spec's members."""
    return tuple(part for part in key if not _MEMBER.fullmatch(part))


class EnvSpecs:
    """The members of a stacked spec, which may differ, are keyed `(group, "#0", ...)`.

    `opaque` holds the entries whose values cannot be checked, such as non-tensor ones.
    """

    def __init__(self, env: EnvBase) -> None:
        self.batch_size, self.groups = env.batch_size, group_sizes(env)
        inner = core(env)
        self.declared = inner.layout.leaves if isinstance(inner, Env) else {}
        self.leaves: dict[Key, Leaf] = {}
        self.opaque: dict[Key, Kind] = {}
        self.splits: dict[Key, int] = {}
        roots: dict[Kind, Composite] = {
            "observation": env.full_observation_spec,
            "action": env.full_action_spec,
            "reward": env.full_reward_spec,
            "flag": env.full_done_spec,
        }
        for root in roots.values():
            self.splits.update(_stacks(root, ()))
        self.actions: list[Leaf] = []
        for kind, root in roots.items():
            for key, spec in self.read(root).items():
                if isinstance(spec, NonTensor | Stacked) or spec.dtype is None:
                    self.opaque[key] = kind
                    continue
                groups = {} if key[:1] in self.splits else self.groups
                leaf = read_leaf(key, kind, spec, env.batch_size, groups)
                if kind == "observation":
                    leaf = replace(leaf, kind=self._observed_kind(leaf))
                if kind == "action":  # apart, since an env may observe its last action
                    self.actions.append(leaf)
                else:
                    self.leaves[key] = leaf
        self.inputs = {*self.read(env.full_state_spec), *self.read(env.full_action_spec)}
        self.actions = [self._with_mask(action) for action in self.actions]

    def of(self, kind: Kind) -> list[Leaf]:
        return [leaf for leaf in self.leaves.values() if leaf.kind == kind]

    def is_info(self, key: Key | None) -> bool:
        return key in self.leaves and self.leaves[key].kind == "info"

    def _observed_kind(self, leaf: Leaf) -> Kind:
        """A layout says what is info. Other envs keep it in their own or a group's "info"."""
        if leaf.key in self.declared:
            return "info" if self.declared[leaf.key].kind == "info" else "observation"
        *parents, _ = path = public(leaf.key)
        return "info" if "info" in (*parents[:2], path[0]) else "observation"

    def read(self, data: Any, prefix: Key = ()) -> dict[Key, Any]:
        """The entries of a tensordict, or of a spec, under tuple keys."""
        dim = self.splits.get(prefix)
        if dim is not None and dim < data.ndim:
            children = {f"#{i}": member for i, member in enumerate(data.unbind(dim))}
        elif isinstance(data, LazyStackedTensorDict):
            children = {name: _stacked(data, name) for name in data.keys()}
        else:
            children = dict(data.items())
        flat = {}
        for name, child in children.items():
            if type(child) is not torch.Tensor and _is_branch(child):
                flat.update(self.read(child, (*prefix, name)))
            elif child is not None:
                flat[(*prefix, name)] = child
        return flat

    def ranked(self, keys: Mapping[Key, Any]) -> list[Key]:
        """Keys in the order that values usually derive from one another."""

        def rank(key: Key) -> tuple[int, bool, bool]:
            kind = self.leaves[key].kind if key in self.leaves else "info"
            order = ("observation", "action_mask", "reward", "flag", "info")
            return order.index(kind), key[-1] == "done", (len(key) == 1) != (kind == "flag")

        return sorted(keys, key=rank)

    def _with_mask(self, action: Leaf) -> Leaf:
        declared = self.declared.get(action.key)
        mask, sure = (declared.mask, True) if declared else self._find_mask(action)
        if not action.n or mask not in self.leaves:
            return action
        if sure:  # else plays heed it, in case the env insists, but nothing is asked of it
            self.leaves[mask] = replace(self.leaves[mask], kind="action_mask", n=action.n)
        return replace(action, mask=mask)

    def _find_mask(self, action: Leaf) -> tuple[Key | None, bool]:
        """The observation that has a mask's shape, and whether it is also called one."""
        if not action.n:
            return None, False
        options = sum(action.n) if isinstance(action.n, tuple) else action.n
        slots = action.slot_shape
        shapes = {(*slots, options), (*slots[:-1], options) if slots[-1:] == (1,) else None}
        best, found = 0, None
        for leaf in (*self.of("observation"), *self.of("info"), *self.of("action_mask")):
            path = public(leaf.key)[len(action.key) > 1 and leaf.key[0] == action.key[0] :]
            words = set("_".join(path).lower().split("_"))
            same_owner = len(action.key) == 1 or leaf.key[0] == action.key[0] or len(leaf.key) == 1
            members = [[p for p in key if _MEMBER.fullmatch(p)] for key in (leaf.key, action.key)]
            if tuple(leaf.shape) not in shapes or not same_owner or members[0] != members[1]:
                continue
            is_flag = leaf.dtype is torch.bool or bool(words & {"mask", "masks", "avail"})
            named = words & _MASK_WORDS or words <= {"mask", "valid", "allowed"}
            score = 2 if named else int(options > 2)
            score += 2 * ("mask" in words and action.key[-1] in "_".join(path))
            if is_flag and score > best and not words & _OTHER_WORDS:
                best, found = score, leaf.key
        return found, best > 1


def reset_rows(inputs: dict[Key, Any], batch: torch.Size) -> torch.Tensor | None:
    """The envs that a reset with these inputs restarts; None for all."""
    masks = [value for key, value in inputs.items() if key[-1] == "_reset"]
    mask = inputs.get(("_reset",), masks[0] if masks else None)
    return None if mask is None else mask.reshape(*batch, -1).any(-1)


def _is_branch(entry: Any) -> bool:
    return isinstance(entry, Composite) or (
        is_tensor_collection(entry) and not is_non_tensor(entry)
    )


def _stacks(spec: TensorSpec, prefix: Key) -> Iterator[tuple[Key, int]]:
    if isinstance(spec, StackedComposite):
        yield prefix, spec.stack_dim
    elif isinstance(spec, Composite):
        for name, child in spec.items():
            yield from _stacks(child, (*prefix, name))


def _stacked(data: LazyStackedTensorDict, name: str) -> Any:
    """An entry of a lazy stack; a list where its members differ in shape."""
    try:
        return data.get(name)
    except RuntimeError:
        return [member.get(name) for member in data.tensordicts]
