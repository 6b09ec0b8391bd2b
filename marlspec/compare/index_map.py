"""Copies one side's numbers into the other side's tensors, agent by agent."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from marlspec.envs.episodes import Values
from marlspec.harness.states.transitions import by_row, widened
from marlspec.layout.leaves import Leaf
from marlspec.layout.validation.foreign import public
from marlspec.problems import Key

ABSENT = -1
AgentId = tuple[str, int]  # a group, and an agent's number in it


class IndexMap:
    """For each element of the `targets`, its place among the elements of the `sources`."""

    def __init__(self, targets: Sequence[Leaf], sources: Sequence[Leaf]) -> None:
        self.places = {x.key: torch.full(x.shape, ABSENT) for x in targets}
        self.numbers: Values = {}
        count = 0
        for leaf in sources:
            self.numbers[leaf.key] = count + torch.arange(leaf.shape.numel()).view(leaf.shape)
            count += leaf.shape.numel()

    def join(self, targets: Values, sources: Values, may_lack: bool = False) -> bool:
        """Pair one agent's or the shared parts: by name if the source has all, else in order."""
        if all(
            name in sources and sources[name].numel() == x.numel() for name, x in targets.items()
        ):
            sources = {name: sources[name] for name in targets}
        wanted = [target.numel() for target in targets.values()]
        given = torch.cat(
            [torch.empty(0, dtype=torch.long), *(x.flatten() for x in sources.values())]
        )
        if may_lack and len(given) < sum(wanted):
            given = torch.constant_pad_nd(given, (0, sum(wanted) - len(given)), ABSENT)
        if len(given) == sum(wanted):
            for target, part in zip(targets.values(), given.split(wanted)):
                target.copy_(part.view(target.shape))
        return len(given) == sum(wanted)

    def apply(self, values: Values, rows: int) -> Values:
        """The targets that have a source, in float64, and NaN in any element that has none."""
        parts = [by_row(values[key]).double() for key in self.numbers]
        flat = torch.cat([*parts, torch.full([rows, 1], torch.nan, dtype=torch.float64)], 1)
        return {key: flat[:, x] for key, x in self.places.items() if (x != ABSENT).any()}

    def apply_exactly(self, values: Values, rows: int) -> Values:
        """Like `apply`, but integers that float64 would round go in two halves, and stay exact."""
        applied = self.apply(values, rows)
        large = [key for key in self.numbers if widened(values[key]).dtype is torch.int64]
        if not large:
            return applied
        none = {key: torch.zeros_like(values[key]) for key in self.numbers}
        high = self.apply(none | {key: values[key] >> 32 for key in large}, rows)
        low = self.apply(values | {key: values[key] & (2**32 - 1) for key in large}, rows)
        joined = {key: (high[key].long() << 32) + low[key].long() for key in applied}
        return applied | {key: x for key, x in joined.items() if x.double().equal(applied[key])}

    @property
    def unused(self) -> list[Key]:
        used = torch.cat([torch.tensor([ABSENT]), *(x.flatten() for x in self.places.values())])
        return [key for key, numbers in self.numbers.items() if not torch.isin(numbers, used).any()]


def parts_of(tensors: Values, leaves: Iterable[Leaf], agent: AgentId | None) -> Values:
    """Views of one agent's values by name or, if `agent` is None, of the shared values."""
    parts = {}
    for leaf in leaves:
        if agent is None and leaf.group is None and public(leaf.key) == leaf.key:
            parts[leaf.key] = tensors[leaf.key]
        elif agent is not None and leaf.key[:2] == (agent[0], f"#{agent[1]}"):  # of a stacked spec
            parts[leaf.key[2:]] = tensors[leaf.key]
        elif agent is not None and leaf.group == agent[0]:
            parts[leaf.key[1:]] = tensors[leaf.key][agent[1]]
    return parts
