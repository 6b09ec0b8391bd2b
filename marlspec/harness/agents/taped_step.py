"""A reset and three steps on a tape, with the env's state before and after the last step."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from torch import Tensor

from marlspec._compat.tracing import storage_id
from marlspec._objects import Path
from marlspec.harness.agents.sample import require_control
from marlspec.harness.agents.sizing import many_agents, with_envs
from marlspec.harness.findings import Skip
from marlspec.harness.plays.actions import RANDOM
from marlspec.harness.plays.play import Sizes
from marlspec.harness.plays.player import Player
from marlspec.harness.plays.result import Capture, Frame, last_calls
from marlspec.harness.tape.tape import Op, Tape, Value
from marlspec.harness.tester import EnvTester
from marlspec.layout.validation.tolerance import EXACT, same
from marlspec.problems import Key

CALLS = 4  # a reset and three steps, after which the state is no longer all zeros
TAPE_COST = 75 * CALLS  # in steps: a tape slows a call fifteenfold, and many agents fivefold
OUTSIDE_TORCH = "the check follows torch's operations, and this env computes outside torch"


@dataclass
class TapedStep:
    """The last step of a taped play.

    Attributes:
        seen: The frame before the step.
        last: The step's own frame.
        old: The state's tensors before the step. `old_values` are copies of them.
        new: The state's tensors that the step changed.
    """

    player: Player
    seen: Frame
    last: Frame
    old: dict[Path, Tensor]
    old_values: dict[Path, Tensor]
    new: dict[Path, Value]

    @property
    def tape(self) -> Tape:
        return self.player.monitor.tape

    def reads(self, value: Value, stop: Collection[Op] = ()) -> Iterator[tuple[Op, Value]]:
        """The values from before the step that `value` depends on, each with the op reading it."""
        pending, visited = [value.source], set(stop)
        while pending:
            op = pending.pop()
            if op is not None and op not in visited and op.call == self.last.call:
                visited.add(op)
                pending += [op.earlier, *(given.source for given in op.inputs)]
                for given in op.inputs:
                    if given.source is None or given.source.call < op.call:
                        yield op, given

    def actions_in(self, value: Value) -> list[Key]:
        """The actions that a value of the last step depends on."""
        memory = {value.memory, *(given.memory for _, given in self.reads(value))}
        return [key for key, action in self.player.acted.items() if storage_id(action) in memory]


def is_in_torch(tester: EnvTester) -> bool:
    return tester.traits is None or not tester.env.library


def taped_step(tester: EnvTester) -> TapedStep:
    require_control(tester)
    if tester.env.library:
        raise Skip(OUTSIDE_TORCH)
    return tester.shared(_taped_step)


def _taped_step(tester: EnvTester) -> TapedStep:
    for sizes in dict.fromkeys((with_envs(tester, many_agents(tester), 31), tester.sizes)):
        if taped := taped_at(tester, sizes):
            return taped
    raise Skip("a step is too large to be taped")


def taped_at(tester: EnvTester, sizes: Sizes) -> TapedStep | None:
    """A taped step at these sizes. None if the env fails, or the tape fills up."""
    with tester.player(sizes, Capture(tape=last_calls(CALLS, CALLS))) as player:
        taped = _played(player)
        return None if taped.tape.full else taped
    return None


def _played(player: Player) -> TapedStep:
    player.seed()
    frame, monitor = player.reset(), player.monitor
    while monitor.calls < CALLS - 1:
        frame = player.reset(frame.ended) if frame.ended.any() else player.step(RANDOM)
    if frame.ended.any():
        monitor.calls -= 1  # so that the tape ends with a step
        frame = player.reset(frame.ended)
    old = player.snapshot().tensors()
    values = {path: tensor.detach().clone() for path, tensor in old.items()}
    last = player.step(RANDOM)
    new = {
        path: monitor.tape.value(tensor)
        for path, tensor in player.snapshot().tensors().items()
        if path in values and not same(tensor, values[path], EXACT)
    }
    return TapedStep(player, frame, last, old, values, new)
