"""Each agent's action should reach that agent, and each output should be that agent's own.

The evidence is a study: random play in many envs, and the same again with one action of one agent
changed in each. `agents/routes.py` reads whose outputs then change, and `agents/misroutes.py`
judges that.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from marlspec.checks.agents.routing.problems import count_routes, routing_problems
from marlspec.harness.agents.sizing import keywords, many_agents
from marlspec.harness.agents.trials import Study, crowded_study, usual_study
from marlspec.harness.chance import is_beyond_chance
from marlspec.harness.findings import Finding, NotRun
from marlspec.harness.renumbering.alike import usual_likeness
from marlspec.harness.scheduler import EVERY_DEPTH, OUT_OF_TIME, Check, DoesNotApply, Skip
from marlspec.harness.tester import EnvTester, has_groups
from marlspec.problems import Key, Problem, dotted
from marlspec.report.influence import Influence, Reach

LEAST_AGENTS = 3  # with two, acting on the other is no sign of a mistake
MAX_CROWDED_GROUPS = 3  # more, of over ten agents each, would leave too few trials for each agent


def check_routing(tester: EnvTester) -> Iterator[Finding]:
    studies = [usual := usual_study(tester)]
    yield Influence(list(_reaches(usual)))
    if _is_worth_crowding(tester, usual):
        if crowded := tester.shared(crowded_study):
            studies.append(crowded)
        else:
            yield NotRun("with over ten agents", "the env does not run with so many")
    judged = [(study, group) for study in studies for group in _judged_groups(study)]
    if not judged and all(trials.count < LEAST_AGENTS for trials in usual.trials):
        reason = (
            "it takes three agents in a group; if it can have more, pass their number in sizes="
        )
        raise DoesNotApply(reason)
    if not judged:
        raise Skip(_why_unjudged(tester))
    ignored = [x.key for x in tester.report.problems if x.code == "action_ignored" and x.key]
    reason = "it is ignored, for one agent or for all; see the check `actions`"
    if not any(_judged_groups(study.without(ignored)) for study in studies):
        raise Skip(f"{dotted(ignored[0])} cannot be judged: {reason}")
    yield from (NotRun(f"of {dotted(key)}", reason) for key in ignored)
    for study, group in judged:
        if problem := next(_problems(tester, study, group, ignored), None):
            yield tester.found_at(study.sample.sizes, _located(tester, group, problem))
            yield from tester.hidden_by(problem.code)
            return


def _is_worth_crowding(tester: EnvTester, usual: Study) -> bool:
    """It costs a second study, so it waits for thorough play unless nothing else can be judged."""
    if many_agents(tester) == tester.sizes or len(usual.sample.specs.groups) > MAX_CROWDED_GROUPS:
        return False
    are_too_few = all(trials.count < LEAST_AGENTS for trials in usual.trials)
    return tester.is_thorough or (are_too_few and not tester.is_small)


def _why_unjudged(tester: EnvTester) -> str:
    if tester.specs.batch_size and keywords(tester).envs is None:
        return "each agent had too few trials; pass the number of envs in sizes="
    if tester.is_small:
        return OUT_OF_TIME
    return "each agent had too few trials; allow more time with seconds=, or check fewer agents"


def _judged_groups(study: Study) -> list[str]:
    """Those with so many trials that an action which always went to a neighbour would show."""
    looks = count_routes(study)
    enough = (
        t
        for t in study.trials
        if t.count >= LEAST_AGENTS
        and is_beyond_chance(
            t.tried.sum(), t.tried.sum(), 1 / (t.count - 1), looks * t.count**t.count
        )
    )
    return list(dict.fromkeys(trials.action.group or "" for trials in enough))


def _problems(tester: EnvTester, study: Study, group: str, ignored: list[Key]) -> Iterator[Problem]:
    """An ignored action's trials may clear an output, but to accuse one would be an echo."""

    def is_alike() -> bool:
        return usual_likeness(tester)[group].holds is True

    for problem in routing_problems(study, group, is_alike):
        if not ignored or problem in routing_problems(study.without(ignored), group, is_alike):
            yield problem


def _located(tester: EnvTester, group: str, problem: Problem) -> Problem:
    """At the line where the same output departs when the agents are renumbered."""
    with suppress(Skip):
        if (fact := usual_likeness(tester)[group]).key == problem.key:
            return replace(problem, location=fact.location)
    return problem


def _reaches(study: Study) -> Iterator[Reach]:
    for trials in study.trials:
        for leaf in study.sample.outputs:
            if leaf.kind != "flag" and (delay := trials.delay(leaf.key)) is not None:
                changes = trials.shares[leaf.key][:, delay].mean(-1)  # [trial, receiver]
                totals = trials.tally(changes)  # [actor, receiver]
                counts = trials.tally(trials.watched[:, delay]).tolist()
                shares = [
                    [round(total / count, 4) if count else None for total in of_actor]
                    for of_actor, count in zip(totals.tolist(), counts)
                ]
                yield Reach(trials.action.key, leaf.key, delay, shares)


CHECK = Check("routing", check_routing, needs=("actions",), applies=has_groups, depths=EVERY_DEPTH)
