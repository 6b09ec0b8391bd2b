"""How the flags of an env and of its agents must agree."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from marlspec.layout.endings import DONE, Endings, per_env
from marlspec.layout.leaves import Leaf
from marlspec.layout.validation.rules import FlagsAgree, Rule, Values, align
from marlspec.problems import Key


class IsDoneWhen(Rule):
    """An agent must be done wherever another flag, of its env or its own, has a given value."""

    code = "done_mismatch"

    def __init__(self, leaf: Leaf, other: Key, value: bool, message: str) -> None:
        super().__init__(leaf)
        self.other, self.value, self.needs = other, value, {leaf.key, other}
        self.message = f"{message}, but it is not done"
        self.hint = (
            "set its flags too, so that its return ends; or write none for the group\n"
            "if these entries only record events, declare them with Layout.leaf as observations"
        )

    def faults(self, values: Values) -> Tensor:
        done = values[self.key].bool()
        return align((values[self.other] == self.value).squeeze(-1), done) & ~done


class EndsWithItsAgents(Rule):
    code, message = "done_mismatch", "every agent is done, but the env is not, so it is never reset"
    hint = "set it when all agents are done"

    def __init__(self, leaf: Leaf, agents: list[Leaf]) -> None:
        super().__init__(leaf)
        self.agents, self.needs = agents, {leaf.key, *(x.key for x in agents)}

    def faults(self, values: Values) -> Tensor:
        flags = torch.cat([per_env(leaf, values[leaf.key]) for leaf in self.agents], -1)
        return flags.all(-1) & ~values[self.key].squeeze(-1)


class AgentsEndTogether(Rule):
    code = "done_mismatch"
    message = (
        "only some agents are done and the root has no flags, so TorchRL would restart just those, "
        "which an env with a horizon, a history, track= or a held state cannot do"
    )
    hint = "keep the flags at the root too, or declare mortal=True and return alive"

    def __init__(self, endings: Endings) -> None:
        super().__init__(endings.outermost[0].done)
        self.endings, self.needs = endings, {level.done.key for level in endings.outermost}

    def faults(self, values: Values) -> Tensor:
        flags = self.endings.side_by_side(values)
        return flags.any(-1) & ~flags.all(-1)


def flag_rules(leaves: Collection[Leaf]) -> Iterator[Rule]:
    """The rules for the flags that a step hands out."""
    endings = Endings(leaves)
    for level in endings.levels:
        if "done" in level.flags:
            yield FlagsAgree(level.done)
        if level.alive:
            yield IsDoneWhen(level.done, level.alive, False, "the agent is dead")
        if level.done.group and endings.is_usual:
            yield IsDoneWhen(level.done, DONE, True, "the agent's episode is over")
    # Where agents die, others may yet be born.
    agents = [level.done for level in endings.levels if level.done.group and not level.alive]
    acting = {leaf.group for leaf in leaves if leaf.kind == "action"}
    if endings.is_usual and agents and acting <= {leaf.group for leaf in agents}:
        yield EndsWithItsAgents(endings.levels[0].done, agents)
