"""Many starts: a rare one must not be final, and each env must draw its own."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch

from marlspec.checks.agents.sizing import with_envs
from marlspec.checks.replay import locating
from marlspec.checks.replay.factory import Sizes, core
from marlspec.checks.replay.play import Frame, Play
from marlspec.checks.replay.recorder import Watch
from marlspec.checks.replay.state import State, copied, name_in, state_of
from marlspec.checks.replay.tester import EnvTester
from marlspec.checks.runner import Check
from marlspec.problems import Problem

STARTS = 800  # a fault in one start of a hundred escapes once in 3,000 checks
SALTS = (0, 1, 2, 3, 4, 0)


def check_starts(tester: EnvTester) -> None:
    states: list[State] = []

    def script(play: Play) -> Iterator[Frame]:
        for salt in SALTS:
            play.reseed(salt)
            yield play.reset()
            states.append(copied(state_of(core(play.env))))
        play.reseed(len(SALTS))
        for _ in range(math.ceil(min(STARTS, 4 * tester.steps) / play.all.numel()) - len(SALTS)):
            yield play.reset()

    choices: list[Sizes] = [with_envs(tester, tester.sizes, 127), tester.sizes]
    for sizes in choices[choices[0] == choices[1] :]:
        states.clear()
        if not (play := tester.play(script, sizes, Watch())).faults:
            _check_own_draws(tester, play, states)
            return
        if play.calls:  # else the constructor takes no such batch
            locating.add_faults(tester, tester.play(script, sizes, Watch(outputs=True)), script)
            return


def _check_own_draws(tester: EnvTester, play: Play, states: list[State]) -> None:
    batch = play.all.shape
    if batch.numel() < 4 or tester.has("envs_identical", "seed_ignored", "envs_mixed"):
        return
    for path, first in states[0].items():
        values = [state.get(path, first) for state in states]
        if first.shape[: len(batch)] != batch or any(x.shape != first.shape for x in values):
            continue
        rows = torch.stack(values).reshape(
            len(values), batch.numel(), first[(0,) * len(batch)].numel()
        )
        goes_by_seed = torch.equal(rows[0], rows[-1]) and (rows != rows[0]).any()
        if goes_by_seed and (rows == rows[:, :1]).all():
            message = f"{name_in(path)} is random, but always the same in every env of the batch"
            hint = "draw with the env axis in the shape, rather than draw once and expand"
            tester.add(Problem("envs_identical", message, None, hint, "warning"), play.sizes)


CHECK = Check("starts", check_starts, needs=("seeding",))
