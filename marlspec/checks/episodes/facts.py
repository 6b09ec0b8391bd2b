"""The facts that show in a sample of play: those about rewards, randomness and deaths."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from marlspec.harness.agents.facts import JUDGES, Judge
from marlspec.harness.agents.sample import SAMPLE_COST, Sample, episode_sample, usual_sample
from marlspec.harness.draws import shift_generators
from marlspec.harness.experiments import Check, one_experiment
from marlspec.harness.findings import Facts, Finding
from marlspec.harness.plays.player import Player
from marlspec.harness.plays.result import Capture
from marlspec.harness.tester import EnvTester
from marlspec.layout.validation.foreign import public
from marlspec.layout.validation.tolerance import same
from marlspec.problems import Key
from marlspec.report.facts import MEANINGS, Fact, named

ROUNDS = 8  # the most rounds of the sample that are replayed, to see whether steps are random


def check_facts(tester: EnvTester) -> Iterator[Finding]:
    samples = [usual_sample(tester), episode_sample(tester)]
    groups = list(samples[0].specs.groups)
    mortal = [group for group in groups if any(group in x.alive_flags for x in samples)]
    for name, judge in JUDGES.items():
        own = mortal if name == "dead_stay_dead" else groups
        by_group = {group: _verdict(samples, judge, group) for group in own}
        yield Facts(named(name, _verdict(samples, judge, None), by_group, len(groups)))
    yield Facts({"deterministic": _deterministic(tester, samples[0])})


def _verdict(samples: list[Sample], judge: Judge, group: str | None) -> Fact:
    """The fact over all samples. One counterexample makes it false."""
    facts = (judge(sample, group) for sample in samples)
    return min(facts, key=lambda fact: (False, True, None).index(fact.holds))


def _deterministic(tester: EnvTester, sample: Sample) -> Fact:
    rounds = min(sample.ended.shape[1] // sample.width, ROUNDS)
    with tester.player(sample.sizes) as player:
        found = next(filter(None, (_reseeded(player, sample, i) for i in range(rounds))), None)
    if player.monitor.faults:
        return Fact(None, "the env cannot be seeded in the middle of an episode")
    # Some envs start anew when they are seeded, so a difference alone proves nothing.
    if found and _draws_in_steps(tester, sample, *found[:2]):
        return Fact(False, f"it is random at step {found[1] + 1}", public(found[2]))
    return Fact(True, MEANINGS["deterministic"])


def _reseeded(player: Player, sample: Sample, round_: int) -> tuple[int, int, Key] | None:
    """Replay a round, reseeded after its reset. Returns the round, step and key that differ."""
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
        sample.reset_as_sampled(player, step, round_)
    return None


def _draws_in_steps(tester: EnvTester, sample: Sample, round_: int, last: int) -> bool:
    with tester.player(sample.sizes, Capture(keep="flags", draws=True)) as player:
        player.seed(round_)
        player.reset()
        for step in range(last + 1):
            if player.step(sample.given(sample.acted, step, round_)).draws:
                return True
            sample.reset_as_sampled(player, step, round_)
    return False


CHECK = Check("facts", one_experiment(check_facts, SAMPLE_COST), waits_for_fixes=True)
