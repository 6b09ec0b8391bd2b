"""HTML for notebooks. Text keeps the theme's colour, over tints that suit light and dark."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from html import escape

_TINTS = {"env": "#3b82f6", "time": "#a855f7", "agent": "#f59e0b", "feature": "#10b981"}
_ROLES = {"env": "env", "batch": "env", "time": "time", "agent": "agent"}
_MONO = "font-family:var(--jp-code-font-family,monospace);font-size:13px;line-height:1.6"
_CELL = "text-align:left;vertical-align:top;padding:1px 14px 1px 0;border:0"
# The classes stop MathJax from reading a "$" in a name as the start of a formula.
_BOX = f'<div class="tex2jax_ignore mathjax_ignore" style="{_MONO};margin:6px 0;{{}}">{{}}</div>'


def axis_html(text: str, role: str) -> str:
    tint = _TINTS[role]
    style = f"background:{tint}38;border-bottom:2px solid {tint};padding:0 5px;margin-right:4px"
    return f'<span title="{role} axis" style="{style};white-space:nowrap">{escape(text)}</span>'


def _row(cells: Sequence[str], style: str = "", span: int = 1) -> str:
    opening = f'<td colspan="{span}" style="{_CELL};{style}">'
    return f'<tr style="background:none">{"".join(f"{opening}{cell}</td>" for cell in cells)}</tr>'


def _table(rows: Sequence[str]) -> str:
    style = "font:inherit;color:inherit;margin:0;table-layout:auto;border-collapse:collapse"
    return f'<table style="{style}">{"".join(rows)}</table>'


def table_html(title: str, sections: Mapping[str, Sequence[Sequence[str]]]) -> str:
    """Rows of cells that are HTML already, under plain-text headings."""
    rows = []
    for heading, held in sections.items():
        rule = "font-weight:bold;padding-top:8px;border-bottom:1px solid #8886"
        rows += [_row([escape(heading)], rule, 4), *map(_row, held)]
    return _BOX.format("", f"<b>{escape(title)}</b>{_table(rows)}")


def _signature(text: str) -> str:
    """`float32[env=2, agent=5, 13]` with its axes tinted, if it has any names to go by."""
    match = re.fullmatch(r"(\w+)\[([^][]*=[^][]*)\]", text)
    if match is None:
        return escape(text)
    axes = match[2].split(", ")
    roles = (_ROLES.get(axis.split("=")[0].rstrip("0123456789"), "feature") for axis in axes)
    return f"{match[1]} {''.join(map(axis_html, axes, roles))}"


def problem_html(
    severity: str, code: str, headline: str, details: Sequence[tuple[str, str]]
) -> str:
    tint = "#ef4444" if severity == "error" else "#eab308"
    rows = [
        _row(
            [
                f'<span style="opacity:.7;white-space:nowrap">{label}</span>',
                _signature(text) if label in ("expected", "got") else escape(text),
            ],
            "white-space:pre-wrap",
        )
        for label, text in details
    ]
    badge = f'<span style="background:{tint}40;padding:0 5px">{escape(f"{severity} {code}")}</span>'
    body = f"{badge} <b>{escape(headline)}</b>{_table(rows)}"
    return _BOX.format(f"border-left:4px solid {tint};padding-left:10px", body)


def report_html(
    summary: str,
    problems: Sequence[str],
    ran: Sequence[str],
    skipped: Mapping[str, str],
    notes: Sequence[str],
) -> str:
    """`problems` are HTML already."""
    lines = [*notes, f"ran: {', '.join(ran) or 'nothing'}"]
    lines += [f"not run: {name}: {reason}" for name, reason in skipped.items()]
    body = "<br>".join([f"<b>{escape(summary)}</b>", *map(escape, lines)])
    return "".join(problems) + _BOX.format("", body)


Levels = Sequence[Sequence[float | None]]


def heat_maps_html(legend: str, shelves: Mapping[str, Sequence[tuple[str, Levels]]]) -> str:
    """Rows of titled heat maps, under plain-text headings. Levels run from 0 to 1."""
    parts = [f'<div style="opacity:.7">{escape(legend)}</div>']
    for heading, maps in shelves.items():
        drawn = "".join(
            f"<div>{escape(title)}<br>{_heat_map(levels)}</div>" for title, levels in maps
        )
        shelf = f'<div style="display:flex;flex-wrap:wrap;gap:4px 24px">{drawn}</div>'
        parts.append(f"<b>{escape(heading)}</b>{shelf}")
    return _BOX.format("", "".join(parts))


def _heat_map(levels: Levels) -> str:
    def cell(text: object = "", style: str = "opacity:.6", title: str = "") -> str:
        return f'<div title="{title}" style="{style}">{text}</div>'

    cells = [cell(), *map(cell, range(len(levels[0])))]
    for i, row in enumerate(levels):
        cells.append(cell(i))
        for j, level in enumerate(row):
            tint = f"{_TINTS['agent']}{round(55 + 200 * level):02x}" if level else "#8882"
            cells.append(
                cell("?" if level is None else "", f"background:{tint}", f"{i} acts on {j}")
            )
    grid = f"display:grid;grid-template-columns:repeat({len(levels[0]) + 1},16px);gap:1px"
    grid += ";font-size:10px;line-height:16px;text-align:center"
    return f'<div style="{grid}">{"".join(cells)}</div>'
