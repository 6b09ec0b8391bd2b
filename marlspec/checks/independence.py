"""One env's actions, or its reset, must change no other env."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor

from marlspec.checks.outputs import first_rows
from marlspec.checks.probing.actions import Actions
from marlspec.checks.probing.lab import Lab, Script, episode, until_end
from marlspec.checks.probing.run import Frame, Run
from marlspec.checks.probing.subject import Skip
from marlspec.problems import Problem

WARM_UP = 3
_MIXED = Problem(
    "envs_mixed",
    "it changed in {row} when only other envs acted differently",
    hint="reduce over the agent or feature axis, and swap axes with permute, not reshape",
)
_DISTURBED = Problem(
    "reset_disturbs_others",
    "it changed in {row} when only other envs were reset",
    hint='restart only the rows in tensordict["_reset"], and keep each counter per env',
)


def every_row(lab: Lab) -> Tensor:
    """A mask of all envs, provided that two plays from one seed can be compared."""
    if lab.rows is None:
        frames = lab.opening(8)
        if lab.differ(frames, episode(Actions(), 8)):
            raise Skip("the env does not repeat under one seed, so two runs cannot be compared")
        lab.rows = frames[0].ended.new_ones(frames[0].ended.shape)
    return lab.rows


def check_independence(lab: Lab) -> None:
    rows = every_row(lab)
    if rows.numel() < 2:
        raise Skip("it takes a batch of two or more envs")
    if () in lab.contract.splits:
        raise Skip("the envs in the batch have different specs")
    first, before = first_rows(rows, 1), lab.inconclusive
    if not (lab.steers and _actions_leak(lab, first)):
        _resets_leak(lab, first)
    if not lab.steers:
        lab.report.skipped["independence of actions"] = "the env samples its own actions"
    if lab.inconclusive > before and not lab.has("envs_mixed", "reset_disturbs_others"):
        reason = "how many random numbers one env draws depends on its play, and shifts the rest"
        lab.report.skipped["independence past a shifted random stream"] = reason


def _actions_leak(lab: Lab, first: Tensor) -> bool:
    pairs = {
        Actions("random"): (Actions("random", 1), Actions("lowest")),
        Actions("idle"): (Actions("highest"), Actions("held")),
    }
    for usual, others in pairs.items():
        plain = episode(usual, lab.length)
        base = lab.opening(lab.length) if usual == Actions() else list(lab.sound(plain))
        for other, changed in [(others[0], first), (others[0], ~first), (others[1], ~first)]:
            varied = episode(Actions(usual.style, other=other, where=changed), lab.length)
            if lab.leak(plain, varied, ~changed, _MIXED, base):
                return True
    return False


def _resets_leak(lab: Lab, first: Tensor) -> None:
    def script(chosen: Tensor | None, actions: Actions) -> Script:
        def play(run: Run) -> Iterator[Frame]:
            run.reseed()
            run.reset()
            ended = list(until_end(run, Actions(), warm_up))[-1].ended if warm_up else ~run.all
            if chosen is not None and not ended.any():
                run.reset(chosen)
            run.reseed(1)  # the reset drew numbers, and the other play did not
            yield from () if ended.any() else until_end(run, actions, lab.length)

        return play

    warm_up = len(lab.opening(WARM_UP + 1)) - 2  # stop short of the first end
    for chosen, actions in ((first, Actions("idle")), (~first, Actions())):
        if lab.leak(script(None, actions), script(chosen, actions), ~chosen, _DISTURBED):
            return
