"""From entries to leaves: sizing named axes, adding masks and flags, refusing clashes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from marlspec.layout.axes import MAX_ELEMENTS, PENDING, UNBOUNDED, Axis, dtype_name, env_axes, whole
from marlspec.layout.bounds import check_broadcast, limits, open_at_extremes
from marlspec.layout.entries import MAX_FEATURES
from marlspec.layout.features import Feature
from marlspec.layout.formulas import names_in, work_out
from marlspec.layout.groups import Entry, Group
from marlspec.layout.leaves import FLAGS, OBSERVED, Leaf, member, public
from marlspec.layout.specs import class_name
from marlspec.problems import Key, about, dotted, refusal

Named = dict[str | None, Axis]


@dataclass(frozen=True)
class Resolution:
    """A layout's leaves, and what it takes to add a group without going over the others.

    `unsettled` holds the names whose meaning a later group would change: those with no size yet,
    those that the per-env entries use, and the first part of every key.
    """

    batch_size: Sequence[int]
    horizon: int | None
    unsorted: tuple[Leaf, ...] = ()
    named: Named = field(default_factory=dict)
    sources: dict[str | None, str] = field(default_factory=dict)
    unsettled: frozenset[str | None] = frozenset()
    features: int = 0

    @cached_property
    def leaves(self) -> tuple[Leaf, ...]:
        return tuple(sorted(self.unsorted, key=_rank))

    def can_add(self, group: Group, entries: Sequence[Entry]) -> bool:
        sized = (axis.name for axis in declared_axes(entries) if axis.name and axis.size != PENDING)
        names = (group.name, group.key[0], *sized)
        return group.name not in self.named and self.unsettled.isdisjoint(names)

    def adding(self, groups: Sequence[Group], entries: Sequence[Entry]) -> Resolution:
        """An axis named after a group that is yet to come stays PENDING."""
        counted = (x for x in entries if x.kind != "alive" and x.key[-1] not in FLAGS)
        if (features := self.features + sum(len(x.features) for x in counted)) > MAX_FEATURES:
            raise refusal(f"a layout has at most {MAX_FEATURES:,} features", "merge some of them")
        named = self.named | {group.name: Axis(group.name, group.size) for group in groups}
        sources = self.sources | {group.name: "the group's size" for group in groups}
        _bind_names(entries, named, sources)
        batch, by_name = env_axes(self.batch_size), {x.name: x for x in groups}
        new: list[Leaf] = []
        for entry in entries:
            group = by_name.get(entry.group or "")
            with about(entry.key):
                each = [
                    list(_leaves_of(entry, feature, group, agent, batch, named))
                    for agent, feature in entry.features.items()
                ]
                _check_stackable(each)
            new += (leaf for own in each for leaf in own)
        new = _with_implied_flags(new, self.horizon)
        _check_keys(new, groups)
        new = _with_default_masks(_with_declared_masks(new), self.unsorted)
        unsettled = {name for leaf in new for name in (*leaf.unsized, leaf.key[0])}
        unsettled |= {a.name for a in declared_axes([x for x in entries if not x.group]) if a.name}
        return replace(
            self,
            unsorted=(*self.unsorted, *new),
            named=named,
            sources=sources,
            unsettled=self.unsettled | unsettled | {group.key[0] for group in groups},
            features=features,
        )


def _rank(leaf: Leaf) -> tuple[bool, bool, bool]:
    return leaf.kind == "flag", leaf.kind == "alive", not leaf.group


def declared_axes(entries: Sequence[Entry]) -> Iterator[Axis]:
    return (a for entry in entries for feature in entry.features.values() for a in feature.axes)


def sized(axis: Axis, named: Named) -> Axis:
    """The axis with the size that its name or formula gives it, once all those names have one."""
    if axis.name is None or axis.size != PENDING:
        return axis
    if axis.name in named:
        return named[axis.name]
    if not all(name in named for name in names_in(axis.name)):
        return axis
    for part in (named[name] for name in names_in(axis.name)):
        if part.size == UNBOUNDED:
            raise refusal(f"{axis} cannot follow {part}", f'give it a limit: "{part.name}<=50"')
    size = work_out(axis.name, {name: named[name].size for name in names_in(axis.name)})
    if size < 0:
        raise refusal(f"the axis {axis} would have the size {size}", "use larger sizes")
    return Axis(axis.name if size else None, size)  # a named size of 0 would mean PENDING


def _bind_names(entries: Sequence[Entry], named: Named, sources: dict[str | None, str]) -> None:
    for entry in entries:
        for axis in declared_axes([entry]):
            if axis.name in ("env", "envs", "agent") and axis.name not in named:
                hint = "a shape is only the feature's own part; for other agents, name their group"
                raise refusal(f"the axis name {axis.name!r} is reserved", hint, entry.key)
            if axis.name is None or axis.size == PENDING:
                continue
            source = sources.setdefault(axis.name, f"in {dotted(entry.key)}")
            if (first := named.setdefault(axis.name, axis)).size != axis.size:
                message = f"one axis has two sizes: {axis} here, and {first} ({source})"
                raise refusal(message, "use one size, or another name", entry.key)


def _options(feature: Feature, own: tuple[Axis, ...], named: Named) -> int | tuple[int, ...] | None:
    """A choice's `n` as numbers; PENDING while a name in it has no size."""
    if isinstance(feature.n, tuple) and own[-1].size != len(feature.n):
        message = f"{len(feature.n)} slot sizes do not fit the last axis, {own[-1]}"
        raise refusal(message, "give every slot one size, or leave that axis as it is")
    if not isinstance(feature.n, str):
        return feature.n
    if (axis := sized(Axis(feature.n, PENDING), named)).name and axis.size == PENDING:
        return PENDING
    if axis.size == UNBOUNDED:
        raise refusal(f"a choice cannot follow {axis}", f'give it a limit: "{axis.name}<=50"')
    what = f"the number of choices, {feature.n}={axis.size}, in {feature.dtype}"
    return whole(axis.size, what, feature.most_choices)


def _leaves_of(
    entry: Entry,
    feature: Feature,
    group: Group | None,
    agent: int | None,
    batch: tuple[Axis, ...],
    named: Named,
) -> Iterator[Leaf]:
    """The leaf of one feature, and any mask that is generated for it."""
    agents = (Axis("agent", group.size, "agent"),) if group and agent is None else ()
    own = tuple(sized(axis, named) for axis in feature.axes)
    check_broadcast(feature.low, "low", agents + own)
    check_broadcast(feature.high, "high", agents + own)
    low, high, lead = feature.low, feature.high, batch + agents
    if feature.spec:
        low, high = open_at_extremes(low, -1), open_at_extremes(high, 1)
    if feature.history:
        lead += (Axis("history", feature.history),)
        low, high = (
            b.unsqueeze(1) if b is not None and b.ndim > len(own) else b for b in (low, high)
        )
    options, n = own, _options(feature, own, named)
    if isinstance(n, tuple):
        options = (*own[:-1], Axis("choice", sum(n)))
    elif n is not None:
        options = (*own, Axis("choice", max(n, 1)))
    if n and not feature.one_hot:
        most = 1 if feature.dtype is torch.bool else min(limits(feature.dtype)[1], MAX_ELEMENTS)
        low, high = (
            torch.tensor(0, device="cpu"),
            (torch.tensor(n, device="cpu") - 1).clamp(max=int(most)),
        )
    prefix = group.key if group and group.holds(entry.key) else ()
    path, prefix = entry.key[len(prefix) :], prefix if agent is None else (*prefix, member(agent))
    key, axes = (*prefix, *path), lead + (options if feature.one_hot else own)
    leaf = Leaf(key, entry.kind, axes, feature.dtype, entry.group, agent=agent)
    if entry.kind == "action" and group:
        leaf = replace(leaf, turn=group.turn)
    mask, mask_key = None, None
    if variable := [i for i, axis in enumerate(own) if axis.variable]:
        if entry.kind not in ("observation", "info", "input"):
            raise refusal(f"the {entry.kind} cannot vary in length", "give the axis a fixed size")
        if feature.spec:
            message = f"the zeros that pad a variable axis may not fit a {feature.spec}"
            raise refusal(message, "use a feature with no spec=")
        if entry.kind != "input" and leaf.is_tensor:
            mask_key = (*key[:-1], f"{key[-1]}_mask")
            mask = replace(leaf, kind="padding", axes=lead + own[: variable[-1] + 1])
    elif isinstance(feature.masked, str):
        mask_key = (*prefix, *feature.masked.split("."))
    elif feature.masked:
        # Beside the actions, not among them, so that a policy may replace them whole.
        mask_key = (*prefix, f"{path[0]}_mask", *path[1:])
        mask = replace(leaf, kind="action_mask", axes=lead + options, n=n)
    made = [
        replace(
            leaf,
            low=low,
            high=high,
            n=n,
            one_hot=feature.one_hot,
            mask=mask_key,
            history=feature.history,
            points_at=feature.n if isinstance(feature.n, str) else None,
            written_as=feature if feature.spec or feature.given is not None else None,
        )
    ]
    if mask and mask_key:
        made.append(replace(mask, key=mask_key, dtype=torch.bool, history=feature.history))
    for leaf in made:
        if math.prod(max(axis.size, 1) for axis in leaf.axes) > MAX_ELEMENTS:
            message = f"{leaf} is past the limit of {MAX_ELEMENTS:,} elements"
            raise refusal(message, "use fewer envs or a smaller feature")
        yield leaf


def _check_stackable(each: list[list[Leaf]]) -> None:
    """TorchRL stacks only specs of one class, dtype and rank."""
    if len(each) == 1 or any(leaf.unsized for own in each for leaf in own):
        return
    forms = dict.fromkeys(
        f"{class_name(x)} {dtype_name(x.dtype)} with {len(x.axes) - x.lead} axes"
        + " and a mask" * bool(x.mask)
        for x, *_ in each
    )
    if len(forms) > 1:
        message = f"TorchRL cannot stack agents' specs as unlike as {', and '.join(forms)}"
        raise refusal(
            message, "make those three alike (spec= sets the class), or use separate groups"
        )


def _with_implied_flags(leaves: list[Leaf], horizon: int | None) -> list[Leaf]:
    """As in TorchRL, `done` and `terminated` come as a pair. A horizon needs `truncated` too."""
    flags = {leaf.key: leaf for leaf in leaves if leaf.kind == "flag"}
    firsts: dict[Key, Leaf] = {}
    for key, leaf in list(flags.items()):
        if (first := firsts.setdefault(key[:-1], leaf)).shape != leaf.shape:
            message = f"TorchRL needs flags that lie together in one shape, and {first} differs"
            raise refusal(message, f"give it the shape of {dotted(first.key)}", key)
        for name in FLAGS[: 3 if horizon else 2] if key[-1] in FLAGS else ():
            if (implied := (*key[:-1], name)) not in flags:
                flags[implied] = replace(leaf, key=implied)
                leaves.append(flags[implied])
    return leaves


def _with_declared_masks(leaves: list[Leaf]) -> list[Leaf]:
    """An observation that an action names in `masked=` is that action's mask."""
    actions = {leaf.mask: leaf for leaf in leaves if leaf.kind == "action" and leaf.mask}
    found = []
    for leaf in leaves:
        action = actions.get(leaf.key) if leaf.kind in ("observation", "info") else None
        if action and action.n and not leaf.unsized and not action.unsized:
            if (leaf.shape, leaf.dtype, leaf.history) != (action.mask_shape, torch.bool, None):
                message = f"as the mask of {dotted(action.key)} it cannot be {leaf}"
                raise refusal(message, f"declare booleans of {list(action.mask_shape)}", leaf.key)
            leaf = replace(leaf, kind="action_mask", n=action.n, turn=action.turn)
        found.append(leaf)
    return found


def _with_default_masks(leaves: list[Leaf], earlier: Sequence[Leaf]) -> list[Leaf]:
    """A pointer's mask defaults to the first padding mask of its axis: its group's, or shared."""
    pointers = [x for x in leaves if x.kind == "action" and x.points_at and x.mask]
    paddings: dict[tuple[str | None, str | None], Key] = {}
    for leaf in (*leaves, *earlier) if pointers else ():
        if leaf.kind == "padding" and len(own := leaf.frame().axes[leaf.lead :]) == 1:
            paddings.setdefault((leaf.group, own[0].name), leaf.key)
    defaults = {
        x.mask: paddings.get((x.group, x.points_at)) or paddings.get((None, x.points_at))
        for x in pointers
    }
    return [replace(x, default=defaults[x.key]) if x.key in defaults else x for x in leaves]


def _check_keys(leaves: Sequence[Leaf], groups: Sequence[Group]) -> None:
    """As in TorchRL, an env's inputs have one set of keys, and its outputs another."""
    branches = {public(leaf.key)[:i] for leaf in leaves for i in range(1, len(public(leaf.key)))}
    branches |= {group.key[: i + 1] for group in groups for i in range(len(group.key))}
    owners: dict[tuple[bool, Key], set[int | None]] = {}
    for leaf in leaves:
        key = public(leaf.key)
        agents = owners.setdefault((leaf.kind in ("action", "input"), key), set())
        if key in branches or leaf.agent in agents or (agents and None in (leaf.agent, *agents)):
            raise declared_twice(key)
        agents.add(leaf.agent)


def check_actions_apart(entries: Sequence[Entry]) -> None:
    """A policy writes its action over an observation of the same key, so few mean to have one."""
    actions = {entry.key for entry in entries if entry.kind == "action"}
    for entry in entries:
        if entry.kind in OBSERVED and entry.key in actions:
            raise declared_twice(entry.key)


def declared_twice(key: Key) -> Exception:
    hint = "rename one; groups, features and generated masks share one set of keys"
    return refusal("this key is declared twice", hint, key)


def check_complete(leaves: Sequence[Leaf], groups: Mapping[str, Group]) -> None:
    """Refuse what a later call could still have supplied."""
    masks = {leaf.key for leaf in leaves if leaf.kind in ("action_mask", "padding")}
    for leaf in leaves:
        for name in leaf.unsized:
            hint = f'write "{name}=<size>" in a shape, or add a group of that name'
            raise refusal(f"the axis {name!r} has no size", hint, leaf.key)
    for leaf in leaves:
        if leaf.mask and leaf.mask not in masks:
            hint = "declare it in observe=, or pass masked=True to generate one"
            raise refusal(f"its mask, {dotted(leaf.mask)}, is not declared", hint, leaf.key)
    for name in groups.keys() - {leaf.group for leaf in leaves}:
        raise refusal("the group has no feature", "give it observe= or act=", groups[name].key)
