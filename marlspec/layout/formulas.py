"""Sizes worked out from named sizes, such as `allies-1` or `2*enemies+5`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

MAX_FORMULA = 200  # characters

_NAME, _NUMBER = r"[^\W\d]\w*", r"[0-9]{1,9}"
_TERM = re.compile(rf"([+-])(?:({_NUMBER})\*({_NAME})|({_NAME})(?:\*({_NUMBER}))?|({_NUMBER}))")


def _terms(text: str) -> list[tuple[int, str | None]]:
    """Each term's factor and name. A constant has no name."""
    return [
        (int(sign + (before or after or constant or "1")), second or first or None)
        for sign, before, second, first, after, constant in _TERM.findall("+" + text)
    ]


def is_formula(text: str) -> bool:
    """Whether the text adds and subtracts numbers and whole multiples of at least one name."""
    return len(text) <= MAX_FORMULA and not _TERM.sub("", "+" + text) and bool(names_in(text))


def names_in(formula: str) -> list[str]:
    return [name for _, name in _terms(formula) if name]


def work_out(formula: str, sizes: Mapping[str, Any]) -> Any:
    """The formula's value. The sizes may be symbols."""
    return sum(factor * sizes[name] if name else factor for factor, name in _terms(formula))
