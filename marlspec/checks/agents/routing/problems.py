"""The problems that a group's effects show. docs/architecture.md has a table of these tests."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from marlspec.checks.agents.routing.effects import Effect
from marlspec.harness.agents.sample import Sample, has_choice, is_per_agent
from marlspec.harness.agents.trials import Trials, TrialSet
from marlspec.harness.chance import is_beyond_chance
from marlspec.harness.plays.result import condensed
from marlspec.layout.leaves import Leaf
from marlspec.problems import Key, Problem, dotted
from marlspec.report.facts import Fact

_ORDER = "keep the agents in the order of the specs; look for a sort, a flip or an index off by one"
_KINDS = ("observation", "reward", "action_mask")


def routing_problems(
    trial_set: TrialSet, group: str, alike: Callable[[], Fact]
) -> Iterator[Problem]:
    """The group's problems, the likeliest cause first. Later ones may only follow from it.

    `alike` runs the exact experiment, which overrules what the statistics only suggest.
    """
    sample, n_tests = trial_set.sample, count_effects(trial_set)
    outputs = [
        x for x in sample.outputs if x.group == group and is_per_agent(x) and x.kind in _KINDS
    ]
    acting = [t for t in trial_set.trials if t.action.group == group and is_per_agent(t.action)]
    effects = [
        Effect(kept, leaf, delay, n_tests)
        for trials in acting
        for leaf in outputs
        if (delay := (kept := _informative(sample, trials, leaf)).delay(leaf.key)) is not None
    ]
    alive_key = sample.alive_flags.get(group, (None,))[0]
    for action in (trials.action for trials in acting):
        of_action = [e for e in effects if e.trials.action is action]
        yield from _misrouted_action(
            of_action, [e for e in effects if e.trials.action is not action]
        )
    for leaf in outputs:
        if (of_output := [e for e in effects if e.output is leaf]) and leaf.key != alive_key:
            others = [e for e in effects if e.output is not leaf]
            yield from _misrouted_output(of_output, others)
            suggested = [*_shuffled(of_output, others), *_one_for_all(sample, of_output, others)]
            yield from suggested if suggested and not alike().holds else ()
            yield from _output_left_out(of_output)
    for trials in acting:
        yield from _action_left_out(trials, n_tests)


def count_effects(trial_set: TrialSet) -> int:
    """The number of (action, output) pairs within groups, doubled for a report's two trial sets."""
    groups = [leaf.group for leaf in trial_set.sample.outputs]
    return 2 * max(sum(groups.count(trials.action.group) for trials in trial_set.trials), 1)


def _informative(sample: Sample, trials: Trials, output: Leaf) -> Trials:
    """For a mask, drop the trials after which the acting agent has at most one legal action."""
    if output.kind != "action_mask":
        return trials
    choosing = has_choice(sample.by_agent(output, sample.after[output.key]))  # [step, row, agent]
    return replace(trials, living=trials.living & choosing[trials.step, trials.row, trials.actor])


def _warning(code: str, message: str, key: Key, hint: str) -> Problem:
    return Problem(code, message, key, hint, "warning")


def _misrouted_action(effects: list[Effect], others: list[Effect]) -> Iterator[Problem]:
    """Find an action that changes other agents' state, and never mainly its own agent's."""
    moved = [e for e in effects if e.output.kind != "action_mask" and e.moves_state]
    if not moved or any(e.is_own for e in effects):
        return
    if len(moved) == 1 and any(e.moved and e.output is moved[0].output for e in others):
        return  # every action reaches that output in the wrong row, so the output is at fault
    message = f"it acts on another agent than the one who chose it: agent {moved[0].pairs}"
    message += f", as seen in {', '.join(dotted(e.output.key) for e in moved)}"
    yield _warning("agents_misrouted", message, moved[0].trials.action.key, _ORDER)


def _is_accounted_for(effects: list[Effect], others: list[Effect]) -> bool:
    """Whether an output is the agent's own. If one observation is, others may show anyone."""
    is_view = effects[0].output.kind == "observation"
    views = (e for e in others if is_view and e.output.kind == "observation")
    return any(e.is_own for e in (*effects, *views))


def _misrouted_output(effects: list[Effect], others: list[Effect]) -> Iterator[Problem]:
    for effect in effects:
        if effect.is_uneven or (effect.moves_state and not _is_accounted_for(effects, others)):
            message = f"an agent's actions show in another agent's row: agent {effect.pairs}"
            yield _warning("agents_misrouted", message, effect.output.key, _ORDER)
            return


def _shuffled(effects: list[Effect], others: list[Effect]) -> Iterator[Problem]:
    verdicts = {effect.is_shuffled for effect in effects} - {None}
    if (
        verdicts == {True}
        and not _is_accounted_for(effects, others)
        and any(e.is_own for e in others)
    ):
        message = "an agent's action changes a few rows, and its own no more often than any other"
        hint = "after sorting the agents, scatter the results back to their own order"
        yield _warning("agents_misrouted", message, effects[0].output.key, hint)


def _one_for_all(sample: Sample, effects: list[Effect], others: list[Effect]) -> Iterator[Problem]:
    """Find an output that follows one agent for all. A real leader would show elsewhere too."""
    leaf = effects[0].output
    rest = [e for e in others if e.output.kind == "observation"]
    if leaf.kind != "reward" and not (is_shared := _same_for_all(sample, leaf)).all():
        if leaf.kind != "observation" or not is_shared.any():
            return
        # Besides its own values, an agent may rightly observe one agent that it is paid to follow.
        rest = [*others, *(effect.part(~is_shared) for effect in effects)]
        effects = [effect.part(is_shared) for effect in effects]
    leaders = map(_leader, [effects, *([effect] for effect in effects if len(effects) > 1)])
    for leader in dict.fromkeys(leader for leader in leaders if leader is not None):
        reaches = (effect.trials.tally(effect.breadth) for effect in rest)
        if not any(reach.any() and reach.argmax() == leader for reach in reaches):
            message = f"every agent's value depends on agent {leader}'s action, "
            message += f"but no other output treats agent {leader} as a leader"
            hint = "look for a fixed index, or a closure that binds a loop's variable late"
            yield _warning("agents_collapsed", message, leaf.key, hint)


def _leader(effects: list[Effect]) -> int | None:
    widest = torch.stack([effect.widest for effect in effects]).sum(0)  # [actor]
    tried = torch.stack([effect.trials.tried for effect in effects]).sum(0)
    leader = int(widest.argmax())
    is_ahead = 2 * widest[leader] > widest.topk(3).values.sum()  # ahead of the next two together
    stands_out = is_beyond_chance(widest, widest.sum(), tried / tried.sum(), effects[0].n_tests)
    return leader if is_ahead and stands_out[leader] else None


def _same_for_all(sample: Sample, leaf: Leaf) -> Tensor:
    """`[value]`: whether it is the same for all agents whenever all of them are alive."""
    all_live = sample.living(leaf, sample.after).all(-1)  # [step, row]
    values = condensed(sample.by_agent(leaf, sample.after[leaf.key]), 3)[all_live]
    return (values == values[:, :1]).flatten(0, 1).all(0) & bool(len(values))


def _output_left_out(effects: list[Effect]) -> Iterator[Problem]:
    """Find one agent whose output never responds to its own actions, while all others' do."""
    leaf = effects[0].output
    hits, tries = torch.zeros(2, effects[0].count)  # each [actor]
    for effect in effects:
        hits += effect.trials.tally(effect.hits.any(-1).any(1)).diagonal()
        tries += effect.trials.tally(effect.trials.had_effect)
    silent = (hits == 0).nonzero().flatten().tolist()
    if len(silent) == 1 and leaf.kind != "action_mask":
        # Compare only with the agent that responds next least, as agents may differ by design.
        quietest = int((hits / tries).masked_fill(hits == 0, torch.inf).argmin())
        own = tries[silent[0]]
        chance = 1 - hits[quietest] / (own + tries[quietest])
        if is_beyond_chance(own, own, chance, effects[0].n_tests * len(hits)):
            message = f"it responds to each agent's own actions, except for agent {silent[0]}"
            hint = "look for a loop or a slice that stops one short"
            yield _warning("agent_left_out", message, leaf.key, hint)


def _action_left_out(trials: Trials, n_tests: int) -> Iterator[Problem]:
    """Find one agent that has most of the trials that changed nothing."""
    whole = trials.watched.all(1)  # [trial]
    silent, tried = trials.tally(whole & ~trials.had_effect), trials.tally(whole)  # [actor]
    stands_out = is_beyond_chance(silent, silent.sum(), tried / tried.sum().clamp(min=1), n_tests)
    if (stands_out & (2 * silent > silent.sum())).any():
        agent = int(silent.argmax())
        message = f"the action of agent {agent} changed nothing on {silent[agent]:.0f} of "
        message += f"{tried[agent]:.0f} steps, though the others' nearly always counted"
        hint = "see that _step reads this key, for every agent, on every path"
        yield _warning("agent_left_out", message, trials.action.key, hint)
