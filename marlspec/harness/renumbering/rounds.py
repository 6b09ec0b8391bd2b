"""Plays rounds, and then plays each again with the agents renumbered after the reset."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from marlspec._compat.tracing import Operation, watching
from marlspec._frames import Location
from marlspec.envs.drivers.eager import driver_of
from marlspec.envs.env import Env
from marlspec.harness.agents.sample import is_per_agent, move_one_at_a_time
from marlspec.harness.findings import Skip
from marlspec.harness.plays.actions import Actions, Given
from marlspec.harness.plays.factory import layers
from marlspec.harness.plays.play import Sizes
from marlspec.harness.plays.player import Player
from marlspec.harness.plays.result import Capture, Frame
from marlspec.harness.renumbering.guesses import OF_DRAWS, Group, Guess, Question, renumbered
from marlspec.harness.renumbering.matching import Output
from marlspec.harness.renumbering.numbers import renumbered_action
from marlspec.harness.renumbering.renumbering import Renumbering, renumber
from marlspec.harness.renumbering.survey import Survey
from marlspec.harness.snapshot import name_in
from marlspec.harness.tape.lines import current_line
from marlspec.harness.tester import MAX_KEPT_BYTES, EnvTester
from marlspec.layout.leaves import Leaf
from marlspec.layout.validation.foreign import EnvSpecs
from marlspec.layout.validation.tolerance import REORDERING, Tolerance, unequal
from marlspec.problems import Key
from marlspec.report.codes import OF_RESETS
from marlspec.report.facts import Fact

RAW = Capture(keep="raw")
STARTS = 32  # enough to tell a random start from a fixed one
SURVEYED_ROUNDS = 3  # rounds whose state is surveyed, after their first two steps and their last
# Sums round differently in another order, and the error grows in play. An env that is off by more
# than DRIFT is compared no further. Once rounding has shown, only a JUMP counts as a difference.
DRIFT, JUMP = Tolerance(1e-4), Tolerance(3e-2)
Orders = dict[str, Tensor]  # by group: the agent that was number `order[i]` becomes number `i`
Lengths = Callable[[EnvSpecs], dict[int, int]]  # the most steps of each round, by subseed
Around = Callable[[int], AbstractContextManager[Any]]  # a context for the step with this number
Draws = dict[Location | None, list[Tensor]]  # of one step, by line


@dataclass(eq=False)
class Round:
    """Random play from this `subseed`. Each env is compared until its episode ends."""

    subseed: int
    start: Frame
    steps: list[Frame] = field(default_factory=list)
    draws: list[Draws] = field(default_factory=list)  # torch's draws, once a guess has needed them


@dataclass
class Mismatch:
    """The first step in which some envs of the renumbered play differ from the usual play.

    Attributes:
        key: The likeliest cause among the outputs; None if the env failed.
        wrong: `[row, agent, value]`: the values of that output that differ.
        values: How many values differ, in all outputs.
    """

    round: Round
    step: int
    key: Key | None = None
    wrong: Tensor = field(default_factory=lambda: torch.ones(1, 1, 1, dtype=torch.bool))
    rows: int = 2
    values: float = torch.inf


class Rounds:
    """The rounds of one env at some sizes, and their replays with renumbered agents.

    Attributes:
        ends_in_event: Whether a round's last step is rare, so that a difference in one env counts.
        is_exact: Whether every renumbered play that has agreed so far did so to the last bit.
        takes_turns: Whether no two agents ever had a choice at once.
    """

    def __init__(self, tester: EnvTester, sizes: Sizes, ends_in_event: bool) -> None:
        self.tester, self.sizes, self.ends_in_event = tester, sizes, ends_in_event
        self.rounds: list[Round] = []
        self.is_exact, self.has_failed = True, True
        leaks = (x for x in tester.report.problems if x.code in OF_RESETS)
        self._is_leaky = tester.env.carries_state or not all(
            tester.specs.is_info(x.key) for x in leaks
        )
        self._used: Player | None = None

    def play(self, lengths: Lengths, resized: Sizes) -> None:
        with self.player() as player:
            self.width = player.env.batch_size.numel()
            self.specs, self.actions = player.shown, player.specs.actions
            self._resized = player.specs
            player.seed()
            player.reset()
            for path in player.snapshot().handles:
                raise Skip(f"{name_in(path)} belongs to a C library, whose state cannot be moved")
        if player.monitor.faults:
            return
        names = {str(name) for group in self.specs.group_map.values() for name in group}
        self.survey, kept = Survey(self.specs.batch_size, names), 0
        for subseed, steps in lengths(self.specs).items():
            if kept < MAX_KEPT_BYTES and not self._play_round(subseed, steps):
                return
            kept += sum(x.nbytes for f in self.rounds[-1].steps for x in f.tensors.values())
        for _ in range(0 if self._is_leaky else STARTS // self.width - len(self.rounds)):
            self._play_round(0, 0)
        if resized != self.sizes:
            with self.tester.player(resized) as player:
                player.seed()
                player.reset()
                self.survey.note_resized(player)
                self._resized = player.specs
        self._resized_actions = {leaf.key: leaf for leaf in self._resized.actions}
        self.outputs = list(self._outputs())
        self.takes_turns = self.tester.env.takes_turns or move_one_at_a_time(
            self.specs, [frame for round_ in self.rounds for frame in round_.steps]
        )
        self.has_failed = False

    def _play_round(self, subseed: int, steps: int) -> bool:
        with self.player() as player:
            if steps:
                player.seed(subseed)
            round_ = Round(subseed, player.reset())
            is_over = torch.zeros(self.width, dtype=torch.bool)
            if len(self.survey.starts) < STARTS:
                self.survey.note(player, True)
            for step in range(steps):
                round_.steps.append(frame := player.step(Actions(subseed=subseed)))
                is_over |= frame.ended.flatten()
                is_last = step == steps - 1 or bool(
                    is_over.any() if self._is_leaky else is_over.all()
                )
                if len(self.rounds) < SURVEYED_ROUNDS and (step < 2 or is_last):
                    self.survey.note(player, False)
                if is_last:
                    self.rounds.append(round_)
                    break
                if frame.ended.any():
                    player.reset(frame.ended)
        return not player.monitor.faults

    def _outputs(self) -> Iterator[Output]:
        frames = [frame for round_ in self.rounds for frame in round_.steps]
        for key in self.specs.ranked(frames[0].tensors):
            leaf, values = self.specs.leaves[key], [frame.tensors.get(key) for frame in frames]
            if leaf.kind == "info" or not leaf.shape.numel() or leaf.shape.numel() % self.width:
                continue
            if all(value is not None and value.shape == leaf.shape for value in values):
                shape = (self.width, leaf.shape[leaf.lead - 1] if is_per_agent(leaf) else 1, -1)
                first = frames[0].tensors[key].reshape(shape)[0]
                # The single round that leads to an event is too short to show what is constant.
                is_constant = torch.full_like(first, not self.ends_in_event, dtype=torch.bool)
                for frame in frames:
                    is_constant &= (frame.tensors[key].reshape(shape) == first).all(0)
                yield Output(leaf, self._resized.leaves.get(key, leaf), self.width, is_constant)

    def group(self, name: str) -> Group:
        return Group.of(name, self.specs, self._resized)

    def order(self, name: str, round_: Round, kept: int | None = None) -> Tensor:
        """A random cycle through all agents but `kept`. For a turn-based game, a shift by one."""
        count = self.specs.groups[name]
        numbers = torch.arange(count)
        if self.takes_turns:
            return numbers.roll(1)
        if count <= 4 and self.rounds.index(round_) % 2 and kept is None:
            kept = -1  # with so few agents, a ring of neighbours may survive a cycle but not a swap
        generator = torch.Generator().manual_seed(self.tester.seed + round_.subseed)
        while True:
            cycle = torch.randperm(count, generator=generator)
            cycle = cycle[:2] if kept == -1 else cycle[cycle != kept] if kept is not None else cycle
            order = numbers.index_put((cycle,), cycle.roll(1))
            if count <= 4 or len(((order - numbers) % count).unique()) > 1:
                return order

    @contextmanager
    def player(self) -> Iterator[Player]:
        """A player. One env is reused for all rounds, unless it failed or its resets leak."""
        player, self._used = self._used or self.tester.player(self.sizes, RAW), None
        try:
            with player.going_on():
                yield player
        finally:
            if self._is_leaky or player.monitor.faults:
                player.close()
            else:
                self._used = player

    def close(self) -> None:
        if self._used:
            self._used.close()
        self._used = None

    def changes(self, orders: Orders, guess: Guess) -> list[Renumbering]:
        return [
            Renumbering(self.group(x), order, guess, self.survey) for x, order in orders.items()
        ]

    def replay(
        self,
        player: Player,
        round_: Round,
        changes: Sequence[Renumbering] = (),
        around: Around | None = None,
    ) -> Generator[Frame, None, None]:
        """Play a round's steps again, with these changes made after the reset."""
        way = self._way_of_drawing(changes)
        if way and not round_.draws:
            self._note_draws(round_)
        player.seed(round_.subseed)
        player.reset()
        with player.snapshot(whole=True) as snapshot:
            if changes:
                renumber(snapshot, changes)
            _trust_actions(player)
            # The player's masks are from before the renumbering, unless it can read them again.
            if can_ask := bool(self.tester.env.takes_turns and self.tester.env.library):
                player.look_again()
            for step, usual in enumerate(round_.steps):
                actions = {
                    x.key: self._action(x, usual.acted[x.key], changes) for x in self.actions
                }
                is_redrawn = way and step < len(round_.draws)
                drawing = (
                    _redrawing(round_.draws[step], changes, way) if is_redrawn else nullcontext()
                )
                with drawing, around(step) if around else nullcontext():
                    frame = player.step(Given(values=actions, vetted=not (step or can_ask)))
                yield frame
                if (ended := frame.ended | usual.ended).any() and usual is not round_.steps[-1]:
                    player.reset(ended)

    def _action(self, leaf: Leaf, value: Tensor, changes: Sequence[Renumbering]) -> Tensor:
        resized = self._resized_actions.get(leaf.key, leaf)
        for new in _concerning(leaf, changes):
            value = renumbered_action(new.group, new.order, new.guess, leaf, resized, value)
        return value

    def frames(
        self,
        player: Player,
        found: Mismatch,
        changes: Sequence[Renumbering] = (),
        around: Around | None = None,
    ) -> list[Frame]:
        """The frames of `replay`, up to the step of the mismatch."""
        with closing(self.replay(player, found.round, changes, around)) as frames:
            return list(islice(frames, found.step + 1))

    def mismatches(self, round_: Round, orders: Orders, guess: Guess) -> list[Mismatch]:
        """Play the round renumbered, and list its mismatches until two envs have differed."""
        found: list[Mismatch] = []
        changes, step = self.changes(orders, guess), 0
        is_open, is_exact = torch.ones(2, self.width, dtype=torch.bool)
        with self.player() as player, closing(self.replay(player, round_, changes)) as frames:
            for step, (usual, frame) in enumerate(zip(round_.steps, frames)):
                wrong, drifts, rounds = self._compared(usual, frame, changes, is_exact)
                wrong = {key: x & is_open[:, None, None] for key, x in wrong.items()}
                differs_now = torch.zeros_like(is_open)
                for places in wrong.values():
                    differs_now |= places.flatten(1).any(1)
                if differs_now.any():
                    key = _likeliest(wrong)
                    values = sum(int(x.sum()) for x in wrong.values())
                    found.append(
                        Mismatch(round_, step, key, wrong[key], int(differs_now.sum()), values)
                    )
                self.is_exact &= not (rounds & is_open & ~differs_now).any()
                is_exact &= ~rounds
                is_open &= ~(drifts | differs_now | usual.ended.flatten())
                if sum(x.rows for x in found) >= 2 or not is_open.any():
                    break
        return found or ([Mismatch(round_, step)] if player.monitor.faults else [])

    def _compared(
        self, usual: Frame, frame: Frame, changes: list[Renumbering], is_exact: Tensor
    ) -> tuple[dict[Key, Tensor], Tensor, Tensor]:
        """The wrong values of each output; and, as `[row]`, which envs drift or differ at all."""
        wrong, (drifts, differs) = {}, torch.zeros(2, self.width, dtype=torch.bool)
        for output in self.outputs:
            key = output.leaf.key
            if frame.tensors[key].shape != output.leaf.shape:
                continue
            own = _concerning(output.leaf, changes)
            expected, got = output.closest(usual.tensors[key], frame.tensors[key], own, DRIFT)
            if not torch.equal(expected, got):
                jumps = unequal(expected, got, JUMP)
                wrong[key] = unequal(expected, got, REORDERING).where(
                    is_exact[:, None, None], jumps
                )
                drifts |= unequal(expected, got, DRIFT).flatten(1).any(1)
                differs |= (expected != got).flatten(1).any(1)
        return wrong, drifts, differs

    def _way_of_drawing(self, changes: Sequence[Renumbering]) -> str:
        is_settled = self.tester.report.facts.get("deterministic", Fact(None, "")).holds
        if not changes or is_settled or self.tester.env.library:
            return ""
        ways = ["", "axes", "numbers", "first axis", "loop"]
        return changes[0].guess.choose(Question(OF_DRAWS, None), ways)

    def _note_draws(self, round_: Round) -> None:
        def noting(step: int) -> AbstractContextManager[None]:
            round_.draws.append(defaultdict(list))
            return _on_draws(lambda _, line, drawn: round_.draws[step][line].append(drawn.clone()))

        with self.tester.player(self.sizes, RAW) as player:
            list(self.replay(player, round_, around=noting))


def _concerning(leaf: Leaf, changes: Sequence[Renumbering]) -> Sequence[Renumbering]:
    """The changes that concern a leaf: of several, those whose group's size is in its shape."""
    sizes = set(leaf.shape) if len(changes) > 1 else ()
    return [x for x in changes if x.group.count in sizes] if sizes else changes


def _likeliest(wrong: dict[Key, Tensor]) -> Key:
    """The first ranked output that differs in at least half as many envs as any other does."""
    rows = {key: int(values.flatten(1).any(1).sum()) for key, values in wrong.items()}
    return next(key for key, count in rows.items() if 2 * count >= max(rows.values()))


def _trust_actions(player: Player) -> None:
    """Stop a marlspec env from validating the first actions against its old masks and turns."""
    for layer in layers(player.env):
        if not isinstance(layer, Env):
            continue
        if (plan := driver_of(layer).plan).level == "full" or plan.waits:
            driver_of(layer).plan = plan = plan.but(level="shapes")
            plan.waits = []  # the recorded actions are already those that the hooks got


def _on_draws(
    handle: Callable[[Operation, Location, Tensor], object],
) -> AbstractContextManager[None]:
    """A context in which each of torch's draws in the user's code is passed to `handle`."""

    def run(operation: Operation) -> Any:
        drawn = operation.run()
        if operation.is_random and isinstance(drawn, Tensor) and (line := current_line()):
            handle(operation, line, drawn)
        return drawn

    return watching(run)


def _redrawing(
    draws: Draws, changes: Sequence[Renumbering], way: str
) -> AbstractContextManager[None]:
    """A context that gives each agent its draws from the usual play, by axis or in a loop."""
    due = {line: deque(made) for line, made in draws.items()}
    for line, new in ((line, x) for line in due for x in changes if way == "loop"):
        each, left = divmod(len(made := due[line]), new.group.count)
        if not left:
            due[line] = deque(made[i * each + j] for i in new.order.tolist() for j in range(each))

    def redraw(operation: Operation, line: Location, drawn: Tensor) -> None:
        if not due.get(line) or (old := due[line].popleft()).shape != drawn.shape:
            return
        for new in changes if way != "loop" else ():
            count = new.group.count
            if operation.name == "randperm":
                old = renumbered(old, new.order) if len(old) == count else old
                continue
            old = new.by_size(old, 1 if way == "first axis" else None)
            if way == "numbers" and operation.arguments.get("high") == count:
                old = renumbered(old, new.order)
        drawn.copy_(old)

    return _on_draws(redraw)
