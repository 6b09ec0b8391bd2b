"""Once an agent has died, each living agent's action should still reach that agent.

An env that pairs a list of the living with a list of all agents is right until the first death.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import cycle
from typing import NamedTuple

import torch
from torch import Tensor

from marlspec.harness.agents.sample import Sample, is_per_agent, sample_of
from marlspec.harness.agents.trials import Trials, TrialSet
from marlspec.harness.chance import FAR
from marlspec.harness.plays.actions import Actions, Change, Rows
from marlspec.harness.plays.play import Play, Reset, Seed, Steps
from marlspec.harness.plays.result import condensed
from marlspec.harness.tester import EnvTester
from marlspec.layout.validation.tolerance import unequal
from marlspec.problems import Key, Problem

EPISODES = 4  # in which a death is looked for
TRIES = 10  # plays, in each of which one action after the death is drawn anew
STRAYS = 3  # changes that must reach another agent, while none reaches the actor


def misrouted_after_death(tester: EnvTester, trial_set: TrialSet) -> Iterator[Problem]:
    usual = trial_set.sample
    for trials in trial_set.trials:
        if trials.action.group not in usual.alive_flags or not (own := _own(usual, trials)):
            continue
        for subseed in range(EPISODES if usual.width == 1 else 1):
            steps = Steps(tester.length, Actions(subseed=subseed), "reset")
            play = tester.play(Seed(subseed), Reset(), steps, sizes=usual.sizes)
            if (result := tester.result(play)).faults:
                return
            sample = sample_of(result)
            if gap := _gap(sample, trials):
                for actor in gap.agents:
                    yield from _strayed(tester, play, sample, trials, own, gap, actor)
                break


def _own(sample: Sample, trials: Trials) -> dict[Key, Tensor]:
    """For each output, the `[value]`s that only their agent's action changes while all live."""
    all_live = sample.living(trials.action, sample.after)[trials.step, trials.row].all(-1)
    is_actor = trials.actor[all_live, None, None] == torch.arange(trials.count)[:, None]
    found = {}
    for leaf in sample.outputs:
        if leaf.group == trials.action.group and is_per_agent(leaf) and leaf.kind != "flag":
            hits = trials.hits[leaf.key][all_live, 0]  # [trial, agent, value]
            own, others = ((hits & x).any(1).sum(0) for x in (is_actor, ~is_actor))
            if (is_own := own > FAR * (others + 1)).any():
                found[leaf.key] = is_own
    return found


class _Gap(NamedTuple):
    """In this `row` and these `steps`, two living `agents` are numbered after a dead one."""

    steps: range
    row: int
    agents: list[int]


def _gap(sample: Sample, trials: Trials) -> _Gap | None:
    living = sample.living(trials.action, sample.before)  # [step, row, agent]
    follows = living & ((~living).cumsum(-1) > 0)
    is_steady = (living == sample.living(trials.action, sample.after)).all(-1) & ~sample.ended
    for step, row in (is_steady & (follows.sum(-1) > 1)).nonzero()[:1].tolist():
        steps = range(step, step + int(is_steady[step:, row].cumprod(0).sum()))
        return _Gap(steps, row, follows[step, row].nonzero().flatten().tolist()[:2])
    return None


def _strayed(
    tester: EnvTester,
    play: Play,
    sample: Sample,
    trials: Trials,
    own: dict[Key, Tensor],
    gap: _Gap,
    actor: int,
) -> Iterator[Problem]:
    row, (*start, steps), receivers = gap.row, play.moves, []
    assert isinstance(steps, Steps)
    for subseed, step in zip(range(EPISODES, EPISODES + TRIES), cycle(gap.steps)):
        change = Change(Actions(subseed=subseed), Rows((row,)), trials.action.key, actor)
        changed = Steps(1, Actions(subseed=steps.actions.subseed, change=change))
        result = tester.run(play.but(moves=(*start, Steps(step, steps.actions, "reset"), changed)))
        if result.faults:
            return
        reached = torch.zeros(trials.count, dtype=torch.bool)
        for key, values in own.items():
            old = sample.after[key][step, row].reshape(trials.count, -1)
            new = result.frames[-1].tensors[key].reshape(sample.width, *old.shape)[row]
            reached |= unequal(condensed(old, 1), condensed(new, 1))[:, values].any(-1)
        if reached[actor]:
            return
        # An agent that dies in only one of the two plays may differ in all of its values.
        flag = sample.alive_flags[str(trials.action.group)][0]
        flags = result.frames[-1].tensors[flag].reshape(sample.width, -1)[row]
        reached &= flags == sample.after[flag][step, row].flatten()
        receivers += reached.nonzero().flatten().tolist()
        if receivers and receivers.count(receivers[-1]) >= STRAYS:
            message = f"after a death, agent {actor}'s action acts on agent {receivers[-1]}"
            hint = "pair the agents with their actions and outputs by name or by a fixed index"
            problem = Problem("agents_misrouted", message, trials.action.key, hint, "warning")
            yield tester.found_at(play.sizes, problem)
            return
