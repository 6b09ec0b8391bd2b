"""Keeping a dead or waiting agent's last action for the batch that holds its later rewards."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDictBase

from marlspec.training.checkpoints import from_plain, is_loadable, to_plain
from marlspec.training.credit import Credit
from marlspec.training.presence import LEFT_OUT, acting
from marlspec.training.wiring import Wiring

LEAST_DISCOUNT = 1e-3  # a reward that counts for less is not worth the steps that must be kept
LONGEST_WAIT = 1000  # steps; bounds the memory if gamma is 1 and an episode never ends


class Backlog:
    """For each group, the steps since its oldest action whose return is still unknown.

    Attributes:
        steps: By group, in their order. Each is marked `left_out` except for those actions.
        paid_late: The groups that have been paid while dead or waiting. No other needs a backlog.
        resets: How many batches in a row have started with a reset of all envs.
    """

    def __init__(self) -> None:
        self.steps: dict[str, list[TensorDictBase]] = {}
        self.paid_late: set[str] = set()
        self.resets = 0

    def start_batch(self, is_reset: bool) -> None:
        self.resets = self.resets + 1 if is_reset else 0
        if is_reset:
            self.steps = {}

    def joined(self, batch: TensorDictBase, wiring: Wiring, gamma: float) -> TensorDictBase:
        """The kept steps and then an `[env, time]` batch, less the actions that must wait."""
        layout, group, mark = wiring.layout, wiring.group, wiring.keys.under(LEFT_OUT)
        if (acts := acting(batch, layout, group)) is None:
            return batch
        if wiring.rewards.per_agent(batch["next"]).masked_fill(acts, 0).any():
            self.paid_late.add(group)
        # A reset drops the kept actions, so none is kept while every batch starts with one.
        if self.resets > 1 or group not in self.paid_late:
            return batch
        batch = batch.copy().set(mark, batch.get(mark, torch.zeros_like(acts)))
        if kept := self.steps.pop(group, None):
            steps, dim = [*kept, *batch.unbind(-1)], batch.ndim - 1
            batch = LazyStackedTensorDict.maybe_dense_stack(steps, dim).refine_names(..., "time")
        credit = Credit(layout, group, batch, acting(batch, layout, group))  # type: ignore[arg-type]
        waits = credit.last - credit.times + 1
        is_recent = (gamma**waits > LEAST_DISCOUNT) & (waits < LONGEST_WAIT)
        is_open = credit.acts & credit.is_cut & is_recent & ~credit.by_time(batch[mark])
        if is_open.any():
            first = int(is_open.nonzero()[0, 0])
            only_open = batch.copy().set(mark, ~credit.by_batch(is_open))
            self.steps[group] = list(only_open.unbind(-1)[first:])
        return batch.set(mark, batch[mark] | credit.by_batch(is_open))

    def save(self) -> dict[str, Any]:
        steps = {group: list(map(to_plain, kept)) for group, kept in self.steps.items()}
        if not is_loadable(steps):  # a resumed run would lack them, so this one drops them too
            steps, self.steps = {}, {}
        return {"steps": steps, "paid_late": sorted(self.paid_late), "resets": self.resets}

    def load(self, saved: dict[str, Any], device: Any) -> None:
        self.paid_late, self.resets = set(saved.get("paid_late", ())), saved.get("resets", 0)
        for group, kept in saved.get("steps", {}).items():
            self.steps[group] = [from_plain(step, device) for step in kept]
