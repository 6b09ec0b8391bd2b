"""An agent that is dead or absent should not act, earn or be seen."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from marlspec._objects import Path
from marlspec.harness.agents.sample import SAMPLE_COST, Sample, is_per_agent
from marlspec.harness.agents.sizing import distinct_groups
from marlspec.harness.agents.taped_step import taped_step
from marlspec.harness.agents.trials import TrialSet, usual_trials
from marlspec.harness.chance import is_systematic
from marlspec.harness.experiments import Check, one_experiment
from marlspec.harness.findings import DoesNotApply, Finding, NotRun, Skip
from marlspec.harness.plays.result import Frame
from marlspec.harness.tester import EnvTester
from marlspec.layout.leaves import Leaf
from marlspec.layout.validation.tolerance import unequal
from marlspec.problems import Problem


def check_deaths(tester: EnvTester) -> Iterator[Finding]:
    if tester.has("agents_misrouted", "agents_collapsed"):
        raise Skip("the agents' rows must be put in order first")
    trial_set = usual_trials(tester)
    sample, anyone = trial_set.sample, False
    if not sample.alive_flags:
        raise DoesNotApply("no output says who is alive; if agents die, observe a flag named alive")
    for group, (key, _) in sample.alive_flags.items():
        flag = sample.specs.leaves[key]
        dead = ~sample.living(flag, sample.before) & ~sample.living(flag, sample.after)
        dead &= ~sample.ended.unsqueeze(-1)  # [step, row, agent]; a last step may pay the dead too
        anyone |= bool(dead.any())
        own = [x for x in sample.outputs if x.group == group and is_per_agent(x)]
        problems = [*_acting(trial_set, group), *_earning(sample, own, dead)]
        for found in problems or _seen(tester, sample, flag, dead):
            yield tester.found_at(sample.sizes, found) if isinstance(found, Problem) else found
    if not anyone:
        raise Skip(f"no agent stayed dead within {len(sample.ended)} steps of random play")


def _acting(trial_set: TrialSet, group: str) -> Iterator[Problem]:
    for trials in trial_set.trials:
        if trials.action.group == group:
            at_once = torch.stack([x[:, 0].flatten(1).any(1) for x in trials.hits.values()]).any(0)
            acted = at_once & trials.dead
            if is_systematic(acted.sum(), trials.dead.sum(), len(trial_set.trials)):
                message = (
                    f"agent {int(trials.actor[acted][0])} is dead, and its action still counts"
                )
                hint = "multiply the action's effect by the alive flag"
                yield Problem("dead_agent_acts", message, trials.action.key, hint, "warning")


def _earning(sample: Sample, leaves: list[Leaf], dead: Tensor) -> Iterator[Problem]:
    """Dead agents may share a team's reward or all pay one penalty, but earn nothing alone."""
    for leaf in leaves:
        if leaf.kind != "reward":
            continue
        reward = sample.by_agent(leaf, sample.after[leaf.key]).sum(-1)  # [step, row, agent]
        # [step, row, agent, other]
        apart = unequal(*torch.broadcast_tensors(reward.unsqueeze(-1), reward.unsqueeze(-2)))
        in_team = (~apart.flatten(0, 1).any(0)).sum(1) > 1  # [agent]: always paid as another is
        paid = dead & (reward != 0) & ~in_team
        unlike = paid & (apart & dead.unsqueeze(-2)).any(-1)
        is_paid, is_unlike = is_systematic(torch.stack([paid.sum(), unlike.sum()]), dead.sum())
        if is_unlike or (is_paid and 0 < reward[dead].min() == reward[dead].max()):
            step, row, agent = (unlike if unlike.any() else paid).nonzero()[0].tolist()
            message = f"agent {agent} is dead, and still gets {reward[step, row, agent]:.3g}"
            hint = "multiply every term of the reward by the alive flag"
            yield Problem("dead_agent_earns", message, leaf.key, hint, "warning")


def _seen(tester: EnvTester, sample: Sample, flag: Leaf, dead: Tensor) -> Iterator[Finding]:
    """Swap the dead agents' states. No living agent's observation should change."""
    step = int(dead[:, : sample.width].sum((1, 2)).argmax())
    chosen = dead[step, : sample.width]  # [row, agent]
    if not is_systematic(rows := chosen.any(-1).sum(), rows):
        return
    if tester.env.library or not (paths := _per_agent_state(tester, flag)):
        yield NotRun("as others see them", "no state with an agent axis was found")
        return
    if (last := _with_dead_exchanged(tester, sample, paths, step, chosen)) is None:
        return
    living = {}
    for leaf in sample.outputs:
        if leaf.kind == "observation" and is_per_agent(leaf):
            usual = sample.by_agent(leaf, sample.after[leaf.key])[step, : sample.width]
            differs = unequal(usual, last.tensors[leaf.key].reshape(usual.shape)).any(-1)
            noticed = (differs & sample.living(leaf, sample.after)[step, : sample.width]).any(-1)
            if noticed[~chosen.any(-1)].any():
                return  # the random stream has shifted
            # If only one particular agent's death shows, the others use that agent as a landmark.
            is_general = (noticed.unsqueeze(-1) & ~chosen).any(0).all()
            # An observation that dead agents still get is not meant to hide them.
            value = sample.by_agent(leaf, sample.after[leaf.key])
            is_blanked = leaf.group == flag.group and (value[dead] == value[dead][:1]).all()
            if (
                is_general
                and is_blanked
                and is_systematic(noticed.sum(), rows, len(sample.outputs))
            ):
                living[leaf.key] = int(noticed.sum())
    if living:
        message = "for living agents it depends on the state of dead agents"
        hint = "hide an agent when either it or its observer is dead"
        yield Problem(
            "dead_agent_seen", message, max(living, key=living.__getitem__), hint, "warning"
        )


def _per_agent_state(tester: EnvTester, flag: Leaf) -> list[Path]:
    taped = taped_step(tester)
    specs = taped.player.specs
    lead = (*specs.batch_size, distinct_groups(tester, specs).get(flag.group or ""))
    return [path for path, value in taped.old.items() if value.shape[: len(lead)] == lead]


def _with_dead_exchanged(
    tester: EnvTester, sample: Sample, paths: list[Path], step: int, dead: Tensor
) -> Frame | None:
    """The frame of that step of the sample, after each dead agent got the next one's state."""
    rank = len(sample.specs.batch_size)
    marks = dead.reshape(*sample.specs.batch_size, -1)  # [*env, agent]
    with tester.player(sample.sizes) as player:
        player.seed()
        player.reset()
        for earlier in range(step):
            player.step(sample.given(sample.acted, earlier))
            sample.reset_as_sampled(player, earlier)
        if (state := player.snapshot()).handles:
            return None
        held = {
            path: x.detach().index_put((marks,), x.detach()[marks].roll(1, 0))
            for path, x in state.tensors().items()
            if path in paths and x.shape[: rank + 1] == marks.shape
            if x.dtype is not torch.bool and _is_drawn(x, rank)
        }
        for path, exchanged in held.items():  # all are read first, since some are views of others
            state.overwrite(path, exchanged)
        return player.step(sample.given(sample.acted, step))
    return None


def _is_drawn(tensor: Tensor, rank: int) -> bool:
    """Whether it differs between envs, unlike a table of ids or roles."""
    rows = tensor.reshape(-1, *tensor.shape[rank:])
    return bool((rows != rows[:1]).any())


def _may_have_deaths(tester: EnvTester) -> bool:
    if tester.traits is None:
        return False
    if tester.specs.declared:
        return any(leaf.kind == "alive" for leaf in tester.specs.declared.values())
    leaves = (x for x in tester.specs.leaves.values() if is_per_agent(x) and x.kind != "reward")
    return any(leaf.shape[leaf.lead :].numel() == 1 for leaf in leaves)


CHECK = Check(
    "deaths",
    one_experiment(check_deaths, SAMPLE_COST),
    needs=("routing",),
    applies=_may_have_deaths,
    codes=("dead_agent_acts", "dead_agent_earns", "dead_agent_seen"),
    waits_for_fixes=True,
)
