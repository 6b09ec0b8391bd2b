"""A play and its moves: what is done to an env, as plain data."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from marlspec.harness.plays.actions import ALL, FIRST, RANDOM, REST, Actions, Rows, Style


@dataclass(frozen=True)
class Seed:
    """Seed the env, differently for each `subseed`.

    The global generators are seeded first, differently for each `noise`, which should not matter.
    """

    subseed: int = 0
    noise: int = 0


@dataclass(frozen=True)
class Reset:
    """Reset these `rows` through TorchRL's `_reset` mask. None resets all envs, with no input."""

    rows: Rows | None = None


@dataclass(frozen=True)
class Steps:
    """Up to `count` steps.

    Attributes:
        at_end: What happens when an env ends. With "stop", this move is over. With "reset",
            that env is reset. "finish" does the same, until every env has ended once. With
            "ignore", the env is stepped further, with no reset.
        start: The number of the first step, which decides its random actions. By default, steps
            are numbered on from the last `Seed`.
    """

    count: int
    actions: Actions = RANDOM
    at_end: Literal["stop", "reset", "finish", "ignore"] = "stop"
    start: int | None = None


@dataclass(frozen=True)
class Noise:
    """Draw from NumPy's and Python's global generators, as other code in the process may."""


@dataclass(frozen=True)
class Arrange:
    """From now on, an imported game gets its dict of actions through this function."""

    function: Callable[[dict[Any, Any]], dict[Any, Any]]


Move: TypeAlias = Seed | Reset | Steps | Noise | Arrange
Moves: TypeAlias = tuple[Move, ...]


class Sizes(dict[str, Any]):
    """The constructor's keywords that may vary. Unlike a dict, they can be hashed."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def but(self, changes: Mapping[str, Any]) -> Sizes:
        return Sizes(self | dict(changes))

    def __str__(self) -> str:
        return ", ".join(f"{name}={size}" for name, size in self.items())


@dataclass(frozen=True)
class Play:
    """An env of these `sizes` makes the `past` moves, which give no frames, then the `moves`."""

    sizes: Sizes
    seed: int
    moves: Moves
    past: Moves = ()

    def but(self, **changes: Any) -> Play:
        return replace(self, **changes)

    @property
    def steps(self) -> int:
        """The most steps that the play takes, with any other move counted as one."""
        return sum(x.count if isinstance(x, Steps) else 1 for x in (*self.past, *self.moves))


def episode(steps: int, actions: Actions = RANDOM, subseed: int = 0, noise: int = 0) -> Moves:
    """The moves of one episode, up to the first step in which any env ends."""
    return Seed(subseed, noise), Reset(), Steps(steps, actions)


def interrupted(
    like: Play, past: int, rows: Rows, then: Actions, steps: int, subseed: int = 0
) -> Play:
    """A play in which some `rows` are reset after `past` random steps, and all envs go on.

    The env is seeded before and after the reset, so that a second play with another past, or with
    no reset, draws the same numbers.
    """
    moves = (Reset(rows), Seed(2), Steps(steps, then))
    return like.but(past=(*episode(past, subseed=subseed), Seed(1)), moves=moves)


_STEP = Steps(1, at_end="reset")
# Resets of one env, of the other envs and of all, with a step before each.
STAGGERED: Moves = (Seed(), Reset(), _STEP, Reset(FIRST), _STEP, Reset(REST), _STEP, Reset(ALL))


def in_styles(limits: Mapping[Style, int]) -> Moves:
    """Moves that play each style in turn, up to its limit or until every env has ended."""
    pairs = ((Reset(), Steps(limit, Actions(style), "finish")) for style, limit in limits.items())
    return tuple(move for pair in pairs for move in pair)[1:]
