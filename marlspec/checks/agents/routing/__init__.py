"""Each agent's action should reach that agent, and each output should be that agent's own.

The evidence is trials: random play in many envs, and the same again with one action of one agent
changed in each env. `effects.py` reads whose outputs then change, and `problems.py` judges that.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from marlspec.checks.agents.routing.after_death import misrouted_after_death
from marlspec.checks.agents.routing.problems import count_effects, routing_problems
from marlspec.harness.agents.sample import SAMPLE_COST
from marlspec.harness.agents.sizing import FEW_GROUPS, keywords, many_agents
from marlspec.harness.agents.trials import TrialSet, crowded_trials, usual_trials
from marlspec.harness.chance import is_beyond_chance
from marlspec.harness.experiments import Check, Experiment, Plan, Priority
from marlspec.harness.findings import DoesNotApply, Finding, NotRun, Sets, Skip, if_time
from marlspec.harness.renumbering.alike import alike_facts
from marlspec.harness.tester import EnvTester, has_groups
from marlspec.problems import Key, Problem, dotted
from marlspec.report.facts import Fact
from marlspec.report.influence import Influence, Reach

CODES = ("agents_misrouted", "agents_collapsed", "agent_left_out")
LEAST_AGENTS = 3  # with two, an action that affects the other agent suggests no mistake


def check_routing(tester: EnvTester) -> Plan:
    trial_sets: dict[bool, TrialSet] = {}  # by whether the set has over ten agents
    yield Experiment("with a few agents", SAMPLE_COST, partial(_judge, tester, trial_sets, False))
    if not trial_sets:
        return
    can_grow = many_agents(tester) != tester.sizes and len(tester.specs.groups) <= FEW_GROUPS
    if can_grow and not tester.has(*CODES):
        yield Experiment(
            "with over ten agents", SAMPLE_COST, partial(_judge, tester, trial_sets, True)
        )
    ignored = _ignored(tester)
    reason = "it is ignored, for one agent or for all; see the check `actions`"
    if not any(map(_judged_groups, trial_sets.values())):
        raise _unjudged(tester, trial_sets[False])
    if not any(_judged_groups(trial_set.without(ignored)) for trial_set in trial_sets.values()):
        raise Skip(f"{dotted(ignored[0])} cannot be judged: {reason}")
    yield from (NotRun(f"of {dotted(key)}", reason) for key in ignored)
    usual = trial_sets[False].without(ignored)
    if usual.sample.alive_flags and not tester.has(*CODES):
        late = partial(misrouted_after_death, tester, usual)
        yield Experiment("after a death", 4 * tester.steps, late, Priority.LATE)
    yield from tester.hidden_by(*CODES)


def _judge(tester: EnvTester, trial_sets: dict[bool, TrialSet], crowded: bool) -> Iterator[Finding]:
    """Yield only the first problem, since the rest may follow from it."""
    if (trial_set := crowded_trials(tester) if crowded else usual_trials(tester)) is None:
        yield NotRun("with over ten agents", "the env does not run with so many")
        return
    trial_sets[crowded] = trial_set
    if not crowded:
        yield Sets("influence", Influence(list(_reaches(trial_set))))
    for group in _judged_groups(trial_set):

        def alike(group: str = group) -> Fact:
            return alike_facts(tester, crowded)[group]

        for problem in _problems(trial_set, group, _ignored(tester), alike):
            with suppress(Skip):  # the same output differs when the agents are renumbered
                if (fact := if_time(alike)) and fact.key == problem.key:
                    problem = replace(problem, location=fact.location)
            yield tester.found_at(trial_set.sample.sizes, problem)
            return


def _ignored(tester: EnvTester) -> list[Key]:
    return [x.key for x in tester.report.problems if x.code == "action_ignored" and x.key]


def _unjudged(tester: EnvTester, trial_set: TrialSet) -> Skip:
    if all(trials.count < LEAST_AGENTS for trials in trial_set.trials):
        remedy = "if it can have more, pass their number in sizes="
        return DoesNotApply(f"it takes three agents in a group; {remedy}")
    can_widen = tester.specs.batch_size and keywords(tester).envs is None
    remedy = "pass the number of envs in sizes=" if can_widen else "check fewer agents"
    return Skip(f"each agent had too few trials; {remedy}")


def _judged_groups(trial_set: TrialSet) -> list[str]:
    """The groups with enough trials to show an action that always went to a neighbour."""
    n_tests = count_effects(trial_set)
    enough = (
        t
        for t in trial_set.trials
        if t.count >= LEAST_AGENTS
        and is_beyond_chance(
            t.tried.sum(), t.tried.sum(), 1 / (t.count - 1), n_tests * t.count**t.count
        )
    )
    return list(dict.fromkeys(trials.action.group or "" for trials in enough))


def _problems(
    trial_set: TrialSet, group: str, ignored: list[Key], alike: Callable[[], Fact]
) -> Iterator[Problem]:
    """The group's problems. Trials of an action that the env ignores cannot be their sole cause."""
    for problem in routing_problems(trial_set, group, alike):
        if not ignored or problem in routing_problems(trial_set.without(ignored), group, alike):
            yield problem


def _reaches(trial_set: TrialSet) -> Iterator[Reach]:
    for trials in trial_set.trials:
        for leaf in trial_set.sample.outputs:
            if leaf.kind != "flag" and (delay := trials.delay(leaf.key)) is not None:
                changes = trials.shares[leaf.key][:, delay].mean(-1)  # [trial, receiver]
                totals = trials.tally(changes)  # [actor, receiver]
                counts = trials.tally(trials.watched[:, delay]).tolist()
                shares = [
                    [round(total / count, 4) if count else None for total in of_actor]
                    for of_actor, count in zip(totals.tolist(), counts)
                ]
                yield Reach(trials.action.key, leaf.key, delay, shares)


CHECK = Check(
    "routing",
    check_routing,
    needs=("actions",),
    reads=("independence", "resets", "facts"),
    applies=has_groups,
    codes=CODES,
    waits_for_fixes=True,
)
