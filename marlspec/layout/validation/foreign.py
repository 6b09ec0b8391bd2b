"""What an env's specs promise, as leaves, and its tensordicts read in the same terms."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, get_args

import torch
from torchrl.data import Composite, NonTensor, Stacked, StackedComposite, TensorSpec
from torchrl.envs import EnvBase

from marlspec._compat.env_base import HookedEnv, unspecified_outputs
from marlspec.layout.flat import flatten
from marlspec.layout.layout import Layout
from marlspec.layout.leaves import GAME_STATE, Kind, Leaf, members_in, public
from marlspec.layout.reading import base_of, group_map_of, group_sizes, layout_beneath, read_leaf
from marlspec.problems import Key, did_you_mean

MASK = "action_mask"  # the key that TorchRL and PettingZoo give that meaning
# In envs with no layout, masks also go by names such as "legal_moves" and "avail_actions".
_PERMISSION = {"mask", "masks", "legal", "avail", "available", "valid", "allowed"}
_CHOICES = {"action", "actions", "move", "moves"}


class EnvSpecs:
    """The members of a stacked spec, which may differ, are keyed `(group, "#0", ...)`.

    `opaque` holds the entries whose values cannot be checked, such as non-tensor ones.
    `lookalikes` has, for an action with no mask, an observation of flags in a mask's shape.
    """

    def __init__(self, env: EnvBase, batch_size: torch.Size | None = None) -> None:
        self.batch_size = env.batch_size if batch_size is None else batch_size
        inner = base_of(env)
        self.layout: Layout | None = inner.layout if isinstance(inner, HookedEnv) else None
        self.groups = group_sizes(env) if self.layout is None else self.layout.groups
        self.declared = {} if self.layout is None else dict(self.layout.tensors)
        self.leaves: dict[Key, Leaf] = {}
        self.opaque: dict[Key, Kind] = {}
        self.splits: dict[Key, int] = {}
        self.lookalikes: dict[Key, Key] = {}
        self.group_map = group_map_of(env)
        self.roots: dict[Kind, Composite] = {
            "observation": env.full_observation_spec,
            "action": env.full_action_spec,
            "reward": env.full_reward_spec,
            "flag": env.full_done_spec,
        }
        if self.batch_size != env.batch_size:  # of an env that is not batch-locked
            first = (0,) * len(env.batch_size)
            for kind, root in self.roots.items():
                self.roots[kind] = (root[first] if first else root).expand(self.batch_size)
        for root in self.roots.values():
            self.splits.update(_stacks(root, ()))
        self.actions: list[Leaf] = []
        for kind, root in self.roots.items():
            for key, spec in self.read(root).items():
                if (
                    isinstance(spec, NonTensor | Stacked)
                    or spec.dtype is None
                    or self._is_state(key)
                ):
                    self.opaque[key] = kind
                    continue
                group = self._group_of(key)
                leaf = read_leaf(
                    key, kind, spec, self.batch_size, group, self.groups.get(group or "", 0)
                )
                if kind == "observation":
                    leaf = replace(leaf, kind=self._observed_kind(leaf))
                if kind == "action":  # apart, since an env may observe its last action
                    self.actions.append(leaf)
                else:
                    self.leaves[key] = leaf
        self.inputs = {*self.read(env.full_state_spec), *self.read(env.full_action_spec)}
        self.unspecified = set(self.read(unspecified_outputs(env)))
        beneath = self.layout
        if beneath is None and any(map(self._find_mask, self.actions)):
            beneath = layout_beneath(env)  # a worker's, which says who may have an empty mask
        tensors = beneath.tensors.values() if isinstance(beneath, Layout) else ()
        turns = {x.key: x.turn for x in tensors if x.turn in self.leaves}
        self.actions = [self._with_mask(replace(x, turn=turns.get(x.key))) for x in self.actions]

    def of(self, kind: Kind) -> list[Leaf]:
        if kind not in get_args(Kind):
            raise ValueError(
                f"no leaf is of the kind {kind!r}; {did_you_mean(kind, get_args(Kind))}"
            )
        return [leaf for leaf in self.leaves.values() if leaf.kind == kind]

    def _group_of(self, key: Key) -> str | None:
        if key in self.declared:
            return self.declared[key].group if self.declared[key].agent is None else None
        is_agents = len(key) > 1 and key[0] in self.groups and key[:1] not in self.splits
        return key[0] if is_agents else None

    def _is_state(self, key: Key) -> bool:
        """A tracked state is no output of the game's, and may hold any value."""
        return bool(self.declared) and key[0] == GAME_STATE and key not in self.declared

    def is_info(self, key: Key | None) -> bool:
        return key in self.leaves and self.leaves[key].kind == "info"

    def is_spare(self, key: Key | None) -> bool:
        """Whether the agents can play without this output: it is info, or a critic's state."""
        return self.is_info(key) or bool(key and key[0] == "state" and self.groups)

    def is_alive_flag(self, key: Key) -> bool:
        declared = self.declared.get(key)
        return declared.kind == "alive" if declared else key[1:] == ("alive",)

    def _observed_kind(self, leaf: Leaf) -> Kind:
        """A layout says what is info. Other envs keep it in their own or a group's "info"."""
        if leaf.key in self.declared:
            return "info" if self.declared[leaf.key].kind == "info" else "observation"
        *parents, _ = path = public(leaf.key)
        return "info" if "info" in (*parents[:2], path[0]) else "observation"

    def read(self, data: Any) -> dict[Key, Any]:
        """The entries of a tensordict, or of a spec, under tuple keys."""
        return flatten(data, self.splits)

    def ranked(self, keys: Mapping[Key, Any]) -> list[Key]:
        """Keys in the order that values usually derive from one another."""

        def rank(key: Key) -> tuple[int, bool, bool]:
            kind = self.leaves[key].kind if key in self.leaves else "info"
            order = ("observation", "action_mask", "reward", "flag", "info")
            return order.index(kind), key[-1] == "done", (len(key) == 1) != (kind == "flag")

        return sorted(keys, key=rank)

    def is_presumed(self, mask: Key) -> bool:
        """Whether only its shape and a customary name speak for its being a mask."""
        return mask not in self.declared and MASK not in mask

    def disown(self, mask: Key) -> None:
        """Take a presumed mask for the plain observation that it has turned out to be."""
        leaf = replace(self.leaves[mask], n=None)
        self.leaves[mask] = replace(leaf, kind=self._observed_kind(leaf))
        self.actions = [replace(x, mask=None) if x.mask == mask else x for x in self.actions]

    def heed_lookalikes(self) -> None:
        """Choose among the options that these flags allow, though nothing says that one must."""
        self.actions = [replace(x, mask=self.lookalikes.get(x.key, x.mask)) for x in self.actions]

    def _with_mask(self, action: Leaf) -> Leaf:
        declared = self.declared.get(action.key)
        mask = declared.mask if declared else self._find_mask(action)
        if not action.n or mask not in self.leaves:
            return action
        own: Any = {"kind": "action_mask", "n": action.n, "turn": action.turn}
        self.leaves[mask] = replace(self.leaves[mask], **own)
        return replace(action, mask=mask)

    def _find_mask(self, action: Leaf) -> Key | None:
        """The observation that has a mask's shape, and whose name says only what is permitted."""
        own_words, named = _words(action.key, action), {}
        for leaf in self._shaped_as_mask(action):
            words = _words(leaf.key, action)
            is_flag = leaf.dtype is torch.bool or bool(words & {"mask", "masks", "avail"})
            if is_flag and words & _PERMISSION and words <= _PERMISSION | _CHOICES | own_words:
                named[leaf.key] = len(words & own_words)
            elif MASK in leaf.key[-1:] or (is_flag and MASK in leaf.key):
                named[leaf.key] = 0
            elif is_flag:
                self.lookalikes.setdefault(action.key, leaf.key)
        if named:
            self.lookalikes.pop(action.key, None)
        return max(named, key=named.__getitem__, default=None)

    def _shaped_as_mask(self, action: Leaf) -> Iterator[Leaf]:
        if not action.n:
            return
        slots, options = action.slot_shape, action.mask_shape[-1]
        shapes = {(*slots, options), (*slots[:-1], options) if slots[-1:] == (1,) else None}
        for leaf in (*self.of("observation"), *self.of("info"), *self.of("action_mask")):
            same_owner = len(action.key) == 1 or leaf.key[0] == action.key[0] or len(leaf.key) == 1
            same_member = members_in(leaf.key) == members_in(action.key)
            if same_owner and same_member and tuple(leaf.shape) in shapes:
                yield leaf


def _words(key: Key, action: Leaf) -> set[str]:
    """The words of a key, less the group that it shares with the action, and "info"."""
    path = public(key)
    if len(action.key) > 1 and key[0] == action.key[0]:
        path = path[1:]
    return set("_".join(path).lower().split("_")) - {"info", "observation"}


def reset_rows(inputs: dict[Key, Any], batch: torch.Size) -> torch.Tensor | None:
    """The envs that a reset with these inputs restarts; None for all."""
    masks = [value for key, value in inputs.items() if key[-1] == "_reset"]
    mask = inputs.get(("_reset",), masks[0] if masks else None)
    return None if mask is None else mask.reshape(*batch, -1).any(-1)


def _stacks(spec: TensorSpec, prefix: Key) -> Iterator[tuple[Key, int]]:
    if isinstance(spec, StackedComposite):
        yield prefix, spec.stack_dim
    elif isinstance(spec, Composite):
        for name, child in spec.items():
            yield from _stacks(child, (*prefix, name))
