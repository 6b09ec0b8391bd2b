"""From a description to its leaves: sizing named axes, adding masks, refusing clashes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from marlspec.layout.axes import MAX_ELEMENTS, PENDING, Axis, env_axes
from marlspec.layout.bounds import check_broadcast
from marlspec.layout.groups import MAX_FEATURES, Entry, Group
from marlspec.layout.leaves import FLAGS, Leaf
from marlspec.problems import Key, SpecError, dotted, refusal


def resolve(
    batch_size: Sequence[int], groups: Sequence[Group], shared: Sequence[Entry]
) -> dict[Key, Leaf]:
    """Every leaf by key. An axis named after a group that is yet to come stays PENDING."""
    declared: list[tuple[Group | None, Entry]] = [(g, e) for g in groups for e in g.entries]
    declared += [(None, entry) for entry in shared]
    if len(declared) > MAX_FEATURES:
        raise refusal(f"a layout has at most {MAX_FEATURES:,} features", "merge some of them")
    batch, named = env_axes(batch_size), _bind_names(groups, declared)
    leaves: list[Leaf] = []
    for group, entry in declared:
        key = _key(group, entry.path)
        try:
            leaves += _leaves_of(entry, group, batch, named)
        except SpecError as error:
            raise SpecError(replace(problem, key=key) for problem in error.problems) from None
    one = Axis(None, 1)
    for group in groups:
        if group.mortal:
            axes = (*batch, Axis("agent", group.size, "agent"), one)
            leaves.append(Leaf((group.name, "alive"), "alive", axes, torch.bool, group.name))
    leaves += [Leaf((name,), "flag", (*batch, one), torch.bool) for name in FLAGS]
    _check_keys(leaves, {group.name for group in groups})
    return {leaf.key: leaf for leaf in leaves}


def _key(group: Group | None, path: Key) -> Key:
    return (group.name, *path) if group else path


def _bind_names(
    groups: Sequence[Group], declared: Sequence[tuple[Group | None, Entry]]
) -> dict[str | None, Axis]:
    named: dict[str | None, Axis] = {g.name: Axis(g.name, g.size) for g in groups}
    sources = dict.fromkeys(named, "the group's size")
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
    return named


def _leaves_of(
    entry: Entry, group: Group | None, batch: tuple[Axis, ...], named: dict[str | None, Axis]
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
    options = own
    if isinstance(feature.n, tuple):
        options = (*own[:-1], Axis("choice", sum(feature.n)))
    elif feature.n:
        options = (*own, Axis("choice", feature.n))
    if feature.n and not feature.one_hot:
        low, high = torch.tensor(0), torch.tensor(feature.n) - 1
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
        mask = Leaf(mask_key, "action_mask", lead + options, torch.bool, name, n=feature.n)
    leaf = Leaf(key, entry.kind, axes, feature.dtype, name, low, high, feature.n, feature.one_hot)
    leaf = replace(leaf, mask=mask.key if mask else None, history=feature.history)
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
