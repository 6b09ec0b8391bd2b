"""The tester of an env, which builds plays of the right length and caches their results."""

from __future__ import annotations

from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, NoReturn

import torch
from torchrl.envs import AutoResetTransform, EnvBase

from marlspec._frames import owner
from marlspec.envs.drivers.eager import driver_of
from marlspec.envs.env import Env
from marlspec.envs.functional import FunctionalEnv
from marlspec.harness.draws import seed_globals
from marlspec.harness.experiments import Experiment, Plan
from marlspec.harness.findings import Blocks, Finding, Skip, if_time
from marlspec.harness.plays.actions import ALL, RANDOM, STYLES, Actions, Style
from marlspec.harness.plays.factory import (
    EnvFactory,
    NotAnEnv,
    declarations,
    discard,
    transforms_of,
)
from marlspec.harness.plays.imported import games_of
from marlspec.harness.plays.locating import located
from marlspec.harness.plays.monitor import problems_of
from marlspec.harness.plays.play import (
    STAGGERED,
    Move,
    Play,
    Reset,
    Seed,
    Sizes,
    episode,
    in_styles,
)
from marlspec.harness.plays.player import Player, samples_itself
from marlspec.harness.plays.result import USUAL, VALIDATING, Capture, Frame, PlayResult
from marlspec.harness.plays.unseen import Unseen
from marlspec.harness.scheduler import Budget, Tester
from marlspec.layout.reading import base_of
from marlspec.layout.validation.foreign import EnvSpecs, public
from marlspec.problems import Problem, SpecError

STEPS = 200  # the most in one episode, unless the user says otherwise
FEW_STEPS = 8  # of a play that only has to show how episodes begin
ENDLESS_STEPS = 20  # of a play of an env whose episodes never end
MAX_KEPT_BYTES = 2**27


@dataclass(frozen=True)
class Traits:
    """What kind of env it is.

    Attributes:
        specs: The env's specs, at the author's sizes.
        library: "pettingzoo" or "gymnasium" for an imported game.
        steers: Whether the checker chooses the actions. It cannot if only the env knows which
            are legal.
        carries_state: Whether the env defines `restart`, and so may keep values across episodes.
        takes_turns: Whether its layout declares turns, as that of an imported AEC game does.
        split_roles: An imported game's groups that have one role, and differ only in their spaces.
    """

    specs: EnvSpecs
    library: str | None
    is_functional: bool
    steers: bool
    carries_state: bool
    resets_itself: bool
    validates_itself: bool
    takes_turns: bool
    takes_any_batch: bool
    split_roles: set[str]
    promises: list[str]
    has_rules: bool

    @classmethod
    def of(cls, env: EnvBase, promises: list[str], has_rules: bool = False) -> Traits:
        specs, base = EnvSpecs(env), base_of(env)
        restarts = (
            isinstance(base, FunctionalEnv) and type(base).restart is not FunctionalEnv.restart
        )
        return cls(
            specs,
            library=next((game.library for game in games_of(base)), None),
            is_functional=isinstance(env, FunctionalEnv),
            steers=bool(specs.actions) and not samples_itself(env, specs),
            carries_state=restarts,
            resets_itself=any(isinstance(x, AutoResetTransform) for x in transforms_of(env)),
            validates_itself=isinstance(env, Env) and driver_of(env).plan.level == "full",
            takes_turns=any(leaf.turn for leaf in specs.actions),
            takes_any_batch=not env.batch_locked,
            split_roles=base.split_roles() if games_of(base) else set(),
            promises=promises,
            has_rules=has_rules,
        )


@dataclass(frozen=True)
class Episode:
    """An episode that ended during the validated play."""

    style: Style
    length: int
    terminated: bool


@dataclass(frozen=True)
class Options:
    """What the user asked for. With `steps` None, `long_play` may go past the usual limit."""

    seed: int = 0
    steps: int | None = None
    policy: Any = None
    promises: Collection[str] = ()
    rules: Collection[Callable[..., Any]] = ()


class EnvTester(Tester):
    """Builds the envs, and runs each play once for all the checks that ask for it.

    Attributes:
        traits: Set by `start`. None until then, and if the env cannot be built.
        sizes: The author's, until the check `sizes` makes each differ from every other axis.
    """

    def __init__(
        self,
        factory: EnvFactory,
        options: Options,
        ignored: Collection[str] = (),
        budget: Budget | None = None,
    ) -> None:
        super().__init__(factory.name, options.seed, ignored, budget)
        self.factory, self.options = factory, options
        self.traits: Traits | None = None
        self.sizes, self.unseen = factory.sizes, Unseen()
        self._results: dict[tuple[Play, Capture, bool], PlayResult] = {}
        self._used: Player | None = None

    def start(self) -> None:
        """Build a first env, and read what kind it is."""
        factory, env = self.factory, None
        seed_globals(self.seed)
        try:
            env = factory.first()
            declared = declarations(env)
        except NotAnEnv as error:
            raise SpecError(error.problems) from None
        except (Exception, SystemExit) as error:
            is_refusal = isinstance(error, SpecError) and error.problems[0].code == "bad_argument"
            # The caller's mistake: a promise that is no fact, or arguments that the env refuses.
            if is_refusal and (env is not None or factory.sizes or factory.kwargs):
                raise
            reason = "the env could not be built"
            raise Skip(reason, [*problems_of(error), Blocks(reason)]) from None
        try:
            self.traits = Traits.of(env, *declared)
        finally:
            if factory.instance is None:
                discard(env)

    @property
    def env(self) -> Traits:
        assert self.traits is not None  # else `specs` has blocked the other checks
        return self.traits

    @property
    def specs(self) -> EnvSpecs:
        return self.env.specs

    @property
    def specs_at_sizes(self) -> EnvSpecs:
        self.frames(self.beginning())
        specs = self.result(self.beginning()).outer_specs
        assert specs is not None  # or the play would have failed
        return specs

    @property
    def promises(self) -> list[str]:
        own = self.traits.promises if self.traits else []
        return list(dict.fromkeys([*own, *self.options.promises]))

    def is_harmless(self, problem: Problem) -> bool:
        is_spare = self.traits is not None and self.specs.is_spare(problem.key)
        return super().is_harmless(problem) or (is_spare and problem.check in ("outputs", "sizes"))

    def completed(self, problem: Problem) -> Problem:
        if not problem.reproduce:
            problem = self.found_at(self.sizes, problem)
        is_own = problem.location is not None and owner(problem.location[0]) == "user"
        location = problem.location if is_own else None
        return replace(problem, key=problem.key and public(problem.key), location=location)

    def found_at(self, sizes: Sizes, problem: Problem, seed: int | None = None) -> Problem:
        """The problem, with these sizes and this seed as the way to reproduce it."""
        given = sizes.but({"seed": self.seed if seed is None else seed})
        return replace(problem, reproduce=str(given))

    # Validated play at the author's sizes

    def validated(self, whole: bool) -> PlayResult:
        """The result of a validated play: of `whole` episodes, or of a few steps and resets.

        In an env with no layout, only this play can show which flags are action masks.
        """
        factory, play = self.factory, self.validated_play(whole)
        result = self.result(play, VALIDATING)
        if seen := result.specs:
            masks = (x.key for x in self.specs.of("action_mask") if x.key in seen.leaves)
            for key in [key for key in masks if seen.leaves[key].kind != "action_mask"]:
                factory.disowned.add(key)
                self.specs.disown(key)
        if result.halted and self.specs.lookalikes and not factory.heeds_lookalikes:
            factory.heeds_lookalikes = True
            self._results.clear()
            self.close()
            factory.heeds_lookalikes = not (heeding := self.result(play, VALIDATING)).halted
            return heeding if factory.heeds_lookalikes else result
        return result

    def validated_play(self, whole: bool) -> Play:
        """The play for `validated`. Random actions end episodes by events, idle ones by time."""
        limits: dict[Style, int] = {"mixed": self.steps}
        if self.specs.batch_size.numel() < 2 * len(STYLES):
            limits = dict.fromkeys(STYLES, max(self.steps // 4, 1)) | {"random": self.steps}
        episodes = (Seed(1), Reset(), Reset(ALL), *in_styles(limits | {"idle": self.steps}))
        return self.play(*(episodes if whole else STAGGERED), sizes=self.factory.sizes)

    @cached_property
    def episodes(self) -> list[Episode]:
        return list(episodes_in(self.validated(whole=True).frames))

    def finding_length(self) -> Experiment:
        """A check yields this before it reads `length`, so that the scheduler knows the cost."""

        def play() -> list[Finding]:
            _ = self.episodes
            return []

        return Experiment("of whole episodes", partial(self.validated_steps, True), play)

    def validated_experiments(self, judge: Callable[[bool], Iterable[Finding]]) -> Plan:
        """One for each validated play. `judge` is told whether it is that of whole episodes."""
        for name, whole in (("of the first steps", False), ("of whole episodes", True)):
            yield Experiment(name, partial(self.validated_steps, whole), partial(judge, whole))

    def validated_steps(self, whole: bool) -> int:
        """The most steps that `validated` still has to play."""
        play = self.validated_play(whole)
        return 0 if self._known(play, VALIDATING, True) else play.steps

    # How much to play

    @property
    def steps(self) -> int:
        """The most steps that one episode may take."""
        return self.options.steps or STEPS

    @property
    def length(self) -> int:
        """The steps that a play needs to reach an episode's end."""
        return self.at_most(max((x.length + 2 for x in self.episodes), default=ENDLESS_STEPS))

    def at_most(self, steps: int) -> int:
        return min(self.steps, steps)

    # Plays

    def play(self, *moves: Move, sizes: Sizes | None = None) -> Play:
        return Play(self.sizes if sizes is None else sizes, self.seed, moves)

    def whole_episode(self, actions: Actions = RANDOM, subseed: int = 0) -> Play:
        """A play of one episode. Most checks start from its result."""
        return self.play(*episode(self.length, actions, subseed))

    def beginning(self, actions: Actions = RANDOM) -> Play:
        """A play of the first few steps of that episode."""
        return self.play(*episode(self.at_most(FEW_STEPS), actions))

    def steps_before_an_end(self, play: Play) -> int:
        """The number of the play's steps in which no env ends."""
        return sum(not frame.ended.any() for frame in self.frames(play)[1:])

    def player(self, sizes: Sizes, capture: Capture = USUAL, seed: int | None = None) -> Player:
        """A fresh env, for an experiment that does something between the moves."""
        seed = self.seed if seed is None else seed
        return Player(self.factory, sizes, seed, capture, self.budget, self.unseen)

    def run(self, play: Play, capture: Capture = USUAL) -> PlayResult:
        """Run the play on a fresh env. The result holds any faults, and is not cached."""
        with self.player(play.sizes, capture, play.seed) as player:
            frames = list(player.perform(play))
        return player.result(play, frames)

    def result(self, play: Play, capture: Capture = USUAL) -> PlayResult:
        """Like `run`, but cached for all checks."""
        if (result := self._known(play, capture, True)) is None:
            self._keep((play, capture, True), result := self.run(play, capture))
        return result

    def frames(self, play: Play, fresh: bool = True) -> list[Frame]:
        """The cached frames of a play that should not fail. If it does, this ends the check.

        With `fresh` False, an env that has played before may be reused, which saves a build.
        """
        if (result := self._known(play, USUAL, fresh)) is None:
            with self._lending(play, USUAL, fresh) as player:
                frames = list(player.perform(play))
            self._keep((play, USUAL, fresh), result := player.result(play, frames))
        if result.faults and not fresh:  # only a fresh env is evidence
            return self.frames(play)
        if result.faults:
            self.fail(result)
        return result.frames

    def stream(
        self, play: Play, capture: Capture = USUAL, fresh: bool = True
    ) -> Generator[Frame, None, None]:
        """Like `frames`, but yields each as it is played, caches none, and may be left early."""
        if (result := self._known(play, capture, fresh)) and not result.faults:
            yield from result.frames
            return
        count = 0
        with self._lending(play, capture, fresh) as player:
            for frame in player.perform(play):
                count += 1
                yield frame
        if player.monitor.faults and not fresh:
            with closing(self.stream(play, capture)) as frames:
                yield from islice(frames, count, None)
        elif player.monitor.faults:
            self.fail(player.result(play, []))

    def fail(self, result: PlayResult) -> NoReturn:
        """End the check with the faults of a play that was not validated."""
        validated = if_time(self.run, result.play, VALIDATING)  # it names a fault better
        if validated and validated.halted:
            result = validated
        raise Skip(
            "the env failed during this check",
            [*self.problems_in(result), Blocks("the env failed in an earlier check")],
        )

    def problems_in(
        self, result: PlayResult, wanted: Callable[[str], bool] = lambda code: True
    ) -> list[Problem]:
        """The result's faults that have a wanted code, as problems with their lines."""
        play, faults = result.play, [x for x in result.faults if wanted(x.problem.code)]
        found = (located(self.player, play, fault) for fault in faults)
        return [self.found_at(play.sizes, problem, play.seed) for problem in found]

    @contextmanager
    def _lending(self, play: Play, capture: Capture, fresh: bool) -> Iterator[Player]:
        """A player for the play. If it has no fault, it is kept for a later play to reuse."""
        player = self._used
        if fresh or player is None or (player.sizes, player.capture) != (play.sizes, capture):
            player = self.player(play.sizes, capture, play.seed)
        else:
            self._used = None
            player.rewind(play.seed)
        try:
            yield player
        finally:
            if capture == USUAL and player.is_built and not player.monitor.faults:
                self.close()
                self._used = player
            else:
                player.close()

    def _known(self, play: Play, capture: Capture, fresh: bool) -> PlayResult | None:
        return self._results.get((play, capture, True)) or self._results.get((play, capture, fresh))

    def _keep(self, key: tuple[Play, Capture, bool], result: PlayResult) -> None:
        kept = result.bytes
        for other in reversed(list(self._results)):
            kept += self._results[other].bytes
            if kept > MAX_KEPT_BYTES and not other[1].outputs:
                del self._results[other]
        self._results[key] = result

    def close(self) -> None:
        if self._used is not None:
            self._used.close()
        self._used = None


def episodes_in(frames: list[Frame]) -> Iterator[Episode]:
    for frame in frames:
        if frame.actions is not None and frame.ended.any():
            ended, ages = frame.ended.flatten(), frame.age.flatten()
            is_cut = frame.tensors.get(("truncated",), torch.zeros_like(ended))
            is_cut = is_cut.reshape(len(ended), -1).any(-1)
            for row in ended.nonzero().flatten().tolist():
                yield Episode(frame.actions.style_in(row), int(ages[row]), not is_cut[row])


def has_groups(tester: EnvTester) -> bool:
    return tester.traits is None or bool(tester.specs.groups)
