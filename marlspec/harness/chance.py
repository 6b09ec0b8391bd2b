"""The one significance test, for what only counting can tell."""

from __future__ import annotations

import math

import torch
from torch import Tensor

FALSE_ALARMS = 0.01  # of whole reports
RULES = 20  # more than the checker has that count; each gets an equal part of that rate
STRAY = 0.01  # how often an exact comparison may err, as when rounding tips a threshold
FAR = 7  # one count far outnumbers another if its rate is surely over so many times as high

Counts = Tensor | float


def is_beyond_chance(hits: Counts, tries: Counts, chance: Counts, looks: float = 1) -> Tensor:
    """Whether so many hits are too many for independent tries, each with this chance.

    It is the binomial test, with Bonferroni's correction. Each element of the arguments is one
    test, and `looks` is how many such calls the rule makes for one report.
    """
    given = (torch.as_tensor(x, dtype=torch.float64) for x in (hits, tries, chance))
    tests = torch.stack(torch.broadcast_tensors(*given))  # [argument, ...]
    expected = tests[1] * tests[2]
    verdicts = tests[0] > expected + (expected * (1 - tests[2])).sqrt()  # the rest are plain
    if not verdicts.any():
        return verdicts
    limit = math.log(FALSE_ALARMS / RULES / verdicts.numel()) - math.log(looks)
    return verdicts.masked_scatter(verdicts, _log_tail(*tests[:, verdicts]) <= limit)


def is_regular(hits: Counts, tries: Counts, looks: float = 1) -> Tensor:
    """Whether something that should never happen does so too often for stray comparisons."""
    return is_beyond_chance(hits, tries, STRAY, looks)


def far_outnumbers(many: Counts, few: Counts, looks: float = 1) -> Tensor:
    """Of two counts that had the same opportunities."""
    return is_beyond_chance(many, many + few, FAR / (FAR + 1), looks)


def _log_tail(hits: Tensor, tries: Tensor, chance: Tensor) -> Tensor:
    """The logarithm of the chance of at least so many hits. Each argument is `[test]`."""
    counts = hits + torch.arange(int((tries - hits).max()) + 1).unsqueeze(1)  # [count, test]
    misses = (tries - counts).clamp(min=0)
    ways = (tries + 1).lgamma() - (counts + 1).lgamma() - (misses + 1).lgamma()
    terms = ways + counts.xlogy(chance) + misses.xlogy(1 - chance)
    return terms.masked_fill(counts > tries, -math.inf).logsumexp(0)
