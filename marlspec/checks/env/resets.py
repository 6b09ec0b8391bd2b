"""A reset must restart the chosen envs, and leave nothing of their last episode."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor

from marlspec.checks.env.independence import WARM_UP
from marlspec.checks.env.outputs import first_rows
from marlspec.checks.replay import comparing
from marlspec.checks.replay.actions import Actions
from marlspec.checks.replay.play import Frame, Play
from marlspec.checks.replay.tester import EnvTester, Script, until_end
from marlspec.checks.runner import Check, Skip
from marlspec.problems import Problem

_LEAK = Problem(
    "episode_leak",
    "after a reset it depends on the last episode, in {row}",
    hint="restore all state in _reset; for a curriculum, ignore this code",
)
_STALE = Problem(
    "episode_leak",
    "after a reset it depends on an earlier reset, in {row}",
    hint="draw it again in _reset, unless it is meant to last across episodes",
    severity="warning",
)
_INCOMPLETE = Problem(
    "reset_incomplete",
    "after a reset it depends on the episode that it cut short, in {row}",
    hint="write to every row of the mask; x[mask].copy_() writes to a temporary copy",
)


def _second_episode(
    past: Actions, steps: int, rows: Tensor | None, then: Actions, length: int, salt: int = 0
) -> Script:
    """The frames after a reset of `rows` that followed some `steps` of another episode."""

    def script(play: Play) -> Iterator[Frame]:
        play.reseed(salt)
        play.reset()
        for _ in until_end(play, past, steps):
            pass
        play.reseed(1)
        yield play.reset(rows)
        yield from until_end(play, then, length)

    return script


def check_resets(tester: EnvTester) -> None:
    if tester.carries_state:
        raise Skip("the env defines restart(), which may keep values across episodes")
    rows, length = tester.every_row(), tester.length
    random, idle = Actions("random", 1), Actions("idle")

    def leaks(
        problem: Problem, past: Actions, steps: int, chosen: Tensor | None, then: Actions, salt: int
    ) -> bool:
        # Idle play goes on to the time limit, where a clock that was not rewound shows.
        follow = length if then is idle else min(length, 10)
        clean = _second_episode(past, 0, chosen, then, follow)
        lived = _second_episode(past, steps, chosen, then, follow, salt)
        return comparing.leak(tester, clean, lived, chosen, problem, list(tester.sound(clean)))

    # Both ways that TorchRL resets everything: with no input, and with a full mask.
    for past, chosen, then in ((random, None, idle), (Actions("highest"), rows, Actions())):
        if leaks(_LEAK, past, length, chosen, then, 0):
            return
    # Another first seed also shows what a reset never draws again.
    salt = 0 if leaks(_STALE, random, 0, None, random, 2) else 2
    if rows.numel() < 2:
        return
    if any(p.code == "envs_mixed" and p.severity == "error" for p in tester.found):
        tester.report.skipped["resets of some envs"] = "the envs must be independent first"
        return
    # As long a past as no env ends in, so that the rest can be left running.
    steps = len(tester.opening(length, salt)) - 2
    first = first_rows(rows, 1)
    for chosen, lived, then in ((~first, min(steps, WARM_UP), idle), (first, steps, Actions())):
        if leaks(_INCOMPLETE, Actions(), lived, chosen, then, salt):
            return


CHECK = Check("resets", check_resets, needs=("independence",), share=0.7)
