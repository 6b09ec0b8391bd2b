"""Pairs each of the original's numbers with one of the port's. Agents are paired in order."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from marlspec.compare.converting import Converter
from marlspec.compare.index_map import AgentId, IndexMap, parts_of
from marlspec.envs.episodes import Values
from marlspec.harness.findings import Finding, NotRun
from marlspec.harness.states.hooks import Simulator
from marlspec.harness.states.transitions import take, widened
from marlspec.layout.axes import Axis
from marlspec.layout.endings import DONE, TERMINATED
from marlspec.layout.flat import nest
from marlspec.layout.leaves import Kind, Leaf
from marlspec.layout.specs import closed_bounds
from marlspec.layout.validation.foreign import public
from marlspec.layout.validation.rules import align
from marlspec.problems import Key, Problem, bad_argument, dotted


@dataclass(frozen=True)
class Side:
    """One env's leaves, and its agents in order. `turns` are flags that importing added."""

    outputs: list[Leaf]
    actions: list[Leaf]
    agents: list[AgentId]
    histories: dict[Key, int]
    turns: Sequence[Leaf] = ()

    @classmethod
    def of(cls, port: Simulator) -> Side:
        agents = [(group, i) for group, count in port.layout.groups.items() for i in range(count)]
        histories = histories_of(port.layout.tensors.values())
        return cls(list(port.outputs.values()), port.actions, agents, histories)

    def of_kind(self, kind: Kind) -> list[Leaf]:
        return [leaf for leaf in self.outputs if leaf.kind == kind]


def histories_of(leaves: Iterable[Leaf]) -> dict[Key, int]:
    return {leaf.key: leaf.history for leaf in leaves if leaf.history}


class Presence(NamedTuple):
    """Each `[row, agent]`: whose observations are real, whose masks, and whose rewards."""

    seen: Tensor
    choosing: Tensor
    paid: Tensor


class Pairing:
    """Puts an original's outputs in the port's terms, and the port's actions in the original's."""

    def __init__(
        self,
        port: Simulator,
        theirs: Side,
        outputs_of: Callable[..., Any] | None = None,
        actions_of: Callable[..., Any] | None = None,
    ) -> None:
        self.port, self.ours, self.theirs = port, Side.of(port), theirs
        # An action that only the original masks is still chosen among the legal options.
        self.choices = [
            replace(x, mask=x.mask or (*x.key, "mask")) if x.n else x for x in port.actions
        ]
        self._masks = [_mask_of(leaf) for leaf in self.choices if leaf.n]
        self._given = outputs_of and Converter(outputs_of, "outputs_of", self.ours.outputs, True)
        self._wanted = actions_of and Converter(actions_of, "actions_of", theirs.actions)
        self._has_same_agents = len(self.ours.agents) == len(theirs.agents)
        if theirs.agents and not (self._has_same_agents or (outputs_of and actions_of)):
            counts = f"{len(self.ours.agents)} agents, and the original has {len(theirs.agents)}"
            raise bad_argument(f"the port has {counts}", "build both alike")
        self._outputs: list[IndexMap] = []
        self._actions = None if actions_of else self._map_actions()

    def outputs(self, values: Values, presence: Presence | None) -> Values:
        """The outputs under the port's keys, with NaN for what the original does not give."""
        rows, given = len(values[DONE]), {}
        if presence is not None and self._pays_the_team and not self._given:
            values = values | self._as_if_present(values, presence)
        if self._given:
            own = {x.key: values[x.key] for x in (*self.theirs.outputs, *self.theirs.turns)}
            given = self._given.each(nest(take(own, row)) for row in range(rows))
        self._outputs = self._outputs or list(self._map_outputs(given))
        paired: Values = {DONE: values[DONE].double(), TERMINATED: values[TERMINATED].double()}
        for index_map in self._outputs:
            paired |= index_map.apply_exactly(values, rows)
        paired |= {key: widened(value) for key, value in given.items()}
        for leaf in (*self.ours.outputs, *self._masks):
            is_real = None
            if presence is not None:
                is_real = presence.choosing if leaf.kind == "action_mask" else presence.seen
            if leaf.key not in paired or leaf.kind in ("reward", "flag"):
                continue
            if leaf.kind == "alive" and is_real is not None:  # libraries differ on it at the end
                is_real = ~values[DONE].expand_as(is_real)
            if is_real is not None and leaf.group and self._has_same_agents:
                is_real = is_real[:, [agent[0] == leaf.group for agent in self.ours.agents]]
                if not is_real.all():
                    value = paired[leaf.key].double()
                    paired[leaf.key] = value.where(align(is_real, value), torch.nan)
        return paired

    @property
    def _pays_the_team(self) -> bool:
        rewards = self.ours.of_kind("reward")
        return bool(rewards) and all(leaf.group is None for leaf in rewards)

    def _as_if_present(self, values: Values, presence: Presence) -> Values:
        """The original's rewards, with each absent agent's replaced by a present one's."""
        leaves = {x.group: x for x in self.theirs.of_kind("reward") if x.group and x.key in values}
        agents = self.theirs.agents
        if len({x.shape[1:] for x in leaves.values()}) != 1 or {a[0] for a in agents} - {*leaves}:
            return {}
        paid = torch.stack([values[leaves[group].key][:, i] for group, i in agents], 1)
        first = paid[torch.arange(len(paid)), presence.paid.int().argmax(1)]
        paid = paid.where(align(presence.paid, paid), first.unsqueeze(1))
        return {
            leaf.key: paid[:, [agents.index((group, i)) for i in range(leaf.shape[0])]]
            for group, leaf in leaves.items()
        }

    def actions(self, ours: Values, rows: int) -> Values:
        if self._wanted:
            paths = self.port.as_built.plan.action_paths
            return self._wanted.each(nest(take(ours, row), paths) for row in range(rows))
        assert self._actions is not None
        indices = {x.key: _index(x, ours[x.key]) for x in self.port.actions}
        given = self._actions.apply(indices, rows)
        return {
            x.key: x.encode(given[x.key].long()) if x.one_hot else given[x.key].to(x.dtype)
            for x in self.theirs.actions
        }

    @property
    def has_their_masks(self) -> bool:
        return bool(self.theirs.of_kind("action_mask"))

    def gaps(self, compared: Iterable[Key]) -> Iterator[Finding]:
        """Findings for what one side has and the other lacks, which cannot be compared."""
        known = set(compared)
        for leaf in self.ours.outputs:
            if leaf.key not in known and (leaf.kind != "action_mask" or self.has_their_masks):
                yield NotRun(f"for {dotted(leaf.key)}", "the original has nothing to pair with it")
        for key in self.ours.histories | self.theirs.histories:
            own, other = (side.histories.get(key, 1) for side in (self.ours, self.theirs))
            if own != other and key in self.theirs.histories and key in self.port.outputs:
                message = f"its history has {own} frames, and the original's has {other}"
                yield Problem("differs", message, key, "declare the same history=")
            elif own != other:
                yield NotRun(f"for the history of {dotted(key)}", "only its latest frame is paired")
        kinds = {leaf.key: leaf.kind for leaf in self.theirs.outputs}
        unused = [
            key
            for index_map in self._outputs
            for key in index_map.unused
            if kinds.get(key) != "alive"
        ]
        if self.has_their_masks and not self.ours.of_kind("action_mask"):
            yield NotRun("for the original's masks", "the port has none")
        for key in (key for key in unused if key in kinds and not self._given):
            yield NotRun(f"for the original's {dotted(public(key))}", "the port has no such output")

    def ranges(self) -> Iterator[Problem]:
        """A problem for each action whose range differs between the two sides."""
        if self._actions is None:
            return
        ends = {x.key: ends_of(x) for x in self.port.actions}
        ours, names = self._actions.apply(ends, 2), list(self._actions.numbers)
        for leaf in self.theirs.actions:
            (low, high), (least, most) = ours[leaf.key], ends_of(leaf)
            if self.theirs.turns:  # a player who waits needs an option, which is never passed on
                high = high.minimum(most)
            if not (apart := ~(low.isclose(least) & high.isclose(most))).any():
                continue
            at = tuple(apart.nonzero()[0].tolist())
            place = self._actions.places[leaf.key][at]
            key = next(k for k in names if (self._actions.numbers[k] == place).any())
            is_part = leaf.dtype.is_floating_point and (low >= least).all() and (high <= most).all()
            message = (
                f"it runs from {low[at]:.6g} to {high[at]:.6g}, "
                f"and the original's from {least[at]:.6g} to {most[at]:.6g}"
            )
            hint = "declare the same range, or pass actions_of= to convert it"
            yield Problem("differs", message, key, hint, "warning" if is_part else "error")

    def _map_actions(self) -> IndexMap:
        ours, theirs = ([_as_index(x) for x in side.actions] for side in (self.ours, self.theirs))
        index_map = IndexMap(theirs, ours)
        for agent, targets, sources in self._owners(index_map, theirs, ours, is_outward=True):
            if not index_map.join(targets, sources):
                raise self._unpaired("action", agent, sources, targets, "actions_of")
        for key in index_map.unused:
            message, hint = "the original has no such action", "pass actions_of= to convert it"
            raise bad_argument(message, hint, key)
        return index_map

    def _map_outputs(self, given: Values) -> Iterator[IndexMap]:
        kinds: tuple[Kind, ...] = ("observation", "reward", "action_mask", "alive", "padding")
        for kind in kinds:
            ours = self._masks if kind == "action_mask" else self.ours.of_kind(kind)
            ours, theirs = [x for x in ours if x.key not in given], self.theirs.of_kind(kind)
            turns = self.theirs.turns if kind == "observation" else ()
            index_map = IndexMap(ours, [*theirs, *turns])
            owners = list(self._owners(index_map, ours, theirs))
            for (agent, targets, sources), other in zip(owners, [*self.theirs.agents, None]):
                tried = [sources, sources | parts_of(index_map.numbers, turns, other)]
                if kind == "reward" and not sources and len({x.group is None for x in ours}) == 1:
                    # One side pays the team, and the other pays each agent the same.
                    tried.append(owners[0 if agent is None else -1][2])
                may_lack = kind == "action_mask" and bool(self.theirs.turns)
                if any(index_map.join(targets, parts, may_lack) for parts in tried):
                    continue
                for name in targets.keys() & sources.keys():
                    index_map.join({name: targets[name]}, {name: sources[name]})
                is_needed = kind == "reward" or (
                    kind == "observation" and (agent or len(owners) == 1)
                )
                if is_needed and not self._given:
                    raise self._unpaired(kind, agent, targets, sources, "outputs_of")
            yield index_map

    def _owners(
        self,
        index_map: IndexMap,
        targets: Sequence[Leaf],
        sources: Sequence[Leaf],
        is_outward: bool = False,
    ) -> Iterator[tuple[AgentId | None, Values, Values]]:
        """Yield each agent of the port, then None for shared values, with targets and sources."""
        sides = [(index_map.places, targets), (index_map.numbers, sources)]
        ours, theirs = reversed(sides) if is_outward else sides
        if self._has_same_agents:
            agents = zip([*self.ours.agents, None], [*self.theirs.agents, None])
            owners = [(a, parts_of(*ours, a), parts_of(*theirs, b)) for a, b in agents]
        elif self.theirs.agents:  # only what is shared can be paired
            owners = [(None, parts_of(*ours, None), parts_of(*theirs, None))]
        else:  # an original with no agent axis holds all agents' values, end to end
            numbered = enumerate([*self.ours.agents, None])
            own = {
                (str(i), *k): v for i, agent in numbered for k, v in parts_of(*ours, agent).items()
            }
            owners = [(None, own, parts_of(*theirs, None))]
        for agent, own, other in owners:
            yield (agent, other, own) if is_outward else (agent, own, other)

    def _unpaired(
        self, kind: str, agent: AgentId | None, ours: Values, theirs: Values, word: str
    ) -> Exception:
        sizes = [
            " + ".join(f"{dotted(name)} {list(x.shape)}" for name, x in side.items()) or "nothing"
            for side in (ours, theirs)
        ]
        whose = f"agent {agent[1]}'s {kind}" if agent else f"the shared {kind}"
        message = f"{whose} is {sizes[0]} in the port, and {sizes[1]} in the original"
        hint = f"declare as many values as the original has, or pass {word}= to convert them"
        return bad_argument(message, hint, agent and agent[:1])


def _mask_of(action: Leaf) -> Leaf:
    options = sum(action.n) if isinstance(action.n, tuple) else action.n or 0
    axes = (*action.slot_axes, Axis("choice", options))
    return Leaf(action.mask or (), "action_mask", axes, torch.bool, action.group)


def _as_index(leaf: Leaf) -> Leaf:
    """A one-hot choice as the indices that it stands for."""
    if not leaf.one_hot:
        return leaf
    slots = (Axis(None, len(leaf.n)),) if isinstance(leaf.n, tuple) else ()
    low, high = torch.tensor(0), torch.tensor(leaf.n) - 1
    return replace(leaf, axes=(*leaf.axes[:-1], *slots), dtype=torch.int64, low=low, high=high)


def _index(leaf: Leaf, value: Tensor) -> Tensor:
    return leaf.slots(value.long()).argmax(-1) if leaf.one_hot else value


def ends_of(leaf: Leaf) -> Tensor:
    """`[2, ...]`: the least and the greatest value of each element."""
    leaf = _as_index(leaf)
    ends = (torch.tensor(0), torch.tensor(1)) if leaf.dtype is torch.bool else closed_bounds(leaf)
    return torch.stack([end.double().expand(leaf.shape) for end in ends])
