"""Keeping a dead or waiting agent's last action for the batch that holds its later rewards."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDictBase

from marlspec.training.checkpoints import from_plain, to_plain
from marlspec.training.credit import Credit
from marlspec.training.presence import LEFT_OUT, acting
from marlspec.training.wiring import Wiring

LEAST_DISCOUNT = 1e-3  # a reward that counts for less is not worth the steps that must be kept


class Backlog:
    """For each group, the steps since its oldest action whose return is still unknown.

    Attributes:
        steps: A group is missing here after a reset of all envs.
        paid_late: The groups that have been paid while dead or waiting. No other needs a backlog.
    """

    def __init__(self) -> None:
        self.steps: dict[str, list[TensorDictBase]] = {}
        self.paid_late: set[str] = set()

    def joined(self, batch: TensorDictBase, wiring: Wiring, gamma: float) -> TensorDictBase:
        """The kept steps and then an `[env, time]` batch. Each action counts in one result."""
        layout, group, mark = wiring.layout, wiring.group, wiring.keys.under(LEFT_OUT)
        if (acts := acting(batch, layout, group)) is None:
            return batch
        if wiring.rewards.per_agent(batch["next"]).masked_fill(acts, 0).any():
            self.paid_late.add(group)
        kept, self.steps[group] = self.steps.get(group), []
        # If every batch starts with a reset, an action that was kept would never count.
        if kept is None or group not in self.paid_late:
            return batch
        batch = batch.copy().set(mark, batch.get(mark, torch.zeros_like(acts)))
        if kept:
            steps, dim = [*kept, *batch.unbind(-1)], batch.ndim - 1
            batch = LazyStackedTensorDict.maybe_dense_stack(steps, dim).refine_names(..., "time")
        credit = Credit(layout, group, batch, acting(batch, layout, group))  # type: ignore[arg-type]
        is_recent = gamma ** (credit.last - credit.times + 1) > LEAST_DISCOUNT
        is_open = credit.acts & credit.is_cut & is_recent & ~credit.by_time(batch[mark])
        if is_open.any():
            first = int(is_open.nonzero()[0, 0])
            only_open = batch.copy().set(mark, ~credit.by_batch(is_open))
            self.steps[group] = list(only_open.unbind(-1)[first:])
        return batch.set(mark, batch[mark] | credit.by_batch(is_open))

    def saved(self) -> dict[str, Any]:
        steps = {group: list(map(to_plain, kept)) for group, kept in self.steps.items()}
        return {"steps": steps, "paid_late": sorted(self.paid_late)}

    def load(self, saved: dict[str, Any], device: Any) -> None:
        self.paid_late = set(saved.get("paid_late", ()))
        for group, kept in saved.get("steps", {}).items():
            self.steps[group] = [from_plain(step, device) for step in kept]
