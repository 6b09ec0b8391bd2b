"""Between entries and the arguments of `group` and `shared`, which are short for them."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from torchrl.data import Composite, StackedComposite, TensorSpec

from marlspec.layout.axes import UNBOUNDED
from marlspec.layout.features import Feature, Flag, Real
from marlspec.layout.flat import nest
from marlspec.layout.groups import BELONGS_IN, FLAG_HINT, MAX_DEPTH, Entry, Group, check_key_part
from marlspec.layout.leaves import FLAGS, Kind
from marlspec.layout.reading import feature_of
from marlspec.problems import Key, SpecError, about, bad_argument, did_you_mean, refusal

MAX_FEATURES = 4096

Features = Feature | TensorSpec | Mapping[str, Any] | Sequence[Any] | None

# The keyword that declares each kind, in the order in which a layout keeps its entries.
KEYWORDS: dict[Kind, str] = {
    "observation": "observe",
    "action": "act",
    "reward": "reward",
    "info": "info",
    "input": "inputs",
    "alive": "mortal",
    "flag": "flags",
}
POSES_AS_FLAG = re.compile(
    r"(is_?|has_?)?(dones?|terminated|truncated|terminations?|truncations?)|is_terminal", re.I
)
ONE_FLAG = Flag(1)
_OR_LEAF = "; Layout.leaf declares it as it is"


def make_entry(kind: Kind, key: Key, given: Any, group: Group | None) -> Entry:
    """From a feature or a TorchRL spec, or a list with one for each agent."""
    with about(key):
        feature: Any
        if _is_list(given):
            _check_list(given, group)
            first = _feature(next((x for x in given if x is not None), None), kind)
            feature = tuple(first.emptied() if x is None else _feature(x, kind) for x in given)
            feature = first if len(set(feature)) == 1 else feature
        else:
            feature = _feature(given, kind)
        entry = Entry(kind, key, feature, group.name if group else None)
        if isinstance(feature, tuple) and not (group and group.holds(key)):
            raise refusal("unlike agents are stacked in their group's Composite", "move it there")
        for feature in entry.features.values():
            _check_feature(kind, feature, group)
    return entry


def _feature(given: Any, kind: Kind) -> Feature:
    if isinstance(given, TensorSpec):
        return feature_of(given, kind)
    if not isinstance(given, Feature):
        hint = "use ms.Real(shape), ms.Integer(shape), ms.Flag(shape), ms.Choice(n) or a spec"
        raise refusal(f"expected a feature, got {reprlib.repr(given)}", hint)
    return given


def _is_list(given: Any) -> bool:
    return isinstance(given, list | tuple)


def _check_list(given: Sequence[Any], group: Group | None) -> None:
    if group is None:
        raise refusal("a list has one feature for each agent", "declare it in a group")
    if len(given) != group.size:
        message = f"the list has {len(given)} entries, and the group has {group.size} agents"
        raise refusal(message, "give one feature for each agent, or a single one for all")


def _check_feature(kind: Kind, feature: Feature, group: Group | None) -> None:
    if feature.masked and kind != "action":
        raise refusal("only an action can be masked", "drop masked=")
    if feature.history and kind != "observation":
        raise refusal("only an observation can have a history", "drop history=")
    if feature.history and any(axis.size == UNBOUNDED for axis in feature.axes):
        raise refusal("frames of unbounded length cannot be stacked", 'use "name<=limit"')
    if kind in ("reward", "flag") and feature.dtype is None:
        raise refusal(f"a {kind} must be a tensor", "declare it as info")
    if kind == "alive" and not (group and (feature.axes, feature.dtype) == _ALIVE):
        raise refusal("alive is one boolean for each agent of a group", "use ms.Flag(1) and group=")


_ALIVE = (ONE_FLAG.axes, ONE_FLAG.dtype)


def read_entries(group: Group | None, **declared: Any) -> list[Entry]:
    """The entries that each kind's keyword stands for, in a group or at the root."""
    prefix, entries = group.key if group else (), []
    for kind in KEYWORDS:
        given = declared.get(kind)
        if kind == "alive" and not isinstance(given, bool | None):
            raise refusal("mortal must be True or False", "pass a bool", prefix)
        if given is None or (given is False and kind in ("alive", "flag")):
            continue
        if kind == "flag" and _is_list(given):
            hint = 'pass True, a feature, or a dict such as {"done": ms.Flag(1)}'
            raise refusal("flags= cannot be a list", hint, prefix or None)
        if given is True and kind in ("alive", "flag"):
            given = ONE_FLAG
        for path, feature in islice(_walk(given, kind, group, ()), MAX_FEATURES + 1):
            for name in [path] if path and kind != "info" else _default_paths(kind, path):
                entries.append(make_entry(kind, (*prefix, *name), feature, group))
                _check_convention(entries[-1], name)
    return entries


def with_turn(group: Group, entries: list[Entry]) -> list[Entry]:
    """A group that takes turns observes `turn`, after its own features unless it lists it."""
    if group.turn is None:
        return entries
    turn = make_entry("observation", group.turn, ONE_FLAG, group)
    if turn in entries:
        return entries
    if any(entry.key == turn.key for entry in entries):
        hint = "leave it out, declare it as ms.Flag(1), or rename it"
        raise refusal("turns=True keeps this key for the flag of whose turn it is", hint, turn.key)
    seen = sum(entry.kind == "observation" for entry in entries)
    return [*entries[:seen], turn, *entries[seen:]]


def _default_paths(kind: Kind, path: Key) -> list[Key]:
    return [(name,) for name in FLAGS] if kind == "flag" else [(kind, *path)]


def _walk(node: Any, kind: Kind, group: Group | None, path: Key) -> Iterator[tuple[Key, Any]]:
    """Each path with its feature, or with a list of one for each agent."""
    key = (*(group.key if group else ()), *path)
    if _is_list(node):
        with about(key or (kind,)):
            _check_list(node, group)
        each = [
            {} if x is None else dict(islice(_walk(x, kind, None, path), MAX_FEATURES + 1))
            for x in node
        ]
        names = dict.fromkeys(name for own in each for name in own) or {path: None}
        yield from ((name, [own.get(name) for own in each]) for name in names)
    elif not isinstance(node, Mapping | Composite):
        yield path, node
    elif isinstance(node, Composite) and (node.shape or isinstance(node, StackedComposite)):
        message = f"the Composite has the shape {list(node.shape)}, which a dict cannot keep"
        hint = "pass one agent's specs, or a list of them; Layout.from_env reads a whole env's"
        raise refusal(message, hint, key or None)
    elif not len(node):
        raise refusal("the dict holds no feature", "add one, or pass None", key or None)
    elif len(path) >= MAX_DEPTH:
        raise refusal(f"features nest at most {MAX_DEPTH} deep", "flatten the dict", key)
    else:
        for name, child in node.items():
            check_key_part(name, "a feature's name", key, bool(path) or kind in ("flag", "info"))
            yield from _walk(child, kind, group, (*path, name))


def _check_convention(entry: Entry, path: Key) -> None:
    """What is most likely a mistake, though TorchRL allows it."""
    kind, key, first = entry.kind, entry.key, path[0]
    if kind == "observation" and len(path) == 1 and POSES_AS_FLAG.fullmatch(first):
        message = "TorchRL would not end an episode on this observation"
        raise refusal(message, FLAG_HINT + _OR_LEAF, key)
    if kind == "flag" and path[-1] not in FLAGS:
        hint = did_you_mean(path[-1], FLAGS) + _OR_LEAF
        raise refusal("flags= takes done, terminated and truncated", hint, key)
    if first in BELONGS_IN and first != kind and kind != "input":
        hint = f"declare it with {BELONGS_IN[first]}, or choose another name"
        raise refusal(f"the name {first!r} is reserved", hint + _OR_LEAF, key)
    for feature in entry.features.values() if kind == "reward" else ():
        if not (isinstance(feature, Real) or feature.dtype.is_floating_point):
            raise refusal("a reward must be floating-point", "use ms.Real(1)" + _OR_LEAF, key)
        if not feature.axes:
            raise refusal("a reward needs a trailing axis", "use ms.Real(1)" + _OR_LEAF, key)


def as_keyword(entries: Sequence[Entry], group: Group | None) -> Any:
    """The argument that declares just these entries of one kind, or None if there is none."""
    kind = entries[0].kind
    paths = {group.inner(x.key) if group else x.key: x.feature for x in entries}
    bare = entries[0].feature
    try:
        nested = nest(paths)
    except TypeError:  # one key lies beneath another
        return None
    for candidate in (True, bare, nested.get("info") if kind == "info" else nested):
        try:
            if read_entries(group, **{kind: candidate}) == list(entries):
                return candidate
        except SpecError:
            continue
    return None


def in_order(entries: Iterable[Entry], groups: Sequence[Group]) -> tuple[Entry, ...]:
    """By group and then by kind, so that equal layouts compare equal however they were written."""
    owners = {group.name: i for i, group in enumerate(groups)}
    kinds = {kind: i for i, kind in enumerate(KEYWORDS)}
    return tuple(
        sorted(entries, key=lambda x: (owners.get(x.group or "", len(owners)), kinds[x.kind]))
    )


def resized(entry: Entry, sizes: Mapping[str, int]) -> Entry:
    """The entry with these sizes, for the axes that it names."""
    if isinstance(entry.feature, Feature):
        return replace(entry, feature=entry.feature.resized(sizes))
    if sizes[entry.group or ""] != len(entry.feature):
        message = f"the {len(entry.feature)} agents differ, so their number cannot change"
        raise bad_argument(message, "declare a layout with another list", entry.key)
    return replace(entry, feature=tuple(x.resized(sizes) for x in entry.feature))
