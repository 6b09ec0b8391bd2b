"""Giving an agent's last action what the agent is paid while it waits, or after it has died.

Every tensor here is `[time, ..., agent, 1]`.
"""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marlspec.layout.layout import Layout
from marlspec.layout.validation.rules import align
from marlspec.problems import bad_argument
from marlspec.training.presence import LEFT_OUT, acting, living, real_frames

# Under the group in "next": what each step itself paid, and the discount that was used on it.
STEP_REWARD, DISCOUNT = "step_reward", "reward_discount"
STEPS_TO_MOVE = "steps_to_next_obs"  # TorchRL raises gamma to this power


class Credit:
    """How one group's steps in a batch follow from its actions.

    Attributes:
        acts: Where an agent is alive and has the turn.
        last: For each step, the last one before its agent acts again, is born, or has no more.
        is_cut: Whether that is only because the batch ends there.
    """

    def __init__(self, layout: Layout, group: str, batch: TensorDictBase, acts: Tensor) -> None:
        self.keys, after = layout.keys(group), batch["next"]
        self.dim = batch.names.index("time") if "time" in batch.names else batch.ndim - 1
        self.acts, alive = self.by_time(acts), living(batch, layout, group)
        self.alive = torch.ones_like(self.acts) if alive is None else self.by_time(alive)
        ended = self.by_time(layout.endings.ended(after).unsqueeze(-2))
        follows, self.is_ordered = _followed(layout, batch, self.dim, ended)
        is_born = self.alive[1:] & ~self.alive[:-1]
        goes_on = follows & ~ended & _then_false(~self.acts[1:] & ~is_born)
        self.times = align(torch.arange(len(self.acts), device=acts.device), self.acts)
        stops = torch.where(goes_on, len(self.acts), self.times)
        self.last = stops.flip(0).cummin(0).values.flip(0)
        acts_next = acting(after, layout, group)
        self.acts_next = self.acts if acts_next is None else self.by_time(acts_next)
        self.is_cut = self.at_last(~follows & ~ended & ~self.acts_next)

    def by_time(self, values: Tensor) -> Tensor:
        return values.movedim(self.dim, 0) if self.dim >= 0 else values.unsqueeze(0)

    def by_batch(self, values: Tensor) -> Tensor:
        return values.movedim(0, self.dim).contiguous() if self.dim >= 0 else values.squeeze(0)

    def at_last(self, values: Tensor) -> Tensor:
        """Each step's value at its `last` step."""
        return values.gather(0, align(self.last.squeeze(-1), values).expand(values.shape))

    def rewards(self, paid: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
        """Each action's reward with all that follows it, discounted, and where any does follow.

        `paid` and both results have the batch's axes.
        """
        paid = self.by_time(paid)
        is_late = ~self.acts & (paid != 0)
        if not self.is_ordered and (self.keys.turn or is_late.any()):
            message = "these frames are out of order, and an agent's later rewards cannot be found"
            raise bad_argument(message, "call prepare on the collected batch, and then shuffle it")
        total = paid.clone()
        if is_late.any():
            for t in reversed(range(len(paid) - 1)):
                total[t] += gamma * total[t + 1].masked_fill(self.last[t] == t, 0)
            # Where the batch ends before the episode, a dead agent gets what the other dead got.
            is_known = ~self.alive & ~self.is_cut
            usual = total.masked_fill(~is_known, 0).sum() / is_known.sum().clamp(min=1)
            if self.keys.turn is None:
                total += self.is_cut * usual * gamma ** (self.last - self.times + 1)
        total = total.masked_fill(~self.acts, 0)
        return self.by_batch(total), self.by_batch(is_late)

    def from_move_to_move(self, batch: TensorDictBase) -> None:
        """Put under "next" what each agent sees at its next move, for a loss on single frames."""
        own = batch["next"][self.keys.prefix]
        for key in (*self.keys.observations, *self.keys.action_masks, *self._flags()):
            for name in (
                x for x in (key, (*key[:-1], f"{key[-1]}_mask")) if x in batch["next"].keys(True)
            ):
                value = self.by_time(batch["next"][name])
                own[self.keys.inner(name)] = self.by_batch(self.at_last(value))
        batch[STEPS_TO_MOVE] = self.by_batch(self.last - self.times + 1)

    def leave_out_cut_moves(self, batch: TensorDictBase) -> None:
        key = self.keys.under(LEFT_OUT)
        batch[key] = self.by_batch(self.is_cut) | batch.get(key, False)

    def _flags(self) -> list[Any]:
        keys = self.keys
        return [x for x in (keys.alive, keys.done, keys.terminated, keys.truncated) if x]

    def skipping_waits(self, batch: TensorDictBase, reward: Any, gamma: float) -> TensorDictBase:
        """A copy of a batch with values, in which an estimator's error is zero at every wait.

        A critic is not trained on waits, so each gets the discounted value of the next move. A
        move whose next one is not in the batch gets the error zero too.
        """
        keys, after = self.keys, batch["next"]
        value, ahead = self.by_time(batch[keys.value]), self.by_time(after[keys.value])
        done, terminated = self.by_time(after[keys.done]), self.by_time(after[keys.terminated])
        ends, is_unknown = self.at_last(terminated), self.is_cut
        ahead = self.at_last(ahead).masked_fill(ends, 0) * gamma ** (self.last - self.times)
        value = value.where(self.acts, (gamma * ahead).masked_fill(is_unknown, 0))
        # With the value as its reward, and no future, a step teaches nothing.
        paid = value.detach().where(is_unknown, self.by_time(after[reward]))
        new = {keys.value: ahead, reward: paid, keys.done: done | is_unknown}
        new[keys.terminated] = terminated | is_unknown
        result = batch.copy().set(keys.value, self.by_batch(value))
        result["next"].update({key: self.by_batch(x) for key, x in new.items()})
        return result


def credit_of(layout: Layout, group: str, batch: TensorDictBase) -> Credit | None:
    """None if every agent acts at every step."""
    acts = acting(batch, layout, group)
    return None if acts is None else Credit(layout, group, batch, acts)


def _then_false(values: Tensor) -> Tensor:
    """With a last step added."""
    return torch.cat([values, values.new_zeros(1, *values.shape[1:])])


def _followed(
    layout: Layout, batch: TensorDictBase, dim: int, ended: Tensor
) -> tuple[Tensor, bool]:
    """Where the next frame is the same env's next step, and whether that is so for most.

    Flattened or sampled frames have no time axis, so there the observations must match.
    """
    if dim < 0:
        return torch.zeros_like(ended), True
    follows = torch.ones_like(ended[1:])
    seen = (x.key for x in layout.tensors.values() if x.kind in ("observation", "alive"))
    for key in () if "time" in batch.names else seen:
        now, then = batch.get(key, None), batch["next"].get(key, None)
        if isinstance(now, Tensor) and isinstance(then, Tensor) and now.shape == then.shape:
            is_same = now.movedim(dim, 0)[1:] == then.movedim(dim, 0)[:-1]
            follows &= align(is_same.unsqueeze(-1).flatten(batch.ndim).all(-1), follows)
    is_ordered = bool(2 * (follows & ~ended[:-1]).sum() >= (~ended[:-1]).sum())
    if (real := real_frames(batch, layout)) is not None:
        follows &= align(real.movedim(dim, 0)[1:], follows)
        is_ordered |= not real.all()
    return _then_false(follows), is_ordered
