"""Long random play, for faults that wait for a rare event, a late step or a late episode."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import suppress

import torch

from marlspec.checks.agents.sizing import with_envs
from marlspec.checks.findings import Finding, NotRun
from marlspec.checks.plays.actions import Actions
from marlspec.checks.plays.play import Play, Reset, Seed, Steps
from marlspec.checks.plays.record import VALIDATING, Attention, Frame
from marlspec.checks.plays.tester import STEPS, EnvTester
from marlspec.checks.runner import Check, Depth, OutOfTime, Skip
from marlspec.layout.leaves import FLAGS
from marlspec.problems import Key

OLDEST = 5000  # steps of one episode, past the time limits that games usually have
PATIENCE = 2000  # steps, summed over the envs, in which nothing new may happen
UNPAID_PATIENCE = 20 * PATIENCE  # a reward that has never varied is waiting for a rare event
ENVS = 31  # which cost little more than one
# With no budget, in times `steps`. Either takes about as long as the other checks together.
BATCHED_LENGTH, UNBATCHED_LENGTH = 1.5, 6
ROUNDS = 10**4  # of OLDEST steps; more than any budget has time for


def check_long_play(tester: EnvTester) -> Iterator[Finding]:
    if not tester.is_thorough:
        raise Skip(
            f"a step takes {1000 * tester.pace:.0f} ms, so this and the other checks' further "
            "styles of play wait until you give them time, with seconds="
        )
    play = _long_play(tester)
    attention = Attention(keep="flags") if tester.env.validates_itself else VALIDATING
    events, steps = _Events(), 0
    with tester.player(play.sizes, attention) as player, suppress(OutOfTime):
        for frame in player.perform(play):
            if not frame.is_reset:
                steps += 1
                events.note(frame, steps)
                if events.have_dried_up(steps, frame.ended.numel()):
                    break
    known = {(problem.code, problem.key) for problem in tester.report.problems}
    record = player.record(play, [])
    record.faults = [x for x in record.faults if (x.problem.code, x.problem.key) not in known]
    yield from tester.problems_in(record)
    if record.halted:
        yield NotRun(f"past step {steps}", "the env fails there")
    elif not steps:
        raise Skip("the other checks left no time for it; raise seconds=")
    elif tester.clock.left <= 0 and steps <= min(tester.steps, STEPS):
        yield NotRun(f"past step {steps}", "the other checks left no more time; raise seconds=")


def _long_play(tester: EnvTester) -> Play:
    """Random actions reach the most events, and a batch plays many envs for the price of few."""
    sizes, envs = tester.factory.sizes, tester.specs.batch_size.numel()
    if 1 < envs < ENVS // 2:
        sizes = with_envs(tester, sizes, ENVS)
    oldest = tester.options.steps or OLDEST
    total = ROUNDS * oldest
    if not tester.clock.has_budget:
        total = int(tester.steps * (BATCHED_LENGTH if envs > 1 else UNBATCHED_LENGTH))
    one_round = (Reset(), Steps(min(oldest, total), Actions(salt=9), "reset"))
    return tester.play(Seed(9), *one_round * max(total // oldest, 1), sizes=sizes)


class _Events:
    """The kinds of thing that have happened: sizes of reward, flags, and ages of an episode."""

    def __init__(self) -> None:
        self.seen: dict[Key | None, set[Hashable]] = {}
        self.latest = 0  # the step that last brought a new kind

    def note(self, frame: Frame, step: int) -> None:
        kinds: dict[Key | None, list[Hashable]] = {None: [int(frame.age.max()).bit_length()]}
        for key, value in frame.tensors.items():
            # Numbers of one sign and one power of two are of a kind.
            mantissa, exponent = torch.frexp(value.flatten().float())
            kinds[key] = (
                (mantissa.sign() * (exponent.clamp(min=-8) + 9)).unique().nan_to_num().tolist()
            )
        for name, found in kinds.items():
            if not self.seen.setdefault(name, set()).issuperset(found):
                self.seen[name].update(found)
                self.latest = step

    def have_dried_up(self, step: int, envs: int) -> bool:
        """Whether nothing new has come for long, and for longer than the last new thing took."""
        is_unpaid = any(key and key[-1] not in FLAGS and len(x) < 2 for key, x in self.seen.items())
        patience = (UNPAID_PATIENCE if is_unpaid else PATIENCE) / envs
        return step > STEPS and step - self.latest > max(patience, self.latest)


CHECK = Check("long_play", check_long_play, depths=(Depth.LAST,))
