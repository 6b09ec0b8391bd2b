"""Each agent's action should reach that agent, and each output should be that agent's own."""

from __future__ import annotations

from collections.abc import Iterator

from marlspec.checks.agents.routes import PEAK_HITS, routing_problems
from marlspec.checks.agents.sample import is_per_agent
from marlspec.checks.agents.trials import Study, Trials, crowded_study, usual_study
from marlspec.checks.influence import Influence, Reach
from marlspec.checks.replay.tester import EnvTester, has_groups
from marlspec.checks.runner import Check, Skip
from marlspec.problems import Problem


def check_routing(tester: EnvTester) -> None:
    usual = tester.shared(usual_study)
    tester.report.influence = Influence(list(_reaches(usual)))
    judged = False
    for make in (usual_study, crowded_study):
        study = tester.shared(make)
        for group in _judged_groups(study):
            judged = True
            if tester.has("action_ignored") or (make is crowded_study and study is usual):
                continue
            if problem := next(_problems(study, group), None):
                tester.add(problem, study.sample.sizes)
                return
    if not judged:
        raise Skip("it takes three agents in a group, and a few dozen envs; pass both in sizes=")


def _judged_groups(study: Study) -> list[str]:
    """With two agents, acting on the other is no sign of a mistake."""
    enough = (t for t in study.trials if t.count >= 3 and t.tried.median() >= PEAK_HITS)
    return list(dict.fromkeys(trials.action.group or "" for trials in enough))


def _problems(study: Study, group: str) -> Iterator[Problem]:
    yield from routing_problems(study, group)
    for trials in study.trials:
        if trials.action.group == group and is_per_agent(trials.action):
            yield from _sometimes_ignored(trials)


def _sometimes_ignored(trials: Trials) -> Iterator[Problem]:
    whole = trials.watched.all(1)
    silent, tried = trials.tally(whole & ~trials.answered), trials.tally(whole)
    rates = silent / tried.clamp(min=1)
    (worst, runner_up), agent = rates.topk(2).values, int(rates.argmax())
    if worst >= 0.2 and worst >= 5 * runner_up and silent[agent] >= 8 and tried.min() >= PEAK_HITS:
        message = f"the action of agent {agent} changed nothing on {silent[agent]:.0f} of "
        message += f"{tried[agent]:.0f} steps, though the others' nearly always counted"
        hint = "see that _step reads this key, for every agent, on every path"
        yield Problem("agent_left_out", message, trials.action.key, hint, "warning")


def _reaches(study: Study) -> Iterator[Reach]:
    for trials in study.trials:
        for leaf in study.sample.outputs:
            if leaf.kind != "flag" and (delay := trials.delay(leaf.key)) is not None:
                totals = trials.tally(trials.changes[leaf.key][:, delay].mean(-1))
                counts = trials.tally(trials.watched[:, delay]).tolist()
                shares = [
                    [round(total / count, 4) if count else None for total in row]
                    for row, count in zip(totals.tolist(), counts)
                ]
                yield Reach(trials.action.key, leaf.key, delay, shares)


CHECK = Check("routing", check_routing, needs=("actions", "axes"), applies=has_groups)
