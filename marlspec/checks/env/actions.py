"""Every action, and every agent's share of it, should change something."""

from __future__ import annotations

from itertools import islice

import torch
from torch import Tensor

from marlspec.checks.replay import comparing
from marlspec.checks.replay.actions import Actions
from marlspec.checks.replay.tester import EnvTester, episode
from marlspec.checks.runner import Check, Skip
from marlspec.layout.leaves import Leaf
from marlspec.problems import Problem

MAX_AGENTS = 32


def check_effects(tester: EnvTester) -> None:
    if not tester.steers:
        raise Skip("the env samples its own actions, or has none")
    rows = tester.every_row()

    def matters(leaf: Leaf, where: Tensor | None) -> bool:
        for salt, other in enumerate((Actions(salt=1), Actions("highest"), Actions("idle"))):
            varied = Actions(other=other, where=where, key=leaf.key)
            base = tester.opening(tester.length, salt)
            if comparing.differ(tester, base, episode(varied, tester.length, salt), reuse=True):
                return True
        return False

    for leaf in tester.actions:
        count = leaf.shape[rows.ndim] if leaf.lead > rows.ndim else 1
        agents = torch.arange(count).expand(*rows.shape, count)
        # Of a large group, a spread with both ends, where a slip in an index or a slice shows.
        tried = torch.linspace(0, count - 1, min(count, MAX_AGENTS)).round().long().tolist()
        idle = list(
            islice((i for i in tried if not matters(leaf, agents == i if count > 1 else None)), 3)
        )
        if idle and leaf.n != 1:
            whole = count == 1 or (idle[0] == 0 and len(idle) > 1 and not matters(leaf, None))
            numbers = ", ".join(map(str, idle)) + ", ..." * (
                len(idle) == 3 and idle[-1] < count - 1
            )
            whose = "this action" if whole else f"the action of agent {numbers}"
            message = f"changing {whose} changed no output within {tester.length} steps"
            hint = "see that _step reads this key, for every agent"
            tester.add(Problem("action_ignored", message, leaf.key, hint, "warning"), tester.sizes)


CHECK = Check("actions", check_effects, needs=("seeding",))
