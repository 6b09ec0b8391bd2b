"""Sizes for checking the agent axis: many envs, and agent counts that no other axis has."""

from __future__ import annotations

import math
from dataclasses import dataclass

from marlspec.harness.findings import Skip
from marlspec.harness.plays.play import Sizes
from marlspec.harness.resizing import unused_primes
from marlspec.harness.tester import EnvTester
from marlspec.layout.leaves import Leaf
from marlspec.layout.validation.foreign import EnvSpecs

MAX_ELEMENTS = 2**20  # in one step's outputs
MAX_AGENTS = 24  # more would leave too few trials for each
FEW_GROUPS = 3  # the most groups that can each have over ten agents, and enough trials for each
ENV_COUNTS = (17, 31, 61, 127, 251, 401)  # primes, each about twice the last
UNTOLD = "pass the number of agents in sizes=, so that their axis can be told by its size"


@dataclass(frozen=True)
class Keywords:
    """The constructor's keywords that set the env count and each group's size, where any does."""

    envs: str | None
    groups: dict[str, str]
    specs: EnvSpecs  # at the tester's sizes


def keywords(tester: EnvTester) -> Keywords:
    """The check `sizes` gave each keyword a unique value, which shows the axis that it sets."""
    specs = tester.specs_at_sizes
    varied = {n: name for name, n in tester.sizes.items() if n != tester.factory.sizes[name]}
    groups = {group: group for group in tester.factory.resizable}
    groups |= {group: varied[n] for group, n in specs.groups.items() if n in varied}
    return Keywords(next((varied[n] for n in specs.batch_size if n in varied), None), groups, specs)


def with_envs(tester: EnvTester, sizes: Sizes, envs: int) -> Sizes:
    """`sizes` with up to this many envs, as memory allows."""
    known = keywords(tester)
    if known.envs is None:
        return sizes
    now = tester.sizes[known.envs]
    elements = sum(_elements(leaf, known, sizes) for leaf in known.specs.leaves.values())
    most = min(envs, now * MAX_ELEMENTS / max(elements, 1))
    return sizes.but({known.envs: max((n for n in ENV_COUNTS if n <= most), default=now)})


def _elements(leaf: Leaf, known: Keywords, sizes: Sizes) -> float:
    """The leaf's elements at these sizes. An axis as long as a group is taken to grow with it."""
    counts = known.specs.groups
    growth = {counts[g]: sizes.get(name, counts[g]) / counts[g] for g, name in known.groups.items()}
    return math.prod(abs(n) * growth.get(n, 1) for n in leaf.shape)


def usual_agents(tester: EnvTester) -> Sizes:
    """Sizes with the author's agent counts, raised if too few to tell a neighbour from others."""
    counts = {}
    for group, name in keywords(tester).groups.items():
        own = tester.factory.sizes.get(name, tester.specs.groups.get(group, 0))
        if name in tester.sizes:
            counts[name] = min(own, MAX_AGENTS) if own >= 4 else max(tester.sizes[name], 5)
    return tester.sizes.but(counts)


def many_agents(tester: EnvTester) -> Sizes:
    """Sizes with over ten agents, where names sort differently as text. Each count is unique."""
    return _at_primes(tester, 10)


def few_distinct_agents(tester: EnvTester) -> Sizes:
    """Sizes with the fewest agents at which each group's axis can be recognised by its size."""
    specs = tester.specs_at_sizes
    if len(specs.groups) > FEW_GROUPS and specs.batch_size.numel() > 1:
        return many_agents(tester)  # most of the counts would be over ten anyway
    return tester.sizes if distinct_groups(tester, specs) == specs.groups else _at_primes(tester, 4)


def _at_primes(tester: EnvTester, above: int) -> Sizes:
    known = keywords(tester)
    leaves = [x for s in (tester.specs, known.specs) for x in (*s.leaves.values(), *s.actions)]
    taken = {n for leaf in leaves for n in (*leaf.shape, leaf.n) if isinstance(n, int)}
    primes = unused_primes({*ENV_COUNTS, *taken}, above)
    return tester.sizes.but({name: next(primes) for name in dict.fromkeys(known.groups.values())})


def distinct_groups(tester: EnvTester, specs: EnvSpecs) -> dict[str, int]:
    """The groups whose size no other axis has in these specs, each with that size."""
    leaves = (*tester.specs.leaves.values(), *tester.specs.actions)
    features = {n for leaf in leaves for n in leaf.shape[leaf.lead :]}
    sizes = list(specs.groups.values())
    return {
        group: n
        for group, n in specs.groups.items()
        if n >= 5 and n not in (*features, *specs.batch_size) and sizes.count(n) == 1
    }


def require_distinct(tester: EnvTester) -> None:
    """Raise `Skip` if no group can be given a size by which its axis can be recognised."""
    if not (keywords(tester).groups or distinct_groups(tester, tester.specs_at_sizes)):
        raise Skip(UNTOLD)
