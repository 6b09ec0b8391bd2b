"""The facts that show in a sample of play: of rewards, of chance and of deaths."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing

import torch
from torch import Tensor

from marlspec.checks.agents.sample import Sample, usual_sample
from marlspec.checks.blame.finders import unequal
from marlspec.checks.facts import MEANINGS, Fact, of_all
from marlspec.checks.replay.play import Frame, Play
from marlspec.checks.replay.recorder import Watch
from marlspec.checks.replay.specs import public
from marlspec.checks.replay.tester import EnvTester, Script
from marlspec.checks.runner import Check
from marlspec.layout.leaves import Leaf


def check_facts(tester: EnvTester) -> None:
    sample = tester.shared(usual_sample)
    rewards = [leaf for leaf in sample.outputs if leaf.kind == "reward"]
    own = {g: [x for x in rewards if x.key[0] == g or len(x.key) == 1] for g in sample.specs.groups}
    for name, judge in (("zero_sum", _zero_sum), ("cooperative", _cooperative)):
        by_group = {group: judge(sample, leaves) for group, leaves in own.items()}
        tester.note(name, judge(sample, rewards), by_group)
    mortal = {group: _dead_stay_dead(sample, group) for group in sample.alive_flags}
    tester.note("dead_stay_dead", of_all(mortal, "no group has an alive flag"), mortal)
    tester.note("deterministic", _deterministic(tester, sample), {})


def _earnings(sample: Sample, leaves: list[Leaf]) -> tuple[Tensor, Tensor]:
    """Each agent's own and shared rewards added up, and whether it lived: `[step, row, agent]`."""
    totals: dict[tuple[str, ...], tuple[Tensor, Leaf]] = {}
    shared = torch.zeros(*sample.ended.shape, 1, dtype=torch.float64)
    for leaf in leaves:
        value = sample.by_agent(leaf, sample.after[leaf.key]).sum(-1).double()
        if len(leaf.key) == 1:
            shared = shared + value
        else:
            owner = leaf.key[: 1 + (public(leaf.key) != leaf.key)]  # a stack's members are apart
            totals[owner] = (value + totals.get(owner, (0,))[0], leaf)
    if not totals:
        return shared, torch.ones_like(shared, dtype=torch.bool)
    living = [
        sample.living(leaf, sample.before) & sample.living(leaf, sample.after)
        for _, leaf in totals.values()
    ]
    return torch.cat([value for value, _ in totals.values()], -1) + shared, torch.cat(living, -1)


def _unpaid(sample: Sample) -> Fact:
    return Fact(None, f"no reward was paid in {len(sample.ended)} steps of random play")


def _zero_sum(sample: Sample, leaves: list[Leaf]) -> Fact:
    earned, _ = _earnings(sample, leaves)
    if not earned.any():
        return _unpaid(sample)
    total = earned.sum(-1)
    if (wrong := (total.abs() > 1e-5 + 1e-4 * earned.abs().sum(-1)).nonzero()).numel():
        step, row = wrong[0].tolist()
        message = f"the rewards of step {step + 1} sum to {total[step, row]:.3g}"
        return Fact(False, message, public(leaves[0].key))
    return Fact(True, MEANINGS["zero_sum"])


def _cooperative(sample: Sample, leaves: list[Leaf]) -> Fact:
    earned, living = _earnings(sample, leaves)
    if not earned.any():
        return _unpaid(sample)
    most, first = earned.masked_fill(~living, -torch.inf).max(-1)
    least, second = earned.masked_fill(~living, torch.inf).min(-1)
    if (wrong := (unequal(most, least) & living.any(-1)).nonzero()).numel():
        at = tuple(wrong[0].tolist())
        message = f"at step {at[0] + 1}, agent {first[at]} gets {most[at]:.3g}"
        message += f" and agent {second[at]} gets {least[at]:.3g}"
        return Fact(False, message, public(leaves[0].key))
    return Fact(True, MEANINGS["cooperative"])


def _dead_stay_dead(sample: Sample, group: str) -> Fact:
    flag = sample.specs.leaves[sample.alive_flags[group][0]]
    dead = ~sample.living(flag, sample.before)
    if (risen := (dead & sample.living(flag, sample.after)).nonzero()).numel():
        step, _, agent = risen[0].tolist()
        return Fact(False, f"agent {agent} comes to life at step {step + 1}", flag.key)
    if not dead.any():
        return Fact(None, f"no agent was dead within {len(sample.ended)} steps of random play")
    return Fact(True, MEANINGS["dead_stay_dead"])


def _deterministic(tester: EnvTester, sample: Sample) -> Fact:
    """Replay the sample with another seed from the first step on."""
    found: list[tuple[int, Leaf]] = []

    def replay(steps: int, reseeds: bool) -> Script:
        def script(play: Play) -> Iterator[Frame]:
            play.reseed()
            yield play.reset()
            if reseeds:
                play.reseed(1)
            running = torch.ones(sample.width, dtype=torch.bool)
            for step in range(steps):
                yield (frame := play.step(sample.given(sample.acted, step)))
                for leaf in sample.outputs if reseeds else ():
                    usual = sample.after[leaf.key][step, : sample.width]
                    if unequal(usual, frame.tensors[leaf.key].reshape(usual.shape))[running].any():
                        found.append((step, leaf))
                        return
                running &= ~sample.ended[step, : sample.width]
                if not running.any():
                    return
                sample.reset_as_recorded(play, step)

        return script

    if tester.play(replay(len(sample.ended), True), sample.sizes, Watch()).faults:
        return Fact(None, "the env cannot be seeded in the middle of an episode")
    if found:  # some envs start anew when they are seeded, so a difference alone proves nothing
        step, leaf = found[0]
        watched = tester.run(sample.sizes, Watch(draws=True))
        with closing(tester.frames(watched, replay(len(sample.ended), False))) as frames:
            if any(frame.draws and not frame.is_reset for frame in frames):
                return Fact(False, f"chance has a part in it at step {step + 1}", public(leaf.key))
    return Fact(True, MEANINGS["deterministic"])


CHECK = Check("facts", check_facts, needs=("routing",))
