"""The fact `alike`. Games with roles or turns rightly lack it, so alone it is no problem."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

from marlspec.checks.agents.renumbering import Guess
from marlspec.checks.agents.sample import require_sound
from marlspec.checks.agents.sizing import distinct_agents, distinct_groups, with_envs
from marlspec.checks.agents.symmetry import Symmetry
from marlspec.checks.facts import MEANINGS, Fact, named, of_all
from marlspec.checks.findings import Facts, Finding, NotRun
from marlspec.checks.plays.state import name_in
from marlspec.checks.plays.tester import EnvTester, has_groups
from marlspec.checks.runner import EVERY_DEPTH, OUT_OF_TIME, Check, Skip, if_time

STEPS = 12  # when thorough; else half as many


def check_alike(tester: EnvTester) -> Iterator[Finding]:
    require_sound(tester)
    is_random = not tester.report.facts.get("deterministic", Fact(None, "")).holds
    steps = min(tester.length, STEPS if tester.is_thorough else STEPS // 2)
    for sizes in dict.fromkeys((distinct_agents(tester), tester.sizes)):
        symmetry = Symmetry(tester, with_envs(tester, sizes, 61), steps, is_random)
        if not symmetry.player.monitor.faults:
            break
    else:
        raise Skip("the env failed in a larger batch")
    specs = symmetry.player.specs
    distinct = (
        [] if specs.splits or tester.env.takes_turns else list(distinct_groups(tester, specs))
    )
    plain = _plainly_alike(symmetry, distinct) if len(distinct) > 2 else []
    facts = {
        group: Fact(True, MEANINGS["alike"]) if group in plain else _alike(tester, symmetry, group)
        for group in specs.groups
    }
    if tester.is_small:
        unsure = Fact(None, f"it held for a few steps, but for more {OUT_OF_TIME}")
        facts = {group: unsure if fact.holds else fact for group, fact in facts.items()}
    whole = of_all(facts, "the env has no group")
    yield Facts(named("alike", whole, facts, len(facts)))
    if all(fact.holds is None for fact in facts.values()):
        raise Skip(whole.message)
    for group in (group for group, fact in facts.items() if fact.holds is None):
        yield NotRun(f"for {group}", facts[group].message)


def _plainly_alike(symmetry: Symmetry, groups: list[str]) -> list[str]:
    """Many groups are renumbered in one replay, and split in halves only if it departs."""
    if len(groups) < 2:
        return []
    if symmetry.departure(groups, Guess("all")) is None:
        return groups
    half = len(groups) // 2
    return _plainly_alike(symmetry, groups[:half]) + _plainly_alike(symmetry, groups[half:])


def _alike(tester: EnvTester, symmetry: Symmetry, group: str) -> Fact:
    specs = symmetry.player.specs
    if (group,) in specs.splits:
        return Fact(False, "its agents have different specs", (group,))
    if () in specs.splits:
        return Fact(None, "the envs in the batch have different specs")
    if specs.groups[group] == 1:
        return Fact(True, "a lone agent has no other number")
    if tester.env.takes_turns:  # a replay would hand the mover a waiting agent's action
        return Fact(None, "the game keeps whose turn it is where it cannot be renumbered")
    is_distinct = group in distinct_groups(tester, specs)
    failures = []
    for guess in _guesses(symmetry, group, is_distinct):
        if (found := symmetry.departure([group], guess)) is None:
            return Fact(True, MEANINGS["alike"])
        failures.append((guess, found))
    guess, found = failures[0]
    if doubt := _doubt(symmetry, group, is_distinct):
        return Fact(None, doubt)
    if found.key is None:
        return Fact(False, "the env fails when its agents are renumbered", (group,))
    message = "it changes when the agents are renumbered"
    if found.agents and found.agents[0] != found.agents[1]:
        message = "agent {} gets another value when it is numbered {}".format(*found.agents)
    location = None if symmetry.has_members else if_time(symmetry.locate, group, guess, found)
    return Fact(False, f"{message}, at step {found.step + 1}", found.key, location)


def _guesses(symmetry: Symmetry, group: str, is_distinct: bool) -> Iterator[Guess]:
    """Every way in which the env may keep its agents, the likeliest first."""
    specs = symmetry.player.specs
    count = specs.groups[group]
    axes = ["all"] if is_distinct else ["first", "all"]
    if symmetry.has_members and not is_distinct:
        axes.insert(0, "none")
    in_state = any(symmetry.holds_numbers(path, count) for path in symmetry.moments[0].state)
    choices = [leaf.n for leaf in specs.actions if symmetry.names_agents(leaf, group)]
    offsets = dict.fromkeys(at for n in choices if isinstance(n, int) for at in (0, n - count))
    for along, numbered in product(axes, (False, True) if in_state else (False,)):
        yield from (Guess(along, numbered, True, offset) for offset in offsets)
        yield Guess(along, numbered)


def _doubt(symmetry: Symmetry, group: str, is_distinct: bool) -> str:
    """Why a departure may be the checker's doing."""
    if symmetry.departure([group], None):
        return "some of its state or chance is kept outside tensors and arrays, out of reach"
    if not (is_distinct or symmetry.has_members):
        return "its agent axes cannot be told by their size; pass the number of agents in sizes="
    count, batch = symmetry.player.specs.groups[group], symmetry.batch.numel()
    for moment in symmetry.moments if is_distinct else ():
        for path, value in moment.state.items():
            is_merged = any(
                n % count == 0 and n not in (0, count, count * batch) for n in value.shape
            )
            if is_merged and path[0] == 0 and path in symmetry.moving:
                return f"in {name_in(path)}, the agents are merged with another axis"
        if any(x.ndim and count not in x.shape and batch not in x.shape for x in moment.draws):
            return "it draws random numbers that cannot be matched to agents"
    return ""


CHECK = Check("alike", check_alike, needs=("facts",), applies=has_groups, depths=EVERY_DEPTH)
