"""A reset and three steps on a tape, with the state on both sides of the last."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from marlspec._compat.tracing import storage_id
from marlspec.checks.agents.sample import require_sound
from marlspec.checks.agents.sizing import many_agents, with_envs
from marlspec.checks.blame.tape import Op, Value
from marlspec.checks.replay.actions import Actions
from marlspec.checks.replay.factory import core
from marlspec.checks.replay.play import Frame, Play
from marlspec.checks.replay.recorder import TAPED_CALLS, Watch
from marlspec.checks.replay.state import Path, State, copied, state_of
from marlspec.checks.replay.tester import EnvTester
from marlspec.checks.runner import Skip
from marlspec.problems import Key


@dataclass
class Flow:
    """`seen` is the frame that the last step acted on. `new` has the state that it changed."""

    play: Play
    seen: Frame
    old: State
    new: dict[Path, Value] = field(default_factory=dict)

    def reads(self, value: Value, stop: Collection[Op] = ()) -> Iterator[tuple[Op, Value]]:
        """What the last step was given and `value` depends on, each with the op that read it."""
        pending, visited = [value.source], set(stop)
        while pending:
            op = pending.pop()
            if op is not None and op not in visited and op.call == self.play.calls:
                visited.add(op)
                pending += [op.earlier, *(given.source for given in op.inputs)]
                for given in op.inputs:
                    if given.source is None or given.source.call < op.call:
                        yield op, given

    def actions_in(self, value: Value) -> list[Key]:
        """The actions that a value of the last step depends on."""
        memory = {value.memory, *(given.memory for _, given in self.reads(value))}
        return [key for key, action in self.play.acted.items() if storage_id(action) in memory]


def taped_flow(tester: EnvTester) -> Flow:
    require_sound(tester)
    flows: list[Flow] = []

    def script(play: Play) -> Iterator[Frame]:
        play.reseed()
        yield (frame := play.reset())
        while play.calls < TAPED_CALLS - 1:
            if frame.ended.any():
                yield (frame := play.reset(frame.ended))
            else:
                yield (frame := play.step(Actions()))
        if frame.ended.any():
            play.calls -= 1  # so that the tape ends with a step
            yield (frame := play.reset(frame.ended))
        flow = Flow(play, frame, state_of(core(play.env)))
        values = copied(flow.old)
        yield play.step(Actions())
        for path, tensor in state_of(core(play.env)).items():
            if path in values and not _same(tensor, values[path]):
                flow.new[path] = play.tape.value(tensor)
        flows.append(flow)

    for sizes in (with_envs(tester, many_agents(tester), 31), tester.sizes):
        tester.play(script, sizes, Watch(tape_until=TAPED_CALLS))
        if flows and not flows[-1].play.tape.full:
            return flows[-1]
    raise Skip("a step is too large to be recorded")


def _same(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype and a.device == b.device and torch.equal(a, b)
