"""Every action, and every agent's share of it, should change something."""

from __future__ import annotations

import torch
from torch import Tensor

from marlspec.checks.env.independence import every_row
from marlspec.checks.replay.actions import Actions
from marlspec.checks.replay.tester import EnvTester, episode
from marlspec.checks.runner import Check, Skip
from marlspec.layout.leaves import Leaf
from marlspec.problems import Problem


def check_effects(tester: EnvTester) -> None:
    if not tester.steers:
        raise Skip("the env samples its own actions, or has none")
    rows = every_row(tester)

    def matters(leaf: Leaf, where: Tensor | None) -> bool:
        for salt, other in enumerate((Actions(salt=1), Actions("highest"), Actions("idle"))):
            varied = Actions(other=other, where=where, key=leaf.key)
            base = tester.opening(tester.length, salt)
            if tester.differ(base, episode(varied, tester.length, salt), reuse=True):
                return True
        return False

    for leaf in tester.actions:
        count = leaf.shape[rows.ndim] if leaf.lead > rows.ndim else 1
        agents = torch.arange(count).expand(*rows.shape, count)
        # The two ends are where a slip in an index or a slice shows.
        ends = dict.fromkeys((0, count - 1))
        idle = [i for i in ends if not matters(leaf, agents == i if count > 1 else None)]
        if idle and leaf.n != 1:
            whole = count == 1 or (len(idle) > 1 and not matters(leaf, None))
            whose = "this action" if whole else f"the action of agent {idle[0]}"
            message = f"changing {whose} changed no output within {tester.length} steps"
            hint = "see that _step reads this key, for every agent"
            tester.add(Problem("action_ignored", message, leaf.key, hint, "warning"), tester.sizes)


CHECK = Check("actions", check_effects, needs=("seeding",))
