"""In an output with two agent axes, the first is the observer and the second the observed."""

from __future__ import annotations

import torch
from torch import Tensor

from marlspec.checks.agents.sample import Sample, crowded_sample, is_per_agent
from marlspec.checks.agents.sizing import distinct_groups
from marlspec.checks.replay.specs import EnvSpecs
from marlspec.checks.replay.tester import EnvTester
from marlspec.checks.runner import Check, Skip
from marlspec.layout.leaves import Leaf
from marlspec.problems import Problem, dotted

ROWS = 200  # tables enough to judge by


def _tables(specs: EnvSpecs) -> list[Leaf]:
    leaves = filter(is_per_agent, specs.of("observation"))
    return [x for x in leaves if x.shape[x.lead : x.lead + 1] == x.shape[x.lead - 1 : x.lead]]


def check_tables(tester: EnvTester) -> None:
    sample = tester.shared(crowded_sample)
    groups = distinct_groups(tester, sample.specs)
    if not groups:
        raise Skip(
            "pass the number of agents in sizes=, so that their axis can be told by its size"
        )
    for leaf in _tables(sample.specs):
        if leaf.group in groups and leaf.key in sample.after:
            table = _last_rows(sample, leaf).unflatten(-1, (sample.count(leaf), -1))
            if _of_first(table).any() and not _of_first(table.transpose(1, 2)).any():
                message = "each agent's row repeats its own values, and holds none of the others'"
                hint = "the first agent axis is the observer's: transpose the two"
                tester.add(
                    Problem("pair_transposed", message, leaf.key, hint, "warning"), sample.sizes
                )
            else:
                _check_lookups(tester, sample, leaf, table)


def _last_rows(sample: Sample, leaf: Leaf) -> Tensor:
    return sample.by_agent(leaf, sample.after[leaf.key]).flatten(0, 1)[-ROWS:].double()


def _of_first(table: Tensor) -> Tensor:
    """Which features of `[row, agent, agent, feature]` go by the first agent alone."""
    apart = ~torch.eye(table.shape[1], dtype=torch.bool).unsqueeze(-1).expand(table.shape)
    verdicts = []
    for shown in (apart, apart & (table != 0)):  # zeros may stand for what is out of sight
        high = table.masked_fill(~shown, -torch.inf).amax(2)
        low = table.masked_fill(~shown, torch.inf).amin(2)
        several = shown.sum(2) > 1
        is_constant = ((high == low) | ~several).flatten(0, 1).all(0)
        verdicts.append(is_constant & ((high.amax(1) > low.amin(1)) & several.any(1)).sum(0).ge(10))
    return verdicts[0] | verdicts[1]


def _check_lookups(tester: EnvTester, sample: Sample, source: Leaf, table: Tensor) -> None:
    """An output that is always an entry of the table should come from the agent's own row."""
    for leaf in sample.outputs:
        if leaf.kind != "observation" or leaf.group != source.group or not is_per_agent(leaf):
            continue
        value = _last_rows(sample, leaf)
        if value.shape[-1] == table.shape[-1] > 1 and (shown := value.any(-1)).sum() >= 30:
            in_row, in_column = (
                (t == value.unsqueeze(2)).all(-1).any(-1)[shown].float().mean()
                for t in (table, table.transpose(1, 2))
            )
            if in_column > 0.99 and in_row < 0.5:
                message = f"it is another agent's view of this one, from {dotted(source.key)}"
                hint = "index the table as [own, other], not [other, own]"
                tester.add(
                    Problem("pair_transposed", message, leaf.key, hint, "warning"), sample.sizes
                )


def _has_tables(tester: EnvTester) -> bool:
    return tester.is_built and bool(_tables(tester.specs))


CHECK = Check("tables", check_tables, needs=("routing",), applies=_has_tables)
