"""The one immutable description that specs, validation and checks all derive from."""

from __future__ import annotations

import os
import warnings
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from tensordict import TensorDictBase, is_tensor_collection
from torchrl.envs import EnvBase

from marlspec.layout.axes import PENDING, UNBOUNDED, Shape, parse_shape, whole
from marlspec.layout.describing import describe_layout
from marlspec.layout.endings import Endings
from marlspec.layout.entries import (
    KEYWORDS,
    Features,
    in_order,
    make_entry,
    read_entries,
    resized,
    with_turn,
)
from marlspec.layout.features import Real
from marlspec.layout.files import read_file, require_own_kind, write_file
from marlspec.layout.from_specs import SpecReader
from marlspec.layout.groups import (
    Entry,
    Group,
    check_distinct,
    check_group_name,
    read_agents,
    read_key,
)
from marlspec.layout.keys import Keys
from marlspec.layout.leaves import SPECS, Kind, Leaf
from marlspec.layout.nesting import Branch, Nesting
from marlspec.layout.reading import layout_beneath, require_env
from marlspec.layout.resolve import (
    Resolution,
    check_actions_apart,
    check_complete,
    declared_axes,
    sized,
)
from marlspec.layout.schema import build_layout
from marlspec.layout.specs import Device, Specs, build_specs
from marlspec.layout.tree import draw_table, draw_tree, rows_of
from marlspec.layout.validation.batches import batch_problems
from marlspec.problems import Key, SpecError, about, bad_argument, did_you_mean, dotted, refusal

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
        flags: The flags at the root. True is `done`, `terminated` and `truncated` as `[env, 1]`
            booleans, and False is none. A feature or a spec gives those three another form, and
            a dict names its own.

    Raises:
        SpecError: If `envs` or `horizon` is not a positive whole number.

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
    _entries: tuple[Entry, ...]
    _branches: tuple[Branch, ...]

    def __init__(self, envs: Envs, horizon: int | None = None, *, flags: Features | bool = True):
        sizes = _read_sizes({"envs": envs, "horizon": horizon})
        self._set(None, _groups=(), _entries=read_entries(None, flag=flags), _branches=(), **sizes)

    def _set(self, resolution: Resolution | None, **fields: Any) -> Layout:
        """With a `resolution`, the entries are in their order already."""
        vars(self).update(fields)
        if resolution is None:
            vars(self)["_entries"] = in_order(self._entries, self._groups)
        empty = Resolution(self.batch_size, self.horizon)
        self._resolution: Resolution
        vars(self)["_resolution"] = resolution or empty.adding(self._groups, self._entries)
        return self

    def _but(self, resolution: Resolution | None = None, **fields: Any) -> Layout:
        return object.__new__(type(self))._set(resolution, **self.__getstate__() | fields)

    def _with(self, entries: Iterable[Entry] = (), branches: Iterable[Branch] = ()) -> Layout:
        """A later shape for a Composite replaces an earlier one."""
        latest = {(x.key, x.spec or ""): x for x in (*self._branches, *branches)}
        ordered = tuple(latest[place] for place in sorted(latest))
        return self._but(_entries=(*self._entries, *entries), _branches=ordered)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._set(None, **(_migrated(state) if "_shared" in state else state))

    def __deepcopy__(self, memo: Any) -> Layout:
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
        flags: Features | bool = False,
        inputs: Features = None,
        key: str | Key | None = None,
        turns: bool = False,
    ) -> Layout:
        """Add a group of agents.

        A feature is an `ms.Real` or one of its kin, or a TorchRL spec for one agent. A bare one
        gets the key `observation`, `action` or `reward`; a dict names its own. A list has one
        for each agent, where they differ.

        Args:
            name: The group's name, which is also its key.
            agents: A count, or the agents' names.
            observe: What each agent observes: a feature, a dict or a list of features, or None.
            act: What each agent does, in the same form.
            reward: What each agent earns, in the same form.
            info: What is reported for each agent, and not trained on.
            mortal: Whether each agent has an observed `alive` flag.
            flags: Each agent's own flags, in the forms that `Layout` takes for the root's.
            inputs: What a step reads for each agent beside its action: TorchRL's `state_spec`.
            key: Another key for the group's Composite, such as `("teams", "red")`.
            turns: Whether each agent observes a `turn` flag, and waits while that is False.

        Returns:
            The layout with the group.

        Raises:
            SpecError: If a name is reserved or used twice, or a limit is passed.
        """
        check_group_name(name)
        if len(self._groups) >= MAX_GROUPS:
            raise refusal(f"a layout has at most {MAX_GROUPS} groups", "merge like agents")
        if not isinstance(turns, bool):
            raise refusal("turns must be True or False", "pass a bool", (name,))
        key = read_key(name if key is None else key)
        group = Group(name, *read_agents(name, agents), key, turns)
        check_distinct(group, self._groups)
        given = (observe, act, reward, info, inputs, mortal, flags)
        entries = with_turn(group, read_entries(group, **dict(zip(KEYWORDS, given))))
        check_actions_apart(entries)
        known = self._resolution
        resolution = known.adding([group], entries) if known.can_add(group, entries) else None
        at = bisect_left(self._entries, True, key=lambda entry: entry.group is None)
        everything = (*self._entries[:at], *entries, *self._entries[at:])
        return self._but(resolution, _groups=(*self._groups, group), _entries=everything)

    def shared(
        self,
        observe: Features = None,
        info: Features = None,
        reward: Features = None,
        act: Features = None,
        *,
        inputs: Features = None,
    ) -> Layout:
        """Add per-env entries: a critic's state, a team reward, a joint action.

        Their keys start at the root. One that starts with a group's key lies in that group.

        Args:
            observe: A feature or a dict of features, observed once for each env.
            info: What is reported for each env, and not trained on.
            reward: A reward that all agents share.
            act: An action that belongs to no group.
            inputs: What a step reads beside the actions: TorchRL's `state_spec`.

        Returns:
            The layout with the entries.

        Raises:
            SpecError: If a name is reserved or used twice, or a limit is passed.
        """
        entries = read_entries(None, **dict(zip(KEYWORDS, (observe, act, reward, info, inputs))))
        check_actions_apart([*(x for x in self._entries if not x.group), *entries])
        return self._with(entries)

    def leaf(
        self, key: str | Key, kind: Kind, feature: Features, group: str | None = None
    ) -> Layout:
        """Add one leaf, under any key that TorchRL allows. `group` and `shared` are short for this.

        Args:
            key: Its whole key.
            kind: "observation", "action", "reward", "info", "input", "alive" or "flag".
            feature: A feature or a TorchRL spec, or a list with one for each agent.
            group: The group whose agent axis follows the env axes; None for one value per env.

        Returns:
            The layout with the leaf.

        Raises:
            SpecError: If the key is taken, or the kind or the group is not known.

        Examples:
            >>> from marlspec.examples import Swarm
            >>> layout = Swarm.layout.leaf("score", "info", Real(1), group="agents")
            >>> print(layout.resize(envs=2).leaves["score",])
            float32[env=2, agent=5, 1]
        """
        return self._with([self._entry(key, kind, feature, group)])

    def _entry(self, key: str | Key, kind: Kind, feature: Features, group: str | None) -> Entry:
        key = read_key(key)
        if not isinstance(kind, str) or kind not in KEYWORDS:
            raise refusal(f"there is no kind {kind!r}", did_you_mean(kind, KEYWORDS), key)
        return make_entry(kind, key, feature, None if group is None else self._group(group))

    def composite(
        self, key: str | Key, shape: Shape, spec: str | None = None, data_cls: type | None = None
    ) -> Layout:
        """Give a Composite other axes than it would have.

        By itself, a Composite in a group has the agent axis if all its leaves do, and any other
        has only the env axes.

        Args:
            key: The Composite's whole key.
            shape: Its axes after the env's: `()` for none, or a group's name for its agent axis.
            spec: "observation", "action", "reward", "done" or "state", if only in that spec.
            data_cls: The Composite's `data_cls`, such as a tensorclass.

        Returns:
            The layout with that shape.

        Raises:
            SpecError: If the shape cannot be read. One that its leaves do not start with is
                refused when the layout is used.

        Examples:
            >>> from marlspec.examples import Swarm
            >>> Swarm.layout.resize(envs=2).composite("agents", ()).build().action["agents"].shape
            torch.Size([2])
        """
        return self._with(branches=[self._branch(key, shape, spec, data_cls)])

    def _branch(self, key: str | Key, shape: Shape, spec: str | None, data_cls: Any) -> Branch:
        key = read_key(key, may_be_root=True)
        if spec is not None and spec not in list(SPECS):
            raise refusal(f"there is no spec {spec!r}", did_you_mean(spec, SPECS), key)
        with about(key):
            axes = parse_shape(shape)
        if any(axis.name and axis.size != PENDING for axis in axes):
            hint = "write a number, or a name that a group or a feature gives a size"
            raise refusal("a Composite's axis cannot give a name its size", hint, key)
        if not (
            data_cls is None or (isinstance(data_cls, type) and is_tensor_collection(data_cls))
        ):
            raise refusal(
                f"data_cls cannot be {data_cls!r}", "pass TensorDict or a tensorclass", key
            )
        return Branch(key, axes, spec, data_cls)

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
        declared = declared_axes(self._entries)
        axes = {axis.name: axis for axis in declared if axis.name and axis.size != PENDING}
        fixed = {"envs": None, "horizon": None, **self.groups}
        known = list(fixed | axes)
        for name in sizes:
            if name not in known:
                hint = did_you_mean("envs" if name == "batch_size" else name, known)
                if self.groups:
                    hint += (
                        f"\na count of agents goes by its group, as in {next(iter(self.groups))}=5"
                    )
                raise bad_argument(f"there is no size called {name!r}", hint)
        groups = [_resized(g, sizes[g.name]) if g.name in sizes else g for g in self._groups]
        counts = {group.name: group.size for group in groups}
        for name in sizes.keys() - fixed.keys():
            if axes[name].size == UNBOUNDED:
                message, hint = f"the axis {axes[name]} has no size", f'declare "{name}<=50"'
                raise bad_argument(message, hint)
            counts[name] = whole(sizes[name], f"the size of axis {name!r}")
        for i, group in enumerate(groups):
            if group.name in sizes:
                check_distinct(group, [*groups[:i], *groups[i + 1 :]])
        entries = [resized(entry, counts) for entry in self._entries]
        return self._but(_groups=tuple(groups), _entries=entries, **_read_sizes(sizes))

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
        axes = declared_axes(self._entries)
        named = {a.name: a.size for a in axes if a.name and a.size not in (PENDING, UNBOUNDED)}
        return {"envs": self.envs, **self.groups, **named}

    @property
    def group_map(self) -> dict[str, list[str]]:
        """The agents' names in each group, as TorchRL keeps them."""
        return {group.name: group.agents for group in self._groups}

    @cached_property
    def leaves(self) -> Mapping[Key, Leaf]:
        """Every leaf by key, with its `kind`, `shape`, `dtype`, `low` and `high`.

        Where an input has the key of an output, this holds the output. Where an observation has
        the key of an action, it holds the action.
        """
        leaves = {leaf.key: leaf for leaf in self.all_leaves if leaf.kind != "input"}
        leaves |= {leaf.key: leaf for leaf in self.all_leaves if leaf.kind == "action"}
        return MappingProxyType(leaves | {x.key: x for x in self.all_leaves if x.key not in leaves})

    # For marlspec's own use

    @cached_property
    def all_leaves(self) -> tuple[Leaf, ...]:
        self.nesting  # noqa: B018 - it refuses a layout that is not complete
        return self._resolution.leaves

    @cached_property
    def tensors(self) -> Mapping[Key, Leaf]:
        """The leaves but for inputs and entries that are not tensors."""
        kept = {key: x for key, x in self.leaves.items() if x.is_tensor and x.kind != "input"}
        return MappingProxyType(kept)

    @cached_property
    def endings(self) -> Endings:
        return Endings(self.all_leaves)

    @cached_property
    def nesting(self) -> Nesting:
        leaves, declared = self._resolution.leaves, {}
        check_complete(leaves, {group.name: group for group in self._groups})
        for branch in self._branches:
            with about(branch.key):
                axes = [sized(axis, self._resolution.named) for axis in branch.axes]
                for axis in (x for x in axes if x.name and x.size in (PENDING, UNBOUNDED)):
                    raise refusal(f"the axis {axis.name!r} has no size", "write a number")
            declared[branch.spec, branch.key] = tuple(axis.size for axis in axes)
        classes = {(x.spec, x.key): x.data_cls for x in self._branches if x.data_cls}
        nesting = Nesting(self.batch_size, self._groups, leaves, declared, classes)
        nesting.check()
        return nesting

    def shape_of(self, group: str) -> torch.Size:
        """The axes that a group's tensors start with.

        Args:
            group: The group's name.

        Returns:
            `[env, agent]`.

        Raises:
            SpecError: If there is no such group.
        """
        return torch.Size((*self.batch_size, self._group(group).size))

    def key_of(self, group: str) -> Key:
        """The key of a group's Composite.

        Args:
            group: The group's name.

        Returns:
            The key, as a tuple.

        Raises:
            SpecError: If there is no such group.
        """
        return self._group(group).key

    def _group(self, name: str) -> Group:
        for group in self._groups:
            if group.name == name:
                return group
        hint = did_you_mean(name, self.groups)
        raise bad_argument(f"there is no group called {name!r}", hint)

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
        return Keys.of(group, self.key_of(group), list(self.tensors.values()))

    def build(self, device: Device = None, *, batched: bool = True) -> Specs:
        """Plain TorchRL specs, for any `EnvBase`.

        Args:
            device: Where the specs live.
            batched: Whether they have the env axis.

        Returns:
            The `observation`, `action`, `reward`, `done` and `state` specs, and the `group_map`.

        Raises:
            SpecError: If a named axis was never given a size.
        """
        layout = self if batched else self.resize(envs=None)
        return build_specs(layout.all_leaves, layout.nesting, self.group_map, device)

    def validate(self, tensordict: TensorDictBase) -> None:
        """Check a step, a rollout or a replay sample.

        Keys that the layout does not declare, such as a policy's own, are let through.

        Args:
            tensordict: The data, with any batch size.

        Raises:
            SpecError: With every problem found.
        """
        if not isinstance(tensordict, TensorDictBase):
            message = f"expected a TensorDict, got {type(tensordict).__name__}"
            raise bad_argument(message, "use TensorDict(data, batch_size)")
        if problems := batch_problems(self.nesting, self.horizon, tensordict):
            raise SpecError(problems)

    @classmethod
    def from_env(cls, env: EnvBase) -> Layout:
        """Read the layout of any TorchRL env from its specs and `group_map`.

        Args:
            env: An `EnvBase` instance.

        Returns:
            The layout that builds the same five specs. A warning names each entry for which it
            cannot, with the reason.

        Raises:
            SpecError: If `env` is not a TorchRL env.
        """
        if isinstance(own := getattr(env, "__dict__", {}).get("layout"), Layout):
            return own
        require_env(env)
        beneath = layout_beneath(env)
        beneath = beneath if isinstance(beneath, Layout) else cls(None)
        alive = [entry.key for entry in beneath._entries if entry.kind == "alive"]
        found = SpecReader(env, beneath._groups, alive)
        for i, group in enumerate(found.groups):
            check_distinct(group, found.groups[:i])
        layout = cls(tuple(env.batch_size))._but(_groups=(*found.groups,), _entries=found.entries)
        leaves = layout._resolution.leaves
        found.note_additions(leaves)
        for key, loss in found.losses.items():
            warnings.warn(f"{dotted(key)}: {loss}", stacklevel=2)
        branches = found.branches(leaves)
        return layout._with(branches=branches) if branches else layout

    def to_dict(self) -> dict[str, Any]:
        """The layout as plain data, which `from_dict` reads back.

        Returns:
            A dict in the format of a layout file.

        Raises:
            SpecError: If a feature is a spec of a class that a file cannot name.
        """
        return describe_layout(self.envs, self.horizon, self._groups, self._entries, self._branches)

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
            SpecError: If the suffix is another, if the file exists and is no layout file, or if
                it would be too large to load.
            OSError: If the file cannot be written.
        """
        require_own_kind(Path(path), "layout file", type(self).load)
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

    def _drawn(self, draw: Callable[..., str]) -> str:
        title = f"Layout(envs={self.envs}, horizon={self.horizon})"
        return draw(title, rows_of(self._groups, self._resolution.leaves, self._branches))

    def __repr__(self) -> str:
        return self._drawn(draw_tree)

    def _repr_html_(self) -> str:
        return self._drawn(draw_table)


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


def _migrated(state: dict[str, Any]) -> dict[str, Any]:
    """From the pickles in which each group held its entries, under keys relative to it."""
    groups, entries = [], read_entries(None, flag=True)
    for old in map(vars, state["_groups"]):
        groups.append(group := Group(old["name"], old["size"], old["names"], (old["name"],)))
        entries += [
            Entry(x.kind, (group.name, *x.path), x.feature, group.name) for x in old["entries"]
        ]
        entries += read_entries(group, alive=old["mortal"])
    entries += [Entry(x.kind, x.path, x.feature) for x in state["_shared"]]
    sizes = {name: state[name] for name in ("batch_size", "horizon")}
    return {**sizes, "_groups": tuple(groups), "_entries": entries, "_branches": ()}
