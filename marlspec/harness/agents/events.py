"""The rare events of long play, and the exact experiments repeated around them."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from marlspec.harness.agents.facts import JUDGES
from marlspec.harness.agents.sample import sample_of
from marlspec.harness.findings import Facts, Finding
from marlspec.harness.leaks import INCOMPLETE, LEAK, MIXED, leaks
from marlspec.harness.pairs import Twins
from marlspec.harness.plays.actions import Actions, Change, Rows
from marlspec.harness.plays.play import Moves, Reset, Seed, Sizes, Steps, episode
from marlspec.harness.plays.result import Frame
from marlspec.harness.renumbering.alike import likeness
from marlspec.harness.tester import EnvTester
from marlspec.layout.validation.foreign import EnvSpecs
from marlspec.problems import Key
from marlspec.report.facts import Fact, named, of_all

LEAD = 3  # steps before an event, in which its env acts otherwise
AFTER = 6  # steps after the reset of its env
OLDEST = 5000  # steps of one episode, past the time limits that games usually have
PATIENCE = 2000  # steps, summed over the envs, in which nothing new may happen
UNPAID_PATIENCE = 20 * PATIENCE  # a reward that has never varied is waiting for a rare event
SMALLEST = -8  # the power of two under which rewards are all of one size


@dataclass(frozen=True)
class Event:
    """Something new in env `row`, at this `step` of the round of play with this `salt`.

    Attributes:
        age: The steps of that env's episode, and `calm` those since any env was reset.
    """

    salt: int
    step: int
    row: int
    age: int
    calm: int

    def moves(self, steps: int) -> Moves:
        return Seed(self.salt), Reset(), Steps(steps, Actions(salt=self.salt), "reset")


class Kinds:
    """The kinds of thing that have happened: sizes of reward, flags, and legal options."""

    def __init__(self, specs: EnvSpecs) -> None:
        self.specs = specs
        self.seen: dict[Key, set[Hashable]] = {}

    def new_in(self, frame: Frame) -> int | None:
        """An env in which something happens that has not before."""
        row, rows = None, frame.ended.numel()
        for key, value in frame.tensors.items():
            leaf = self.specs.leaves.get(key)
            if leaf and leaf.kind in ("flag", "reward", "action_mask") and not value.numel() % rows:
                kinds = _options(value) if leaf.kind == "action_mask" else magnitudes(value)
                seen = self.seen.setdefault(key, set())
                if new := set(kinds.unique().tolist()) - seen:
                    seen.update(new)
                    row = int((kinds.reshape(rows, -1) == max(new)).any(1).nonzero()[0])
        return row

    @property
    def is_unpaid(self) -> bool:
        return any(len(self.seen.get(x.key, ())) < 2 for x in self.specs.of("reward"))


def has_dried_up(steps: float, latest: float, is_unpaid: bool) -> bool:
    """Whether nothing new has come for long, and for longer than the `latest` new thing took."""
    return steps - latest > max(UNPAID_PATIENCE if is_unpaid else PATIENCE, latest)


def magnitudes(value: Tensor) -> Tensor:
    """Numbers of one sign and one power of two are of a kind."""
    mantissa, exponent = torch.frexp(value.float().nan_to_num())
    return mantissa.sign() * (exponent.clamp(min=SMALLEST) - SMALLEST + 1)


def _options(mask: Tensor) -> Tensor:
    return (mask != 0) * torch.arange(1, mask.shape[-1] + 1)


def repeated_at(tester: EnvTester, sizes: Sizes, event: Event) -> Iterator[Finding]:
    play = tester.play(*event.moves(event.step), sizes=sizes).but(past=episode(0))
    frames = tester.frames(play)
    yield Facts(dict(_refuted(tester, sizes, event)))
    row, lived = Rows((event.row,)), play.but(past=play.moves)
    if not (tester.env.carries_state or tester.has("episode_leak")):
        # What the event leaves behind shows best when it comes again.
        yield from leaks(tester, LEAK, [Twins(play, lived)])
    if frames[0].ended.numel() < 2:
        return
    lead, usual = min(event.calm, LEAD), Actions(salt=event.salt)
    near = play.but(past=event.moves(event.step - lead), moves=(Steps(lead + 1, usual),))
    other = replace(usual, change=Change(Actions(salt=-event.salt), row))
    yield from leaks(tester, MIXED, [Twins(near, near.but(moves=(Steps(lead + 1, other),)), ~row)])
    if not (tester.env.is_functional or tester.report.errors):
        again = (Seed(1), Reset(row), Seed(2), Steps(AFTER))
        yield from leaks(
            tester, INCOMPLETE, [Twins(lived.but(moves=again), play.but(moves=again), row)]
        )


def _refuted(tester: EnvTester, sizes: Sizes, event: Event) -> Iterator[tuple[str, Fact]]:
    """The facts that had held so far, and fail on the way to the event."""
    known = tester.report.facts
    play = tester.play(*event.moves(event.step), sizes=sizes).but(past=episode(0))
    sample = sample_of(tester.record(play))
    facts = {
        name: JUDGES[kind](sample, group or None)
        for name in known
        for kind, _, group in [name.partition(":")]
        if kind in JUDGES
    }
    is_first_episode = event.age == event.step  # only there are the agents renumbered
    if is_first_episode and any(x.holds for name, x in known.items() if name.startswith("alike")):
        by_group = likeness(tester, sizes, lambda _: {event.salt: event.step}, ends_in_event=True)
        facts |= named("alike", of_all(by_group, ""), by_group, len(by_group))
    for name, fact in facts.items():
        if fact.holds is False and name in known and known[name].holds is not False:
            yield name, fact
