"""From a fault in one play to its line, by playing it again on a tape."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from marlspec.checks.blame import finders
from marlspec.checks.blame.aliases import handed_out
from marlspec.checks.blame.frames import Location
from marlspec.checks.replay.factory import core
from marlspec.checks.replay.play import Play
from marlspec.checks.replay.recorder import OWNERSHIP, Fault, Watch

if TYPE_CHECKING:
    from marlspec.checks.replay.tester import EnvTester, Script


def add_faults(tester: EnvTester, play: Play, script: Script) -> None:
    for fault in play.faults:
        location = tester.if_time(locate, tester, play, script, fault)
        tester.add(replace(fault.problem, location=location), play.sizes)


def replay(
    tester: EnvTester, play: Play, script: Script, fault: Fault
) -> tuple[Play, Fault | None]:
    """The run again on a tape, and the same fault in it if that came back."""
    again = tester.play(script, play.sizes, Watch(outputs=True, tape_until=fault.call))
    wanted = (fault.problem.code, fault.problem.key, fault.call)
    same = (f for f in again.faults if (f.problem.code, f.problem.key, f.call) == wanted)
    return again, next(same, None)


def locate(tester: EnvTester, play: Play, script: Script, fault: Fault) -> Location | None:
    code, op = fault.problem.code, None
    misshapen = fault.leaf and fault.tensor is not None and fault.tensor.shape != fault.leaf.shape
    if misshapen or code in (*OWNERSHIP, "non_finite", "wrong_dtype", "crash"):
        again, same = replay(tester, play, script, fault)
        if same and same.tensor is not None and code in OWNERSHIP:
            key, user = (fault.problem.key or ("",))[-1], tester.factory.user
            if code == "output_overwritten" and (
                line := handed_out(again.tape, core(again.env), user, same.tensor, key)
            ):
                return line
            op = finders.writer(again.tape, same.tensor)
        elif same and code == "crash":
            op = finders.lone_match(again.tape.latest())
        elif same and same.value and same.leaf:
            op = finders.lone_match([same.value]) if misshapen else None
            op = op or finders.wrong_value(code, same.value, same.leaf)
            if op and op.call < fault.call and code != "non_finite":
                op = None  # state may rightly be kept in another form than the output's
    return (op and op.location) or (fault.error and tester.factory.user.raised(fault.error)) or None
