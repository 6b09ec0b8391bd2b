"""Whether two samples of starts come from one distribution.

An original's state may list the same things in another order, so no measure of a state depends on
the order of an entry's first axis. Observations are compared in their own order.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from marlspec.envs.episodes import Values
from marlspec.harness.chance import is_beyond_chance
from marlspec.harness.states.hooks import Simulator
from marlspec.harness.states.transitions import by_row, joined
from marlspec.layout.validation.tolerance import Tolerance
from marlspec.problems import Key, Problem, dotted

MAX_COLUMNS = 64  # of one entry; of a wider one, evenly spaced columns are tested
MAX_POINTS = 32  # of an entry, between which distances are measured
MAX_PAIRED = 12  # entries
FEWEST = 8  # values beyond the most extreme threshold

Measure = tuple[Key | None, Callable[[int], str], Tensor]  # key, columns' names, [row, column]


def start_problem(
    port: Simulator, ours: Values, theirs: Values, tolerance: Tolerance
) -> Problem | None:
    """A problem if the two samples have different shares of values beyond some threshold."""
    if not ours:
        return None
    counts = [len(next(iter(sample.values()))) for sample in (theirs, ours)]
    state, rows = joined([theirs, ours]), sum(counts)
    measures = list(_measures(port, state, port.observe(state, rows)))
    columns = torch.cat([values.double() for *_, values in measures], 1).nan_to_num().T
    ordered = [
        torch.from_numpy(np.sort(x.contiguous().numpy()))
        for x in (columns, *columns.split(counts, 1))
    ]
    # Both tails count, so each column comes again, negated: [column, row].
    pooled, *sides = (torch.cat([x, -x.flip(1)]) for x in ordered)
    ranks = [FEWEST * 2**i for i in range(rows.bit_length()) if FEWEST * 2**i < rows / 2]
    cuts = pooled[:, [*ranks, *(rows * tenth // 10 for tenth in (2, 3, 4, 5))]]
    slack = tolerance.around(cuts, torch.float32)
    cuts = torch.cat([cuts + slack, cuts - slack], 1)  # with the values at a cut, and without
    hits = torch.stack([torch.searchsorted(side, cuts).T for side in sides])  # [side, cut, column]
    tries, chance = hits.sum(0), torch.tensor(counts).view(2, 1, 1) / rows
    is_significant = is_beyond_chance(hits, tries, chance).any(0)
    if not is_significant.any():
        return None
    shares = hits / torch.tensor(counts).view(2, 1, 1)
    gaps = (shares[0] - shares[1]).abs().where(is_significant, 0)
    # The first measure that differs is the simplest, and its widest gap is the clearest.
    widths = torch.tensor([values.shape[1] for *_, values in measures])
    owner = torch.arange(len(measures)).repeat_interleave(widths).repeat(2)
    first = int(owner[is_significant.any(0)].min())
    cut, column = divmod(int(gaps.where(owner == first, 0).argmax()), gaps.shape[1])
    is_upper, place = divmod(column, len(columns))
    key, name, _ = measures[first]
    edge = pooled[column, tries[cut, column] - 1]
    bound = f"at least {-edge + 0:.4g}" if is_upper else f"at most {edge:.4g}"
    message = (
        f"the starts differ: {name(place - int(widths[:first].sum()))} is {bound} "
        f"in {shares[1, cut, column]:.1%} of the port's, and {shares[0, cut, column]:.1%} of"
    )
    # If no start of the port's is like the other's, the port's own episodes were never compared.
    theirs_least, ours_most = sides[0][:, 0], sides[1][:, -1]
    are_apart = (theirs_least > ours_most + tolerance.around(ours_most, torch.float32)).any()
    return Problem("starts_differ", message, key, severity="error" if are_apart else "warning")


def _measures(port: Simulator, state: Values, seen: Values) -> Iterator[Measure]:
    entries = {key: value.double() for key, value in state.items() if value.numel()}
    for key, value in entries.items():
        ordered = value.sort(1).values if value.ndim > 1 else value
        yield None, _naming(f"state {dotted(key)}", value.shape[1:], "sorted, "), _spread(ordered)
    for key, value in seen.items():
        if value.numel():
            yield key, _naming(dotted(key), value.shape[1:]), _spread(value)
    totals = {key: by_row(value).sum(1, keepdim=True) for key, value in entries.items()}
    for key, total in totals.items():
        yield None, _naming(f"the sum of state {dotted(key)}"), total
    for a, b in itertools.combinations_with_replacement(list(entries)[:MAX_PAIRED], 2):
        names = f"state {dotted(a)} and {dotted(b)}"
        if a != b:
            yield (
                None,
                _naming(f"the difference between the sums of {names}"),
                totals[a] - totals[b],
            )
        first, second = (_points(entries[key]) for key in (a, b))
        if first.shape[2] == second.shape[2] <= MAX_COLUMNS and (a != b or first.shape[1] > 1):
            gaps = torch.cdist(first, second, p=1)  # [row, point, point]
            own = torch.eye(first.shape[1], dtype=torch.bool) if a == b else torch.tensor(False)
            between = f"within state {dotted(a)}" if a == b else f"between {names}"
            least = gaps.masked_fill(own, torch.inf).amin((1, 2))
            yield None, _naming(f"the least distance {between}"), least.unsqueeze(1)
            yield None, _naming(f"the greatest distance {between}"), gaps.amax((1, 2)).unsqueeze(1)


def _points(value: Tensor) -> Tensor:
    """The value as `[row, point, coordinate]`."""
    count = value.shape[1] if value.ndim > 1 else 1
    return value.reshape(len(value), count, -1)[:, :MAX_POINTS]


def _stride(elements: int) -> int:
    return -(-elements // MAX_COLUMNS) | 1  # odd, so as not to pick only one of two coordinates


def _spread(value: Tensor) -> Tensor:
    return by_row(value)[:, :: _stride(value.shape[1:].numel())]


def _naming(name: str, shape: torch.Size | None = None, how: str = "") -> Callable[[int], str]:
    def of_column(column: int) -> str:
        if not shape:
            return name
        index = torch.unravel_index(torch.tensor(column * _stride(shape.numel())), shape)
        return f"{name} ({how}at {[int(i) for i in index]})"

    return of_column
