"""Cutting collected batches into minibatches of sequences."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data import SliceSampler, SliceSamplerWithoutReplacement

from marlspec.layout.axes import whole
from marlspec.layout.flat import flatten
from marlspec.problems import Problem, SpecError, bad_argument, refusal
from marlspec.sequences.padding import pad_rollout

EPISODES = ("collector", "traj_ids")
_BATCHES = itertools.count()  # keeps the episodes of one flattened batch from those of the next


@dataclass(frozen=True)
class SequencePlan:
    """Sizes for recurrent training, refused here rather than in a reshape hours later.

    Args:
        length: The steps in a sequence, including the burn-in.
        minibatch_frames: The frames in a minibatch; a multiple of `length`.
        burn_in: The first steps of a sequence, which only warm the memory up.
        frames_per_batch: The frames in a collected batch, if that is to be checked too.
        envs: The number of envs that such a batch comes from.

    Raises:
        SpecError: If the sizes do not fit. It names the nearest that do.

    Examples:
        >>> SequencePlan(length=128, minibatch_frames=32)
        Traceback (most recent call last):
        marlspec.problems.SpecError: a minibatch of 32 frames does not hold whole sequences of 128
          hint      use minibatch_frames=128, or length=32
    """

    length: int
    minibatch_frames: int
    burn_in: int = 0
    frames_per_batch: int | None = None
    envs: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            is_left_out = value is None and name in ("frames_per_batch", "envs")
            if is_left_out or (name, value) == ("burn_in", 0):
                continue
            try:
                vars(self)[name] = whole(value, name)
            except SpecError as error:
                raise SpecError(replace(x, code="bad_plan") for x in error.problems) from None
        if misfits := [Problem("bad_plan", text, None, hint) for text, hint in self._misfits()]:
            raise SpecError(misfits)

    def _misfits(self) -> Iterator[tuple[str, str]]:
        length, minibatch, total = self.length, self.minibatch_frames, self.frames_per_batch
        if self.burn_in >= length:
            yield (
                f"a burn-in of {self.burn_in} leaves nothing to learn from in {length} steps",
                f"use burn_in={length - 1} or less, or length={self.burn_in + 1} or more",
            )
        if minibatch % length:
            small = [d for d in range(1, int(minibatch**0.5) + 1) if not minibatch % d]
            divisors = [d for d in (*small, *(minibatch // d for d in small)) if d > self.burn_in]
            nearest = min(divisors, key=lambda d: abs(d - length), default=None)
            yield (
                f"a minibatch of {minibatch} frames does not hold whole sequences of {length}",
                f"use minibatch_frames={_multiples(minibatch, length)}"
                + (f", or length={nearest}" if nearest else ""),
            )
        if total is None:
            return
        envs = self.envs or 1
        if total < envs * length:
            yield (
                f"a batch of {total} frames gives each of {envs} envs fewer than {length} steps",
                f"use frames_per_batch={envs * length} or more",
            )
        elif total % envs:
            yield (
                f"a batch of {total} frames does not divide between {envs} envs",
                f"use frames_per_batch={_multiples(total, envs)}",
            )
        elif minibatch > (cut := envs * self._windows(total // envs) * length):
            yield (
                f"a minibatch of {minibatch} frames is more than a batch of {total} gives",
                f"use minibatch_frames={cut} or less",
            )

    @property
    def sequences(self) -> int:
        """How many sequences a minibatch holds."""
        return self.minibatch_frames // self.length

    def _windows(self, steps: int) -> int:
        return max(-((self.burn_in - steps) // (self.length - self.burn_in)), 1)

    def split(self, batch: TensorDictBase) -> TensorDictBase:
        """An `[env, time]` batch as `[sequence, length]`, neighbours overlapping by the burn-in.

        "is_init" marks episode starts, and "mask" real frames. `("collector", "mask")` marks each
        collected frame exactly once, leaving out padding and frames repeated as burn-in.

        Args:
            batch: Steps with time as the last batch axis.

        Returns:
            A `[sequence, length]` tensordict. Each env's last sequence is padded with its last
            frame.

        Raises:
            SpecError: If the batch has no time axis, or nothing marks its episodes.
        """
        if not isinstance(batch, TensorDictBase) or not batch.ndim or not batch.numel():
            hint = "pass a collector's batch or a rollout, with time as the last batch axis"
            raise bad_argument("expected a tensordict with a time axis", hint)
        steps = batch.shape[-1]
        rows = _rows(batch)
        rows.names = None
        if "is_init" not in rows.keys():
            done = _ends(rows)
            rows["is_init"] = torch.cat([torch.zeros_like(done[:, :1]), done[:, :-1]], 1)
        device = rows["is_init"].device
        first = torch.arange(self._windows(steps), device=device)[:, None] * (
            self.length - self.burn_in
        )
        offsets = torch.arange(self.length, device=device)
        times = first + offsets
        # Padding repeats the last frame, since zeros would be empty masks and illegal actions.
        cut = rows[:, times.clamp(max=steps - 1).flatten()].reshape(-1, self.length)
        real = (times < steps).repeat(len(rows), 1)
        cut["is_init"] = cut["is_init"] & real.unsqueeze(-1)
        for key in ("mask", ("collector", "mask")):  # where split_trajectories marks its padding
            if (mark := cut.get(key, real)).shape == real.shape and mark.dtype is torch.bool:
                real = real & mark
        cut["mask"] = real
        cut["collector", "mask"] = real & ((offsets >= self.burn_in) | (first == 0)).repeat(
            len(rows), 1
        )
        return cut

    def minibatches(self, batch: TensorDictBase, shuffle: bool = True) -> Iterator[TensorDictBase]:
        """`split`, dealt out `sequences` at a time. The last minibatch may hold fewer.

        Args:
            batch: Steps with time as the last batch axis.
            shuffle: Whether to deal the sequences in random order.

        Returns:
            An iterator of `[sequence, length]` tensordicts.

        Raises:
            SpecError: If the batch has no time axis, or nothing marks its episodes.
        """
        cut = self.split(batch)
        order = torch.randperm(len(cut)) if shuffle else torch.arange(len(cut))
        return (cut[chosen] for chosen in order.split(self.sequences))

    @staticmethod
    def flatten(batch: TensorDictBase) -> TensorDictBase:
        """An `[env, time]` rollout as frames for a replay buffer, with its episodes numbered.

        Args:
            batch: Steps with time as the last batch axis.

        Returns:
            The frames, env after env. `("collector", "traj_ids")` changes at each episode's
            start and from one env to the next, so that `sampler` joins neither.
        """
        rows = _rows(batch)
        ends = _ends(rows).squeeze(-1).clone()
        ends[:, -1] = True
        ends = ends.flatten().long()
        numbers = ends.cumsum(0) - ends + next(_BATCHES) * 2**32
        return rows.reshape(-1).set(EPISODES, numbers)

    def sampler(self, replacement: bool = True, **options: Any) -> SliceSampler:
        """A slice sampler for a replay buffer whose `batch_size` is `minibatch_frames`.

        It draws only from episodes of `length` steps or more, which it tells apart by a
        collector's `("collector", "traj_ids")`. A rollout gets those from `flatten`. Flat frames
        without them are refused, since nothing marks where one env's steps end.

        Args:
            replacement: Whether a sequence may be drawn again before all have been.
            **options: Further arguments of TorchRL's sampler.

        Returns:
            The sampler. Reshape its samples to `[sequences, length]`.
        """
        marks: dict[str, Any] = {}
        if not options.keys() & {"traj_key", "end_key", "end_keys", "ends", "trajectories"}:
            # TorchRL turns to the end flags where the data has no episode numbers.
            marks = {"traj_key": EPISODES, "end_key": ("next", "done")}
            kind: Any = _Sampler if replacement else _SamplerWithoutReplacement
        else:
            kind = SliceSampler if replacement else SliceSamplerWithoutReplacement
        return kind(slice_len=self.length, **{"strict_length": True, **marks, **options})


class _KeepingEnvsApart:
    def sample(self, storage: Any, batch_size: int) -> Any:
        if len(storage) and storage.ndim == 1 and storage[0].get(EPISODES, None) is None:
            message = "the stored frames have no episode numbers, so a sequence could join two envs"
            hint = "store SequencePlan.flatten(batch), or a collector's batch"
            raise refusal(message, hint, EPISODES, "missing_key")
        return super().sample(storage, batch_size)  # type: ignore[misc]


class _Sampler(_KeepingEnvsApart, SliceSampler):
    pass


class _SamplerWithoutReplacement(_KeepingEnvsApart, SliceSamplerWithoutReplacement):
    pass


def _multiples(near: int, of: int) -> str:
    below = near // of * of
    return " or ".join(str(n) for n in (below, below + of) if n)


def _rows(batch: TensorDictBase) -> TensorDictBase:
    """A dense `[env, time]` tensordict."""
    dense = pad_rollout(batch)
    for key, value in flatten(dense).items():
        if isinstance(value, list):
            message = "sequences cannot be cut from agents whose tensors differ in shape"
            hint = "select the other groups first, or put unlike agents in separate groups"
            raise bad_argument(message, hint, key)
    return dense.reshape(-1, batch.shape[-1])


def _ends(rows: TensorDictBase) -> torch.Tensor:
    """The root's `done` under "next", as `[env, time, 1]`."""
    done = rows.get(("next", "done"), None)
    if done is None or done.numel() != rows.numel():
        hint = 'keep one done flag for each env at the root; for split, "is_init" will do too'
        raise refusal("episode starts are not marked", hint, ("next", "done"), "missing_key")
    return done.bool().reshape(*rows.shape, 1)  # type: ignore[no-any-return]
