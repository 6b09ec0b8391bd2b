"""Which agent's action changes which agent's output, and after how many steps."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from marlspec._html import heat_maps_html
from marlspec.problems import Key, bad_argument, did_you_mean, dotted

_SHADES = "·░▒▓█"
_WIDTH = 100
_LEGEND = "a row for each agent that acts, a column for each agent whose output changes"


@dataclass(frozen=True)
class Reach:
    """What changing one action did to one output.

    Attributes:
        action: The action's key.
        output: The output's key.
        delay: The steps that pass before the output changes; 0 is the same step.
        shares: `[acting agent][affected agent]`: how much the affected agent's values had changed
            after `delay` steps, from 0 to 1. Each value's change is divided by its largest change
            for any agent. None marks an agent whose action could not be changed.
    """

    action: Key
    output: Key
    delay: int
    shares: list[list[float | None]]

    @property
    def title(self) -> str:
        own = self.output[len(self.output) > 1 and self.output[0] == self.action[0] :]
        return dotted(own) + (f" (step +{self.delay})" if self.delay else "")

    @property
    def levels(self) -> list[list[float | None]]:
        """The shares, scaled so that the greatest is 1."""
        most = max(share or 0 for row in self.shares for share in row) or 1
        return [[share and share / most for share in row] for row in self.shares]


@dataclass(frozen=True)
class Influence:
    """A `Reach` for each action and each output that it changes. It prints as heat maps.

    Index it by the two keys, dotted or not: `influence["agents.action", "agents.reward"]`.
    """

    reaches: list[Reach] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.reaches)

    def __getitem__(self, keys: tuple[Key | str, Key | str]) -> Reach:
        wanted = " to ".join(key if isinstance(key, str) else dotted(key) for key in keys)
        known = {f"{dotted(r.action)} to {dotted(r.output)}": r for r in self.reaches}
        if wanted not in known:
            hint = did_you_mean(wanted, known) if known else "see report.skipped"
            raise bad_argument(f"no influence was seen from {wanted}", hint)
        return known[wanted]

    def _by_action(self) -> dict[str, list[Reach]]:
        grouped: dict[str, list[Reach]] = {}
        for reach in self.reaches:
            grouped.setdefault(dotted(reach.action), []).append(reach)
        return grouped

    def __repr__(self) -> str:
        lines = [f"influence: {_LEGEND}" if self else "influence: none was measured"]
        for action, reaches in self._by_action().items():
            lines.append(f"{action} reaches")
            bands: list[list[str]] = []
            for block in map(_drawn, reaches):
                if bands and len(bands[-1][0]) + len(block[0]) <= _WIDTH:
                    bands[-1] = [left + right for left, right in zip(bands[-1], block)]
                else:
                    bands.append(block)
            lines += [line.rstrip() for band in bands for line in band]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        maps = {
            f"{action} reaches": [(reach.title, reach.levels) for reach in reaches]
            for action, reaches in self._by_action().items()
        }
        return heat_maps_html(f"influence: {_LEGEND}" if self else repr(self), maps)


def _drawn(reach: Reach) -> list[str]:
    """One heat map, as lines of equal length."""

    def cell(level: float | None) -> str:
        return "? " if level is None else (_SHADES[math.ceil(4 * level)] * 2).replace("··", "· ")

    levels = reach.levels
    lines = [reach.title, "   " + "".join(f"{j % 10:<2}" for j in range(len(levels[0])))]
    lines += [f"{i:>2} " + "".join(map(cell, row)) for i, row in enumerate(levels)]
    width = max(map(len, lines))
    return [f"  {line:<{width}} " for line in lines]
