"""Whether the renumbered play's output equals the usual play's, once that is renumbered too."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from marlspec.harness.agents.sample import is_per_agent
from marlspec.harness.renumbering.guesses import Group, renumbered
from marlspec.harness.renumbering.renumbering import Renumbering
from marlspec.layout.leaves import Leaf
from marlspec.layout.validation.tolerance import Tolerance, unequal


@dataclass(frozen=True)
class Output:
    """An output to compare. Values are `[row, agent, value]`; a shared one has one agent.

    Attributes:
        resized: The same leaf with other numbers of agents.
        is_constant: `[agent, value]`: the values that never varied in the usual play, such as ids.
    """

    leaf: Leaf
    resized: Leaf
    rows: int
    is_constant: Tensor

    def closest(
        self, usual: Tensor, got: Tensor, changes: Sequence[Renumbering], tolerance: Tolerance
    ) -> tuple[Tensor, Tensor]:
        """The expected and the actual values, in whichever of `forms` suits each agent best."""
        forms = self.forms(usual, got, changes)
        expected, seen = next(forms)
        if torch.equal(expected, seen):
            return expected, seen
        fewest = unequal(expected, seen, tolerance).sum(-1, keepdim=True)
        while fewest.any() and (form := next(forms, None)):
            wrong = unequal(*form, tolerance).sum(-1, keepdim=True)
            expected, seen = (x.where(wrong < fewest, y) for x, y in zip(form, (expected, seen)))
            fewest = fewest.minimum(wrong)
        return expected, seen

    def forms(
        self, usual: Tensor, got: Tensor, changes: Sequence[Renumbering]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield (expected, got) for each way the output may list or name the other agents."""
        leaf, is_constant = self.leaf, self.is_constant
        for new in changes:
            if new.group.name == leaf.group and is_per_agent(leaf):
                usual = usual.index_select(leaf.lead - 1, new.order)
                is_constant = is_constant & is_constant[new.order]
        listed = usual
        for new in changes if leaf.kind not in ("reward", "flag") else ():
            for axis in self._axes_of(new.group):
                listed = listed.index_select(axis, new.order)
        moved, got = self.flat(usual), self.flat(got)
        yield self.flat(listed), got
        if leaf.kind in ("reward", "flag"):
            return
        if listed is not usual:
            yield moved, got
        if leaf.dtype is not torch.bool and len(changes) == 1:
            # Among many zeros and ones, swapping the two does not show that they number agents.
            for first in (0, 1) if changes[0].group.count > 2 or got.shape[-1] == 1 else (1,):
                named = renumbered(expected := self.flat(listed), changes[0].order, first)
                yield named.where((named == got) & ~is_constant, expected), got
        if any(self._may_list(new.group) for new in changes):
            is_label = (is_constant | ~unequal(moved, got)).all(-1, keepdim=True)
            yield _sorted(moved).where(~is_label, moved), _sorted(got).where(~is_label, got)

    def flat(self, value: Tensor) -> Tensor:
        return value.reshape(self.rows, len(self.is_constant), -1)

    def _axes_of(self, group: Group) -> list[int]:
        shape, lead = self.leaf.shape, self.leaf.lead
        axes = [i for i in range(lead, len(shape)) if shape[i] == group.count]
        if group.is_resized:
            return [i for i in axes if self.resized.shape[i : i + 1] != (group.count,)]
        return [i for i in axes if i == lead]

    def _may_list(self, group: Group) -> bool:
        """Whether the output may list every agent's values in some order, such as own first."""
        own, resized = (leaf.shape[leaf.lead :] for leaf in (self.leaf, self.resized))
        if group.is_resized or self.leaf.kind != "observation":
            return own != resized
        counts = (group.count, group.count - 1, group.total, group.total - 1)
        return len(own) == 1 or (len(own) == 2 and own[0] in counts)


def _sorted(values: Tensor) -> Tensor:
    return values.double().sort(-1).values.to(values.dtype)
