"""Every action, and every agent's share of it, should change something."""

from __future__ import annotations

import torch
from torch import Tensor

from marlspec.checks.independence import every_row
from marlspec.checks.probing.actions import Actions
from marlspec.checks.probing.lab import Lab, episode
from marlspec.checks.probing.subject import Skip
from marlspec.layout.leaves import Leaf
from marlspec.problems import Problem


def check_effects(lab: Lab) -> None:
    if not lab.steers:
        raise Skip("the env samples its own actions, or has none")
    rows = every_row(lab)

    def matters(leaf: Leaf, where: Tensor | None) -> bool:
        for salt, other in enumerate((Actions(salt=1), Actions("highest"), Actions("idle"))):
            varied = Actions(other=other, where=where, key=leaf.key)
            if lab.differ(lab.opening(lab.length, salt), episode(varied, lab.length, salt)):
                return True
        return False

    for leaf in lab.actions:
        count = leaf.shape[rows.ndim] if leaf.lead > rows.ndim else 1
        agents = torch.arange(count).expand(*rows.shape, count)
        # The two ends are where a slip in an index or a slice shows.
        ends = dict.fromkeys((0, count - 1))
        idle = [i for i in ends if not matters(leaf, agents == i if count > 1 else None)]
        if idle and leaf.n != 1:
            whole = count == 1 or (len(idle) > 1 and not matters(leaf, None))
            whose = "this action" if whole else f"the action of agent {idle[0]}"
            message = f"changing {whose} changed no output within {lab.length} steps"
            hint = "see that _step reads this key, for every agent"
            lab.add(Problem("action_ignored", message, leaf.key, hint, "warning"), lab.sizes)
