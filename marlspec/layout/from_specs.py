"""The groups, entries and Composites that a TorchRL env's five specs describe."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from typing import Any

import torch
from torchrl.data import (
    Composite,
    MultiCategorical,
    OneHot,
    Stacked,
    StackedComposite,
    TensorSpec,
)
from torchrl.envs import EnvBase

from marlspec.layout.axes import UNBOUNDED, parse_shape
from marlspec.layout.entries import ONE_FLAG, make_entry
from marlspec.layout.features import Feature, Flag
from marlspec.layout.groups import Entry, Group, can_name_group, read_agents, read_key
from marlspec.layout.leaves import SPECS, Kind, Leaf, public
from marlspec.layout.nesting import Branch, Nesting
from marlspec.layout.reading import group_map_of, read_feature, read_leaf, unmarked_axis
from marlspec.problems import Key, about

Place = tuple[str, Key]  # one of the five specs, and a key in it


class SpecReader:
    """Reads an env's specs.

    Attributes:
        groups: The groups that the specs show.
        entries: One for each leaf, but for those that a layout generates.
        losses: By key, what a layout cannot keep.
    """

    def __init__(
        self, env: EnvBase, declared: Sequence[Group] = (), mortal: Collection[Key] = ()
    ) -> None:
        """A layout beneath the env's transforms has `declared` groups and `mortal` alive flags."""
        self._mortal = mortal
        self.batch_size, self.rank = env.batch_size, len(env.batch_size)
        self.losses: dict[Key, str] = {}
        self._group_map = group_map_of(env)
        self._composites: dict[Place, Composite] = {}
        self._specs: dict[Place, TensorSpec] = {}
        self._unlike: dict[Place, list[TensorSpec | None]] = {}
        for name in SPECS:
            self._walk(name, (), getattr(env, f"full_{name}_spec"))
        known = [self._with_its_turn(x) for x in declared if self._shows(x)]
        found = (x for x in self._find_groups() if not any(_overlap(x, y) for y in known))
        self.groups = [*known, *found]
        self.entries = list(self._entries())
        self.groups = [x for x in self.groups if any(e.group == x.name for e in self.entries)]
        for name in self._group_map.keys() - {x for g in self.groups for x in (g.name, g.key[-1])}:
            self.losses[str(name),] = "group_map names it, but no agent axis is found in its specs"

    def _walk(self, name: str, key: Key, spec: TensorSpec) -> None:
        if not isinstance(spec, Composite):
            self._specs[name, read_key(key)] = spec
            if isinstance(spec, Stacked) and spec.stack_dim == self.rank:
                self._unlike[name, key] = list(spec.unbind(self.rank))
            return
        self._composites[name, key] = spec
        if not (isinstance(spec, StackedComposite) and spec.stack_dim == self.rank and key):
            for part, child in spec.items():
                self._walk(name, (*key, part), child)
            return
        members = spec.unbind(self.rank)
        for i, own in enumerate(members):
            for path, child in own.items(True, False):
                inner = read_key((*key, *((path,) if isinstance(path, str) else path)))
                if not isinstance(child, Composite):
                    self._specs.setdefault((name, inner), child)
                    self._unlike.setdefault((name, inner), [None] * len(members))[i] = child

    # Groups

    def _find_groups(self) -> Iterator[Group]:
        children: dict[Key, list[tuple[str, TensorSpec]]] = {}
        for (name, key), spec in self._specs.items():
            if (name, key) not in self._unlike:
                children.setdefault(key[:-1], []).append((name, spec))
        played_keys = [key for name, key in self._specs if name in ("action", "reward")]
        played = {key[: i + 1] for key in played_keys for i in range(len(key))}
        sizes: dict[Key, int] = {}
        # The order of the groups is that of the rewards, and then that of the other specs.
        keys = dict.fromkeys(k for _, k in sorted(self._composites, key=lambda x: x[0] != "reward"))
        for key in keys:
            is_taken = any(key[: len(x)] == x or x[: len(key)] == key for x in sizes)
            # A nested Composite that only observes is more likely a list of things than of agents.
            if not key or is_taken or (len(key) > 1 and key not in played):
                continue
            shapes = [(name, spec.shape[self.rank :]) for name, spec in children.get(key, [])]
            if size := self._agent_axis(key) or unmarked_axis(shapes, self._listed(key)):
                sizes[key] = size
        names: set[str] = set()
        for key, size in sizes.items():
            is_repeated = sum(other[-1] == key[-1] for other in sizes) > 1
            choices = [key[-1]] * (not is_repeated) + ["_".join(key), f"group{len(names)}"]
            names.add(name := next(x for x in choices if x not in names and can_name_group(x)))
            listed = self._listed(key)
            agents = list(map(str, listed)) if len(listed) == size else size
            yield Group(name, *read_agents(name, agents), key)

    def _with_its_turn(self, group: Group) -> Group:
        """A transform may have taken the flag away."""
        spec = self._specs.get(("observation", group.turn or ()))
        is_flag = spec is not None and spec.dtype is ONE_FLAG.dtype
        return replace(group, turns=is_flag and spec.shape[self.rank :] == (group.size, 1))  # type: ignore[union-attr]

    def _shows(self, group: Group) -> bool:
        """Whether transforms have left the group's Composite in place, with its agents."""
        is_there = any((name, group.key) in self._composites for name in SPECS)
        return is_there and self._agent_axis(group.key) in (0, group.size)

    def _listed(self, key: Key) -> Any:
        listed = self._group_map.get(key, self._group_map.get(key[-1], ()))  # type: ignore[call-overload]
        return listed if isinstance(listed, Sized) else ()

    def _agent_axis(self, key: Key) -> int:
        """Its size, in the first spec whose Composite has one; or else 0."""
        found = (self._composites.get((name, key)) for name in ("action", *SPECS))
        shapes = (spec.shape[self.rank :] for spec in found if spec is not None)
        return next((max(shape[0], 0) for shape in shapes if shape), 0)

    def _group_at(self, key: Key) -> Group | None:
        return next((group for group in self.groups if group.holds(key)), None)

    # Entries

    def _entries(self) -> Iterator[Entry]:
        read: dict[Place, list[tuple[TensorSpec, Leaf] | None]] = {}
        for place, spec in self._specs.items():
            with about(place[1]):
                if parts := self._read(place, spec):
                    read[place] = parts
        features: dict[Place, list[Feature | None]] = {}
        generated: set[Place] = set()
        for place, parts in read.items():
            mask, masked = self._mask_of(place, read)
            generated |= {mask} if mask and masked in (True, None) else set()
            with about(place[1]):
                features[place] = [x and self._feature(*x, masked or False) for x in parts]
        for place, own in features.items():
            leaf = next(filter(None, read[place]))[1]
            group = self._group_at(leaf.key) if leaf.group or place in self._unlike else None
            if place not in generated:
                yield make_entry(leaf.kind, leaf.key, own if len(own) > 1 else own[0], group)

    def _read(self, place: Place, spec: TensorSpec) -> list[tuple[TensorSpec, Leaf] | None]:
        """A spec with its leaf; where agents differ, one for each."""
        (name, key), group = place, self._group_at(place[1])
        kind, path = SPECS[name], group.inner(key) if group else key
        if name == "observation" and path[0] == "info":
            kind = "info"
        if group and len(each := self._unlike.get(place, ())) == group.size:
            if not isinstance(self._composites.get((name, group.key)), StackedComposite):
                self.losses[key] = "a layout stacks unlike agents at their group's Composite"
            if any(x is None for x in each):
                self.losses[key] = "agents that lack it get an empty spec, as TorchRL's envs need"
            kind = self._or_alive(kind, key, group, each, self.batch_size)
            return [x if x is None else (x, read_leaf(key, kind, x, self.batch_size)) for x in each]
        if isinstance(spec, Stacked) or place in self._unlike:
            self.losses[key] = "it is left out, since it differs along an axis that is no group's"
            return []
        own = spec.shape[self.rank :]
        # A choice keeps its options or slots on the last axis, which then is not the agents'.
        least = 1 + (isinstance(spec, OneHot | MultiCategorical))
        if not (group and len(own) >= least and own[0] == group.size):
            return [(spec, read_leaf(key, kind, spec, self.batch_size))]
        kind = self._or_alive(kind, key, group, [spec], (*self.batch_size, group.size))
        return [(spec, read_leaf(key, kind, spec, self.batch_size, group.name, group.size))]

    def _or_alive(self, kind: Kind, key: Key, group: Group, specs: Any, lead: Any) -> Kind:
        """With no `done` at the root, taking a group for mortal would change when episodes end."""
        form = ((*lead, 1), ONE_FLAG.dtype)
        is_flag = all(x is not None and (tuple(x.shape), x.dtype) == form for x in specs)
        is_safe = ("done", ("done",)) in self._specs or key in self._mortal
        is_named = (kind, group.inner(key)) == ("observation", ("alive",))
        return "alive" if is_named and is_flag and is_safe else kind

    def _feature(self, spec: TensorSpec, leaf: Leaf, masked: bool | str) -> Feature:
        feature, losses = read_feature(spec, leaf, masked)
        self.losses.update((leaf.key, loss) for loss in losses)
        return feature

    def _mask_of(self, place: Place, read: Mapping[Place, Any]) -> tuple[Place | None, Any]:
        """The mask that goes with a leaf by TorchRL's naming, and the leaf's `masked=`."""
        (name, key), group = place, self._group_at(place[1])
        leaves = [x and x[1] for x in read[place]]
        if name == "observation" and any(x and UNBOUNDED in x.shape for x in leaves):
            return (name, (*key[:-1], f"{key[-1]}_mask")), None
        is_agents = group and (place in self._unlike or leaves[0].group)
        path = group.inner(key) if group and is_agents else key
        path = (f"{path[0]}_mask", *path[1:])
        mask = ("observation", (*key[: -len(path)], *path))
        if name != "action" or len(read.get(mask, ())) != len(leaves):
            return None, False
        own, theirs = [], []
        for leaf, found in zip(leaves, read[mask]):
            if not (leaf and leaf.n and found and found[1].dtype is torch.bool):
                return None, False
            if (found[1].shape, found[1].group) != (leaf.mask_shape, leaf.group):
                return None, False
            own.append(read_feature(*next(x for x in read[place] if x[1] is leaf))[0])
            theirs.append(read_feature(*found)[0])
        if not all(isinstance(feature, Flag) for feature in theirs):
            return None, False
        if not any(feature.spec for feature in theirs):
            return mask, True
        # A named mask is one tensor for all agents only if their action is.
        is_alike = (len(set(own)) == 1) == (len(set(theirs)) == 1)
        return (mask, ".".join(path)) if is_alike else (None, False)

    # What is left once the leaves are known

    def branches(self, leaves: tuple[Leaf, ...]) -> list[Branch]:
        """The Composites that are empty, or whose shape a layout would not give them by itself."""
        filled = {(x.spec, public(x.key)[:i]) for x in leaves for i in range(len(x.key))}
        found: list[Branch] = []
        declared: dict[tuple[str | None, Key], tuple[int, ...]] = {}
        nesting = Nesting(self.batch_size, self.groups, leaves, declared)
        for key in sorted(dict.fromkeys(key for _, key in self._composites), key=len):
            shapes = {
                name: tuple(self._composites[name, key].shape[self.rank :])
                for name in SPECS
                if (name, key) in self._composites and (key or (name, key) in filled)
            }
            empty = [name for name in shapes if (name, key) not in filled]
            classes = {
                x: getattr(self._composites[x, key], "data_cls", None) if key else None
                for x in shapes
            }
            odd = [
                x
                for x in shapes
                if shapes[x] != nesting.default_sizes(key, x) or classes[x] or x in empty
            ]
            forms = {(shapes[name], classes[name]) for name in shapes}
            is_uniform = len(forms) == 1 and bool(key) and not empty
            for name in odd[:1] if is_uniform else odd:
                sizes, group = shapes[name], self._group_at(key)
                shape: list[Any] = list(map(str, sizes))
                if group and sizes[:1] == (group.size,) and group.name.isidentifier():
                    shape[0] = group.name
                with about(key):
                    axes, spec = parse_shape(shape), None if is_uniform else name
                found.append(Branch(key, axes, spec, classes[name]))
                declared[spec, key] = sizes
        return found

    def note_additions(self, leaves: tuple[Leaf, ...]) -> None:
        for leaf in leaves:
            if (leaf.spec, public(leaf.key)) not in self._specs:
                kind = "padding mask" if leaf.kind == "padding" else leaf.kind
                self.losses[public(leaf.key)] = f"a layout adds this {kind}, which the env lacks"


def _overlap(first: Group, second: Group) -> bool:
    return first.name == second.name or first.holds(second.key) or second.holds(first.key)
