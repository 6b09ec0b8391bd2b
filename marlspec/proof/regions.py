"""Finds sizes that meet some conditions, or shows that there are none."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import sympy

MAX_POINTS = 20_000


class Undecided(Exception):
    """No sizes were found, but the conditions are too complex to rule them out."""


def holds(condition: Any, sizes: Mapping[str, int]) -> bool:
    return bool(
        condition.xreplace({s: sympy.Integer(sizes[s.name]) for s in condition.free_symbols})
    )


def sizes_where(conditions: Sequence[Any], near: Mapping[str, int]) -> dict[str, int] | None:
    """Sizes of 2 or more that meet every condition, changing as few of `near` as possible."""
    *_, last = conditions
    names = {symbol.name for symbol in last.free_symbols}
    for _ in conditions:  # and whatever is tied to those
        tied = [c for c in conditions if names & {s.name for s in c.free_symbols}]
        names = names.union(s.name for c in tied for s in c.free_symbols)
    numbers = {abs(int(n)) for c in tied for n in c.atoms(sympy.Integer)}
    edges = {a // b for a in numbers | {2} for b in numbers | {1} if b} | {near[n] for n in names}
    values = sorted(
        {max(edge + step, 2) for edge in edges for step in range(-len(names), len(names) + 2)}
    )
    order = sorted(names, key=list(near).index)
    points = list(itertools.islice(itertools.product(values, repeat=len(order)), MAX_POINTS))

    def distance(point: tuple[int, ...]) -> tuple[int, bool, int]:
        moved = [abs(n - near[name]) for name, n in zip(order, point)]
        return sum(map(bool, moved)), len(set(point)) < len(point), sum(moved)

    for point in sorted(points, key=distance):
        sizes = {**near, **dict(zip(order, point))}
        if all(holds(condition, sizes) for condition in reversed(tied)):
            return sizes
    if _never(last) or (len(points) < MAX_POINTS and all(map(_is_simple, tied))):
        return None
    raise Undecided(show(sympy.Not(last)))


def sets_of_ones(names: Sequence[str]) -> list[tuple[str, ...]]:
    """Sets of sizes to make 1 together, so that any two are each 1 alone, and both together.

    That takes about log2 as many sets as there are sizes, where all sets would double with each.
    """
    # Each size is 1 in its own half of the sets, so no size's half lies within another's.
    sets = next(n for n in itertools.count(2) if math.comb(n, n // 2) >= len(names))
    halves = dict(zip(names, itertools.combinations(range(sets), sets // 2)))
    covering = [tuple(name for name in names if i in halves[name]) for i in range(sets)]
    return list(filter(None, dict.fromkeys([*covering, tuple(names)])))


def loosened(guard: Any, region: Sequence[Any], sizes: Mapping[str, int]) -> Any:
    """Widen `n == 5` to `n <= 5` if smaller sizes take another path, and so may work too."""
    if isinstance(guard, sympy.Eq) and len(guard.free_symbols) == 1:
        (symbol,) = guard.free_symbols
        size = sizes[symbol.name]
        for step, wider in ((-1, symbol <= size), (1, symbol >= size)):
            if not all(holds(c, {**sizes, symbol.name: size + step}) for c in region):
                return wider
    return guard


def _is_simple(condition: Any) -> bool:
    """Whether it compares a size with a number or a size, so that the values tried suffice."""
    if not isinstance(condition, sympy.core.relational.Relational):
        return all(map(_is_simple, condition.args))
    gap, symbols = sympy.expand(condition.lhs - condition.rhs), list(condition.free_symbols)
    if len(symbols) == 2:
        return gap in (symbols[0] - symbols[1], symbols[1] - symbols[0])
    return len(symbols) == 1 and gap.is_polynomial() and sympy.degree(gap) == 1


def _never(condition: Any) -> bool:
    shifted = {s: 2 + sympy.Dummy(integer=True, nonnegative=True) for s in condition.free_symbols}
    return condition.xreplace(shifted).expand() is sympy.false


def show(condition: Any) -> str:
    if isinstance(condition, sympy.core.relational.Relational):
        sides = condition.reversed if condition.lhs.is_number else condition
        if sides.rel_op in ("==", "!=") and str(sides.rhs) == "envs":
            sides = sides.reversed
        return f"{sides.lhs} {sides.rel_op} {sides.rhs}"
    return str(condition)
