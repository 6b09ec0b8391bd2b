"""A layout as a text tree, or as a table for notebooks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape
from typing import NamedTuple

from torch import Tensor

from marlspec._html import axis_html, table_html
from marlspec.layout.axes import Axis, dtype_name, signature
from marlspec.layout.groups import Group
from marlspec.layout.leaves import Leaf
from marlspec.layout.nesting import Branch
from marlspec.layout.specs import class_name
from marlspec.problems import dotted


class _Row(NamedTuple):
    name: str
    dtype: str
    axes: Sequence[Axis]
    remarks: str


Sections = dict[Group | None, list[_Row]]


def rows_of(
    groups: Sequence[Group], leaves: Iterable[Leaf], branches: Sequence[Branch]
) -> Sections:
    """Under each group, and then under None for what each env has once."""
    rows: Sections = {group: [] for group in (*groups, None)}
    by_name, batch = {group.name: group for group in groups}, []
    for leaf in leaves:
        group, batch = by_name.get(leaf.group or ""), [x for x in leaf.axes if x.role == "env"]
        name, told = dotted(group.inner(leaf.key) if group else leaf.key), remarks(leaf)
        if group and not group.holds(leaf.key):
            told += ", outside the group's Composite"
        rows[group].append(_Row(name, dtype_name(leaf.dtype), leaf.axes, told))
    for branch in branches:
        told = f"shape in the {branch.spec} spec" if branch.spec else "shape"
        told += f", as a {branch.data_cls.__name__}" if branch.data_cls else ""
        name = dotted(branch.key) or "(root)"
        rows[None].append(_Row(name, "Composite", (*batch, *branch.axes), told))
    return rows


def _heading(group: Group) -> str:
    names = group.names or ()
    listed = f" ({', '.join(names[:6])}{', ...' if len(names) > 6 else ''})" if names else ""
    place = "" if group.key == (group.name,) else f", under {dotted(group.key)}"
    return f"{group.name}: {group.size} agent{'s' if group.size > 1 else ''}{listed}{place}"


def draw_tree(title: str, sections: Sections) -> str:
    table: list[tuple[str, ...]] = []
    for group, rows in sections.items():
        cells = [(x.name, signature(x.dtype, x.axes), x.remarks) for x in rows]
        table += [(f"├── {_heading(group)}",)] if group else []
        table += _branches("│   " if group else "", cells)
    widths = [max((len(row[i]) for row in table if len(row) > 1), default=0) for i in range(3)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
    return "\n".join([title, *lines])


def draw_table(title: str, sections: Sections) -> str:
    def cells(row: _Row) -> list[str]:
        axes = "".join(axis_html(str(axis), axis.role) for axis in row.axes)
        return [escape(row.name), row.dtype, axes, escape(row.remarks)]

    headed = {_heading(x) if x else "per env": rows for x, rows in sections.items() if rows}
    return table_html(title, {heading: list(map(cells, rows)) for heading, rows in headed.items()})


def _branches(indent: str, rows: Sequence[tuple[str, ...]]) -> list[tuple[str, ...]]:
    forks = ["├── "] * (len(rows) - 1) + ["└── "]
    return [(indent + fork + name, *rest) for fork, (name, *rest) in zip(forks, rows)]


def remarks(leaf: Leaf) -> str:
    """What the leaf is for, and which values it takes."""
    kind = leaf.kind.replace("_", " ")
    kind += f" ({class_name(leaf)})" if leaf.written_as else ""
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
