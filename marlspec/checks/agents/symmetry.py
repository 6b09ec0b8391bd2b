"""Whether a group's agents are alike: each step is replayed from its state, renumbered."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from marlspec._compat.tracing import Operation, Watching
from marlspec._objects import Path
from marlspec.checks.agents.renumbering import Guess, Renumbering
from marlspec.checks.agents.sample import is_per_agent
from marlspec.checks.plays.actions import RANDOM, Given
from marlspec.checks.plays.play import Sizes
from marlspec.checks.plays.player import Player
from marlspec.checks.plays.record import Attention, Frame, last_calls
from marlspec.checks.plays.state import State, copied, members_of, overwrite, state_of
from marlspec.checks.plays.tester import EnvTester
from marlspec.checks.tape.lines import Location, current_line
from marlspec.checks.tape.tape import Op, origin
from marlspec.layout.leaves import Leaf
from marlspec.layout.reading import base_of
from marlspec.problems import Key
from marlspec.validation.tolerance import REORDERING, unequal

TOLERATED = 0.01  # of the steps of all envs: rounding may tip a threshold
_RAW = Attention(keep="raw")


@dataclass
class Moment:
    """One step: the state before it, the numbers that torch drew in it, and its frame."""

    state: State
    draws: list[Any]
    frame: Frame


@dataclass
class Departure:
    """Where renumbered play first went its own way. `key` is None if the env failed."""

    key: Key | None
    step: int = 0
    agents: tuple[int, int] | None = None


class Symmetry:
    """A recorded play, and replays of it in which some groups' agents have other numbers.

    Attributes:
        has_members: Whether the env keeps an object for each agent.
        moving: The paths of the state, as opposed to the rules. It is known after a replay.
    """

    def __init__(self, tester: EnvTester, sizes: Sizes, steps: int, is_random: bool) -> None:
        self.tester, self.sizes, self.is_random = tester, sizes, is_random
        self.moments: list[Moment] = []
        self.moving: set[Path] = set()
        with tester.player(sizes, _RAW) as self.player:
            self.moments = self._record(self.player, steps)

    def _state(self, player: Player) -> State:
        """With the tensordict, in which a stateless env keeps it."""
        env = base_of(player.env)
        state = state_of({0: env, 1: player.data})
        names = [name for group in self.names.values() for name in group]
        return state | members_of(env, names) if self.has_members else state

    def _record(self, player: Player, steps: int) -> list[Moment]:
        player.seed()
        player.reset()
        self.batch = player.specs.batch_size
        self.names = {g: list(map(str, x)) for g, x in player.specs.group_map.items()}
        names = {name for group in self.names.values() for name in group}
        self.has_members = bool(members_of(base_of(player.env), names))
        moments: list[Moment] = []
        for _ in range(steps):
            if moments and moments[-1].frame.ended.any():
                player.reset(moments[-1].frame.ended)
            state, draws = copied(self._state(player)), list[Any]()
            with self._drawing(lambda operation, drawn, draws=draws: _noted(drawn, draws)):
                moments.append(Moment(state, draws, player.step(RANDOM)))
        return moments

    def _drawing(self, change: Callable[..., Tensor]) -> Any:
        """Within it, each of torch's draws in the user's code goes through `change`."""

        def handle(operation: Operation) -> Any:
            drawn = operation.run()
            if operation.is_random and isinstance(drawn, Tensor) and current_line():
                drawn.copy_(change(operation, drawn))
            return drawn

        return Watching(handle) if self.is_random else nullcontext()

    def _renumbering(self, group: str, guess: Guess | None, step: int) -> Renumbering:
        count = self.player.specs.groups[group]
        generator = torch.Generator().manual_seed(self.tester.options.seed + step)
        order = torch.randperm(count, generator=generator)
        if guess is None or torch.equal(order, torch.arange(count)):
            order = torch.arange(count).roll(0 if guess is None else 1)
        names = self.names.get(group, [])
        names = names if len(names) == count else []
        return Renumbering(group, order, names, self.batch, guess or Guess("none"))

    def _varying(self, other: State) -> set[Path]:
        """What is the same in every env, step and seed belongs to the rules, not to the state."""
        found, states = set(), [other, *(moment.state for moment in self.moments)]
        for path, value in self.moments[0].state.items():
            later = [state.get(path, value) for state in states]
            if self.batch and value.shape[: len(self.batch)] == self.batch:
                later.append(value.roll(1, 0))
            if not all(x.shape == value.shape and torch.equal(x, value) for x in later):
                found.add(path)
        return found

    def _replay(
        self, player: Player, groups: Sequence[str], guess: Guess | None
    ) -> Iterator[tuple[list[Renumbering], Frame]]:
        """Each recorded step again, from its own state renumbered."""
        player.seed(1)  # so that nothing is the same unless it was carried over
        player.reset()
        self.moving = self._varying(self._state(player))
        for index, moment in enumerate(self.moments):
            if index and (ended := self.moments[index - 1].frame.ended).any():
                player.reset(ended)
            changes = [self._renumbering(group, guess, index) for group in groups]
            self._transplant(player, moment, changes)
            actions = {x.key: self._action(x, moment, changes) for x in player.specs.actions}
            draws = iter(moment.draws)
            with self._drawing(lambda op, drawn, d=draws, c=changes: _redrawn(op, drawn, d, c)):
                frame = player.step(Given(values=actions, vetted=True))
            yield changes, frame

    def _transplant(self, player: Player, moment: Moment, changes: list[Renumbering]) -> None:
        for path, tensor in self._state(player).items():
            source = path
            for new in changes:
                source = new.source(source, not self.has_members and new.guess.axes != "none")
            source = source if source in moment.state else path
            if source in moment.state and (path in self.moving or source in self.moving):
                value = moment.state[source]
                for new in changes:
                    value = new.tensor(value)
                    if new.guess.in_state and self.holds_numbers(source, len(new.order)):
                        value = new.numbers(value)
                if value.dtype == tensor.dtype:
                    overwrite(tensor, value)

    def holds_numbers(self, path: Path, count: int) -> bool:
        """Whether a tensor's values run over the agents' numbers, and differ between envs."""
        values = [moment.state[path] for moment in self.moments if path in moment.state]
        if values[0].dtype not in (torch.int64, torch.int32) or not values[0].numel():
            return False
        most, least = max(int(x.max()) for x in values), min(int(x.min()) for x in values)
        is_clock = bool((values[0] == 0).all()) and len(values) > 1 and int(values[1].max()) <= 1
        return least >= -1 and count - 1 <= most <= count and not is_clock

    def _action(self, leaf: Leaf, moment: Moment, changes: list[Renumbering]) -> Tensor:
        value = moment.frame.acted[leaf.key]
        for new in changes:
            is_own = leaf.group == new.group and is_per_agent(leaf)
            names_agents = new.guess.in_actions and self.names_agents(leaf, new.group)
            value = new.action(leaf, value, is_own, names_agents)
        return value

    def names_agents(self, action: Leaf, group: str) -> bool:
        """Whether a choice may have an option for each agent of the group."""
        count = self.player.specs.groups[group]
        usual = next((x for x in self.tester.specs.actions if x.key == action.key), action)
        if not isinstance(action.n, int) or action.n < count:
            return False
        return action.n != usual.n or (count == self.tester.specs.groups[group] == action.n)

    def _grows(self, leaf: Leaf, group: str) -> bool:
        usual, count = self.tester.specs.leaves.get(leaf.key, leaf), self.player.specs.groups[group]
        if count == self.tester.specs.groups[group]:  # there is no other size to compare with
            return leaf.kind == "observation"
        return leaf.shape[leaf.lead :] != usual.shape[usual.lead :]

    def departure(self, groups: Sequence[str], guess: Guess | None) -> Departure | None:
        """With no guess the agents keep their numbers, which tests that all state was found."""
        specs, firsts, counts = self.player.shown, dict[Key, Departure](), dict[Key, int]()
        allowed = TOLERATED * len(self.moments) * self.batch.numel()
        with self.tester.player(self.sizes, _RAW) as player:
            for index, (changes, frame) in enumerate(self._replay(player, groups, guess)):
                for key, wrong, agents in self._wrong(self.moments[index].frame, frame, changes):
                    counts[key] = counts.get(key, 0) + wrong
                    firsts.setdefault(key, Departure(key, index, agents))
                if max(counts.values(), default=0) > 3 * allowed + 2:  # enough to rank the keys by
                    break
        if player.monitor.faults:
            return Departure(None)
        most = max(counts.values(), default=0)
        if most <= allowed:
            return None
        return firsts[specs.ranked({key: n for key, n in counts.items() if n >= most / 2})[0]]

    def _wrong(
        self, usual: Frame, frame: Frame, changes: list[Renumbering]
    ) -> Iterator[tuple[Key, int, tuple[int, int] | None]]:
        """Each output that departs, in how many envs, and an agent's old and new number."""
        for key, old in usual.tensors.items():
            leaf, now = self.player.shown.leaves[key], frame.tensors.get(key)
            if leaf.kind == "info" or now is None or not old.shape == now.shape == leaf.shape:
                continue
            own = next((x for x in changes if x.group == leaf.group and is_per_agent(leaf)), None)
            new = own or changes[0]
            for other in changes:
                old = old if other is new else other.along(old, *other.axes_of(old))
            wrong = new.departures(leaf, old, now, own is not None, self._grows(leaf, new.group))
            if wrong.any():  # [row, agent]
                agent = int(wrong.nonzero()[0, 1])
                yield key, int(wrong.any(-1).sum()), (int(new.order[agent]), agent) if own else None

    def locate(self, group: str, guess: Guess, found: Departure) -> Location | None:
        """The first operation whose result is not its twin's renumbered, though its inputs are."""
        call = self.moments[found.step].frame.call
        attention = Attention(
            keep="flags", tape=last_calls(call, 4 if self.tester.is_thorough else 1)
        )
        with self.tester.player(self.sizes, attention) as usual:
            self._record(usual, found.step + 1)
        value = None
        with self.tester.player(self.sizes, attention) as player:
            *_, ((new,), frame) = islice(self._replay(player, [group], guess), found.step + 1)
            value = frame.values.get(found.key or ())
        if usual.monitor.faults or player.monitor.faults or value is None:
            return None

        def departs(op: Op, i: int, data: Tensor) -> bool:
            twin = usual.monitor.tape.marked.get(op.mark)
            if (
                twin is None
                or len(twin.inputs) != len(op.inputs)
                or len(twin.outputs) != len(op.outputs)
            ):
                return False
            old = twin.inputs[i].data if i >= 0 else twin.outputs[-1 - i]
            if old.shape != data.shape:
                return False
            moved = new.tensor(old)
            forms = [old, moved, new.numbers(moved) if old.dtype is torch.int64 else old]
            return all(unequal(form, data, REORDERING).any() for form in forms)

        op = origin(value, departs)
        if op is None or op.name == "unbind":
            return None
        in_loop = (
            sum(x.mark[:3] == op.mark[:3] for x in player.monitor.tape.ops) >= len(new.order) - 1
        )
        return None if in_loop else op.location


def _noted(drawn: Tensor, draws: list[Any]) -> Tensor:
    draws.append(drawn.clone())
    return drawn


def _redrawn(
    operation: Operation, drawn: Tensor, draws: Iterator[Tensor], changes: list[Renumbering]
) -> Tensor:
    """The draw that the recorded play made here, renumbered."""
    old = next(draws, drawn)
    if old.shape != drawn.shape:
        return drawn
    for new in changes:
        count = len(new.order)
        if operation.name == "randperm":
            old = new.numbers(old) if len(old) == count else old
        else:
            picks_agent = operation.arguments.get("high") == count and new.guess.axes == "all"
            old = new.numbers(new.tensor(old)) if picks_agent else new.tensor(old)
    return old
