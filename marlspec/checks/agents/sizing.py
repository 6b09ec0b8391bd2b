"""Sizes at which the agent axis can be studied: many envs, and telling counts of agents."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import count

from marlspec.checks.replay.factory import Sizes, close
from marlspec.checks.replay.recorder import own_work
from marlspec.checks.replay.specs import EnvSpecs
from marlspec.checks.replay.tester import EnvTester

MAX_ELEMENTS = 2**20  # in one step's outputs
MAX_AGENTS = 24  # more would leave too few trials for each


def unused_primes(taken: Collection[int], above: int = 2) -> Iterator[int]:
    """Sizes that no axis has, and that no product of axes can have."""
    for n in count(above + 1):
        if n not in taken and all(n % d for d in range(2, int(n**0.5) + 1)):
            yield n


@dataclass(frozen=True)
class Keywords:
    """The constructor's keywords that set the env count and each group's size, where any does."""

    envs: str | None
    groups: dict[str, str]
    specs: EnvSpecs  # at the tester's sizes
    seconds: float  # that it took to build and reset


def keywords(tester: EnvTester) -> Keywords:
    """`sizes` gave each keyword a value of its own, which tells the axis that it sets."""
    tester.keep_time(tester.factory.build_seconds)
    start = time.perf_counter()
    env = tester.factory.build(tester.sizes)
    try:
        with own_work():
            env.reset()
            specs = EnvSpecs(env)
    finally:
        close(env)
    varied = {n: name for name, n in tester.sizes.items() if n != tester.factory.sizes[name]}
    groups = {group: group for group in tester.factory.resizable}
    groups |= {group: varied[n] for group, n in specs.groups.items() if n in varied}
    envs = next((varied[n] for n in specs.batch_size if n in varied), None)
    return Keywords(envs, groups, specs, time.perf_counter() - start)


def with_envs(tester: EnvTester, sizes: Sizes, envs: int) -> Sizes:
    """`sizes` with up to this many envs, as memory and the time budget allow."""
    known = tester.shared(keywords)
    if known.envs is None:
        return sizes
    now = tester.sizes[known.envs]
    elements = sum(abs(leaf.shape.numel()) for leaf in known.specs.leaves.values())
    growth = min(MAX_ELEMENTS / elements, tester.seconds_left / (2 * known.seconds))
    if (most := int(now * growth)) < envs:
        envs = max((n for n in (17, 31, 61, 127, 251) if n <= most), default=now)
    return {**sizes, known.envs: envs}


def usual_agents(tester: EnvTester) -> Sizes:
    """The author's own agent counts, if they are enough to tell one neighbour from the rest."""
    known, sizes = tester.shared(keywords), dict(tester.sizes)
    for group, name in known.groups.items():
        own = tester.factory.sizes.get(name, tester.specs.groups.get(group, 0))
        if name in sizes:
            sizes[name] = min(own, MAX_AGENTS) if own >= 4 else max(sizes[name], 5)
    return sizes


def many_agents(tester: EnvTester) -> Sizes:
    """Over ten agents, where names sort differently as text, and as many as no other axis has."""
    known = tester.shared(keywords)
    leaves = [x for s in (tester.specs, known.specs) for x in (*s.leaves.values(), *s.actions)]
    taken = {n for leaf in leaves for n in (*leaf.shape, leaf.n) if isinstance(n, int)}
    primes = unused_primes({17, 31, 61, *taken}, 10)
    return {**tester.sizes, **{name: next(primes) for name in dict.fromkeys(known.groups.values())}}


def distinct_groups(tester: EnvTester, specs: EnvSpecs) -> dict[str, int]:
    """The groups whose size, in these specs, marks an axis as theirs wherever it is met."""
    leaves = (*tester.specs.leaves.values(), *tester.specs.actions)
    features = {n for leaf in leaves for n in leaf.shape[leaf.lead :]}
    sizes = list(specs.groups.values())
    return {
        group: n
        for group, n in specs.groups.items()
        if n >= 5 and n not in (*features, *specs.batch_size) and sizes.count(n) == 1
    }
