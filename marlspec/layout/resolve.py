"""From a description to its leaves: sizing named axes, adding masks, refusing clashes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from marlspec.layout.axes import MAX_ELEMENTS, PENDING, UNBOUNDED, Axis, env_axes, whole
from marlspec.layout.bounds import check_broadcast
from marlspec.layout.features import Feature, most_choices
from marlspec.layout.groups import MAX_FEATURES, Entry, Group
from marlspec.layout.leaves import FLAGS, Leaf
from marlspec.problems import Key, SpecError, dotted, refusal

Declared = Sequence[tuple[Group | None, Entry]]
Named = dict[str | None, Axis]


@dataclass(frozen=True)
class Resolution:
    """A description's leaves, and what it takes to add a group without going over the others.

    `unsettled` holds the names whose meaning a later group would change: those with no size yet,
    and those that the shared entries use.
    """

    of_groups: dict[Key, Leaf]
    of_shared: dict[Key, Leaf]
    alive: dict[Key, Leaf]
    flags: dict[Key, Leaf]
    named: Named
    sources: dict[str | None, str]
    unsettled: frozenset[str | None]
    features: int

    @property
    def leaves(self) -> dict[Key, Leaf]:
        return self.of_groups | self.of_shared | self.alive | self.flags

    def can_add(self, group: Group) -> bool:
        sized = (a.name for e in group.entries for a in e.feature.axes if a.size != PENDING)
        return group.name not in self.named and self.unsettled.isdisjoint((group.name, *sized))

    def adding(
        self, batch_size: Sequence[int], groups: Sequence[Group], shared: Sequence[Entry]
    ) -> Resolution:
        declared: list[tuple[Group | None, Entry]] = [(g, e) for g in groups for e in g.entries]
        declared += [(None, entry) for entry in shared]
        if (features := self.features + len(declared)) > MAX_FEATURES:
            raise refusal(f"a layout has at most {MAX_FEATURES:,} features", "merge some of them")
        named = self.named | {group.name: Axis(group.name, group.size) for group in groups}
        sources = self.sources | {group.name: "the group's size" for group in groups}
        _bind_names(declared, named, sources)
        batch = env_axes(batch_size)
        leaves = list(_declared_leaves(declared, batch, named))
        alive = [_alive(group, batch) for group in groups if group.mortal]
        _check_keys([*leaves, *alive], {group.name for group in groups})
        at_root = _with_default_masks({x.key: x for x in leaves if not x.group}, {})
        of_shared = self.of_shared | at_root
        own = _with_default_masks({x.key: x for x in leaves if x.group}, of_shared)
        unsettled = {name for leaf in leaves for name in leaf.unsized}
        unsettled |= {key[0] for key in at_root}
        unsettled |= {a.name for entry in shared for a in entry.feature.axes if a.name}
        return Resolution(
            self.of_groups | own,
            of_shared,
            self.alive | {leaf.key: leaf for leaf in alive},
            self.flags,
            named,
            sources,
            self.unsettled | unsettled,
            features,
        )


def resolve(
    batch_size: Sequence[int], groups: Sequence[Group], shared: Sequence[Entry]
) -> Resolution:
    """Every leaf. An axis named after a group that is yet to come stays PENDING."""
    axes = (*env_axes(batch_size), Axis(None, 1))
    flags: dict[Key, Leaf] = {(name,): Leaf((name,), "flag", axes, torch.bool) for name in FLAGS}
    empty = Resolution({}, {}, {}, flags, {}, {}, frozenset(), 0)
    return empty.adding(batch_size, groups, shared)


def _declared_leaves(declared: Declared, batch: tuple[Axis, ...], named: Named) -> Iterator[Leaf]:
    for group, entry in declared:
        try:
            yield from _leaves_of(entry, group, batch, named)
        except SpecError as error:
            key = _key(group, entry.path)
            raise SpecError(replace(problem, key=key) for problem in error.problems) from None


def _alive(group: Group, batch: tuple[Axis, ...]) -> Leaf:
    axes = (*batch, Axis("agent", group.size, "agent"), Axis(None, 1))
    return Leaf((group.name, "alive"), "alive", axes, torch.bool, group.name)


def _with_default_masks(leaves: dict[Key, Leaf], shared: dict[Key, Leaf]) -> dict[Key, Leaf]:
    """A pointer's mask defaults to the first padding mask of its axis: its group's, or shared."""
    paddings: dict[tuple[str | None, str | None], Key] = {}
    for leaf in (*leaves.values(), *shared.values()):
        if leaf.kind == "padding" and len(own := leaf.frame().axes[leaf.lead :]) == 1:
            paddings.setdefault((leaf.group, own[0].name), leaf.key)
    masks = {}
    for leaf in leaves.values():
        if leaf.kind == "action" and leaf.points_at and leaf.mask:
            found = (paddings.get((owner, leaf.points_at)) for owner in (leaf.group, None))
            masks[leaf.mask] = replace(leaves[leaf.mask], default=next(filter(None, found), None))
    return leaves | masks


def _key(group: Group | None, path: Key) -> Key:
    return (group.name, *path) if group else path


def _bind_names(declared: Declared, named: Named, sources: dict[str | None, str]) -> None:
    for group, entry in declared:
        key = _key(group, entry.path)
        for axis in entry.feature.axes:
            if axis.name in ("env", "envs", "agent") and axis.name not in named:
                hint = "a shape is only the feature's own part; for other agents, name their group"
                raise refusal(f"the axis name {axis.name!r} is reserved", hint, key)
            if axis.name is None or axis.size == PENDING:
                continue
            source = sources.setdefault(axis.name, f"in {dotted(key)}")
            if (first := named.setdefault(axis.name, axis)).size != axis.size:
                message = f"one axis has two sizes: {axis} here, and {first} ({source})"
                raise refusal(message, "use one size, or another name", key)


def _options(feature: Feature, own: tuple[Axis, ...], named: Named) -> int | tuple[int, ...] | None:
    """A choice's `n` as numbers; PENDING while the axis that it names has no size."""
    if isinstance(feature.n, tuple) and own[-1].size != len(feature.n):
        message = f"{len(feature.n)} slot sizes do not fit the last axis, {own[-1]}"
        raise refusal(message, "give every slot one size, or leave that axis as it is")
    if not isinstance(feature.n, str):
        return feature.n
    if (axis := named.get(feature.n)) is None:
        return PENDING
    if axis.size == UNBOUNDED:
        raise refusal(f"a choice cannot follow {axis}", f'give it a limit: "{axis.name}<=50"')
    what = f"the number of choices, {axis}, in {feature.dtype}"
    return whole(axis.size, what, most_choices(feature.dtype, feature.one_hot))


def _leaves_of(
    entry: Entry, group: Group | None, batch: tuple[Axis, ...], named: Named
) -> Iterator[Leaf]:
    feature, name = entry.feature, group.name if group else None
    agent = (Axis("agent", group.size, "agent"),) if group else ()
    own = tuple(named.get(a.name, a) if a.size == PENDING else a for a in feature.axes)
    check_broadcast(feature.low, "low", agent + own)
    check_broadcast(feature.high, "high", agent + own)
    low, high, lead = feature.low, feature.high, batch + agent
    if feature.history:
        lead += (Axis("history", feature.history),)
        low, high = (
            b.unsqueeze(1) if b is not None and b.ndim > len(own) else b for b in (low, high)
        )
    options, n = own, _options(feature, own, named)
    points_at = feature.n if isinstance(feature.n, str) else None
    if isinstance(n, tuple):
        options = (*own[:-1], Axis("choice", sum(n)))
    elif n is not None:
        options = (*own, Axis("choice", max(n, 1)))
    if n and not feature.one_hot:
        low, high = torch.tensor(0), torch.tensor(n) - 1
    key, axes = _key(group, entry.path), lead + (options if feature.one_hot else own)
    mask = None
    if variable := [i for i, axis in enumerate(own) if axis.variable]:
        if entry.kind in ("action", "reward"):
            raise refusal(f"the {entry.kind} cannot vary in length", "give the axis a fixed size")
        mask_key, mask_axes = (*key[:-1], f"{key[-1]}_mask"), lead + own[: variable[-1] + 1]
        mask = Leaf(mask_key, "padding", mask_axes, torch.bool, name, history=feature.history)
    elif feature.masked:
        # Beside the actions, not among them, so that a policy may replace them whole.
        mask_key = _key(group, (f"{entry.path[0]}_mask", *entry.path[1:]))
        mask = Leaf(mask_key, "action_mask", lead + options, torch.bool, name, n=n)
    leaf = Leaf(key, entry.kind, axes, feature.dtype, name, low, high, n, feature.one_hot)
    leaf = replace(
        leaf, mask=mask.key if mask else None, history=feature.history, points_at=points_at
    )
    for made in filter(None, (leaf, mask)):
        if math.prod(max(axis.size, 1) for axis in made.axes) > MAX_ELEMENTS:
            message = f"{made} is past the limit of {MAX_ELEMENTS:,} elements"
            raise refusal(message, "use fewer envs or a smaller feature")
        yield made


def _check_keys(leaves: Sequence[Leaf], groups: set[str]) -> None:
    branches = {leaf.key[:i] for leaf in leaves for i in range(1, len(leaf.key))}
    seen = set()
    for leaf in leaves:
        if leaf.key in seen or leaf.key in branches or (not leaf.group and leaf.key[0] in groups):
            hint = "rename one; groups, features and generated masks share one set of keys"
            raise refusal("this key is declared twice", hint, leaf.key)
        seen.add(leaf.key)
