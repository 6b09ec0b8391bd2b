"""A group's description, and the rules for the names in it."""

from __future__ import annotations

import re
import reprlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

from marlspec.layout.axes import UNBOUNDED, whole
from marlspec.layout.features import Feature, Real
from marlspec.layout.leaves import FLAGS, Kind
from marlspec.problems import Key, refusal

MAX_AGENTS = 1_000_000
MAX_DEPTH = 8
MAX_FEATURES = 4096
MAX_NAME = 200

Features = Feature | Mapping[str, Any] | None

KEYWORDS = {"observation": "observe", "action": "act", "reward": "reward", "info": "info"}
POSES_AS_FLAG = re.compile(
    r"(is_?|has_?)?(dones?|terminated|truncated|terminations?|truncations?)|is_terminal", re.I
)
_FLAG_HINT = "marlspec declares the flags itself: return terminated= or truncated= from the step"
_RESERVED = {
    **dict.fromkeys(FLAGS, _FLAG_HINT),
    "next": "TorchRL keeps the next step under this key; choose another name",
    "collector": "TorchRL's collectors write under this key; choose another name",
}
# A group's name is also a keyword of resize() and of an env's constructor.
_ARGUMENTS = {
    *("env", "envs", "horizon", "layout", "device", "validate", "preflight", "track", "self"),
    *("policy", "compile", "auto_reset", "auto_reset_replace", "spec_locked"),
}
_BELONGS_IN = {"action": "act=", "reward": "reward=", "info": "info=", "alive": "mortal=True"}


@dataclass(frozen=True)
class Entry:
    """A feature as declared: `path` is its key inside the group."""

    kind: Kind
    path: Key
    feature: Feature


@dataclass(frozen=True)
class Group:
    """Agents that share their features. `names` is None when they are only counted."""

    name: str
    size: int
    names: tuple[str, ...] | None
    entries: tuple[Entry, ...]
    mortal: bool = False

    @property
    def agents(self) -> list[str]:
        return list(self.names or (f"{self.name}_{i}" for i in range(self.size)))

    @cached_property
    def agent_set(self) -> frozenset[str]:
        return frozenset(self.agents)


def check_name(name: Any, what: str, key: Key | None = None) -> None:
    if not isinstance(name, str):
        raise refusal(f"{what} must be a string, got {reprlib.repr(name)}", "quote it", key)
    if not (name.strip() and name.isprintable() and len(name) <= MAX_NAME):
        hint = f"use 1 to {MAX_NAME} printable characters"
        raise refusal(f"{reprlib.repr(name)} cannot be {what}", hint, key)


def check_key_part(name: Any, what: str, prefix: Key) -> None:
    check_name(name, what, prefix or None)
    if name in _RESERVED:
        raise refusal(f"the name {name!r} is reserved", _RESERVED[name], (*prefix, name))
    if name.startswith("_") or "." in name:
        hint = "TorchRL reserves a leading underscore and joins keys with dots; rename it"
        raise refusal(f"{name!r} cannot be {what}", hint, (*prefix, name))


def check_group_name(name: Any) -> None:
    check_key_part(name, "a group's name", ())
    if name in _ARGUMENTS or name in _BELONGS_IN:
        hint = "an env's constructor or TorchRL already uses it; choose another name"
        raise refusal(f"the name {name!r} is reserved", hint, (name,))


def read_agents(group: str, agents: Any) -> tuple[int, tuple[str, ...] | None]:
    """A count or a list of names, as a count and the names if they are not the default ones."""
    what = f"the number of agents in {group!r}"
    if isinstance(agents, str):
        hint = f"pass a count, or a list of names such as [{agents!r}]"
        raise refusal("agents cannot be a single string", hint, (group,))
    if not isinstance(agents, Sequence):
        return whole(agents, what, MAX_AGENTS), None
    size = whole(len(agents), what, MAX_AGENTS)
    for name in agents:
        check_name(name, "an agent's name", (group,))
    name, count = Counter(agents).most_common(1)[0]
    if count > 1:
        raise refusal(f"the agent {name!r} is named twice", "give each its own name", (group,))
    is_default = all(name == f"{group}_{i}" for i, name in enumerate(agents))
    return size, None if is_default else tuple(agents)


def read_entries(prefix: Key, **declared: Features) -> tuple[Entry, ...]:
    """Flatten the features given for each kind."""
    entries = []
    for kind, features in declared.items():
        if features is None:
            continue
        start = (kind,) if kind == "info" or not isinstance(features, Mapping) else ()
        for path, feature in islice(_walk(features, prefix, start), MAX_FEATURES + 1):
            entries.append(Entry(kind, path, feature))  # type: ignore[arg-type]
            _check_entry(entries[-1], (*prefix, *path))
    return tuple(entries)


def _walk(node: Any, prefix: Key, path: Key) -> Iterator[tuple[Key, Feature]]:
    key = (*prefix, *path)
    if isinstance(node, Feature):
        yield path, node
    elif not isinstance(node, Mapping):
        hint = "use ms.Real(shape), ms.Integer(shape), ms.Flag(shape), ms.Choice(n) or a dict"
        raise refusal(f"expected a feature, got {reprlib.repr(node)}", hint, key)
    elif not node:
        raise refusal("the dict holds no feature", "add one, or pass None", key or None)
    elif len(path) >= MAX_DEPTH:
        raise refusal(f"features nest at most {MAX_DEPTH} deep", "flatten the dict", key)
    else:
        for name, child in node.items():
            check_key_part(name, "a feature's name", key)
            yield from _walk(child, prefix, (*path, name))


def _check_entry(entry: Entry, key: Key) -> None:
    kind, feature, first = entry.kind, entry.feature, entry.path[0]
    if kind == "observation" and POSES_AS_FLAG.fullmatch(key[-1]):
        raise refusal("TorchRL would not end an episode on this observation", _FLAG_HINT, key)
    if first in _BELONGS_IN and first != kind:
        hint = f"declare it with {_BELONGS_IN[first]}, or choose another name"
        raise refusal(f"the name {first!r} is reserved", hint, key)
    if feature.masked and kind != "action":
        raise refusal("only an action can be masked", "drop masked=True", key)
    if feature.history and kind != "observation":
        raise refusal("only an observation can have a history", "drop history=", key)
    if feature.history and any(axis.size == UNBOUNDED for axis in feature.axes):
        raise refusal("frames of unbounded length cannot be stacked", 'use "name<=limit"', key)
    if kind == "reward" and not isinstance(feature, Real):
        raise refusal("a reward must be floating-point", "use ms.Real(1)", key)
    if kind == "reward" and not feature.axes:
        raise refusal("a reward needs a trailing axis", "use ms.Real(1)", key)
