"""The facts that show in a sample of play: of rewards, of chance and of deaths."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from marlspec.checks.agents.sample import Sample, opening_sample, usual_sample
from marlspec.checks.facts import MEANINGS, Fact, named, of_all
from marlspec.checks.findings import Facts, Finding
from marlspec.checks.plays.draws import shift_generators
from marlspec.checks.plays.player import Player
from marlspec.checks.plays.record import Attention
from marlspec.checks.plays.tester import EnvTester
from marlspec.checks.runner import OUT_OF_TIME, Check
from marlspec.layout.leaves import Leaf
from marlspec.problems import Key
from marlspec.validation.foreign import public
from marlspec.validation.tolerance import same, unequal

ROUNDS = 8  # of an unbatched sample that are played again, to see whether chance has a part
Judge = Callable[[Sample, str | None], Fact]  # of one group, or with None of the whole env


def check_facts(tester: EnvTester) -> Iterator[Finding]:
    samples = [usual_sample(tester), opening_sample(tester)]
    groups = list(samples[0].specs.groups)
    mortal = [group for group in groups if any(group in x.alive_flags for x in samples)]
    judges: dict[str, tuple[Judge, list[str]]] = {
        "zero_sum": (_zero_sum, groups),
        "cooperative": (_cooperative, groups),
        "dead_stay_dead": (_dead_stay_dead, mortal),
    }
    for name, (judge, own) in judges.items():
        by_group = {group: _verdict(tester, samples, judge, group) for group in own}
        if name == "dead_stay_dead":
            whole = of_all(by_group, "no group has an alive flag")
        else:
            whole = _verdict(tester, samples, judge, None)
        yield Facts(named(name, whole, by_group, len(groups)))
    yield Facts({"deterministic": _verdict(tester, samples[:1], _deterministic(tester), None)})


def _verdict(tester: EnvTester, samples: list[Sample], judge: Judge, group: str | None) -> Fact:
    """One counterexample settles a fact. That it holds takes plays that reach an episode's end."""
    facts = sorted(
        (judge(x, group) for x in samples), key=lambda x: (False, True, None).index(x.holds)
    )
    longest = max((episode.length for episode in tester.episodes), default=0)
    if facts[0].holds and (tester.is_small or tester.step_limit < min(longest or tester.steps, 20)):
        return Fact(None, f"it held for a few steps, but for more {OUT_OF_TIME}")
    if facts[0].holds and tester.length < longest and not any(x.ended.any() for x in samples):
        return Fact(None, "it held as far as there was time to play an episode; raise seconds=")
    return facts[0]


def _rewards(sample: Sample, group: str | None) -> list[Leaf]:
    """A group's own and the shared ones; with None, all."""
    leaves = (leaf for leaf in sample.outputs if leaf.kind == "reward")
    return [leaf for leaf in leaves if group in (None, leaf.key[0]) or len(leaf.key) == 1]


def _earnings(sample: Sample, leaves: list[Leaf]) -> tuple[Tensor, Tensor]:
    """The rewards, as `[step, row, agent, objective]`, and who counts, as `[step, row, agent]`.

    An agent's own and shared rewards are added up. If it died in the step it may be paid apart,
    unless the episode ended there, as a game of turns does for winner and loser alike.
    """
    values = [sample.by_agent(leaf, sample.after[leaf.key]).double() for leaf in leaves]
    if len({value.shape[-1] for value in values}) > 1:
        values = [value.sum(-1, keepdim=True) for value in values]
    totals: dict[Key, tuple[Tensor, Leaf]] = {}
    shared = torch.zeros(*sample.ended.shape, 1, 1, dtype=torch.float64)
    for leaf, value in zip(leaves, values):
        if len(leaf.key) == 1:
            shared = shared + value
        else:
            is_member = public(leaf.key) != leaf.key  # a stack's members are apart
            owner = leaf.key[: 2 if is_member else 1]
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


def _deterministic(tester: EnvTester) -> Judge:
    def judge(sample: Sample, group: str | None) -> Fact:
        rounds = min(sample.ended.shape[1] // sample.width, ROUNDS)
        with tester.player(sample.sizes) as player:
            found = next(filter(None, (_reseeded(player, sample, i) for i in range(rounds))), None)
        if player.monitor.faults:
            return Fact(None, "the env cannot be seeded in the middle of an episode")
        # Some envs start anew when they are seeded, so a difference alone proves nothing.
        if found and _draws_in_steps(tester, sample, *found[:2]):
            return Fact(False, f"chance has a part in it at step {found[1] + 1}", public(found[2]))
        return Fact(True, MEANINGS["deterministic"])

    return judge


def _reseeded(player: Player, sample: Sample, round_: int) -> tuple[int, int, Key] | None:
    """The round, step and key at which a round departs, with other numbers after its reset."""
    player.seed(round_)
    player.reset()
    player.seed(round_ + ROUNDS)
    shift_generators(player.own_object)
    rows = slice(round_ * sample.width, (round_ + 1) * sample.width)
    running = torch.ones(sample.width, dtype=torch.bool)
    for step, ended in enumerate(sample.ended[:, rows]):
        frame = player.step(sample.given(sample.acted, step, round_))
        for leaf in sample.outputs:
            usual = sample.after[leaf.key][step, rows]
            if not same(usual[running], frame.tensors[leaf.key].reshape(usual.shape)[running]):
                return round_, step, leaf.key
        running &= ~ended
        if not running.any():
            break
        sample.reset_as_recorded(player, step, round_)
    return None


def _draws_in_steps(tester: EnvTester, sample: Sample, round_: int, last: int) -> bool:
    with tester.player(sample.sizes, Attention(keep="flags", draws=True)) as player:
        player.seed(round_)
        player.reset()
        for step in range(last + 1):
            if player.step(sample.given(sample.acted, step, round_)).draws:
                return True
            sample.reset_as_recorded(player, step, round_)
    return False


CHECK = Check("facts", check_facts)
