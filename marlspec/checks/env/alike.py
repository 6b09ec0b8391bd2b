"""The fact `alike`. Games with roles or turns rightly lack it, so alone it is no problem."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

from marlspec.checks.agents.renumbering import Reading
from marlspec.checks.agents.sample import require_sound
from marlspec.checks.agents.sizing import distinct_groups, many_agents, with_envs
from marlspec.checks.agents.symmetry import Symmetry
from marlspec.checks.facts import MEANINGS, Fact, of_all
from marlspec.checks.replay.state import name_in
from marlspec.checks.replay.tester import EnvTester, has_groups
from marlspec.checks.runner import Check, Skip


def check_alike(tester: EnvTester) -> None:
    require_sound(tester)
    is_random = tester.fact("deterministic").holds is not True
    for sizes in (many_agents(tester), tester.sizes):
        symmetry = Symmetry(tester, with_envs(tester, sizes, 61), min(tester.length, 12), is_random)
        if not symmetry.play.faults:
            break
    else:
        raise Skip("the env failed in a larger batch")
    facts = {group: _alike(tester, symmetry, group) for group in symmetry.play.specs.groups}
    tester.note("alike", of_all(facts, "the env has no group"), facts)


def _alike(tester: EnvTester, symmetry: Symmetry, group: str) -> Fact:
    specs = symmetry.play.specs
    if (group,) in specs.splits:
        return Fact(False, "its agents have different specs", (group,))
    if () in specs.splits:
        return Fact(None, "the envs in the batch have different specs")
    if specs.groups[group] == 1:
        return Fact(True, "a lone agent has no other number")
    is_distinct = group in distinct_groups(tester, specs)
    failures = []
    for reading in _readings(symmetry, group, is_distinct):
        if (found := symmetry.departure(group, reading)) is None:
            return Fact(True, MEANINGS["alike"])
        failures.append((reading, found))
    reading, found = failures[0]
    if doubt := _doubt(symmetry, group, is_distinct):
        return Fact(None, doubt)
    if found.key is None:
        return Fact(False, "the env fails when its agents are renumbered", (group,))
    message = "it changes when the agents are renumbered"
    if found.agents and found.agents[0] != found.agents[1]:
        message = "agent {} gets another value when it is numbered {}".format(*found.agents)
    location = (
        None if symmetry.has_members else tester.if_time(symmetry.locate, group, reading, found)
    )
    return Fact(False, f"{message}, at step {found.step + 1}", found.key, location)


def _readings(symmetry: Symmetry, group: str, is_distinct: bool) -> Iterator[Reading]:
    """Every way in which the env may keep its agents, the likeliest first."""
    specs = symmetry.play.specs
    count = specs.groups[group]
    axes = ["all"] if is_distinct else ["none"] * symmetry.has_members + ["first", "all"]
    in_state = any(symmetry.holds_numbers(path, count) for path in symmetry.steps[0].state)
    choices = [leaf.n for leaf in specs.actions if symmetry.names_agents(leaf, group)]
    offsets = dict.fromkeys(at for n in choices if isinstance(n, int) for at in (0, n - count))
    for along, numbered in product(axes, [False, True][: 1 + in_state]):
        yield from (Reading(along, numbered, True, offset) for offset in offsets)
        yield Reading(along, numbered)


def _doubt(symmetry: Symmetry, group: str, is_distinct: bool) -> str:
    """Why a departure may be the checker's doing."""
    if symmetry.departure(group, None):
        return "some of its state or chance is kept outside tensors and arrays, out of reach"
    if not (is_distinct or symmetry.has_members):
        return "its agent axes cannot be told by their size; pass the number of agents in sizes="
    count, batch = symmetry.play.specs.groups[group], symmetry.play.all.numel()
    for step in symmetry.steps if is_distinct else ():
        for path, value in step.state.items():
            is_merged = any(
                n % count == 0 and n not in (0, count, count * batch) for n in value.shape
            )
            if is_merged and path[0] == 0 and path in symmetry.moving:
                return f"in {name_in(path)}, the agents are merged with another axis"
        if any(x.ndim and count not in x.shape and batch not in x.shape for x in step.draws):
            return "it draws random numbers that cannot be matched to agents"
    return ""


CHECK = Check("alike", check_alike, needs=("facts",), applies=has_groups)
