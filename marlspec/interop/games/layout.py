"""A layout from a game's spaces, and where each leaf lies in that game's values."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from marlspec.interop.games.game import AgentSpaces
from marlspec.interop.spaces import Path, can_be_masked, feature_of, parts_of, spaces
from marlspec.layout.features import Feature, Real
from marlspec.layout.flat import nest
from marlspec.layout.groups import can_name_group, check_key_part
from marlspec.layout.layout import Layout
from marlspec.layout.validation.foreign import MASK
from marlspec.problems import Key, SpecError, bad_argument

TURN = "turn"


class Part(NamedTuple):
    """A leaf's key, its path in one agent's value, and the space at that path."""

    key: Key
    path: Path
    space: Any


class GroupSpaces(NamedTuple):
    """`agents` are the env's own ids. A mask's path leads into the observation, or the info."""

    name: str
    agents: list[Any]
    action_space: Any
    observations: list[Part]
    actions: list[Part]
    masks: list[Part]
    masks_in_info: bool
    masks_are_presumed: bool  # from another group's, so this one's may never come


class MappedLayout(NamedTuple):
    layout: Layout
    groups: list[GroupSpaces]
    state: list[Part]


def read_spaces(
    by_agent: Mapping[Any, AgentSpaces],
    layout: Layout,
    state_space: Any,
    infos: Mapping[Any, Any] | None = None,
    mortal: bool = False,
    turns: bool = False,
    flags: bool = False,
) -> MappedLayout:
    """Add the agents' groups to `layout`. `infos`, from a reset, may show that they hold masks."""
    groups, infos = [], infos or {}
    # In a game of turns, perhaps only the mover's info holds a mask.
    others_have_masks = turns and any(mask_in(info) is not None for info in infos.values())
    for name, agents in _grouped(by_agent).items():
        seen, action_space, reward_space = by_agent[agents[0]]
        paid = {} if reward_space is None else {"reward": _reward(reward_space, name)}
        observed, acted = parts_of(seen), parts_of(action_space)
        info_masks = (mask_in(infos.get(agent)) for agent in agents)
        info_mask = next((mask for mask in info_masks if mask is not None), None)
        may_be_in_info = info_mask is not None or others_have_masks
        in_info = may_be_in_info and not any(path[:1] == (MASK,) for path in observed)
        offered = _paths_in(info_mask, (MASK,)) if in_info else list(observed)
        if in_info and info_mask is None:
            offered = [(MASK, *path) for path in acted]
        masked = [p for p in acted if can_be_masked(acted[p]) and _under((MASK, *p), offered)]
        for path in masked:
            observed = {p: x for p, x in observed.items() if not _under((MASK, *path), [p])}
        is_taken = turns and any(path[:1] == (TURN,) for path in observed)
        for nested in (is_taken, True):  # observations and actions share their group's keys
            observations = _parts((name,), "observation", observed, nested)
            actions = _parts((name,), "action", acted, nested)
            observe = _features(observations, 1)
            act, names = _features(actions, 1, masked), list(map(str, agents))
            try:
                layout = layout.group(
                    name,
                    names,
                    observe=observe or None,
                    act=act or None,
                    mortal=mortal,
                    flags=flags,
                    turns=turns,
                    **paid,  # type: ignore[arg-type]
                )
                break
            except SpecError:
                if nested:
                    raise
        mask_keys = {part: layout.tensors[part].mask for part, *_ in actions}
        masks = [Part(mask, (MASK, *p), x) for key, p, x in actions if (mask := mask_keys[key])]
        groups.append(
            GroupSpaces(
                name,
                agents,
                action_space,
                observations,
                actions,
                masks,
                in_info,
                in_info and info_mask is None,
            )
        )
    state = [] if state_space is None else _parts((), "state", parts_of(state_space), True)
    return MappedLayout(layout.shared(_features(state, 0) or None), groups, state)


def _reward(space: Any, group: str) -> Feature:
    """One number for each objective. The bounds take in 0, which is what an absent agent gets."""
    if not isinstance(space, spaces.Box):
        message, hint = f"its space is a {type(space).__name__}", "make reward_space a Box"
        raise bad_argument(message, hint, (group, "reward"))
    low, high = (bound.ravel().astype(np.float32) for bound in (space.low, space.high))
    return Real(len(low), np.minimum(low, 0), np.maximum(high, 0))


def role_of(agent: Any) -> str:
    """Its name less its number. Agents of one role form a group, if their spaces are the same."""
    return re.sub(r"[_-]?\d+$", "", str(agent)) or "agents"


def _grouped(by_agent: Mapping[Any, AgentSpaces]) -> dict[str, list[Any]]:
    kinds: list[tuple[str, AgentSpaces, list[Any]]] = []
    members: list[list[Any]] = []
    for agent, own in by_agent.items():
        kind = (role_of(agent), own, _exact_forms(own))
        if kind not in kinds:
            kinds.append(kind)
            members.append([])
        members[kinds.index(kind)].append(agent)
    stems = [kind[0] for kind in kinds]
    names = (str(own[0]) if stems.count(stem) > 1 else stem for stem, own in zip(stems, members))
    return dict(zip(map(_allowed, names), members))


def _exact_forms(own: AgentSpaces) -> list[Any]:
    """Gymnasium takes two boxes for equal if their bounds are close."""
    parts = (part for space in own for part in parts_of(space).values())
    return [(x.low.tolist(), x.high.tolist()) for x in parts if isinstance(x, spaces.Box)]


def _allowed(name: str) -> str:
    """The env's author did not know which names TorchRL and marlspec keep for themselves."""
    if not can_name_group(name):
        return f"{name.replace('.', '_').lstrip('_')}_group"
    return "state_group" if name == "state" else name


def _key_part(name: Any) -> str:
    try:
        check_key_part(str(name), "a key", ())
    except SpecError:
        return f"{str(name).replace('.', '_').lstrip('_')}_entry"
    return str(name)


def mask_in(holder: Any) -> Any:
    """Of an info or an observation; None if it has none."""
    return holder.get(MASK) if isinstance(holder, Mapping) else None


def _paths_in(mask: Any, path: Path) -> list[Path]:
    if not isinstance(mask, Mapping | tuple):
        return [] if mask is None else [path]
    children = mask.items() if isinstance(mask, Mapping) else enumerate(mask)
    return [found for name, child in children for found in _paths_in(child, (*path, name))]


def _under(prefix: Path, paths: Collection[Path]) -> bool:
    return any(path[: len(prefix)] == prefix for path in paths)


def _parts(owner: Key, kind: str, parts: Mapping[Path, spaces.Space], nested: bool) -> list[Part]:
    return [
        Part((*owner, *([kind] if nested or not path else []), *map(_key_part, path)), path, space)
        for path, space in parts.items()
    ]


def _features(parts: list[Part], start: int, masked: Collection[Path] = ()) -> dict[str, Any]:
    features: dict[Key, Feature] = {
        key[start:]: feature_of(space, key, path in masked) for key, path, space in parts
    }
    for part in (x for x in parts if sum(x.key == y.key for y in parts) > 1):
        message = f"the entry {part.path} and another would get the same key"
        raise bad_argument(message, "rename one of them", part.key)
    return nest(features)
