"""Playing scripts on fresh envs, comparing two plays, and collecting what the checks find."""

from __future__ import annotations

import copy
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torchrl.envs import AutoResetTransform, EnvBase, TransformedEnv

from marlspec.checks.blame import finders
from marlspec.checks.blame.aliases import handed_out
from marlspec.checks.blame.frames import Location
from marlspec.checks.blame.tape import Op
from marlspec.checks.facts import MEANINGS, Fact
from marlspec.checks.replay.actions import Actions
from marlspec.checks.replay.draws import Draw
from marlspec.checks.replay.factory import EnvFactory, Sizes, core
from marlspec.checks.replay.play import Frame, Play
from marlspec.checks.replay.recorder import OWNERSHIP, Fault, Halt, Watch
from marlspec.checks.replay.specs import EnvSpecs, public
from marlspec.checks.report import Report
from marlspec.checks.runner import Skip, Tester
from marlspec.envs.env_mask import grow
from marlspec.envs.functional import FunctionalEnv
from marlspec.layout.leaves import Leaf
from marlspec.problems import Key, Problem, dotted
from marlspec.validation.rules import align

Script = Callable[[Play], Iterator[Frame]]
SEEDS = 5
MIXED_HINT = "reduce over the agent or feature axis, and swap axes with permute, not reshape"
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
class Difference:
    """The first frame in which two plays differ: its keys, the likeliest cause first."""

    keys: list[Key]
    row: str
    frames: tuple[Frame, Frame]
    index: int

    @property
    def when(self) -> str:
        others = dict.fromkeys(dotted(public(key)) for key in self.keys[1:4])
        return self.frames[1].when + (f"; also in {', '.join(others)}" if others else "")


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
        if self.differ(frames, episode(Actions(), 8)):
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
            self.add_faults(watched if watched.halted else play, script)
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
        if self.differ(self.opening(10), episode(Actions(), 10), info=True, reuse=True):
            self._drop_spare()

    def close(self) -> None:
        super().close()
        self._drop_spare()
        self.report.facts = {name: self.fact(name) for name in MEANINGS} | self.report.facts

    def _drop_spare(self) -> None:
        if self._spare:
            self._spare.close()
        self._spare = None

    # Faults in one run

    def add_faults(self, play: Play, script: Script) -> None:
        for fault in play.faults:
            location = self.if_time(self.locate, play, script, fault)
            self.add(replace(fault.problem, location=location), play.sizes)

    def replay(self, play: Play, script: Script, fault: Fault) -> tuple[Play, Fault | None]:
        """The run again on a tape, and the same fault in it if that came back."""
        again = self.play(script, play.sizes, Watch(outputs=True, tape_until=fault.call))
        wanted = (fault.problem.code, fault.problem.key, fault.call)
        same = (f for f in again.faults if (f.problem.code, f.problem.key, f.call) == wanted)
        return again, next(same, None)

    def locate(self, play: Play, script: Script, fault: Fault) -> Location | None:
        code, op = fault.problem.code, None
        misshapen = (
            fault.leaf and fault.tensor is not None and fault.tensor.shape != fault.leaf.shape
        )
        if misshapen or code in (*OWNERSHIP, "non_finite", "wrong_dtype", "crash"):
            again, same = self.replay(play, script, fault)
            if same and same.tensor is not None and code in OWNERSHIP:
                key, user = (fault.problem.key or ("",))[-1], self.factory.user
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
        return (
            (op and op.location) or (fault.error and self.factory.user.raised(fault.error)) or None
        )

    # Differences between two runs

    def differ(
        self,
        base: Sequence[Frame],
        script: Script,
        rows: Tensor | None = None,
        info: bool = False,
        reuse: bool = False,
    ) -> Difference | None:
        """Where `script` first departs from the `base` frames, in the given rows.

        Nothing trains on "info" entries, so they count only with `info`, and failing all else.
        """
        minor = None
        with closing(self.sound(script, reuse=reuse)) as frames:
            for index, pair in enumerate(zip(base, frames)):
                if found := self.compare(*pair, rows, index):
                    return found
                if info and not minor:
                    minor = self.compare(*pair, rows, index, info=True)
        return minor

    def compare(
        self, a: Frame, b: Frame, rows: Tensor | None = None, index: int = 0, info: bool = False
    ) -> Difference | None:
        places: dict[Key, str] = {}
        for key, old in a.tensors.items():
            new = b.tensors.get(key, old)
            if self.specs.is_info(key) != info or old.ndim != new.ndim or torch.equal(old, new):
                continue
            if rows is not None and old.shape[: rows.ndim] != rows.shape:
                continue
            differs = finders.unequal(grow(old, new.shape), grow(new, old.shape))  # as if padded
            differs = differs if rows is None else differs & align(rows, differs)
            if differs.any():
                row = differs.nonzero()[0, : a.ended.ndim].tolist()
                places[key] = f"env {', '.join(map(str, row))}" if row else "the env"
        keys = self.specs.ranked(places)
        return Difference(keys, places[keys[0]], (a, b), index) if keys else None

    def draws(self, script: Script, until: int) -> list[list[Draw]]:
        with closing(self.sound(script, Watch(draws=True))) as frames:
            return [frame.draws for _, frame in zip(range(until + 1), frames)]

    def leak(
        self,
        first: Script,
        second: Script,
        rows: Tensor | None,
        problem: Problem,
        base: Sequence[Frame] = (),
    ) -> bool:
        """Report `problem` if the plays differ in `rows` though they drew the same numbers."""
        info = not any(self.specs.is_info(known.key) for known in self.found)
        usual = base or list(self.sound(first, reuse=True))
        found = self.differ(usual, second, rows, info, reuse=True)
        if found and self._spare:  # only fresh envs are evidence
            found = self.differ(base or list(self.sound(first)), second, rows, info)
        if found is None:
            return False
        if (sure := self._beyond_chance(first, second, rows, found)) is None:
            self.inconclusive += 1
            return False
        tester, found = sure
        key, message = found.keys[0], problem.message.format(row=found.row)
        problem = replace(problem, key=key, message=message, context=found.when)
        if problem.code == "envs_mixed" and rows is not None:
            op = self.if_time(tester._mixer, first, second, found, ~rows)
            problem = replace(problem, location=op.location if op else None)
        elif problem.code == "reset_disturbs_others" and rows is not None:
            op = self.if_time(tester._mixer, first, second, found, ~rows)
            if op and op.call == found.frames[1].call:  # the reset was sound, and a step mixes
                message = f"it changed in {found.row} when only other envs were in another state"
                problem = replace(problem, code="envs_mixed", message=message, hint=MIXED_HINT)
                problem = replace(problem, location=op.location)
        minor = self.specs.is_info(key)
        tester.add(replace(problem, severity="warning") if minor else problem, self.sizes)
        return not minor

    def _beyond_chance(
        self, first: Script, second: Script, rows: Tensor | None, found: Difference
    ) -> tuple[EnvTester, Difference] | None:
        """A difference that a shifted random stream does not explain, under this or a later seed.

        torch's draws are seen one by one, so equal records settle it. Other generators are seen
        once a step, and a sampler that rejects can shift and yet end in the same state.
        """
        coarse, horizon = None, found.index + 8
        for offset in range(SEEDS):
            tester = copy.copy(self)
            tester.seed += offset
            if offset:
                base = list(islice(tester.sound(first), horizon))
                if (again := tester.differ(base, second, rows)) is None:
                    continue
                found = again
            drawn = tester.draws(first, found.index)
            by_torch = all(source == "torch" for draws in drawn for source, _ in draws)
            if drawn != tester.draws(second, found.index):
                if not by_torch or self.inconclusive >= 2:
                    return None
            elif by_torch:
                return tester, found
            else:
                coarse = coarse or (tester, found)
        return coarse

    def _mixer(
        self, first: Script, second: Script, found: Difference, changed: Tensor
    ) -> Op | None:
        """The operation that let the `changed` rows reach the others."""
        runs = [
            self.play(script, None, Watch(tape_until=frame.call))
            for script, frame in zip((first, second), found.frames)
        ]
        if any(play.faults or play.calls != play.watch.tape_until for play in runs):
            return None
        for play, other in (runs[::-1], runs):
            value = play.last.values.get(found.keys[0])
            if op := value and finders.mixer(play.tape, other.tape, value, changed):
                return op
        return None
