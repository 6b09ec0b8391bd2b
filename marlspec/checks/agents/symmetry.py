"""Whether a group's agents are alike: each step is replayed from its state, renumbered."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from marlspec._compat.tracing import Operation, Watching
from marlspec.checks.agents.renumbering import Reading, Renumbering, differ
from marlspec.checks.agents.sample import is_per_agent
from marlspec.checks.blame.frames import Location
from marlspec.checks.blame.tape import Op, origin
from marlspec.checks.replay.actions import Actions, Given
from marlspec.checks.replay.factory import Sizes, core
from marlspec.checks.replay.play import Frame, Play
from marlspec.checks.replay.recorder import Watch
from marlspec.checks.replay.state import Path, State, copied, members_of, overwrite, state_of
from marlspec.checks.replay.tester import EnvTester, Script
from marlspec.layout.leaves import Leaf
from marlspec.layout.reading import group_map_of
from marlspec.problems import Key

TOLERATED = 0.01  # of the steps of all envs: rounding may tip a threshold


@dataclass
class Step:
    state: State
    acted: dict[Key, Tensor]
    draws: list[Any]
    frame: Frame


@dataclass
class Departure:
    """Where renumbered play first went its own way. `key` is None if the env failed."""

    key: Key | None
    step: int = 0
    agents: tuple[int, int] | None = None


class Symmetry:
    """A recorded play, and replays of it in which one group's agents have other numbers."""

    def __init__(self, tester: EnvTester, sizes: Sizes, steps: int, is_random: bool) -> None:
        self.tester, self.sizes, self.is_random = tester, sizes, is_random
        self.steps: list[Step] = []
        self.play = tester.play(self._recording(steps, self.steps), sizes, Watch())

    def _state(self, play: Play) -> State:
        """With the tensordict, in which a stateless env keeps it."""
        env = core(play.env)
        state = state_of({0: env, 1: play.data})
        names = [name for group in self.names.values() for name in group]
        return state | members_of(env, names) if self.has_members else state

    def _recording(self, count: int, steps: list[Step]) -> Script:
        def script(play: Play) -> Iterator[Frame]:
            self.names = {g: list(map(str, x)) for g, x in group_map_of(play.env).items()}
            play.reseed()
            yield play.reset()
            names = {name for group in self.names.values() for name in group}
            self.has_members = bool(members_of(core(play.env), names))
            for _ in range(count):
                state, draws = copied(self._state(play)), list[Any]()
                with self._drawing(lambda operation, drawn, draws=draws: _noted(drawn, draws)):
                    frame = play.step(Actions())
                steps.append(Step(state, copied(play.acted), draws, frame))
                yield frame
                if frame.ended.any():
                    yield play.reset(frame.ended)

        return script

    def _drawing(self, change: Callable[..., Tensor]) -> Any:
        """Within it, each of torch's draws in the user's code goes through `change`."""

        def handle(operation: Operation) -> Any:
            drawn = operation.run()
            if (
                operation.is_random
                and isinstance(drawn, Tensor)
                and self.tester.factory.user.current()
            ):
                drawn.copy_(change(operation, drawn))
            return drawn

        return Watching(handle) if self.is_random else nullcontext()

    def _renumbering(self, group: str, reading: Reading | None, step: int) -> Renumbering:
        count = self.play.specs.groups[group]
        order = torch.randperm(
            count, generator=torch.Generator().manual_seed(self.tester.seed + step)
        )
        if reading is None or torch.equal(order, torch.arange(count)):
            order = torch.arange(count).roll(0 if reading is None else 1)
        names = self.names.get(group, [])
        names = names if len(names) == count else []
        return Renumbering(order, names, self.play.all.shape, reading or Reading("none"))

    def varying(self, other: State) -> set[Path]:
        """What is the same in every env, step and seed belongs to the rules, not to the state."""
        batch, found = self.play.all.shape, set()
        for path, value in self.steps[0].state.items():
            later = [state.get(path, value) for state in (other, *(s.state for s in self.steps))]
            if batch and value.shape[: len(batch)] == batch:
                later.append(value.roll(1, 0))
            if not all(x.shape == value.shape and torch.equal(x, value) for x in later):
                found.add(path)
        return found

    def _replaying(self, group: str, reading: Reading | None, stop: Callable[..., bool]) -> Script:
        def script(play: Play) -> Iterator[Frame]:
            play.reseed(1)  # so that nothing is the same unless it was carried over
            yield play.reset()
            self.moving = self.varying(self._state(play))
            for index, step in enumerate(self.steps):
                new = self._renumbering(group, reading, index)
                self._transplant(play, step, new)
                actions = {
                    x.key: self._action(x, step.acted[x.key], group, new)
                    for x in play.specs.actions
                }
                draws = iter(step.draws)
                with self._drawing(lambda op, drawn, d=draws, n=new: _redrawn(op, drawn, d, n)):
                    frame = play.step(Given(values=actions, vetted=True))
                yield frame
                if stop(index, new, frame):
                    return
                if step.frame.ended.any():
                    yield play.reset(step.frame.ended)

        return script

    def _transplant(self, play: Play, step: Step, new: Renumbering) -> None:
        for path, tensor in self._state(play).items():
            source = new.source(path, in_lists=not self.has_members and new.reading.axes != "none")
            source = source if source in step.state else path
            if source in step.state and (path in self.moving or source in self.moving):
                value = new.tensor(step.state[source])
                if new.reading.in_state and self.holds_numbers(source, len(new.order)):
                    value = new.numbers(value)
                if value.dtype == tensor.dtype:
                    overwrite(tensor, value)

    def holds_numbers(self, path: Path, count: int) -> bool:
        """Whether a tensor's values run over the agents' numbers, and differ between envs."""
        values = [step.state[path] for step in self.steps if path in step.state]
        if values[0].dtype not in (torch.int64, torch.int32) or not values[0].numel():
            return False
        most, least = max(int(x.max()) for x in values), min(int(x.min()) for x in values)
        is_clock = bool((values[0] == 0).all()) and len(values) > 1 and int(values[1].max()) <= 1
        return least >= -1 and count - 1 <= most <= count and not is_clock

    def _action(self, leaf: Leaf, value: Tensor, group: str, new: Renumbering) -> Tensor:
        is_own = leaf.group == group and is_per_agent(leaf)
        return new.action(leaf, value, is_own, self.names_agents(leaf, group))

    def names_agents(self, action: Leaf, group: str) -> bool:
        """Whether a choice may have an option for each agent of the group."""
        count = self.play.specs.groups[group]
        usual = next((x for x in self.tester.specs.actions if x.key == action.key), action)
        if not isinstance(action.n, int) or action.n < count:
            return False
        return action.n != usual.n or (count == self.tester.specs.groups[group] == action.n)

    def _grows(self, leaf: Leaf, group: str) -> bool:
        usual, count = self.tester.specs.leaves.get(leaf.key, leaf), self.play.specs.groups[group]
        if count == self.tester.specs.groups[group]:  # there is no other size to compare with
            return leaf.kind == "observation"
        return leaf.shape[leaf.lead :] != usual.shape[usual.lead :]

    def departure(self, group: str, reading: Reading | None) -> Departure | None:
        """With no reading the agents keep their numbers, which tests that all state was found."""
        specs, firsts, counts = self.play.shown, dict[Key, Departure](), dict[Key, int]()
        allowed = TOLERATED * len(self.steps) * self.play.all.numel()

        def stop(index: int, new: Renumbering, frame: Frame) -> bool:
            for key, old in self.steps[index].frame.tensors.items():
                leaf, now = specs.leaves[key], frame.tensors.get(key)
                if leaf.kind == "info" or now is None or not old.shape == now.shape == leaf.shape:
                    continue
                is_own = leaf.group == group and is_per_agent(leaf)
                wrong = new.departures(leaf, old, now, is_own, self._grows(leaf, group))
                if wrong.any():
                    counts[key] = counts.get(key, 0) + int(wrong.any(-1).sum())
                    agent = int(wrong.nonzero()[0, 1])
                    agents = (int(new.order[agent]), agent) if is_own else None
                    firsts.setdefault(key, Departure(key, index, agents))
            return max(counts.values(), default=0) > 3 * allowed + 2

        if self.tester.play(self._replaying(group, reading, stop), self.sizes, Watch()).faults:
            return Departure(None)
        most = max(counts.values(), default=0)
        if most <= allowed:
            return None
        return firsts[specs.ranked({key: n for key, n in counts.items() if n >= most / 2})[0]]

    def locate(self, group: str, reading: Reading, found: Departure) -> Location | None:
        """The first operation whose result is not its twin's renumbered, though its inputs are."""
        watch = Watch(tape_until=self.steps[found.step].frame.call)
        usual = self.tester.play(self._recording(found.step + 1, []), self.sizes, watch)
        script = self._replaying(group, reading, lambda index, *_: index == found.step)
        play = self.tester.play(script, self.sizes, watch)
        new = self._renumbering(group, reading, found.step)

        def departs(op: Op, i: int, data: Tensor) -> bool:
            twin = usual.tape.marked.get(op.mark)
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
            guesses = [old, moved, new.numbers(moved) if old.dtype is torch.int64 else old]
            return all(differ(guess, data).any() for guess in guesses)

        if usual.faults or play.faults or (value := play.last.values.get(found.key or ())) is None:
            return None
        op = origin(value, departs)
        if op is None or op.name == "unbind":
            return None
        in_loop = sum(x.mark[:3] == op.mark[:3] for x in play.tape.ops) >= len(new.order) - 1
        return None if in_loop else op.location


def _noted(drawn: Tensor, draws: list[Any]) -> Tensor:
    draws.append(drawn.clone())
    return drawn


def _redrawn(
    operation: Operation, drawn: Tensor, draws: Iterator[Tensor], new: Renumbering
) -> Tensor:
    """The draw that the recorded play made here, renumbered."""
    old = next(draws, drawn)
    if old.shape != drawn.shape:
        return drawn
    if operation.name == "randperm":
        return new.numbers(old) if len(old) == len(new.order) else old
    old = new.tensor(old)
    picks_agent = operation.arguments.get("high") == len(new.order) and new.reading.axes == "all"
    return new.numbers(old) if picks_agent else old
