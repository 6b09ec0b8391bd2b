"""Long random play, for faults that wait for a rare event, a late step or a late episode."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from marlspec.harness.agents.events import OLDEST, Event, Kinds, has_dried_up, repeated_at
from marlspec.harness.agents.sample import require_sound
from marlspec.harness.agents.sizing import with_envs
from marlspec.harness.findings import Finding, NotRun
from marlspec.harness.plays.actions import Actions
from marlspec.harness.plays.play import Play, Reset, Seed, Steps
from marlspec.harness.plays.player import LEAST_STEPS, Player
from marlspec.harness.plays.result import VALIDATING, Attention
from marlspec.harness.scheduler import OUT_OF_TIME, Check, Depth, OutOfTime, Skip
from marlspec.harness.tester import STEPS, EnvTester

ENVS = 31  # which cost little more than one
# With no budget, in times `steps`. Either takes about as long as the other checks together.
BATCHED_LENGTH, UNBATCHED_LENGTH = 1.5, 6
ROUNDS = 10**4  # more than any budget has time for
FIRST_SALT = 9  # apart from those of the other checks
EVENTS = 3  # the latest, around which experiments are repeated; with no budget, one


def check_long_play(tester: EnvTester) -> Iterator[Finding]:
    search = _Search(tester)
    attention = Attention(keep="flags") if tester.env.validates_itself else VALIDATING
    with tester.player(search.play.sizes, attention) as player, suppress(OutOfTime):
        search.run(player)
    known = {(problem.code, problem.key) for problem in tester.report.problems}
    record = player.record(search.play, [])
    record.faults = [x for x in record.faults if (x.problem.code, x.problem.key) not in known]
    yield from tester.problems_in(record)
    if record.halted:
        yield NotRun(f"past step {search.steps}", "the env fails there")
    elif not search.steps:
        raise Skip("the other checks left no time for it; raise seconds=")
    elif search.is_cut_short and search.steps <= min(tester.steps, STEPS):
        yield NotRun(
            f"past step {search.steps}", "the other checks left no more time; raise seconds="
        )
    try:
        for event in search.events[::-1][: EVENTS if tester.clock.has_budget else 1]:
            if not tester.report.errors:
                require_sound(tester)
                yield from repeated_at(tester, search.play.sizes, event)
    except Skip as reason:
        yield from reason.findings
        yield NotRun(
            "around its rare events", OUT_OF_TIME if isinstance(reason, OutOfTime) else str(reason)
        )


class _Search:
    """Rounds of random play, each from a seed of its own, so that it can be played again.

    Random actions reach the most events, and a batch plays many envs for the price of few.
    """

    def __init__(self, tester: EnvTester) -> None:
        self.tester, self.kinds = tester, Kinds(tester.specs)
        self.events: list[Event] = []
        self.steps, self.is_cut_short = 0, True
        sizes, envs = tester.factory.sizes, tester.specs.batch_size.numel()
        if 1 < envs < ENVS // 2:
            sizes = with_envs(tester, sizes, ENVS)
        oldest = tester.options.steps or OLDEST
        self.most = ROUNDS * oldest
        if not tester.clock.has_budget:
            self.most = int(tester.steps * (BATCHED_LENGTH if envs > 1 else UNBATCHED_LENGTH))
        salts = range(
            FIRST_SALT, FIRST_SALT + min(self.most // min(LEAST_STEPS, oldest) + 1, ROUNDS)
        )
        rounds = ((Seed(x), Reset(), Steps(oldest, Actions(salt=x), "finish")) for x in salts)
        self.play: Play = tester.play(*(move for one in rounds for move in one), sizes=sizes)

    def run(self, player: Player) -> None:
        tester, latest, oldest = self.tester, 0, 0
        spared = tester.clock.left / 3 if tester.clock.has_budget else 0  # for the experiments
        ordinary = tester.length * tester.specs.batch_size.numel()  # steps, which twins have played
        salt = step = calm = 0
        for frame in player.perform(self.play):
            if frame.actions is None:
                calm = 0
                continue
            step = step + 1 if frame.actions.salt == salt else 1
            salt, calm, self.steps = frame.actions.salt, calm + 1, self.steps + 1
            envs, age = frame.ended.numel(), int(frame.age.max()).bit_length()
            if (row := self.kinds.new_in(frame)) is not None and self.steps * envs > ordinary:
                self.events.append(Event(salt, step, row, int(frame.age.flatten()[row]), calm))
            if row is not None or age > oldest:
                latest, oldest = self.steps, max(age, oldest)
            is_dry = has_dried_up(self.steps * envs, latest * envs, self.kinds.is_unpaid)
            self.is_cut_short = not ((self.steps > STEPS and is_dry) or self.steps >= self.most)
            if not self.is_cut_short or (self.events and tester.clock.left < spared):
                return


CHECK = Check("long_play", check_long_play, depths=(Depth.LAST,))
