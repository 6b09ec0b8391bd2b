"""Random play in many envs, recorded whole so that it can be read, and replayed with a change."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from marlspec.checks.agents.sizing import many_agents, usual_agents, with_envs
from marlspec.checks.replay.actions import Actions, Given
from marlspec.checks.replay.factory import Sizes
from marlspec.checks.replay.play import Frame, Play
from marlspec.checks.replay.recorder import Watch
from marlspec.checks.replay.specs import EnvSpecs
from marlspec.checks.replay.tester import EnvTester
from marlspec.checks.runner import Skip
from marlspec.layout.leaves import Leaf
from marlspec.problems import Key

Values = dict[Key, Tensor]
MAX_ROUNDS = 40
# Every play resets the same envs at the same steps, so these spoil no comparison.
_OF_RESETS = ("reset_disturbs_others", "reset_incomplete", "episode_leak")


@dataclass
class Sample:
    """Tensors are `[step, row, ...]`. Where the batch is small, several rounds add up the rows.

    `before` is what the agents saw as they acted, and `after` what the step gave.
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
        """The rows of one round."""
        return int(self.specs.batch_size.numel())

    @cached_property
    def outputs(self) -> list[Leaf]:
        """What training reads, the likeliest cause of trouble first."""
        leaves = (self.specs.leaves[key] for key in self.specs.ranked(self.after))
        return [leaf for leaf in leaves if leaf.kind != "info"]

    def count(self, leaf: Leaf) -> int:
        return self.specs.groups[leaf.group] if is_per_agent(leaf) and leaf.group else 1

    def by_agent(self, leaf: Leaf, value: Tensor) -> Tensor:
        """`[step, row, agent, value]`; a shared entry has one agent."""
        return value.reshape(*value.shape[:2], self.count(leaf), -1)

    def living(self, leaf: Leaf, values: Values) -> Tensor:
        """`[step, row, agent]` for the leaf's group; all True if it has no flag for that."""
        shape = (*self.ended.shape, self.count(leaf))
        if not is_per_agent(leaf) or leaf.group not in self.alive_flags:
            return torch.ones(shape, dtype=torch.bool)
        key, when_alive = self.alive_flags[leaf.group]
        return (values[key].reshape(shape) != 0) == when_alive

    def given(self, values: Values, step: int, turn: int = 0) -> Given:
        """The actions of one step of one round, from `acted` or a changed copy of it."""
        rows = slice(turn * self.width, (turn + 1) * self.width)
        return Given(
            values={x.key: values[x.key][step, rows].reshape(x.shape) for x in self.actions}
        )

    def reset_as_recorded(self, play: Play, step: int, turn: int = 0) -> None:
        ended = self.ended[step, turn * self.width : (turn + 1) * self.width]
        if ended.any():
            play.reset(ended.reshape(play.all.shape))


def is_per_agent(leaf: Leaf) -> bool:
    return any(axis.role == "agent" for axis in leaf.axes)


def require_sound(tester: EnvTester) -> None:
    """The agents are studied only in an env that is otherwise sound."""
    errors = {problem.code for problem in tester.found if problem.severity == "error"}
    if errors.difference(_OF_RESETS, tester.ignored):
        raise Skip("the errors must be mended first")
    tester.every_row()
    if not tester.steers:
        raise Skip("the env samples its own actions, or has none")


def usual_sample(tester: EnvTester) -> Sample:
    """Whole episodes, up to a limit, with about as many agents as the author has."""
    require_sound(tester)
    choices = [with_envs(tester, sizes, 401) for sizes in (usual_agents(tester), tester.sizes)]
    return _first_sound(tester, [*choices, tester.sizes], min(tester.length, 24))


def crowded_sample(tester: EnvTester) -> Sample:
    """A few steps with over ten agents; the usual sample if the env takes no such count."""
    require_sound(tester)
    if (sizes := many_agents(tester)) != tester.sizes:
        sample = _record(tester, with_envs(tester, sizes, 251), min(tester.length, 4))
        if sample:
            return sample
        tester.report.skipped["routing with over ten agents"] = "the env does not run with so many"
    return tester.shared(usual_sample)


def _first_sound(tester: EnvTester, choices: Sequence[Sizes], steps: int) -> Sample:
    for i, sizes in enumerate(choices):
        if sizes not in choices[:i] and (sample := _record(tester, sizes, steps)):
            return sample
    raise Skip("the env failed in a longer play")


def _record(tester: EnvTester, sizes: Sizes, steps: int) -> Sample | None:
    rounds: list[list[tuple[Any, ...]]] = []  # each step's view, actions, outputs and ends

    def script(play: Play) -> Iterator[Frame]:
        width = play.all.numel()
        count = min(math.ceil(200 / width), MAX_ROUNDS, tester.affordable_calls // 100 + 1)
        for turn in range(count):
            play.reseed(turn)
            yield (frame := play.reset())
            rounds.append([])
            for _ in range(steps if count <= 4 else min(steps, 8)):
                seen = frame.tensors
                yield (frame := play.step(Actions(salt=turn)))
                acted = {key: value.to("cpu", copy=True) for key, value in play.acted.items()}
                rounds[-1].append((seen, acted, frame.tensors, frame.ended))
                if frame.ended.any():
                    yield (frame := play.reset(frame.ended))

    play = tester.play(script, sizes, Watch())
    if play.faults:
        return None
    batch, width = play.all.shape, play.all.numel()

    def gather(part: int, leaves: Sequence[Leaf]) -> Values:
        gathered = {}
        for leaf in leaves:
            held: Any = [[step[part].get(leaf.key) for step in steps] for steps in rounds]
            fits = all(x is not None and x.shape == leaf.shape for steps in held for x in steps)
            if fits and leaf.shape[: len(batch)] == batch and leaf.shape.numel():
                shape = (-1, width, *leaf.shape[len(batch) :])
                gathered[leaf.key] = torch.cat([torch.stack(x).reshape(shape) for x in held], 1)
        return gathered

    leaves = list(play.shown.leaves.values())
    ended = torch.cat([torch.stack([step[3].flatten() for step in steps]) for steps in rounds], 1)
    acted = gather(1, play.specs.actions)
    if len(acted) < len(play.specs.actions):
        raise Skip("an action does not start with the env axes")
    sample = Sample(
        sizes, play.shown, play.specs.actions, gather(0, leaves), acted, gather(2, leaves), ended
    )
    for group in sample.specs.groups:
        if flag := _alive_flag(sample, group):
            sample.alive_flags[group] = flag
    return sample


def is_declared_alive(specs: EnvSpecs, key: Key) -> bool:
    """By its layout, or else by the keys that marlspec and TorchRL give that meaning."""
    if key in specs.declared:
        return specs.declared[key].kind == "alive"
    return key[1:] in (("alive",), ("done",), ("terminated",))


def _alive_flag(sample: Sample, group: str) -> tuple[Key, bool] | None:
    """A per-agent flag, and its value for the living. One that is declared so comes first."""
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
    absent = ~was & ~now
    if absent.sum() < max(20, 0.5 * int((~was).sum())) or (was & now).sum() <= 0.5 * was.sum():
        return False
    signs = 0
    for leaf in sample.outputs:
        if leaf.group == flag.group and is_per_agent(leaf) and leaf is not flag:
            value = sample.by_agent(leaf, sample.after[leaf.key]) != 0
            left = value.sum(-1) > (leaf.kind == "action_mask")
            if leaf.kind != "flag" and not left[absent].any():
                signs += bool(left[was & now].float().mean() > 0.5)
    is_lost_for_good = bool(was[0].all()) and not (~was & now).any()
    return signs + is_lost_for_good >= 2
