"""What an env keeps for its subclass: the clock, the masks, frame stacks and running totals."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace

import torch
from torch import Tensor

from marlspec.envs.env_mask import EnvMask, grow
from marlspec.envs.flags import Flags
from marlspec.layout.axes import UNBOUNDED, Axis, env_axes
from marlspec.layout.bounds import sum_dtype
from marlspec.layout.keys import episode_key
from marlspec.layout.layout import Layout
from marlspec.layout.leaves import GAME_STATE, Leaf
from marlspec.layout.validation.rules import align
from marlspec.problems import Key, bad_argument, did_you_mean, refusal

Values = dict[Key, Tensor]
TRACKED = ("step_count", "episode_reward", "is_init")
CLOCK, STEP_COUNT, IS_INIT = ("_clock",), ("step_count",), ("is_init",)


def tracked_leaves(layout: Layout, track: Collection[str], state: Iterable[Leaf]) -> list[Leaf]:
    """The leaves that `StepCounter`, `RewardSum` and `InitTracker` would add, and the state's."""
    for name in track:
        if name not in (known := (*TRACKED, GAME_STATE)):
            raise bad_argument(f"cannot track {name!r}", did_you_mean(name, known))
    axes, leaves = (*env_axes(layout.batch_size), Axis(None, 1)), []
    if "step_count" in track:
        zero = torch.tensor(0, device="cpu")
        leaves.append(Leaf(STEP_COUNT, "observation", axes, torch.int64, low=zero))
    if "is_init" in track:
        leaves.append(Leaf(IS_INIT, "observation", axes, torch.bool))
    for leaf in layout.tensors.values():
        if leaf.kind == "reward" and "episode_reward" in track:
            total = replace(leaf, key=episode_key(leaf.key), dtype=sum_dtype(leaf.dtype))
            leaves.append(replace(total, kind="observation", low=None, high=None, written_as=None))
    for tracked in [*(leaf.key for leaf in leaves), *[(GAME_STATE,)] * (GAME_STATE in track)]:
        if any(key[: len(tracked)] == tracked for key in layout.tensors):
            raise refusal("this key is both declared and tracked", "drop one of the two", tracked)
    return leaves + [replace(leaf, key=(GAME_STATE, *leaf.key)) for leaf in state]


class Episodes:
    """Pure functions of an `episode` dict, so that they compile and a refused step changes nothing.

    It never shares a tensor with the outputs, which their holder may change in place.
    """

    def __init__(
        self, layout: Layout, track: Collection[str], device: torch.device, holds_state: bool
    ) -> None:
        leaves = layout.tensors.values()
        self.counts, self.marks = "step_count" in track, "is_init" in track
        self.turns = list(dict.fromkeys(leaf.turn for leaf in leaves if leaf.turn))
        # With the turns, since both say which actions count.
        self.masks = [leaf.key for leaf in leaves if leaf.kind == "action_mask"] + self.turns
        self.stacks = [(leaf.key, leaf.lead, leaf.history) for leaf in leaves if leaf.history]
        self.unbounded = [leaf.key for leaf in leaves if UNBOUNDED in leaf.shape]
        self.totals = [
            (leaf, episode_key(leaf.key))
            for leaf in leaves
            if leaf.kind == "reward" and "episode_reward" in track
        ]
        self.total_dtypes = {key: sum_dtype(leaf.dtype) for leaf, key in self.totals}
        # Tensors, since torch wraps a Python number anew at every call.
        self.one = torch.ones((), dtype=torch.int64, device=device)
        self.zero = self.one * 0
        self.horizon = None if layout.horizon is None else self.one * layout.horizon
        self.false = torch.zeros(*layout.batch_size, 1, dtype=torch.bool, device=device)
        self.true = ~self.false
        kept = [*self.masks, *self.unbounded, *(key for key, _, _ in self.stacks)]
        self.shapes = {key: tuple(layout.tensors[key].shape) for key in kept}
        self.shapes.update((key, tuple(leaf.shape)) for leaf, key in self.totals)
        # A birth starts an agent's history and return anew, so these need the last `alive` flags.
        flags = {leaf.group: leaf.key for leaf in leaves if leaf.kind == "alive"}
        restarted = [(key, layout.tensors[key].group) for key, _, _ in self.stacks]
        restarted += [(key, leaf.group) for leaf, key in self.totals]
        self.alive = {key: flags[group] for key, group in restarted if group in flags}
        self.agent_of = {leaf.key: leaf.agent for leaf in leaves if leaf.agent is not None}
        self.agent_of |= {key: leaf.agent for leaf, key in self.totals if leaf.agent is not None}
        self.shapes.update((key, tuple(layout.tensors[key].shape)) for key in self.alive.values())
        self.copied = [*self.masks, *dict.fromkeys(self.alive.values())]
        self.shapes[CLOCK] = tuple(self.false.shape)
        self.only_clock = len(self.shapes) == 1 and not track
        has_history = bool(self.stacks or track or layout.horizon)
        self.flags = Flags(layout, device, holds_state or has_history)

    def check(self, episode: Values) -> None:
        """Refuse what an env of another layout or size saved."""
        saved = {key: tuple(value.shape) for key, value in episode.items()}
        saved.update((key, self.shapes[key]) for key in self.unbounded if key in saved)
        if saved != self.shapes:
            message = f"the saved env kept {saved}, and this one keeps {self.shapes}"
            raise refusal(message, "build it with the same layout and track=", code="bad_state")

    def end_step(self, out: Values, episode: Values) -> Tensor:
        """Complete the flags in `out`, and return the new clock."""
        clock = episode[CLOCK] + self.one
        self.flags.complete(out, None if self.horizon is None else clock >= self.horizon)
        return clock

    def record_step(self, out: Values, episode: Values) -> Values:
        """Add flags, history and tracked entries to `out`, and return what to keep."""
        kept: Values = {CLOCK: self.end_step(out, episode)}
        if self.only_clock:
            return kept
        for key, axis, length in self.stacks:
            older = self._since_birth(key, out, episode).narrow(axis, 0, length - 1)
            kept[key] = torch.cat([out[key].unsqueeze(axis), older], axis)
        for leaf, key in self.totals:
            kept[key] = self._since_birth(key, out, episode) + out[leaf.key]
        if self.marks:
            out[IS_INIT] = self.false.clone()
        return self._publish(out, kept)

    def record_reset(self, out: Values, episode: Values, chosen: EnvMask | None) -> Values:
        """The same for the start of an episode in `chosen`, or in every env."""
        kept = {}
        for key, axis, length in self.stacks:
            frame = out[key].unsqueeze(axis)
            kept[key] = grow(frame, (*frame.shape[:axis], length, *frame.shape[axis + 1 :]))
        for leaf, key in self.totals:
            kept[key] = self.one.new_zeros(leaf.shape, dtype=self.total_dtypes[key])
        if chosen is None:
            kept[CLOCK] = torch.zeros_like(self.false, dtype=torch.int64)
        else:
            kept = chosen.merge(kept, episode)
            kept[CLOCK] = self.zero.where(chosen.mask, episode[CLOCK])
            for key in self.copied:
                out[key] = chosen.pick(out[key], episode[key])
            for key in self.unbounded:  # TorchRL merges the rows only of equal shapes
                out[key] = grow(out[key], episode[key].shape)
        if self.marks:
            out[IS_INIT] = (self.true if chosen is None else chosen.mask).clone()
        self.flags.clear(out)
        return kept if self.only_clock else self._publish(out, kept)

    def record_change(self, out: Values, episode: Values) -> Values:
        """The same for outputs that replace the latest ones, with no step between."""
        kept: Values = {CLOCK: episode[CLOCK]}
        for key, axis, length in self.stacks:
            older = self._since_birth(key, out, episode).narrow(axis, 1, length - 1)
            kept[key] = torch.cat([out[key].unsqueeze(axis), older], axis)
        for _, key in self.totals:
            kept[key] = self._since_birth(key, out, episode)
        if self.marks:
            out[IS_INIT] = kept[CLOCK] == 0
        return self._publish(out, kept)

    def newest(self, out: Values) -> Values:
        """`out` as the hooks returned it: the latest frame in place of each history."""
        return out | {key: out[key].select(axis, 0) for key, axis, _ in self.stacks}

    def _since_birth(self, key: Key, out: Values, episode: Values) -> Tensor:
        if key not in self.alive:
            return episode[key]
        born = out[self.alive[key]] & ~episode[self.alive[key]]
        if key in self.agent_of:
            born = born.select(-2, self.agent_of[key])
        return episode[key].masked_fill(align(born.squeeze(-1), episode[key]), 0)

    def _publish(self, out: Values, kept: Values) -> Values:
        for key, value in kept.items():
            if key != CLOCK:
                out[key] = value.clone()
        if self.counts:
            out[STEP_COUNT] = kept[CLOCK].clone()
        for key in self.copied:
            kept[key] = out[key].clone()
        for key in self.unbounded:
            kept[key] = out[key]  # only its shape is read
        return kept
