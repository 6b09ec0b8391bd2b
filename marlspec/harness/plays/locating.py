"""Finds the line behind a fault, by running its play again on a tape."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from marlspec._compat.tracing import storage_id
from marlspec._frames import Location
from marlspec.harness.findings import if_time
from marlspec.harness.plays.play import Play, Sizes
from marlspec.harness.plays.player import Player
from marlspec.harness.plays.result import Capture, Fault, last_calls
from marlspec.harness.tape import finders
from marlspec.harness.tape.aliases import handed_out
from marlspec.harness.tape.lines import raising_line
from marlspec.harness.tape.tape import Op, Value, ancestors
from marlspec.problems import Problem
from marlspec.report.codes import OWNERSHIP

NewPlayer = Callable[[Sizes, Capture, int], Player]
MAX_CALLS_FOR_CRASH = 500  # a crash has a line in its traceback, and a tape seldom improves on it


def located(new_player: NewPlayer, play: Play, fault: Fault) -> Problem:
    """The fault's problem with a line: its own, or else the tape's, or else the traceback's."""
    line = fault.problem.location or if_time(_taped_line, new_player, play, fault)
    if line is None and fault.error is not None:
        line = raising_line(fault.error)
    return replace(fault.problem, location=line)


def replay(new_player: NewPlayer, play: Play, fault: Fault) -> tuple[Player, Fault | None]:
    """Run the play again on a tape. Returns the player, and the same fault if it came back."""
    capture = Capture(outputs=True, keep="flags", tape=last_calls(fault.call))
    with new_player(play.sizes, capture, play.seed) as player:
        for _ in player.perform(play):
            pass
    wanted = (fault.problem.code, fault.problem.key, fault.call)
    faults = player.monitor.faults
    return player, next(
        (f for f in faults if (f.problem.code, f.problem.key, f.call) == wanted), None
    )


def _taped_line(new_player: NewPlayer, play: Play, fault: Fault) -> Location | None:
    code, op = fault.problem.code, None
    misshapen = fault.leaf and fault.tensor is not None and fault.tensor.shape != fault.leaf.shape
    is_early_crash = code == "crash" and fault.call <= MAX_CALLS_FOR_CRASH
    if not (misshapen or is_early_crash or code in (*OWNERSHIP, "non_finite", "wrong_dtype")):
        return None
    player, same = replay(new_player, play, fault)
    tape = player.monitor.tape
    if same and same.tensor is not None and code in OWNERSHIP:
        name = (fault.problem.key or ("",))[-1]
        if code == "output_overwritten" and (
            line := handed_out(tape, player.own_object, same.tensor, name)
        ):
            return line
        op = finders.writing_op(tape, same.tensor)
    elif same and code == "crash":
        op = finders.lone_match(tape.latest())
    elif same and same.value and same.leaf:
        op = finders.lone_match([same.value]) if misshapen else None
        op = op or finders.wrong_value(code, same.value, same.leaf)
        # State may rightly be kept in another form than the output's.
        if op and code == "wrong_dtype" and not op.inputs:
            op = _reader_of_state(player, same.value) or op
        if op and op.call < fault.call and code != "non_finite":
            op = None
    return op.location if op else None


def _reader_of_state(player: Player, output: Value) -> Op | None:
    """The user's operation that puts state of the output's dtype into the output."""
    tensors = player.snapshot().tensors().values()
    held = {storage_id(x) for x in tensors if x.dtype == output.data.dtype}
    ops = (op for op in ancestors([output]) if op.location and not op.written)
    return next((op for op in ops if any(x.memory in held for x in op.inputs)), None)
