"""In an output with two agent axes, the first is the observer and the second the observed."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from marlspec.harness.agents.sample import is_per_agent, require_control
from marlspec.harness.agents.sizing import (
    UNTOLD,
    distinct_groups,
    many_agents,
    require_distinct,
    with_envs,
)
from marlspec.harness.chance import is_beyond_chance, is_systematic
from marlspec.harness.experiments import Check, one_experiment
from marlspec.harness.findings import Finding, Skip
from marlspec.harness.plays.play import Reset, Seed, Sizes, Steps
from marlspec.harness.plays.result import Capture
from marlspec.harness.tester import EnvTester
from marlspec.layout.leaves import Leaf
from marlspec.layout.validation.foreign import EnvSpecs
from marlspec.problems import Key, Problem, dotted

ROWS = 200  # enough samples of each table for the statistical tests
STEPS = 4  # after which the agents have moved from their starts
MAX_ELEMENTS = 2**21  # of one output, over all rows


def _tables(specs: EnvSpecs) -> list[Leaf]:
    leaves = filter(is_per_agent, specs.of("observation"))
    return [x for x in leaves if x.shape[x.lead : x.lead + 1] == x.shape[x.lead - 1 : x.lead]]


def check_tables(tester: EnvTester) -> Iterator[Finding]:
    require_control(tester)
    require_distinct(tester)
    for sizes in dict.fromkeys((with_envs(tester, many_agents(tester), 251), tester.sizes)):
        if played := _observations(tester, sizes):
            break
    else:
        raise Skip("the env failed in a larger batch")
    specs, seen = played
    if not (groups := distinct_groups(tester, specs)):
        raise Skip(UNTOLD)
    for leaf in _tables(specs):
        if leaf.group in groups and leaf.key in seen:
            table = seen[leaf.key].unflatten(-1, (groups[leaf.group], -1))
            if _of_first(table).any() and not _of_first(table.transpose(1, 2)).any():
                message = "each agent's row repeats its own values, and holds none of the others'"
                hint = "the first agent axis is the observer's: transpose the two"
                problems = [Problem("pair_transposed", message, leaf.key, hint, "warning")]
            else:
                own = {key: x for key, x in seen.items() if specs.leaves[key].group == leaf.group}
                problems = list(_wrong_lookups(leaf.key, table, own))
            yield from (tester.found_at(sizes, problem) for problem in problems)


def _observations(tester: EnvTester, sizes: Sizes) -> tuple[EnvSpecs, dict[Key, Tensor]] | None:
    """Each agent's observations, whole, as `[row, agent, value]`; None if the env fails."""
    with tester.player(sizes, Capture(keep="raw")) as player:
        width, specs = player.env.batch_size.numel(), player.shown
        leaves = [x for x in specs.of("observation") if is_per_agent(x) and x.shape.numel() > 0]
        widest = max(leaf.shape.numel() for leaf in leaves) // width
        rows = min(ROWS, max(MAX_ELEMENTS // widest, 1))
        rounds = -(-rows // width)
        seen: dict[Key, list[Tensor]] = {leaf.key: [] for leaf in leaves}
        for subseed in range(rounds):
            moves = (Seed(subseed), Reset(), Steps(tester.at_most(STEPS), at_end="reset"))
            *_, last = (x for move in moves for x in player.make(move) if not x.is_reset)
            for leaf in leaves:
                agents = leaf.shape[leaf.lead - 1]
                seen[leaf.key].append(last.tensors[leaf.key].reshape(width, agents, -1)[:rows])
        return specs, {key: torch.cat(values).float() for key, values in seen.items()}
    return None


def _of_first(table: Tensor) -> Tensor:
    """Which features of `[row, agent, agent, feature]` depend on the first agent alone."""
    apart = ~torch.eye(table.shape[1], dtype=torch.bool).unsqueeze(-1).expand(table.shape)
    verdicts = []
    for shown in (apart, apart & (table != 0)):  # zeros may stand for what is out of sight
        high = table.masked_fill(~shown, -torch.inf).amax(2)
        low = table.masked_fill(~shown, torch.inf).amin(2)  # [row, agent, feature]
        several = shown.sum(2) > 1
        is_constant = ((high == low) | ~several).flatten(0, 1).all(0)
        # [feature]: in how many rows it varies
        varies = ((high.amax(1) > low.amin(1)) & several.any(1)).sum(0)
        verdicts.append(is_constant & is_systematic(varies, len(table)))
    return verdicts[0] | verdicts[1]


def _wrong_lookups(source: Key, table: Tensor, seen: dict[Key, Tensor]) -> Iterator[Problem]:
    """An output that is always an entry of the table should come from the agent's own row."""
    for key, value in seen.items():  # [row, agent, feature]
        if value.shape[-1] == table.shape[-1] > 1:
            shown = value.any(-1)
            in_row, in_column = (
                (t == value.unsqueeze(2)).all(-1).any(-1)[shown]
                for t in (table, table.transpose(1, 2))
            )
            is_always = not is_systematic((~in_column).sum(), len(in_column))
            if (
                is_always
                and is_beyond_chance((~in_row).sum(), len(in_row), 0.5, len(seen))
                and in_column.any()
            ):
                message = f"it is another agent's view of this one, from {dotted(source)}"
                hint = "index the table as [own, other], not [other, own]"
                yield Problem("pair_transposed", message, key, hint, "warning")


def _has_tables(tester: EnvTester) -> bool:
    return tester.traits is not None and bool(_tables(tester.specs))


CHECK = Check(
    "tables", one_experiment(check_tables, 3 * STEPS), applies=_has_tables, waits_for_fixes=True
)
