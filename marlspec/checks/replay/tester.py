"""Playing scripts on fresh envs, comparing two plays, and collecting what the checks find."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torchrl.envs import AutoResetTransform, EnvBase, TransformedEnv

from marlspec.checks.facts import MEANINGS, Fact
from marlspec.checks.replay.actions import Actions
from marlspec.checks.replay.comparing import differ
from marlspec.checks.replay.factory import EnvFactory, Sizes, core
from marlspec.checks.replay.locating import add_faults
from marlspec.checks.replay.play import Frame, Play
from marlspec.checks.replay.recorder import OWNERSHIP, Halt, Watch
from marlspec.checks.replay.specs import EnvSpecs, public
from marlspec.checks.report import Report
from marlspec.checks.runner import Skip, Tester
from marlspec.envs.functional import FunctionalEnv
from marlspec.layout.leaves import Leaf
from marlspec.problems import Problem

Script = Callable[[Play], Iterator[Frame]]
SHAPES = (
    *("missing_env_axis", "missing_agent_axis", "swapped_axes", "missing_trailing_one"),
    *("extra_axis", "wrong_shape", "size_dependent"),
)
# What a misplaced axis also causes where equal sizes let it through.
_ECHOES = ("envs_mixed", "reset_disturbs_others", "reset_incomplete")


def until_end(play: Play, actions: Actions, steps: int) -> Iterator[Frame]:
    """Steps up to the first in which any env ends."""
    for _ in range(steps):
        yield (frame := play.step(actions))
        if frame.ended.any():
            return


def episode(actions: Actions, steps: int, salt: int = 0, noise: int = 0) -> Script:
    def script(play: Play) -> Iterator[Frame]:
        play.reseed(salt, noise)
        yield play.reset()
        yield from until_end(play, actions, steps)

    return script


@dataclass(frozen=True)
class Episode:
    """One whole episode of the first tour."""

    style: str
    length: int
    terminated: bool


def has_groups(tester: EnvTester) -> bool:
    return not tester.is_built or bool(tester.specs.groups)


class EnvTester(Tester):
    """`sizes` are those at which the comparing checks run, and `length` is their step limit."""

    specs: EnvSpecs  # at the author's sizes

    def __init__(self, factory: EnvFactory, report: Report, seed: int, steps: int) -> None:
        super().__init__(report)
        self.factory, self.seed, self.steps = factory, seed, steps
        self.policy: Any = None
        self.promises: list[str] = []
        self.episodes: list[Episode] = []
        self.pace = 0.0  # seconds for one call of the env
        self.is_built = self.resets_itself = False
        self.sizes: Sizes = factory.sizes
        self.length = min(steps, 20)
        self._openings: dict[tuple[int, Actions], list[Frame]] = {}
        self._spare: Play | None = None  # its env serves again, since a reset makes it as new
        self.inconclusive = 0  # comparisons that a shifted random stream cut short
        self.steers = self.is_functional = self.carries_state = False
        self.actions: list[Leaf] = []  # of the latest run

    def learn(self, env: EnvBase, specs: EnvSpecs) -> None:
        self.specs, self.sizes, inner = specs, self.factory.sizes, core(env)
        self.is_functional = isinstance(env, FunctionalEnv)
        if isinstance(inner, FunctionalEnv):
            self.carries_state = type(inner).restart is not FunctionalEnv.restart
        parts = env.transform.modules() if isinstance(env, TransformedEnv) else ()
        self.resets_itself = any(isinstance(part, AutoResetTransform) for part in parts)
        self.is_built = True

    @property
    def affordable_calls(self) -> int:
        """About how many resets and steps the running check has time for."""
        return int(min(max(self.seconds_left, 0) / max(self.pace, 1e-6), 10**9))

    def every_row(self) -> Tensor:
        """A mask of all envs, provided that two plays from one seed can be compared."""
        return self.shared(EnvTester._every_row)

    def _every_row(self) -> Tensor:
        if self.affordable_calls < 36 * self.length:
            self.length = min(self.length, max(self.affordable_calls // 36, 3))
            reason = "they did not fit in the time budget; raise seconds="
            self.report.skipped[f"independence and later checks past step {self.length}"] = reason
        frames = self.opening(8)
        if differ(self, frames, episode(Actions(), 8)):
            raise Skip("the env does not repeat under one seed, so two runs cannot be compared")
        self._try_reuse()
        return torch.ones_like(frames[0].ended)

    def note(self, name: str, fact: Fact, by_group: Mapping[str, Fact]) -> None:
        self.report.facts[name] = fact
        if len(self.specs.groups) > 1:
            self.report.facts |= {f"{name}:{group}": own for group, own in by_group.items()}

    def fact(self, promise: str) -> Fact:
        """What is known of a fact, or why nothing is."""
        name, _, group = promise.partition(":")
        facts, skipped = self.report.facts, self.report.skipped
        if promise in facts or (name in facts and len(self.specs.groups) == 1):
            return facts.get(promise) or facts[name]
        if name in facts:
            return Fact(None, f"it does not apply to {group}")
        return Fact(None, skipped.get(name) or skipped.get("facts") or "the env has no group")

    def has(self, *codes: str) -> bool:
        return any(problem.code in codes for problem in self.found)

    def add(self, problem: Problem, sizes: Sizes | None = None) -> None:
        if sizes is not None:
            given = [*(f"{name}={size}" for name, size in sizes.items()), f"seed={self.seed}"]
            problem = replace(problem, reproduce=", ".join(given))
        check = "ownership" if problem.code in OWNERSHIP else problem.check
        problem = replace(problem, key=problem.key and public(problem.key), check=check)
        for i, known in enumerate(self.found):
            if known.key == problem.key and known.code in SHAPES and problem.key:
                if problem.code in SHAPES and known.check == "outputs":
                    self.found[i] = replace(problem, check="outputs")  # other sizes name it better
                if problem.code in (*SHAPES, *_ECHOES):
                    return
            if known.code == problem.code == "done_after_reset":
                return  # the other flags follow from the first
            if (known.code, known.key) == (problem.code, problem.key):
                if (known.severity, problem.severity) == ("warning", "error"):
                    self.found[i] = replace(problem, check=known.check)
                return
        self.found.append(problem)

    def run(self, sizes: Sizes | None = None, watch: Watch = Watch()) -> Play:
        return Play(
            self.factory, self.sizes if sizes is None else sizes, self.seed, watch, self.keep_time
        )

    def frames(self, play: Play, script: Script) -> Generator[Frame, None, None]:
        """The script's frames, until it ends or the env fails."""
        try:
            try:
                play.start()
                self.steers, self.actions = play.steers, play.specs.actions
                yield from script(play)
            finally:
                if play is not self._spare:
                    play.close()
        except Halt:
            pass
        except Skip:
            raise
        except Exception as error:
            play.crashed(error)

    def play(self, script: Script, sizes: Sizes | None, watch: Watch) -> Play:
        play = self.run(sizes, watch)
        for _ in self.frames(play, script):
            pass
        return play

    def sound(
        self, script: Script, watch: Watch = Watch(), reuse: bool = False
    ) -> Generator[Frame, None, None]:
        """The frames of a script that should not fail. If it does, so does the check."""
        play = (reuse and self._spare) or self.run(None, watch)
        yield from self.frames(play, script)
        if play.faults:
            watched = self.play(script, None, Watch(outputs=True))  # it names the fault better
            add_faults(self, watched if watched.halted else play, script)
            self.blocker = "the env failed in an earlier check"
            raise Skip("the env failed during this check")

    def opening(self, steps: int, salt: int = 0, actions: Actions = Actions()) -> list[Frame]:
        """The first frames of an episode on a fresh env, which several checks start from."""
        if (salt, actions) not in self._openings:
            self._openings[salt, actions] = list(self.sound(episode(actions, self.length, salt)))
        return self._openings[salt, actions][: steps + 1]

    def _try_reuse(self) -> None:
        """Keep one env for later plays, if it repeats the opening after another episode."""
        self._spare = self.run()
        list(self.sound(episode(Actions("held"), min(self.length, 10), 1), reuse=True))
        if differ(self, self.opening(10), episode(Actions(), 10), info=True, reuse=True):
            self._drop_spare()

    def close(self) -> None:
        super().close()
        self._drop_spare()
        self.report.facts = {name: self.fact(name) for name in MEANINGS} | self.report.facts

    def _drop_spare(self) -> None:
        if self._spare:
            self._spare.close()
        self._spare = None
