"""One env's actions, or its reset, must change no other env."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor

from marlspec.checks.env.outputs import first_rows
from marlspec.checks.replay.actions import Actions
from marlspec.checks.replay.play import Frame, Play
from marlspec.checks.replay.tester import EnvTester, Script, episode, until_end
from marlspec.checks.runner import Check, Skip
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


def every_row(tester: EnvTester) -> Tensor:
    """A mask of all envs, provided that two plays from one seed can be compared."""
    if tester.rows is None:
        frames = tester.opening(8)
        if tester.differ(frames, episode(Actions(), 8)):
            raise Skip("the env does not repeat under one seed, so two runs cannot be compared")
        tester.try_reuse()
        tester.rows = frames[0].ended.new_ones(frames[0].ended.shape)
    return tester.rows


def check_independence(tester: EnvTester) -> None:
    rows = every_row(tester)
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
    for usual, others in pairs.items():
        plain = episode(usual, tester.length)
        base = tester.opening(tester.length, actions=usual)
        for other, changed in [(others[0], first), (others[0], ~first), (others[1], ~first)]:
            varied = episode(Actions(usual.style, other=other, where=changed), tester.length)
            if tester.leak(plain, varied, ~changed, _MIXED, base):
                return True
    return False


def _resets_leak(tester: EnvTester, first: Tensor) -> None:
    def script(chosen: Tensor | None, actions: Actions) -> Script:
        def scripted(play: Play) -> Iterator[Frame]:
            play.reseed()
            play.reset()
            ended = list(until_end(play, Actions(), warm_up))[-1].ended if warm_up else ~play.all
            if chosen is not None and not ended.any():
                play.reset(chosen)
            play.reseed(1)  # the reset drew numbers, and the other play did not
            yield from () if ended.any() else until_end(play, actions, tester.length)

        return scripted

    warm_up = len(tester.opening(WARM_UP + 1)) - 2  # stop short of the first end
    for chosen, actions in ((first, Actions("idle")), (~first, Actions())):
        if tester.leak(script(None, actions), script(chosen, actions), ~chosen, _DISTURBED):
            return


CHECK = Check("independence", check_independence, needs=("sizes",))
