"""A reset must restart the chosen envs, and leave nothing of their last episode."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

from torch import Tensor

from marlspec.checks.independence import WARM_UP, every_row
from marlspec.checks.outputs import first_rows
from marlspec.checks.probing.actions import Actions
from marlspec.checks.probing.lab import Difference, Lab, Script, episode, until_end
from marlspec.checks.probing.run import Frame, Run
from marlspec.checks.probing.subject import Skip
from marlspec.problems import Problem


def _second_episode(
    past: Actions, steps: int, rows: Tensor | None, then: Actions, length: int, salt: int = 0
) -> Script:
    """The frames after a reset of `rows` that followed some `steps` of another episode."""

    def script(run: Run) -> Iterator[Frame]:
        run.reseed(salt)
        run.reset()
        for _ in until_end(run, past, steps):
            pass
        run.reseed(1)
        yield run.reset(rows)
        yield from until_end(run, then, length)

    return script


def check_resets(lab: Lab) -> None:
    if lab.carries_state:
        raise Skip("the env defines restart(), which may keep values across episodes")
    rows, length = every_row(lab), lab.length
    random, idle = Actions("random", 1), Actions("idle")

    def leak(
        past: Actions, steps: int, chosen: Tensor | None, then: Actions, salt: int = 0
    ) -> Difference | None:
        clean = _second_episode(past, 0, chosen, then, length)
        return lab.leak(clean, _second_episode(past, steps, chosen, then, length, salt), chosen)

    def report(
        code: str, found: Difference, cause: str, hint: str, severity: Literal["error", "warning"]
    ) -> None:
        message = f"after a reset it depends on {cause}, in {found.row}"
        lab.add(Problem(code, message, found.keys[0], hint, severity, None, found.when), lab.sizes)

    # Both ways that TorchRL resets everything: with no input, and with a full mask.
    for past, chosen, then in ((random, None, idle), (Actions("highest"), rows, Actions())):
        if found := leak(past, length, chosen, then):
            hint = "restore all state in _reset; for a curriculum, ignore this code"
            return report("episode_leak", found, "the last episode", hint, "error")
    if stale := leak(random, 0, None, random, salt=2):
        hint = "draw it again in _reset, unless it is meant to last across episodes"
        report("episode_leak", stale, "an earlier reset", hint, "warning")
    if rows.numel() < 2:
        return None
    if lab.has("envs_mixed"):
        lab.report.skipped["resets of some envs"] = "the envs must be independent first"
        return None
    # As long a past as no env ends in, so that the rest can be left running.
    steps = len(list(lab.sound(episode(random, length, salt=0 if stale else 2)))) - 2
    first = first_rows(rows, 1)
    for chosen, lived, then in ((~first, min(steps, WARM_UP), idle), (first, steps, Actions())):
        if found := leak(random, lived, chosen, then, 0 if stale else 2):
            hint = "write to every row of the mask; x[mask].copy_() writes to a temporary copy"
            return report("reset_incomplete", found, "the episode that it cut short", hint, "error")
    return None
