"""Decides from a sample of play whether the facts about rewards and deaths hold."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from marlspec.harness.agents.sample import Sample
from marlspec.layout.leaves import Leaf, members_in
from marlspec.layout.validation.foreign import public
from marlspec.layout.validation.tolerance import unequal
from marlspec.problems import Key
from marlspec.report.facts import MEANINGS, Fact, of_all

Judge = Callable[[Sample, str | None], Fact]  # judges one group, or with None the whole env


def _rewards(sample: Sample, group: str | None) -> list[Leaf]:
    """The group's own rewards and the shared ones, or with None all rewards."""
    leaves = (leaf for leaf in sample.outputs if leaf.kind == "reward")
    return [x for x in leaves if group is None or _owner(sample, x)[:1] in ((), (group,))]


def _owner(sample: Sample, leaf: Leaf) -> Key:
    """The group that earns a reward, and the agent if their specs differ. Empty if shared."""
    members = members_in(leaf.key)
    if declared := sample.specs.declared.get(leaf.key):
        if declared.group:
            return (declared.group, *members)
        if sample.specs.groups:
            return ()
    return (*leaf.key[:-1][:1], *members)


def _earnings(sample: Sample, leaves: list[Leaf]) -> tuple[Tensor, Tensor]:
    """The rewards, as `[step, row, agent, objective]`, and who counts, as `[step, row, agent]`.

    An agent's own and shared rewards are added up. An agent that died in the step does not count,
    unless the episode ended there, as a turn-based game does for both winner and loser.
    """
    values = [sample.by_agent(leaf, sample.after[leaf.key]).double() for leaf in leaves]
    if len({value.shape[-1] for value in values}) > 1:
        values = [value.sum(-1, keepdim=True) for value in values]
    totals: dict[Key, tuple[Tensor, Leaf]] = {}
    shared = torch.zeros(*sample.ended.shape, 1, 1, dtype=torch.float64)
    for leaf, value in zip(leaves, values):
        if not (owner := _owner(sample, leaf)):
            shared = shared + value
        else:
            totals[owner] = (value + totals.get(owner, (0,))[0], leaf)
    if not totals:
        return shared, torch.ones_like(shared[..., 0], dtype=torch.bool)
    ended = sample.ended.unsqueeze(-1)
    counted = [
        sample.living(leaf, sample.before) & (sample.living(leaf, sample.after) | ended)
        for _, leaf in totals.values()
    ]
    return torch.cat([value for value, _ in totals.values()], 2) + shared, torch.cat(counted, 2)


def _unpaid(sample: Sample) -> Fact:
    return Fact(None, f"no reward was paid in {len(sample.ended)} steps of random play")


def _zero_sum(sample: Sample, group: str | None) -> Fact:
    earned, _ = _earnings(sample, leaves := _rewards(sample, group))
    if not earned.any():
        return _unpaid(sample)
    total = earned.sum(2)  # [step, row, objective]
    if (wrong := (total.abs() > 1e-5 + 1e-4 * earned.abs().sum(2)).nonzero()).numel():
        at = tuple(wrong[0].tolist())
        message = f"the rewards of step {at[0] + 1} sum to {total[at]:.3g}"
        return Fact(False, message, public(leaves[0].key))
    return Fact(True, MEANINGS["zero_sum"])


def _cooperative(sample: Sample, group: str | None) -> Fact:
    earned, counted = _earnings(sample, leaves := _rewards(sample, group))
    counted = counted.unsqueeze(-1)
    is_company = counted.sum(2) >= min(earned.shape[2], 2)  # [step, row, 1]
    if not earned.where(counted, 0).any(2).logical_and(is_company).any():
        return _unpaid(sample)
    most, first = earned.masked_fill(~counted, -torch.inf).max(2)  # [step, row, objective]
    least, second = earned.masked_fill(~counted, torch.inf).min(2)
    if (wrong := (unequal(most, least) & is_company).nonzero()).numel():
        at = tuple(wrong[0].tolist())
        message = f"at step {at[0] + 1}, agent {first[at]} gets {most[at]:.3g}"
        message += f" and agent {second[at]} gets {least[at]:.3g}"
        return Fact(False, message, public(leaves[0].key))
    return Fact(True, MEANINGS["cooperative"])


def _dead_stay_dead(sample: Sample, group: str | None) -> Fact:
    if group is None:
        facts = {name: _dead_stay_dead(sample, name) for name in sample.alive_flags}
        return of_all(facts, "no group has an alive flag")
    if group not in sample.alive_flags:
        return Fact(None, "the group has no alive flag")
    flag = sample.specs.leaves[sample.alive_flags[group][0]]
    dead = ~sample.living(flag, sample.before)
    if (risen := (dead & sample.living(flag, sample.after)).nonzero()).numel():
        step, _, agent = risen[0].tolist()
        return Fact(False, f"agent {agent} comes to life at step {step + 1}", flag.key)
    if not dead.any():
        return Fact(None, f"no agent was dead within {len(sample.ended)} steps of random play")
    return Fact(True, MEANINGS["dead_stay_dead"])


JUDGES: dict[str, Judge] = {
    "zero_sum": _zero_sum,
    "cooperative": _cooperative,
    "dead_stay_dead": _dead_stay_dead,
}
