"""The one immutable description that specs, validation and checks all derive from."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from marlspec.layout.axes import PENDING, UNBOUNDED, whole
from marlspec.layout.features import Real
from marlspec.layout.files import read_file, write_file
from marlspec.layout.groups import (
    Entry,
    Features,
    Group,
    check_group_name,
    read_agents,
    read_entries,
)
from marlspec.layout.keys import Keys
from marlspec.layout.leaves import Leaf
from marlspec.layout.reading import describe_env
from marlspec.layout.resolve import Resolution, resolve
from marlspec.layout.schema import build_layout, describe_layout
from marlspec.layout.specs import Device, Specs, build_specs
from marlspec.layout.tree import draw_table, draw_tree
from marlspec.problems import Key, did_you_mean, refusal

MAX_BATCH_RANK = 4
MAX_GROUPS = 256

Envs = int | Sequence[int] | None
_ONE_REWARD = Real(1)


@dataclass(frozen=True, init=False, repr=False)
class Layout:
    """Envs, groups of agents, and what each observes, does and earns.

    A layout is immutable: every method that changes it returns a new one.

    Args:
        envs: A count, a tuple of counts, or None for an unbatched env.
        horizon: The step at which episodes are truncated, if any.

    Raises:
        SpecError: If either is not a positive whole number.

    Examples:
        >>> from marlspec import Choice, Real
        >>> Layout(envs=2).group("traders", 5, observe=Real("asset=13", low=0), act=Choice(3))
        Layout(envs=2, horizon=None)
        ├── traders: 5 agents
        │   ├── observation  float32[env=2, agent=5, asset=13]  observation in [0, inf]
        │   ├── action       int64[env=2, agent=5]              action, 3 choices
        │   └── reward       float32[env=2, agent=5, 1]         reward
        ├── done             bool[env=2, 1]                     flag
        ├── terminated       bool[env=2, 1]                     flag
        └── truncated        bool[env=2, 1]                     flag
    """

    batch_size: torch.Size
    horizon: int | None
    _groups: tuple[Group, ...]
    _shared: tuple[Entry, ...]

    def __init__(self, envs: Envs, horizon: int | None = None) -> None:
        self._set(_groups=(), _shared=(), **_read_sizes({"envs": envs, "horizon": horizon}))

    def _set(self, resolution: Resolution | None = None, **fields: Any) -> Layout:
        vars(self).update(fields)
        resolution = resolution or resolve(self.batch_size, self._groups, self._shared)
        self._leaves: dict[Key, Leaf]
        vars(self).update(_resolution=resolution, _leaves=resolution.leaves)
        return self

    def group(
        self,
        name: str,
        agents: int | Sequence[str],
        *,
        observe: Features,
        act: Features,
        reward: Features = _ONE_REWARD,
        info: Features = None,
        mortal: bool = False,
    ) -> Layout:
        """Add a group of agents that share their features.

        A bare feature gets the key `observation`, `action` or `reward`; a dict names its own.

        Args:
            name: The group's key.
            agents: A count, or the agents' names.
            observe: What each agent observes: a feature, a dict of features, or None.
            act: What each agent does, in the same form.
            reward: What each agent earns, in the same form.
            info: What is reported for each agent, and not trained on.
            mortal: Whether each agent has an observed `alive` flag.

        Returns:
            The layout with the group.

        Raises:
            SpecError: If a name is reserved or used twice, or a limit is passed.
        """
        check_group_name(name)
        if name in self.groups:
            raise refusal("this group is declared twice", "rename one, or use resize()", (name,))
        if len(self._groups) >= MAX_GROUPS:
            raise refusal(f"a layout has at most {MAX_GROUPS} groups", "merge like agents")
        if not isinstance(mortal, bool):
            raise refusal("mortal must be True or False", "pass a bool", (name,))
        entries = read_entries((name,), observation=observe, action=act, reward=reward, info=info)
        if not entries:
            raise refusal("the group has no feature", "give it observe= or act=", (name,))
        group = Group(name, *read_agents(name, agents), entries, mortal)
        _check_distinct(group, self._groups)
        known, resolution = vars(self).get("_resolution"), None  # an old pickle has none
        if known and known.can_add(group):
            resolution = known.adding(self.batch_size, [group], ())
        return copy.copy(self)._set(resolution, _groups=(*self._groups, group))

    def shared(
        self,
        observe: Features = None,
        info: Features = None,
        reward: Features = None,
        act: Features = None,
    ) -> Layout:
        """Add per-env entries at the root: a critic's state, a team reward, a joint action.

        Args:
            observe: A feature or a dict of features, observed once for each env.
            info: What is reported for each env, and not trained on.
            reward: A reward that all agents share.
            act: An action that belongs to no group.

        Returns:
            The layout with the entries.

        Raises:
            SpecError: If a name is reserved or used twice, or a limit is passed.
        """
        entries = read_entries((), observation=observe, action=act, reward=reward, info=info)
        order = ("observation", "action", "reward", "info")  # so that equal layouts compare equal
        merged = sorted(self._shared + entries, key=lambda entry: order.index(entry.kind))
        return copy.copy(self)._set(_shared=tuple(merged))

    def resize(self, **sizes: Any) -> Layout:
        """The same description with another `envs`, `horizon`, or size of a group or an axis.

        Args:
            **sizes: New sizes by name. A group also takes a list of its agents' names.

        Returns:
            The layout at those sizes. Choices and axes that follow a name follow its new size.

        Raises:
            SpecError: If a name is not known, or bounds or slots do not fit the new size.

        Examples:
            >>> from marlspec.examples import Swarm
            >>> Swarm.layout.resize(envs=(2, 3), agents=8).shape_of("agents")
            torch.Size([2, 3, 8])
        """
        declared = (axis for entry in self._entries for axis in entry.feature.axes)
        axes = {axis.name: axis for axis in declared if axis.name and axis.size != PENDING}
        fixed = {"envs": None, "horizon": None, **self.groups}
        known = list(fixed | axes)
        for name in sizes:
            if name not in known:
                hint = did_you_mean(name, known)
                if self.groups:
                    hint += (
                        f"\na count of agents goes by its group, as in {next(iter(self.groups))}=5"
                    )
                raise refusal(f"there is no size called {name!r}", hint, code="bad_argument")
        groups = [_resized(g, sizes[g.name]) if g.name in sizes else g for g in self._groups]
        counts = {group.name: group.size for group in groups}
        for name in sizes.keys() - fixed.keys():
            if axes[name].size == UNBOUNDED:
                message, hint = f"the axis {axes[name]} has no size", f'declare "{name}<=50"'
                raise refusal(message, hint, code="bad_argument")
            counts[name] = whole(sizes[name], f"the size of axis {name!r}")
        for i, group in enumerate(groups):
            if group.name in sizes:
                _check_distinct(group, [*groups[:i], *groups[i + 1 :]])
        groups = [replace(g, entries=_following(g.entries, counts)) for g in groups]
        return copy.copy(self)._set(
            _groups=tuple(groups),
            _shared=_following(self._shared, counts),
            **_read_sizes(sizes),
        )

    @property
    def envs(self) -> int | tuple[int, ...] | None:
        """The env count, in the form that the constructor takes."""
        return self.batch_size[0] if len(self.batch_size) == 1 else tuple(self.batch_size) or None

    @property
    def groups(self) -> dict[str, int]:
        """The number of agents in each group."""
        return {group.name: group.size for group in self._groups}

    @property
    def sizes(self) -> dict[str, Any]:
        """The size of `envs`, of each group and of each named axis, as `resize` takes them.

        A padded axis gives its limit, and one of unbounded length is left out.
        """
        axes = (axis for entry in self._entries for axis in entry.feature.axes)
        named = {a.name: a.size for a in axes if a.name and a.size not in (PENDING, UNBOUNDED)}
        return {"envs": self.envs, **self.groups, **named}

    @property
    def _entries(self) -> list[Entry]:
        return [*(entry for group in self._groups for entry in group.entries), *self._shared]

    @property
    def group_map(self) -> dict[str, list[str]]:
        """The agents' names in each group, as TorchRL keeps them."""
        return {group.name: group.agents for group in self._groups}

    @property
    def leaves(self) -> Mapping[Key, Leaf]:
        """Every tensor by key, with its `shape`, `dtype`, `low` and `high`."""
        for leaf in self._leaves.values():
            for name in leaf.unsized:
                hint = f'write "{name}=<size>" in a shape, or add a group of that name'
                raise refusal(f"the axis {name!r} has no size", hint, leaf.key)
        return MappingProxyType(self._leaves)

    def shape_of(self, group: str) -> torch.Size:
        """The axes that a group's tensors start with.

        Args:
            group: The group's name.

        Returns:
            `[env, agent]`.

        Raises:
            SpecError: If there is no such group.
        """
        groups = self.groups
        if group not in groups:
            hint = did_you_mean(group, groups)
            raise refusal(f"there is no group called {group!r}", hint, code="bad_argument")
        return torch.Size((*self.batch_size, groups[group]))

    def keys(self, group: str) -> Keys:
        """The nested keys that losses, value estimators and transforms ask for.

        Args:
            group: The group's name.

        Returns:
            Its keys, as attributes such as `action`, `reward` and `advantage`.

        Raises:
            SpecError: If there is no such group.

        Examples:
            >>> from marlspec.examples import Swarm
            >>> Swarm.layout.keys("agents").reward
            ('agents', 'reward')
        """
        self.shape_of(group)
        return Keys.of(group, list(self.leaves.values()))

    def build(self, device: Device = None, *, batched: bool = True) -> Specs:
        """Plain TorchRL specs, for any `EnvBase`.

        Args:
            device: Where the specs live.
            batched: Whether they have the env axis.

        Returns:
            The `observation`, `action`, `reward` and `done` specs, and the `group_map`.

        Raises:
            SpecError: If a named axis was never given a size.
        """
        layout = self if batched else self.resize(envs=None)
        return build_specs(layout.leaves.values(), layout.batch_size, self.group_map, device)

    def validate(self, tensordict: TensorDictBase) -> None:
        """Check a step, a rollout or a replay sample.

        Keys that the layout does not declare, such as a policy's own, are let through.

        Args:
            tensordict: The data, with any batch size.

        Raises:
            SpecError: With every problem found.
        """
        from marlspec.validation.batches import validate_batch  # that layer builds on this one

        validate_batch(self, tensordict)

    @classmethod
    def from_env(cls, env: EnvBase) -> Layout:
        """Read the layout of any TorchRL env from its specs and `group_map`.

        Args:
            env: An `EnvBase` instance.

        Returns:
            Its layout. A warning names each entry that a layout cannot hold.

        Raises:
            SpecError: If `env` is not a TorchRL env.
        """
        if isinstance(own := getattr(env, "__dict__", {}).get("layout"), Layout):
            return own
        groups, shared = describe_env(env)
        layout = cls(tuple(env.batch_size))
        for name, arguments in groups.items():
            layout = layout.group(name, **arguments)
        return layout.shared(**shared)

    def to_dict(self) -> dict[str, Any]:
        """The layout as plain data, which `from_dict` reads back.

        Returns:
            A dict in the format of a layout file.
        """
        return describe_layout(self.envs, self.horizon, self._groups, self._shared)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Layout:
        """The inverse of `to_dict`.

        Args:
            data: Plain data in the format of a layout file, or a Hydra config of it.

        Returns:
            The layout.

        Raises:
            SpecError: With the key at fault, if the data does not describe a layout.

        Examples:
            >>> team = {"agents": 2, "observe": {"type": "real", "shape": 4}, "act": None}
            >>> data = {"format": 1, "envs": 8, "groups": {"team": team}}
            >>> Layout.from_dict(data).shape_of("team")
            torch.Size([8, 2])
        """
        return build_layout(cls, data)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write YAML or JSON, by the suffix. If that fails, the old file stays whole.

        Args:
            path: A file whose name ends in .yaml, .yml or .json.

        Raises:
            SpecError: If the suffix is another, or the file would be too large to load.
            OSError: If the file cannot be written.
        """
        write_file(Path(path), self.to_dict())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Layout:
        """Read a layout file. No code in it is run.

        Args:
            path: A file whose name ends in .yaml, .yml or .json.

        Returns:
            The layout.

        Raises:
            SpecError: With the line at fault, if the file does not describe a layout.
            OSError: If the file cannot be read.
        """
        return build_layout(cls, *read_file(Path(path)))

    @property
    def _title(self) -> str:
        return f"Layout(envs={self.envs}, horizon={self.horizon})"

    def __repr__(self) -> str:
        return draw_tree(self._title, self._groups, self._leaves.values())

    def _repr_html_(self) -> str:
        return draw_table(self._title, self._groups, self._leaves.values())


def _read_sizes(sizes: Mapping[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if "envs" in sizes:
        envs = () if sizes["envs"] is None else sizes["envs"]
        counts = envs if isinstance(envs, Sequence) and not isinstance(envs, str) else [envs]
        if len(counts) > MAX_BATCH_RANK:
            raise refusal(f"envs has at most {MAX_BATCH_RANK} axes", "merge some of them")
        fields["batch_size"] = torch.Size([whole(count, "envs") for count in counts])
    if "horizon" in sizes:
        horizon = sizes["horizon"]
        fields["horizon"] = None if horizon is None else whole(horizon, "horizon", 2**62)
    return fields


def _resized(group: Group, agents: Any) -> Group:
    size, names = read_agents(group.name, agents)
    if group.names and not isinstance(agents, Sequence):  # keep the names that still fit
        added = [f"{group.name}_{i}" for i in range(group.size, size)]
        size, names = read_agents(group.name, [*group.names[:size], *added])
    return replace(group, size=size, names=names)


def _following(entries: Sequence[Entry], counts: Mapping[str, int]) -> tuple[Entry, ...]:
    """Entries whose axes, where `counts` names them, have those sizes."""
    followed = []
    for entry in entries:
        feature = copy.copy(entry.feature)
        vars(feature)["axes"] = tuple(
            a._replace(size=counts[a.name])
            if a.name and a.name in counts and a.size != PENDING
            else a
            for a in feature.axes
        )
        followed.append(replace(entry, feature=feature))
    return tuple(followed)


def _check_distinct(group: Group, others: Sequence[Group]) -> None:
    for other in others:
        if (group.names or other.names) and (both := group.agent_set & other.agent_set):
            message = f"the agent {min(both)!r} is also in the group {other.name!r}"
            raise refusal(message, "give each agent its own name", (group.name,))
