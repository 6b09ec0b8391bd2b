"""Problems and reports as HTML."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from html import escape


def report_html(
    summary: str, problems: Sequence[object], ran: Sequence[str], skipped: Mapping[str, str]
) -> str:
    lines = [*map(str, problems), *(f"not run: {k}: {v}" for k, v in skipped.items()), summary]
    return "<pre>" + escape("\n".join(lines)) + "</pre>"
