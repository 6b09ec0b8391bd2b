"""A layout as a text tree, or as a table for notebooks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape

from torch import Tensor

from marlspec._html import axis_html, table_html
from marlspec.layout.groups import Group
from marlspec.layout.leaves import Leaf
from marlspec.problems import dotted


def draw_tree(title: str, groups: Sequence[Group], leaves: Iterable[Leaf]) -> str:
    rows: dict[str | None, list[tuple[str, str, str]]] = {g.name: [] for g in groups} | {None: []}
    for leaf in leaves:
        name = dotted(leaf.key[1:] if leaf.group else leaf.key)
        rows[leaf.group].append((name, str(leaf), remarks(leaf)))
    table: list[tuple[str, ...]] = []
    for group in groups:
        table.append((f"├── {group.name}: {members(group)}",))
        table += _branches("│   ", rows[group.name])
    table += _branches("", rows[None])
    widths = [max(len(row[i]) for row in table if len(row) > 1) for i in range(3)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
    return "\n".join([title, *lines])


def draw_table(title: str, groups: Sequence[Group], leaves: Iterable[Leaf]) -> str:
    headings = {g.name: f"{g.name}: {members(g)}" for g in groups}
    sections: dict[str, list[list[str]]] = {text: [] for text in (*headings.values(), "per env")}
    for leaf in leaves:
        name = dotted(leaf.key[1:] if leaf.group else leaf.key)
        axes = "".join(axis_html(str(axis), axis.role) for axis in leaf.axes)
        dtype = str(leaf.dtype).removeprefix("torch.")
        row = [escape(name), dtype, axes, escape(remarks(leaf))]
        sections[headings.get(leaf.group or "", "per env")].append(row)
    return table_html(title, sections)


def _branches(indent: str, rows: Sequence[tuple[str, ...]]) -> list[tuple[str, ...]]:
    forks = ["├── "] * (len(rows) - 1) + ["└── "]
    return [(indent + fork + name, *rest) for fork, (name, *rest) in zip(forks, rows)]


def members(group: Group) -> str:
    names = group.names or ()
    listed = f" ({', '.join(names[:6])}{', ...' if len(names) > 6 else ''})" if names else ""
    return f"{group.size} agent{'s' if group.size > 1 else ''}{listed}"


def remarks(leaf: Leaf) -> str:
    """What the leaf is for, and which values it takes."""
    kind = leaf.kind.replace("_", " ")
    if leaf.n and leaf.kind != "action_mask":
        sizes = list(leaf.n) if isinstance(leaf.n, tuple) else leaf.n
        among = f" of {leaf.points_at}" if leaf.points_at else ""
        return f"{kind}, {'one-hot, ' if leaf.one_hot else ''}{sizes} choices{among}"
    if leaf.low is None and leaf.high is None:
        return kind
    return f"{kind} in [{_span(leaf.low, '-inf')}, {_span(leaf.high, 'inf')}]"


def _span(bound: Tensor | None, absent: str) -> str:
    if bound is None:
        return absent
    style = ".4g" if bound.is_floating_point() else "d"
    least, most = (format(end.item(), style) for end in bound.aminmax())
    return least if least == most else f"{least}..{most}"
