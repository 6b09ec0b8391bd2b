"""What a check of an env is given: plays of the right length, and their shared records."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, NoReturn

from torchrl.envs import AutoResetTransform, EnvBase

from marlspec._frames import owner
from marlspec.envs.drivers.eager import driver_of
from marlspec.envs.env import Env
from marlspec.envs.functional import FunctionalEnv
from marlspec.harness.findings import Blocks
from marlspec.harness.plays.actions import RANDOM, REST, Actions, Change, Style
from marlspec.harness.plays.factory import EnvFactory, transforms_of
from marlspec.harness.plays.imported import games_of
from marlspec.harness.plays.locating import located
from marlspec.harness.plays.play import STAGGERED, Move, Play, Sizes, episode
from marlspec.harness.plays.player import Player, samples_itself
from marlspec.harness.plays.result import USUAL, VALIDATING, Attention, Frame, Record
from marlspec.harness.plays.unseen import Sightings
from marlspec.harness.scheduler import Depth, Skip, Tester, if_time
from marlspec.layout.reading import base_of
from marlspec.layout.validation.foreign import EnvSpecs, public
from marlspec.problems import Problem

STEPS = 200  # the most in one episode, unless the user says otherwise
SMALL_STEPS = 2  # the second shows what the first left behind
EXPERIMENT_STEPS = 4000  # that one experiment may plan, when there is no budget
EPISODES = 16  # about as many as all checks play, when each goes through a whole one
OVERHEAD = 0.0005  # seconds that the checker itself spends on a step
MAX_KEPT_BYTES = 2**27


@dataclass(frozen=True)
class Traits:
    """What kind of env it is.

    Attributes:
        specs: At the author's sizes.
        library: "pettingzoo" or "gymnasium" for an imported game.
        steers: Whether the checker chooses the actions; not so where only the env knows the
            legal ones.
        carries_state: Whether it says that it keeps values across episodes.
        takes_turns: Whether it is an imported game in which one agent moves at a time.
        split_roles: The groups of an imported game that are apart only by their spaces.
    """

    specs: EnvSpecs
    library: str | None
    is_functional: bool
    steers: bool
    carries_state: bool
    resets_itself: bool
    validates_itself: bool
    takes_turns: bool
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
            takes_turns=any(game.turns for game in games_of(base)),
            split_roles=base.split_roles() if games_of(base) else set(),
            promises=promises,
            has_rules=has_rules,
        )


@dataclass(frozen=True)
class Episode:
    """One that the check `outputs` played to its end."""

    style: Style
    length: int
    terminated: bool


@dataclass(frozen=True)
class Options:
    """What the user asked for. With `steps` None, long play may go past the usual limit."""

    seed: int = 0
    steps: int | None = None
    policy: Any = None
    promises: Collection[str] = ()
    rules: Collection[Callable[..., Any]] = ()


class EnvTester(Tester):
    """The first three checks each leave one thing here for the rest.

    Attributes:
        traits: From `specs`; None if the env cannot be built.
        episodes: From `outputs`.
        sizes: From `sizes`. They are the author's, with each made unlike any other axis.
    """

    def __init__(
        self,
        factory: EnvFactory,
        options: Options,
        ignored: Collection[str] = (),
        seconds: float = math.inf,
    ) -> None:
        super().__init__(factory.name, ignored, seconds)
        self.factory, self.options = factory, options
        if "out_of_range" in ignored:  # then the monitor alone judges values, and lets play go on
            factory.game_validation = "shapes"
        self.traits: Traits | None = None
        self.episodes: list[Episode] = []
        self.sizes, self.sightings = factory.sizes, Sightings()
        self._records: dict[tuple[Play, Attention, bool], Record] = {}
        self._used: Player | None = None

    @property
    def env(self) -> Traits:
        assert self.traits is not None  # else `specs` has blocked the other checks
        return self.traits

    @property
    def specs(self) -> EnvSpecs:
        return self.env.specs

    @property
    def specs_at_sizes(self) -> EnvSpecs:
        self.frames(self.opening())
        specs = self.record(self.opening()).outer_specs
        assert specs is not None  # or the opening would have failed
        return specs

    @property
    def promises(self) -> list[str]:
        own = self.traits.promises if self.traits else []
        return list(dict.fromkeys([*own, *self.options.promises]))

    def completed(self, problem: Problem) -> Problem:
        if not problem.reproduce:
            problem = self.found_at(self.sizes, problem)
        is_own = problem.location is not None and owner(problem.location[0]) == "user"
        location = problem.location if is_own else None
        return replace(problem, key=problem.key and public(problem.key), location=location)

    def found_at(self, sizes: Sizes, problem: Problem, seed: int | None = None) -> Problem:
        """For a problem that shows at other sizes than the tester's, or under another seed."""
        given = sizes.but({"seed": self.options.seed if seed is None else seed})
        return replace(problem, reproduce=str(given))

    # How much to play

    def first_record(self) -> Record:
        """Three steps and the staggered resets, validated at the author's sizes."""
        return self.record(self.play(*STAGGERED, sizes=self.factory.sizes), VALIDATING)

    @cached_property
    def pace(self) -> float:
        """The seconds of the fastest step, which other work on the machine disturbs least."""
        frames = self.first_record().frames
        return min((frame.seconds for frame in frames if not frame.is_reset), default=0)

    @property
    def is_small(self) -> bool:
        return self.depth is Depth.SMALL

    @property
    def is_thorough(self) -> bool:
        """Under a budget this has a round of its own."""
        return self.depth >= Depth.THOROUGH or not self.clock.has_budget

    @property
    def allowance(self) -> float:
        """The seconds that one experiment may plan to take."""
        return max(self.clock.left / 2, 0)

    @property
    def affordable_steps(self) -> int:
        if not self.clock.has_budget:
            return EXPERIMENT_STEPS
        return int(self.allowance / (self.pace + OVERHEAD))

    @property
    def steps(self) -> int:
        """The most of one episode."""
        return self.options.steps or STEPS

    @cached_property
    def step_limit(self) -> int:
        """`steps`, halved until all checks have time for an episode that long."""
        seconds, limit = self.clock.left_in_all, self.steps
        while limit >= 6 and EPISODES * limit * (self.pace + OVERHEAD) > seconds:
            limit //= 2
        return limit

    @property
    def length(self) -> int:
        """The steps of a play that is to reach an episode's end, as far as this turn goes."""
        if self.is_small:
            return min(SMALL_STEPS, self.steps)
        # Where no episode ends, there is no time limit to reach.
        longest = max((episode.length + 2 for episode in self.episodes), default=20)
        return min(longest, self.step_limit)

    def few(self, thorough: int) -> int:
        """The steps of a play that need not reach the end: this many if thorough, and else 2."""
        return min(self.length, thorough if self.is_thorough else SMALL_STEPS)

    # Plays

    def play(self, *moves: Move, sizes: Sizes | None = None) -> Play:
        return Play(self.sizes if sizes is None else sizes, self.options.seed, moves)

    def opening(self, actions: Actions = RANDOM, salt: int = 0) -> Play:
        """One episode, whose record most checks start from."""
        return self.play(*episode(self.length, actions, salt))

    def opening_with_others_changed(self) -> Play:
        """Its twin, in which all envs but the first take other actions."""
        return self.opening(Actions(change=Change(Actions(salt=1), REST)))

    def steps_before_an_end(self) -> int:
        """How many the opening has in which no env ends."""
        return sum(not frame.ended.any() for frame in self.frames(self.opening())[1:])

    def player(self, sizes: Sizes, attention: Attention = USUAL, seed: int | None = None) -> Player:
        """A fresh env, for an experiment that steps in between the moves."""
        seed = self.options.seed if seed is None else seed
        return Player(self.factory, sizes, seed, attention, self.clock, self.sightings)

    def run(self, play: Play, attention: Attention = USUAL) -> Record:
        """A record from a fresh env, with any faults. It is not kept."""
        with self.player(play.sizes, attention, play.seed) as player:
            frames = list(player.perform(play))
        return player.record(play, frames)

    def record(self, play: Play, attention: Attention = USUAL) -> Record:
        """The same, run once for all checks that ask."""
        if (record := self._known(play, attention, True)) is None:
            self._keep((play, attention, True), record := self.run(play, attention))
        return record

    def frames(self, play: Play, fresh: bool = True) -> list[Frame]:
        """The shared frames of a play that should not fail. If it does, so does the check.

        Unless it must be `fresh`, an env that has played before saves building one.
        """
        if (record := self._known(play, USUAL, fresh)) is None:
            with self._lending(play, USUAL, fresh) as player:
                frames = list(player.perform(play))
            self._keep((play, USUAL, fresh), record := player.record(play, frames))
        if record.faults and not fresh:  # only a fresh env is evidence
            return self.frames(play)
        if record.faults:
            self.fail(record)
        return record.frames

    def stream(
        self, play: Play, attention: Attention = USUAL, fresh: bool = True
    ) -> Generator[Frame, None, None]:
        """Those frames as they are played: none is kept, and the reader may stop early."""
        if (record := self._known(play, attention, fresh)) and not record.faults:
            yield from record.frames
            return
        count = 0
        with self._lending(play, attention, fresh) as player:
            for frame in player.perform(play):
                count += 1
                yield frame
        if player.monitor.faults and not fresh:
            with closing(self.stream(play, attention)) as frames:
                yield from islice(frames, count, None)
        elif player.monitor.faults:
            self.fail(player.record(play, []))

    def fail(self, record: Record) -> NoReturn:
        """End the check with the faults of a play that was not validated."""
        validated = if_time(self.run, record.play, VALIDATING)  # it names a fault better
        if validated and validated.halted:
            record = validated
        raise Skip(
            "the env failed during this check",
            [*self.problems_in(record), Blocks("the env failed in an earlier check")],
        )

    def problems_in(
        self, record: Record, wanted: Callable[[str], bool] = lambda code: True
    ) -> list[Problem]:
        """Its faults with the wanted codes, each with its line."""
        play, faults = record.play, [x for x in record.faults if wanted(x.problem.code)]
        found = (located(self.player, play, fault) for fault in faults)
        return [self.found_at(play.sizes, problem, play.seed) for problem in found]

    @contextmanager
    def _lending(self, play: Play, attention: Attention, fresh: bool) -> Iterator[Player]:
        """A player for the play. A sound one is kept afterwards, for a play that needs no fresh."""
        player = self._used
        if fresh or player is None or (player.sizes, player.attention) != (play.sizes, attention):
            player = self.player(play.sizes, attention, play.seed)
        else:
            self._used = None
            player.rewind(play.seed)
        try:
            yield player
        finally:
            if attention == USUAL and player.is_built and not player.monitor.faults:
                self.close()
                self._used = player
            else:
                player.close()

    def _known(self, play: Play, attention: Attention, fresh: bool) -> Record | None:
        return self._records.get((play, attention, True)) or self._records.get(
            (play, attention, fresh)
        )

    def _keep(self, key: tuple[Play, Attention, bool], record: Record) -> None:
        kept = record.bytes
        for other in reversed(list(self._records)):
            kept += self._records[other].bytes
            if kept > MAX_KEPT_BYTES and not other[1].outputs:
                del self._records[other]
        self._records[key] = record

    def forget_records(self) -> None:
        self._records.clear()
        self.close()

    def close(self) -> None:
        if self._used is not None:
            self._used.close()
        self._used = None


def has_groups(tester: EnvTester) -> bool:
    return tester.traits is None or bool(tester.specs.groups)
