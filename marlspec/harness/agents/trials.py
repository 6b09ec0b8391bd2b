"""Trials: the sample is played again, and in each env one action of one agent is changed once."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from marlspec.harness.agents.sample import Sample, Values, crowded_sample, usual_sample
from marlspec.harness.chance import far_outnumbers
from marlspec.harness.findings import Skip
from marlspec.harness.plays.actions import Actions
from marlspec.harness.plays.player import Player
from marlspec.harness.plays.result import condensed
from marlspec.harness.tester import EnvTester
from marlspec.layout.axes import Axis
from marlspec.layout.leaves import Leaf
from marlspec.layout.validation.tolerance import same, unequal
from marlspec.problems import Key

LAGS = 3  # the step of the change, and the two after it
CONTROL_EVERY = 12  # every twelfth row has no trial, and shows if a shared random stream shifts


@dataclass
class Trials:
    """The trials of one action. Every tensor starts with a `trial` axis.

    Each trial changed the `actor`'s action at a `step` and in a `row` of the sample. A lag is the
    number of steps since then. `changes` has, for each output, how far each value moved:
    `[trial, lag, agent, value]`. `watched` marks the lags that were compared. `living` says that
    the actor was alive as it acted, and `dead` that it was dead both before and after.
    """

    action: Leaf
    count: int
    step: Tensor
    row: Tensor
    actor: Tensor
    living: Tensor
    dead: Tensor
    watched: Tensor
    changes: dict[Key, Tensor]

    @cached_property
    def hits(self) -> dict[Key, Tensor]:
        return {key: change > 0 for key, change in self.changes.items()}

    @cached_property
    def shares(self) -> dict[Key, Tensor]:
        """The changes, each divided by the largest change of that value for any agent."""
        return {key: (x / x.amax(2, keepdim=True)).nan_to_num() for key, x in self.changes.items()}

    def tally(self, hits: Tensor) -> Tensor:
        """Sum over the trials of each living actor, so that the first axis is the actor."""
        totals = torch.zeros(self.count, *hits.shape[1:]).float()
        return totals.index_add_(0, self.actor[self.living], hits[self.living].float())

    @cached_property
    def tried(self) -> Tensor:
        """`[actor]`: the number of its trials while it was alive."""
        return self.tally(self.living)

    @cached_property
    def had_effect(self) -> Tensor:
        """`[trial]`: whether it changed any output."""
        return torch.stack([hits.flatten(1).any(1) for hits in self.hits.values()]).any(0)

    def delay(self, output: Key) -> int | None:
        """The first lag at which the output changes, leaving out lags where that is rare."""
        counts = self.hits[output][self.living].flatten(2).any(2).sum(0)  # [lag]
        lags = ((counts > 0) & ~far_outnumbers(counts.max(), counts)).nonzero()
        return int(lags[0]) if len(lags) else None


@dataclass
class TrialSet:
    sample: Sample
    trials: list[Trials]

    def without(self, actions: list[Key]) -> TrialSet:
        return TrialSet(self.sample, [x for x in self.trials if x.action.key not in actions])


def usual_trials(tester: EnvTester) -> TrialSet:
    return tester.shared(_usual_trials)


def _usual_trials(tester: EnvTester) -> TrialSet:
    return _trials_of(tester, usual_sample(tester))


def crowded_trials(tester: EnvTester) -> TrialSet | None:
    sample = crowded_sample(tester)
    return _trials_of(tester, sample) if sample else None


def _trials_of(tester: EnvTester, sample: Sample) -> TrialSet:
    which, actor, when, changed = _plan(sample, tester.seed)
    changes, watched = _replay(tester, sample, when, changed)
    trials = []
    for i, leaf in enumerate(sample.actions):
        rows = ((which == i) & watched[:, 0]).nonzero().flatten()
        at = (when[rows], rows, actor[rows])
        was, now = (sample.living(leaf, values)[at] for values in (sample.before, sample.after))
        own = {key: value[rows] for key, value in changes.items()}
        count = sample.count(leaf)
        trials.append(Trials(leaf, count, *at, was, ~was & ~now, watched[rows], own))
    if watched[:, 0].sum() < 0.2 * (which >= 0).sum():
        if sample.width > 1:
            raise Skip("a change in one env shifts the random numbers of the rest")
        raise Skip("the env does not repeat a play from its seed, once it has played others")
    return TrialSet(sample, trials)


def _plan(sample: Sample, seed: int) -> tuple[Tensor, Tensor, Tensor, Values]:
    """For each row, the action, the agent and the step to change; and all actions so changed."""
    steps, rows = sample.ended.shape
    pairs = [(i, j) for i, leaf in enumerate(sample.actions) for j in range(sample.count(leaf))]
    index = torch.arange(rows)
    is_control = (sample.width - 1 - index % sample.width) % CONTROL_EVERY == 0
    is_control &= sample.width >= CONTROL_EVERY
    order = (~is_control).cumsum(0)
    which, actor = torch.tensor(pairs)[order % len(pairs)].unbind(1)
    which = which.masked_fill(is_control, -1)
    wants_dead = order // len(pairs) % 5 == 4  # every fifth trial of each actor, to see if it acts
    luck = torch.rand(steps, rows, generator=torch.Generator().manual_seed(seed))
    has_room = ~(sample.ended | sample.ended.roll(-1, 0))
    has_room[max(steps - LAGS + 1, 1) :] = False
    when, changed = torch.full((rows,), steps), {}
    for i, leaf in enumerate(sample.actions):
        acted, other = sample.by_agent(leaf, sample.acted[leaf.key]), _other(sample, leaf, seed)
        own = (slice(None), index, actor % sample.count(leaf))  # gives [step, row]
        is_wanted = sample.living(leaf, sample.before)[own] != wants_dead
        merits = 1 + luck + has_room.float() + 2 * is_wanted.float()
        merit, step = merits.where((acted != other).any(-1)[own], 0).max(0)
        which = which.masked_fill((which == i) & (merit == 0), -1)
        when = step.where(which == i, when)
        at = (when[which == i], index[which == i], actor[which == i])
        changed[leaf.key] = acted.index_put(at, other[at]).reshape(sample.acted[leaf.key].shape)
    return which, actor, when, changed


def _other(sample: Sample, leaf: Leaf, seed: int) -> Tensor:
    """A different legal action for every agent at every step, where a few draws find one."""
    steps, rows = sample.ended.shape
    stacked = leaf.under((Axis("time", steps, "time"), Axis("env", rows, "env")))
    other = acted = sample.by_agent(leaf, sample.acted[leaf.key])
    is_wide = acted.shape[-1] > 4 or leaf.dtype.is_floating_point
    for subseed in range(1 if is_wide and not leaf.one_hot else 3):
        drawn = sample.by_agent(
            leaf, Actions(subseed=subseed).choose(stacked, sample.before, seed, -1)
        )
        other = other.where((other != acted).any(-1, keepdim=True), drawn)
    return other


def _replay(
    tester: EnvTester, sample: Sample, when: Tensor, changed: Values
) -> tuple[dict[Key, Tensor], Tensor]:
    """Each output's changes, `[row, lag, agent, value]`, and which `[row, lag]` were compared."""
    steps, rows = sample.ended.shape
    # [step, row, agent, value]. Frames hold masks whole, and a game may have thousands of options.
    usual = {x.key: condensed(sample.by_agent(x, sample.after[x.key]), 3) for x in sample.outputs}
    changes = {
        key: torch.zeros(rows, LAGS, *value.shape[2:]).float() for key, value in usual.items()
    }
    watched = torch.zeros(rows, LAGS, dtype=torch.bool)

    def play_round(player: Player, round_: int) -> None:
        own = torch.arange(round_ * sample.width, (round_ + 1) * sample.width)
        is_open = when[own] < steps
        player.seed(round_)
        player.reset()
        for step in range(steps):
            if not is_open.any():
                return
            frame = player.step(sample.given(changed, step, round_))
            lag = step - when[own]
            due, pairs = is_open & (lag >= 0), {}
            for key, value in usual.items():
                new = frame.tensors[key].reshape(len(own), value.shape[2], -1)
                pairs[key] = (value[step, own], condensed(new, 2))
            if not all(same(old[lag < 0], new[lag < 0]) for old, new in pairs.values()):
                return
            watched[own[due], lag[due]] = True
            for key, (old, new) in pairs.items() if due.any() else ():
                changes[key][own[due], lag[due]] = _change(old[due], new[due])
            is_over = frame.ended.flatten() | sample.ended[step, own] | (lag == LAGS - 1)
            is_open &= ~(due & is_over)
            # Both plays must draw the same, so a row that ends only in this play is not reset.
            if is_open.any():
                sample.reset_as_sampled(player, step, round_)

    rounds = list(range(rows // sample.width))
    while rounds:  # a row that was not reset may crash the env; a fresh env plays the next round
        with tester.player(sample.sizes) as player:
            while rounds:
                play_round(player, rounds.pop(0))
    return changes, watched


def _change(old: Tensor, new: Tensor) -> Tensor:
    """How far each value moved, and 0 only if it did not."""
    change = (old.double() - new.double()).abs().nan_to_num(1, 1).clamp(1e-30, 1e30)
    return change.where(unequal(old, new), 0).float()
