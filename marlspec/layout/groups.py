"""The groups and entries that a layout declares, and the rules for their names."""

from __future__ import annotations

import reprlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from marlspec.layout.axes import whole
from marlspec.layout.features import Feature
from marlspec.layout.leaves import FLAGS, Kind, public
from marlspec.problems import Key, SpecError, refusal

MAX_AGENTS = 1_000_000
MAX_DEPTH = 8
MAX_NAME = 200

BELONGS_IN = {"action": "act=", "reward": "reward=", "info": "info=", "alive": "mortal=True"}
FLAG_HINT = (
    "return terminated= or truncated= from the step; for each agent's own, use flags=True; "
    "or nest a statistic of this name in a dict"
)
_RESERVED = {
    "next": "TorchRL keeps the next step under this key; choose another name",
    "collector": "TorchRL's collectors write under this key; choose another name",
}
# A group's name is also a keyword of resize() and of an env's constructor.
_ARGUMENTS = {
    *("env", "envs", "horizon", "layout", "device", "validate", "preflight", "track", "self"),
    *("policy", "compile", "auto_reset", "auto_reset_replace", "spec_locked"),
}


@dataclass(frozen=True)
class Group:
    """Agents along one axis. `names` is None when they are only counted.

    `key` is that of the group's Composite. With `turns`, it observes a flag called "turn".
    """

    name: str
    size: int
    names: tuple[str, ...] | None
    key: Key
    turns: bool = False

    @property
    def turn(self) -> Key | None:
        return (*self.key, "turn") if self.turns else None

    @property
    def agents(self) -> list[str]:
        return list(self.names or (f"{self.name}_{i}" for i in range(self.size)))

    @cached_property
    def agent_set(self) -> frozenset[str]:
        return frozenset(self.agents)

    def holds(self, key: Key) -> bool:
        """Whether the key is that of the group's Composite, or of something in it."""
        return key[: len(self.key)] == self.key

    def inner(self, key: Key) -> Key:
        """A key, relative to the group's Composite if it lies in there."""
        return key[len(self.key) :] if self.holds(key) else key


@dataclass(frozen=True)
class Entry:
    """A leaf as declared. `group` is the one whose agent axis follows the env axes.

    If the group's agents differ here, `feature` has one for each.
    """

    kind: Kind
    key: Key
    feature: Feature | tuple[Feature, ...]
    group: str | None = None

    @property
    def features(self) -> dict[int | None, Feature]:
        """By agent, or under None if all share one."""
        if isinstance(self.feature, Feature):
            return {None: self.feature}
        return dict(enumerate(self.feature))


def check_name(name: Any, what: str, key: Key | None = None) -> None:
    if not isinstance(name, str):
        raise refusal(f"{what} must be a string, got {reprlib.repr(name)}", "quote it", key)
    if not (name.strip() and name.isprintable() and len(name) <= MAX_NAME):
        hint = f"use 1 to {MAX_NAME} printable characters"
        raise refusal(f"{reprlib.repr(name)} cannot be {what}", hint, key)


def check_key_part(name: Any, what: str, prefix: Key, may_be_flag: bool = False) -> None:
    check_name(name, what, prefix or None)
    if name in _RESERVED or (name in FLAGS and not may_be_flag):
        hint = _RESERVED.get(name, FLAG_HINT)
        raise refusal(f"the name {name!r} is reserved", hint, (*prefix, name))
    if name.startswith("_") or "." in name:
        hint = "TorchRL reserves a leading underscore and joins keys with dots; rename it"
        raise refusal(f"{name!r} cannot be {what}", hint, (*prefix, name))


def check_group_name(name: Any) -> None:
    check_key_part(name, "a group's name", ())
    if name in _ARGUMENTS or name in BELONGS_IN:
        hint = f"an env's constructor or TorchRL uses it; choose another name, with key={name!r}"
        raise refusal(f"the name {name!r} is reserved", hint, (name,))


def can_name_group(name: str) -> bool:
    try:
        check_group_name(name)
    except SpecError:
        return False
    return True


def read_key(key: Any, may_be_root: bool = False) -> Key:
    """A whole key as a tuple. Any name will do that a tensordict can hold."""
    parts = tuple(key) if isinstance(key, tuple | list) else (key,)
    if not (parts or may_be_root) or len(parts) > 2 * MAX_DEPTH:
        raise refusal(f"a key has 1 to {2 * MAX_DEPTH} names", 'write it as ("teams", "red")')
    for part in parts:
        check_name(part, "a part of a key")
    if parts[:1] == ("next",):
        raise refusal("the name 'next' is reserved", _RESERVED["next"], parts)
    if public(parts) != parts:
        raise refusal("names such as '#0' stand for single agents", "rename it", parts)
    return parts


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


def check_distinct(group: Group, others: Sequence[Group]) -> None:
    for other in others:
        if group.name == other.name:
            hint = "rename one, or use resize()"
            raise refusal("this group is declared twice", hint, (group.name,))
        if other.holds(group.key) or group.holds(other.key):
            message = f"the groups {other.name!r} and {group.name!r} share one Composite"
            raise refusal(message, "give each a key= that is outside the other's", group.key)
        if (group.names or other.names) and (both := group.agent_set & other.agent_set):
            message = f"the agent {min(both)!r} is also in the group {other.name!r}"
            raise refusal(message, "give each agent its own name", (group.name,))
