"""What changed between two layouts, and which changes break a trained policy."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from marlspec.layout.axes import signature
from marlspec.layout.layout import Layout
from marlspec.layout.leaves import Leaf, public
from marlspec.layout.specs import class_name, closed_bounds
from marlspec.layout.tree import remarks
from marlspec.problems import Key, Problem, dotted
from marlspec.report.report import Report

_READ = ("observation", "padding", "action_mask", "alive", "action")


def compare(old: Layout, new: Layout, target: str) -> Report:
    return Report(target, list(_changes(old, new)), ["snapshot"])


def _change(
    breaks: bool, message: str, key: Key | None = None, was: str = "", now: str = ""
) -> Problem:
    if breaks:
        hint = "this breaks a policy trained on the old layout: retrain it, or undo the change"
        return Problem("breaking_change", message, key, hint, expected=was, got=now)
    hint = "a trained policy still runs; save the layout again to accept the change"
    return Problem("layout_changed", message, key, hint, "warning", expected=was, got=now)


def _changes(old: Layout, new: Layout) -> Iterator[Problem]:
    for name in ("envs", "horizon"):
        if (was := getattr(old, name)) != (now := getattr(new, name)):
            yield _change(False, f"{name} went from {was} to {now}")
    for group in {**old.groups, **new.groups}:
        was, now = old.groups.get(group), new.groups.get(group)
        if was is None or now is None:
            yield _change(True, f"the group was {'added' if now else 'removed'}", (group,))
        elif was != now:
            yield _change(True, f"the number of agents went from {was} to {now}", (group,))
        elif old.key_of(group) != new.key_of(group):
            keys = (dotted(layout.key_of(group)) for layout in (old, new))
            yield _change(True, "the group's key changed", (group,), *keys)
        elif old.group_map[group] != new.group_map[group]:
            reordered = sorted(old.group_map[group]) == sorted(new.group_map[group])
            yield _change(
                reordered, f"the agents were {'reordered' if reordered else 'renamed'}", (group,)
            )
    yield from _reorderings(old, new)
    yield from _composite_changes(old, new)
    old_leaves, new_leaves = ({(x.spec, x.key): x for x in y.all_leaves} for y in (old, new))
    for place in {**old_leaves, **new_leaves}:
        before, after = old_leaves.get(place), new_leaves.get(place)
        leaf, key = before or new_leaves[place], place[1]
        if leaf.group and not (leaf.group in old.groups and leaf.group in new.groups):
            continue
        if before and after:
            yield from _leaf_changes(before, after)
        elif before:
            yield _change(leaf.kind in _READ, f"the {remarks(leaf)} was removed", key)
        else:
            yield _change(
                leaf.kind in ("action", "action_mask"), f"the {remarks(leaf)} was added", key
            )


def _composite_changes(old: Layout, new: Layout) -> Iterator[Problem]:
    """Changes in the Composites' shapes, except those that follow from a group's size."""
    places = [
        {(x.spec, public(x.key)[:i]) for x in layout.all_leaves for i in range(len(public(x.key)))}
        for layout in (old, new)
    ]
    changed = {}
    for spec, key in sorted(places[0] & places[1]):
        was, now = (list(layout.nesting.sizes(key, spec)) for layout in (old, new))
        if len(was) != len(now) or (was != now and old.groups == new.groups):
            changed[key] = str(was), str(now)
    for key, sizes in changed.items():
        yield _change(False, "the Composite's axes after the env's changed", key or None, *sizes)


def _reorderings(old: Layout, new: Layout) -> Iterator[Problem]:
    """Reordered entries, which matter since networks concatenate them in their declared order."""
    kept = old.leaves.keys() & new.leaves.keys()
    before, after = _orders(old, kept), _orders(new, kept)
    for (group, kind), was in before.items():
        now = after.get((group, kind), [])
        if was != now and sorted(was) == sorted(now):
            message = f"the {'' if group else 'shared '}{kind}s were reordered"
            yield _change(True, message, (group,) if group else None, *map(", ".join, (was, now)))


def _orders(layout: Layout, keys: set[Key]) -> dict[tuple[str | None, str], list[str]]:
    orders: dict[tuple[str | None, str], list[str]] = {}
    for key, leaf in layout.tensors.items():
        if key in keys and leaf.kind in ("observation", "action"):
            orders.setdefault((leaf.group, leaf.kind), []).append(dotted(key[bool(leaf.group) :]))
    return orders


def _leaf_changes(old: Leaf, new: Leaf) -> Iterator[Problem]:
    key, matters = old.key, old.kind in _READ
    was, now = (signature(leaf.dtype, leaf.axes[leaf.lead :]) for leaf in (old, new))
    forms = [
        (x.shape[x.lead :], x.dtype, x.kind, x.n, x.one_hot, x.history, x.group) for x in (old, new)
    ]
    if forms[0] != forms[1]:
        yield _change(
            matters, "its form changed", key, f"{was}, {remarks(old)}", f"{now}, {remarks(new)}"
        )
        return
    # The default class follows from the bounds, whose changes are reported below.
    if (old.written_as or new.written_as) and class_name(old) != class_name(new):
        yield _change(False, "the class of its spec changed", key, class_name(old), class_name(new))
    if old.points_at and new.points_at and old.points_at != new.points_at:
        yield _change(False, "it follows another axis", key, remarks(old), remarks(new))
    if was != now:
        names = [[a.name or "" for a in leaf.axes[leaf.lead :]] for leaf in (old, new)]
        reordered = names[0] != names[1] and sorted(names[0]) == sorted(names[1])
        yield _change(
            matters and reordered,
            f"its axes were {'reordered' if reordered else 'renamed'}",
            key,
            was,
            now,
        )
    is_numeric = old.is_tensor and old.dtype is not torch.bool and not old.dtype.is_complex
    if not is_numeric or (
        old.group and old.agent is None and old.shape[old.lead - 1] != new.shape[new.lead - 1]
    ):
        return
    low, high, new_low, new_high = torch.broadcast_tensors(*closed_bounds(old), *closed_bounds(new))
    if not (torch.equal(low, new_low) and torch.equal(high, new_high)):
        narrowed = bool(((new_low > low) | (new_high < high)).any())
        message = f"its bounds {'narrowed' if narrowed else 'widened'}"
        yield _change(narrowed and old.kind == "action", message, key, remarks(old), remarks(new))
