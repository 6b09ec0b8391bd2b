"""A sample of random play in many envs, kept whole so that it can be replayed with a change."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from marlspec.harness.agents.sizing import ENV_COUNTS, many_agents, usual_agents, with_envs
from marlspec.harness.findings import DoesNotApply, Skip
from marlspec.harness.pairs import require_repeats
from marlspec.harness.plays.actions import Actions, Given
from marlspec.harness.plays.play import Reset, Seed, Sizes, Steps
from marlspec.harness.plays.player import Player
from marlspec.harness.plays.result import SUMS, Frame, PlayResult, is_wide
from marlspec.harness.tester import EnvTester
from marlspec.layout.leaves import Leaf
from marlspec.layout.validation.foreign import EnvSpecs
from marlspec.problems import Key

Values = dict[Key, Tensor]
ROWS = 200  # each has one trial, so that a handful of agents get dozens of trials each
TRIALS_EACH = 10  # for each action of each agent, in an env so narrow that each row costs a round
MAX_ROUNDS = 120
STEPS = 24
ROUND_STEPS = 10  # if there are many rounds; enough for three turns each in a turn-based game
SAMPLE_COST = 3 * STEPS  # a step of a wide batch costs about three usual ones


@dataclass
class Sample:
    """Tensors are `[step, row, ...]`. A row is one env in one round; a small batch plays several.

    `before` is what the agents saw as they acted, and `after` what the step gave. Wide outputs,
    such as pictures, are condensed.
    """

    sizes: Sizes
    specs: EnvSpecs
    actions: list[Leaf]
    before: Values
    acted: Values
    after: Values
    ended: Tensor
    alive_flags: dict[str, tuple[Key, bool]] = field(default_factory=dict)

    @property
    def width(self) -> int:
        """The number of rows in one round, which is the batch size."""
        return int(self.specs.batch_size.numel())

    @cached_property
    def outputs(self) -> list[Leaf]:
        """The outputs that training reads, with the likeliest cause of a problem first."""
        leaves = (self.specs.leaves[key] for key in self.specs.ranked(self.after))
        return [leaf for leaf in leaves if leaf.kind != "info"]

    def count(self, leaf: Leaf) -> int:
        return self.specs.groups[leaf.group] if is_per_agent(leaf) and leaf.group else 1

    def by_agent(self, leaf: Leaf, value: Tensor) -> Tensor:
        """The value as `[step, row, agent, value]`. A shared entry has one agent."""
        return value.reshape(*value.shape[:2], self.count(leaf), -1)

    def living(self, leaf: Leaf, values: Values) -> Tensor:
        """`[step, row, agent]`: who in the leaf's group is alive. All, if it has no flag."""
        shape = (*self.ended.shape, self.count(leaf))
        if not is_per_agent(leaf) or leaf.group not in self.alive_flags:
            return torch.ones(shape, dtype=torch.bool)
        key, when_alive = self.alive_flags[leaf.group]
        return (values[key].reshape(shape) != 0) == when_alive

    def given(self, values: Values, step: int, round_: int = 0) -> Given:
        """The actions of one step of one round, from `acted` or a changed copy of it."""
        rows = slice(round_ * self.width, (round_ + 1) * self.width)
        return Given(
            values={x.key: values[x.key][step, rows].reshape(x.shape) for x in self.actions}
        )

    def reset_as_sampled(self, player: Player, step: int, round_: int = 0) -> None:
        ended = self.ended[step, round_ * self.width : (round_ + 1) * self.width]
        if ended.any():
            player.reset(ended.reshape(self.specs.batch_size))


def is_per_agent(leaf: Leaf) -> bool:
    return any(axis.role == "agent" for axis in leaf.axes)


def has_choice(mask: Tensor) -> Tensor:
    """Whether a `[..., option]` mask allows two options. A waiting or dead agent's does not."""
    return (mask != 0).sum(-1) > 1


def choosers(specs: EnvSpecs, frame: Frame) -> Tensor | None:
    """`[row, agent]` over all groups: who has a choice. None if some group has no mask."""
    rows, by_group = frame.ended.numel(), dict[str | None, Tensor]()
    for mask in (x for x in specs.of("action_mask") if is_per_agent(x) and x.key in frame.tensors):
        choosing = has_choice(frame.tensors[mask.key].reshape(rows, mask.shape[mask.lead - 1], -1))
        by_group[mask.group] = choosing | by_group.get(mask.group, False)
    for leaf in (x for x in specs.actions if x.turn in frame.tensors):
        turn = frame.tensors[leaf.turn or ()].reshape(rows, -1)
        by_group[leaf.group] = turn & by_group.get(leaf.group, True)
    return torch.cat([*by_group.values()], 1) if 0 < len(by_group) == len(specs.groups) else None


def move_one_at_a_time(specs: EnvSpecs, frames: list[Frame]) -> bool:
    choosing = (choosers(specs, frame) for frame in frames)
    return all(x is not None and x.shape[1] > 1 and x.sum(1).max() <= 1 for x in choosing)


def require_control(tester: EnvTester) -> None:
    """Raise `Skip` unless the checker's actions and seed determine what the env does."""
    require_repeats(tester)
    if not tester.env.steers:
        raise DoesNotApply("the env samples its own actions, or has none")


def usual_sample(tester: EnvTester) -> Sample:
    """A sample of whole episodes, up to a limit, with about as many agents as the author has."""
    require_control(tester)
    return tester.shared(_usual_sample)


def _usual_sample(tester: EnvTester) -> Sample:
    choices = [with_envs(tester, x, ENV_COUNTS[-1]) for x in (usual_agents(tester), tester.sizes)]
    for sizes in dict.fromkeys([*choices, tester.sizes]):
        if sample := _played(tester, sizes, tester.at_most(STEPS)):
            return sample
    raise Skip("the env failed in a longer play")


def crowded_sample(tester: EnvTester) -> Sample | None:
    """A sample of a few steps with over ten agents. None if the env fails with so many."""
    return _played(tester, with_envs(tester, many_agents(tester), 251), tester.at_most(4))


def episode_sample(tester: EnvTester) -> Sample:
    """A sample from `tester.whole_episode()`, which has few envs but reaches an episode's end."""
    tester.frames(tester.whole_episode())
    return sample_of(tester.result(tester.whole_episode()))


def _played(tester: EnvTester, sizes: Sizes, steps: int) -> Sample | None:
    frames: list[Frame] = []
    with tester.player(sizes) as player:
        player.seed()  # which builds the env
        rounds, steps = _rounds(player.specs, steps)
        moves = [
            (Seed(i), Reset(), Steps(steps, Actions(subseed=i), "reset")) for i in range(rounds)
        ]
        play = tester.play(*(move for one_round in moves for move in one_round), sizes=sizes)
        frames += player.perform(play)
    return None if player.monitor.faults else sample_of(player.result(play, frames), rounds)


def _rounds(specs: EnvSpecs, steps: int) -> tuple[int, int]:
    """How many rounds to play, and of how many steps. An unbatched env needs a round per row."""
    actors = sum(specs.groups.get(leaf.group or "", 1) for leaf in specs.actions)
    rounds = math.ceil(ROWS / specs.batch_size.numel())
    rounds = min(rounds, TRIALS_EACH * max(actors, 4), MAX_ROUNDS)
    return rounds, steps if rounds <= 4 else min(steps, ROUND_STEPS)


def sample_of(result: PlayResult, rounds: int = 1) -> Sample:
    """The sample in a play's result. Each of its `rounds` must have the same number of steps."""
    specs, outer = result.specs, result.outer_specs
    assert specs is not None and outer is not None
    batch, frames = specs.batch_size, result.frames
    steps = [i for i, frame in enumerate(frames) if not frame.is_reset]

    def stacked(values: list[Tensor]) -> Tensor:
        """From `[*env, ...]` for each round and step, to `[step, row, ...]`."""
        rest = values[0].shape[len(batch) :]
        by_round = torch.stack(values).reshape(rounds, -1, batch.numel(), *rest)
        return by_round.transpose(0, 1).flatten(1, 2)

    def gathered(held: list[Values], leaves: Sequence[Leaf]) -> Values:
        found = {}
        for leaf in leaves:
            shapes = {leaf.shape, (*leaf.shape[: leaf.lead], SUMS) if is_wide(leaf) else leaf.shape}
            fits = all(leaf.key in x and x[leaf.key].shape in shapes for x in held)
            if fits and leaf.shape[: len(batch)] == batch and leaf.shape.numel():
                found[leaf.key] = stacked([x[leaf.key] for x in held])
        return found

    leaves = list(specs.leaves.values())
    acted = gathered([frames[i].acted for i in steps], outer.actions)
    if len(acted) < len(outer.actions):
        raise Skip("an action does not start with the env axes")
    before, after = (gathered([frames[i - lag].tensors for i in steps], leaves) for lag in (1, 0))
    ended = stacked([frames[i].ended for i in steps])
    sample = Sample(result.play.sizes, specs, outer.actions, before, acted, after, ended)
    for group in specs.groups:
        if flag := _alive_flag(sample, group):
            sample.alive_flags[group] = flag
    return sample


def is_declared_alive(specs: EnvSpecs, key: Key) -> bool:
    """Whether the layout calls it an alive flag or, with no layout, its key is a usual one."""
    is_ending = key not in specs.declared and key[1:] in (("done",), ("terminated",))
    return specs.is_alive_flag(key) or is_ending


def _alive_flag(sample: Sample, group: str) -> tuple[Key, bool] | None:
    """The group's alive flag, and its value for living agents. A declared flag is preferred."""
    found = []
    for leaf in sample.outputs:
        if leaf.group != group or not is_per_agent(leaf) or leaf.key not in sample.before:
            continue
        old, new = (sample.by_agent(leaf, x[leaf.key]) for x in (sample.before, sample.after))
        if old.shape[-1] != 1 or leaf.kind == "action_mask" or ((new != 0) & (new != 1)).any():
            continue
        for when_alive in (True, False):
            was, now = ((x[..., 0] != 0) == when_alive for x in (old, new))
            if is_declared_alive(sample.specs, leaf.key):
                if when_alive == (leaf.key[-1] == "alive") and (when_alive or not was.all()):
                    found.append((not when_alive, leaf.key, when_alive))
            elif not sample.specs.declared and _acts_as_alive(sample, leaf, was, now):
                found.append((True, leaf.key, when_alive))
    return min(found, key=lambda entry: entry[0])[1:] if found else None


def _acts_as_alive(sample: Sample, flag: Leaf, was: Tensor, now: Tensor) -> bool:
    """Whether a flag seldom flips, and leaves an agent no choice, no reward or nothing to see."""
    absent = ~was & ~now  # [step, row, agent], as are `was` and `now`
    if absent.sum() < max(20, 0.5 * int((~was).sum())) or (was & now).sum() <= 0.5 * was.sum():
        return False
    clues = 0
    for leaf in sample.outputs:
        if leaf.group == flag.group and is_per_agent(leaf) and leaf is not flag:
            value = sample.by_agent(leaf, sample.after[leaf.key]) != 0
            least = 2 if leaf.kind == "action_mask" else 1  # one option is no choice
            left = value.sum(-1) >= least
            if leaf.kind != "flag" and not left[absent].any():
                clues += bool(left[was & now].float().mean() > 0.5)
    is_lost_for_good = bool(was[0].all()) and not (~was & now).any()
    return clues + is_lost_for_good >= 2
