"""Frame stacks, rebuilt from single frames."""

from __future__ import annotations

import torch
from torch import Tensor

from marlspec.layout.axes import whole
from marlspec.layout.validation.rules import align
from marlspec.problems import bad_argument


def stack_history(
    frames: Tensor,
    starts: Tensor,
    size: int,
    carry: Tensor | None = None,
    *,
    time_dim: int = 1,
    history_dim: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The stacks that `history=size` gives, and the carry for the unroll that follows.

    Args:
        frames: Single frames, with a time axis.
        starts: True at the first frame of each episode, as `is_init` is. Where agents are born,
            give it the agent axis too, and mark each birth.
        size: The number of frames in a stack.
        carry: What the call on the frames just before these returned.
        time_dim: The time axis of `frames`.
        history_dim: Where the history axis goes; straight after time by default. For frames of
            `[env, time, agent, ...]`, 3 gives the env's own order.

    Returns:
        The stacks, newest frame first, and the carry.

    Raises:
        SpecError: If the axes, the starts or the carry do not fit the frames.

    Examples:
        >>> frames, starts = torch.tensor([1, 2, 3]), torch.tensor([True, False, True])
        >>> stacks, carry = stack_history(frames, starts, 2, time_dim=0)
        >>> stacks.tolist()
        [[1, 0], [2, 1], [3, 0]]
    """
    size, after = whole(size, "the history's size"), time_dim + 1
    history_dim = after if history_dim is None else history_dim
    lead = frames.shape[:after]
    if not (0 <= time_dim < history_dim <= frames.ndim and frames.shape[time_dim]):
        message = f"frames {list(frames.shape)} have no time on axis {time_dim} before history"
        raise bad_argument(message, "set time_dim and history_dim, from 0")
    if starts.ndim > after and starts.shape[-1] == 1:
        starts = starts.squeeze(-1)
    if starts.shape not in (lead, frames.shape[: after + 1]):
        message = f"starts are {list(starts.shape)}, and the frames begin with {list(lead)}"
        raise bad_argument(message, "give one start flag per frame, and set time_dim")
    series = frames.movedim(time_dim, 0)
    began = starts.movedim(time_dim, 0).bool()
    past = series.new_zeros(size, *series.shape[1:])
    if carry is not None:
        expected = past.movedim(0, history_dim - 1).shape
        if (carry.shape, carry.dtype) != (expected, frames.dtype):
            message = f"the carry is {carry.dtype}{list(carry.shape)}, not {list(expected)}"
            raise bad_argument(message, "pass what the last call returned")
        past = carry.movedim(history_dim - 1, 0).flip(0)
    series, steps = torch.cat([past, series]), len(series)
    # A frame belongs in a stack if no episode has started since.
    episodes = torch.cat([began.new_zeros(size, *began.shape[1:]), began]).cumsum(0)
    layers = []
    for age in range(size):
        span = slice(size - age, size - age + steps)
        stale = episodes[span] != episodes[size:]
        layers.append(series[span].masked_fill(align(stale, series), 0).movedim(0, time_dim))
    stacks = torch.stack(layers, history_dim)
    return stacks, stacks.select(time_dim, -1).clone()
