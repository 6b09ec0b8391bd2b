"""What a layout can say and some parts of marlspec cannot work with, and the way round each."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

from marlspec.layout.layout import Layout
from marlspec.layout.leaves import public
from marlspec.problems import Key, bad_argument

Habit = Literal[
    "unlike", "non_tensor", "tensorclass", "inputs", "own_endings", "nested", "no_agent_axis"
]

_TOLD: dict[Habit, tuple[str, str]] = {
    "unlike": (
        "agents that differ within a group",
        "put unlike agents in separate groups, or pad their features to one shape",
    ),
    "non_tensor": ("an entry that is not a tensor", "encode it as numbers, or leave it out"),
    "tensorclass": ("a tensorclass", "leave out data_cls="),
    "inputs": (
        "inputs",
        "keep the value in the env's state, or read it in the _step of an ms.Env",
    ),
    "own_endings": (
        "a layout that has no done flag of [env, 1] booleans at its root",
        "leave out Layout(flags=), which a group's own flags=True does not need",
    ),
    "nested": (
        "a group whose entries lie under another key than its name",
        "declare them with Layout.group, and leave out key=",
    ),
    "no_agent_axis": (
        "a group whose Composite lacks the agent axis",
        "leave out Layout.composite, and move per-env entries out of the group",
    ),
}
IRREGULAR: frozenset[Habit] = frozenset(("unlike", "non_tensor", "tensorclass", "inputs"))


def habits_of(layout: Layout) -> Iterator[tuple[Habit, Key]]:
    """Each with a key that shows it."""
    for leaf in layout.all_leaves:
        key = public(leaf.key)
        if leaf.agent is not None:
            yield "unlike", key
        if not leaf.is_tensor:
            yield "non_tensor", key
        if leaf.kind == "input":
            yield "inputs", key
        if leaf.group and (leaf.key[0] != leaf.group or layout.key_of(leaf.group) != key[:1]):
            yield "nested", key
    yield from (("tensorclass", key) for key in layout.nesting.tensorclasses)
    if not layout.endings.is_usual:
        yield "own_endings", ("done",)
    for group in layout.groups:
        if layout.nesting.shape(layout.key_of(group)) != layout.shape_of(group):
            yield "no_agent_axis", layout.key_of(group)


def refuse_habits(layout: Layout, subject: str, *habits: Habit, under: Key = ()) -> None:
    """Raise if the layout has one of these habits, anywhere or `under` a key."""
    for habit, key in habits_of(layout):
        if habit in habits and key[: len(under)] == under:
            what, hint = _TOLD[habit]
            raise bad_argument(f"{subject} cannot take {what}", hint, key)
