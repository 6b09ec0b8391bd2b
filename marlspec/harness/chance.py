"""The one significance test, for faults that show only in statistics."""

from __future__ import annotations

import math

import torch
from torch import Tensor

FALSE_ALARMS = 0.01  # the accepted share of reports on correct envs that have a false alarm
TEST_KINDS = 20  # more than the checker's statistical tests; each gets an equal part of that rate
STRAY = 0.01  # how often an exact comparison may be wrong, as when rounding tips a threshold
FAR = 7  # a count far outnumbers another if its rate is significantly over 7 times as high

Counts = Tensor | float


def is_beyond_chance(hits: Counts, tries: Counts, chance: Counts, n_tests: float = 1) -> Tensor:
    """Whether `hits` is significantly high for independent `tries`, each with this `chance`.

    It is the binomial test, with Bonferroni's correction. Each element of the arguments is one
    test, and `n_tests` is how many such calls the caller makes for one report.
    """
    given = (torch.as_tensor(x, dtype=torch.float64) for x in (hits, tries, chance))
    tests = torch.stack(torch.broadcast_tensors(*given))  # [argument, ...]
    expected = tests[1] * tests[2]
    verdicts = tests[0] > expected + (expected * (1 - tests[2])).sqrt()  # skips clear cases
    if not verdicts.any():
        return verdicts
    limit = math.log(FALSE_ALARMS / TEST_KINDS / verdicts.numel()) - math.log(n_tests)
    return verdicts.masked_scatter(verdicts, _log_tail(*tests[:, verdicts]) <= limit)


def is_systematic(hits: Counts, tries: Counts, n_tests: float = 1) -> Tensor:
    """Whether something that should never happen does so too often to be blamed on rounding."""
    return is_beyond_chance(hits, tries, STRAY, n_tests)


def far_outnumbers(many: Counts, few: Counts, n_tests: float = 1) -> Tensor:
    """Whether `many` far outnumbers `few`, given that both had the same opportunities."""
    return is_beyond_chance(many, many + few, FAR / (FAR + 1), n_tests)


def _log_tail(hits: Tensor, tries: Tensor, chance: Tensor) -> Tensor:
    """The log probability of at least `hits` hits. Each argument is `[test]`."""
    counts = hits + torch.arange(int((tries - hits).max()) + 1).unsqueeze(1)  # [count, test]
    misses = (tries - counts).clamp(min=0)
    ways = (tries + 1).lgamma() - (counts + 1).lgamma() - (misses + 1).lgamma()
    terms = ways + counts.xlogy(chance) + misses.xlogy(1 - chance)
    return terms.masked_fill(counts > tries, -math.inf).logsumexp(0)
