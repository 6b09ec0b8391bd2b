"""Every action should change some output, for every agent."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

import torch

from marlspec.harness.agents.sample import SAMPLE_COST, episode_sample
from marlspec.harness.agents.trials import usual_trials
from marlspec.harness.experiments import Check, one_experiment
from marlspec.harness.findings import DoesNotApply, Finding, NotRun, Skip
from marlspec.harness.pairs import Pair, difference_in, require_repeats
from marlspec.harness.plays.actions import IDLE, Actions, Change
from marlspec.harness.tester import EnvTester
from marlspec.layout.leaves import Leaf
from marlspec.problems import Key, Problem, dotted

MAX_AGENTS = 32  # in a larger group, so many evenly spaced agents are tried
NAMED = 3  # the most agents that a message lists
_OTHERS = (Actions(subseed=1), Actions("highest"), IDLE)


def check_effects(tester: EnvTester) -> Iterator[Finding]:
    if not tester.env.steers:
        raise DoesNotApply("the env samples its own actions, or has none")
    require_repeats(tester)
    known, frame = _known_to_matter(tester), tester.frames(tester.beginning())[-1]
    for leaf in tester.specs.actions:
        if leaf.n == 1 or leaf.key not in frame.acted:
            continue
        rank = len(tester.specs.batch_size)
        count = frame.acted[leaf.key].shape[rank] if leaf.lead > rank else 1
        # The first and last agents are included, since a wrong index or slice shows there.
        spread = torch.linspace(0, count - 1, min(count, MAX_AGENTS)).round().long().tolist()
        is_settled = all((leaf.key, agent) in known for agent in spread)
        if not is_settled and (absent := _never_alive(tester, leaf)):
            yield NotRun(f"of {dotted(leaf.key)} for agents {absent}", "they were never alive")
            spread = [agent for agent in spread if agent not in absent]
        unproven = [agent for agent in spread if (leaf.key, agent) not in known]
        if spread and unproven == spread and not _matters(tester, leaf, None):
            yield _ignored(tester, leaf, "this action")
        elif count > 1:
            idle = list(islice((i for i in unproven if not _matters(tester, leaf, i)), NAMED))
            if idle:
                more = ", ..." if len(idle) == NAMED and idle[-1] < count - 1 else ""
                yield _ignored(
                    tester, leaf, f"the action of agent {', '.join(map(str, idle))}{more}"
                )


def _known_to_matter(tester: EnvTester) -> set[tuple[Key, int]]:
    """The (action, agent) pairs that changed something in the trials, which are cheap."""
    try:
        trial_set = usual_trials(tester)
    except Skip:
        return set()
    return {
        (x.action.key, agent) for x in trial_set.trials for agent in x.actor[x.had_effect].tolist()
    }


def _never_alive(tester: EnvTester, action: Leaf) -> list[int]:
    """The agents whose action must change nothing, since they are absent all through an episode."""
    try:
        sample = episode_sample(tester)
    except Skip:
        return []
    was_alive = sample.living(action, sample.before).flatten(0, 1).any(0)  # [agent]
    return (~was_alive).nonzero().flatten().tolist()


def _matters(tester: EnvTester, leaf: Leaf, agent: int | None) -> bool:
    """Whether other actions, for a whole episode, change any output.

    False needs every play, however slow the env, since an agent may move only once in an episode.
    """
    for subseed, other in enumerate(_OTHERS):
        varied = Actions(change=Change(other, key=leaf.key, agent=agent))
        pair = Pair(tester.whole_episode(subseed=subseed), tester.whole_episode(varied, subseed))
        if difference_in(tester, pair, fresh=False):
            return True
    return False


def _ignored(tester: EnvTester, leaf: Leaf, whose: str) -> Problem:
    message = f"changing {whose} changed no output within {tester.length} steps"
    hint = "see that the step reads this key, for every agent"
    return Problem("action_ignored", message, leaf.key, hint, "warning")


CHECK = Check("actions", one_experiment(check_effects, SAMPLE_COST), codes=("action_ignored",))
