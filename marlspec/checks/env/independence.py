"""One env's actions, or its reset, must change no other env."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor

from marlspec.checks.env.outputs import first_rows
from marlspec.checks.replay import comparing
from marlspec.checks.replay.actions import Actions
from marlspec.checks.replay.comparing import MIXED_HINT
from marlspec.checks.replay.play import Frame, Play
from marlspec.checks.replay.tester import EnvTester, Script, episode, until_end
from marlspec.checks.runner import Check, Skip
from marlspec.problems import Problem

WARM_UP = 3
SHORT = 20
_MIXED = Problem(
    "envs_mixed",
    "it changed in {row} when only other envs acted differently",
    hint=MIXED_HINT,
)
_DISTURBED = Problem(
    "reset_disturbs_others",
    "it changed in {row} when only other envs were reset",
    hint='restart only the rows in tensordict["_reset"], and keep each counter per env',
)


def check_independence(tester: EnvTester) -> None:
    rows = tester.every_row()
    if rows.numel() < 2:
        raise Skip("it takes a batch of two or more envs")
    if () in tester.specs.splits:
        raise Skip("the envs in the batch have different specs")
    first, before = first_rows(rows, 1), tester.inconclusive
    if not (tester.steers and _actions_leak(tester, first)):
        _resets_leak(tester, first)
    if not tester.steers:
        tester.report.skipped["independence of actions"] = "the env samples its own actions"
    if tester.inconclusive > before and not tester.has("envs_mixed", "reset_disturbs_others"):
        reason = "how many random numbers one env draws depends on its play, and shifts the rest"
        tester.report.skipped["independence past a shifted random stream"] = reason


def _actions_leak(tester: EnvTester, first: Tensor) -> bool:
    pairs = {
        Actions("random"): (Actions("random", 1), Actions("lowest")),
        Actions("idle"): (Actions("highest"), Actions("held")),
    }
    length = tester.length  # one play of each pair goes to the end
    for usual, others in pairs.items():
        base, short = tester.opening(length, actions=usual), min(length, SHORT)
        trials = [
            (others[0], first, short),
            (others[0], ~first, length),
            (others[1], ~first, short),
        ]
        for other, changed, steps in trials:
            plain = episode(usual, steps)
            varied = episode(Actions(usual.style, other=other, where=changed), steps)
            if comparing.leak(tester, plain, varied, ~changed, _MIXED, base):
                return True
    return False


def _resets_leak(tester: EnvTester, first: Tensor) -> None:
    def script(chosen: Tensor | None, actions: Actions, steps: int) -> Script:
        def scripted(play: Play) -> Iterator[Frame]:
            play.reseed()
            play.reset()
            ended = list(until_end(play, Actions(), warm_up))[-1].ended if warm_up else ~play.all
            if chosen is not None and not ended.any():
                play.reset(chosen)
            play.reseed(1)  # the reset drew numbers, and the other play did not
            yield from () if ended.any() else until_end(play, actions, steps)

        return scripted

    warm_up = len(tester.opening(WARM_UP + 1)) - 2  # stop short of the first end
    # Idle play goes on to the time limit, where a clock that all envs share shows.
    trials = (
        (first, Actions("idle"), tester.length),
        (~first, Actions(), min(tester.length, SHORT)),
    )
    for chosen, actions, steps in trials:
        usual, varied = script(None, actions, steps), script(chosen, actions, steps)
        if comparing.leak(tester, usual, varied, ~chosen, _DISTURBED):
            return


CHECK = Check("independence", check_independence, needs=("sizes",), share=0.7)
