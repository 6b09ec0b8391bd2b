"""The arguments that several of the public functions share."""

from __future__ import annotations

import math
from collections.abc import Collection
from numbers import Real
from typing import Any

from marlspec.checks import in_order
from marlspec.policy import checks as policy
from marlspec.problems import bad_argument, did_you_mean
from marlspec.proof import prove
from marlspec.report import codes

CHECKS = in_order(prove.CHECK, policy.CHECK)
CODES = [*codes.CODES, *(code for check in CHECKS for code in check.codes)]


def known_codes(ignore: Collection[str] | str) -> set[str]:
    """The codes as a set. A misspelt one is refused, as it would silently ignore nothing."""
    chosen = {ignore} if isinstance(ignore, str) else set(ignore)
    for code in chosen.difference(CODES):
        raise bad_argument(f"there is no code {code!r}", did_you_mean(code, CODES))
    return chosen


def known_limits(seed: Any, steps: Any, seconds: Any) -> float | None:
    """Refuse a bad limit, and return the seconds; None if they are infinite."""
    are_steps = steps is None or (type(steps) is int and steps > 0)
    if not (type(seed) is int and 0 <= seed < 2**31 and are_steps):
        hint = "pass a seed from 0 to 2**31 - 1, and at least one step"
        raise bad_argument(f"cannot use seed={seed!r}, steps={steps!r}", hint)
    is_number = isinstance(seconds, Real) and not isinstance(seconds, bool)
    if seconds is not None and not (is_number and seconds > 0):
        hint = "pass a positive number, or None for no limit"
        raise bad_argument(f"cannot use seconds={seconds!r}", hint)
    return None if seconds in (None, math.inf) else float(seconds)
