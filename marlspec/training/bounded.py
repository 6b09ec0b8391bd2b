"""A normal distribution that is squashed into an action's bounds, right at any mean and scale.

TorchRL's `TanhNormal` reads its tensors' values, so it cannot be traced. Every tensor here is
`[..., *action's own axes]`, and nothing is summed over those.
"""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, softplus

from marlspec.layout.bounds import moved

LOG_ROOT_TAU, ROOT_2 = math.log(math.tau) / 2, math.sqrt(2)
NARROW = 0.05  # deviations; across so few, the density is flat to one part in 10,000
LEAST_SPACING = 1e-30  # so that 1 / spacing, a gradient, stays finite in float32
REACH = 6.0  # deviations, beyond which a normal has a mass of 2e-9
BEND = 16.0  # softplus is within 1e-7 of a straight line from here on
NODES, WEIGHTS = (torch.from_numpy(x) for x in np.polynomial.legendre.leggauss(24))


class Squashed:
    """The law of `squash(x)`, where `x` is normal. `dtype` is the one that actions are kept in."""

    has_rsample = True

    def __init__(self, loc: Tensor, scale: Tensor, dtype: torch.dtype) -> None:
        self.loc, self.scale = loc, scale
        self.rounding = max(torch.finfo(dtype).eps, torch.finfo(loc.dtype).eps)
        self.least_spacing = max(torch.finfo(dtype).tiny, LEAST_SPACING)
        self.noise: Tensor | None = None  # behind the last sample

    def squash(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def log_slope(self, x: Tensor) -> Tensor:
        """Of `squash`."""
        raise NotImplementedError

    def mean_log_slope(self) -> Tensor:
        raise NotImplementedError

    def log_prob(self, action: Tensor) -> Tensor:
        """Of an action that has been rounded to its dtype."""
        raise NotImplementedError

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        self.noise = torch.randn_like(self.loc.expand((*sample_shape, *self.loc.shape)))
        return self.squash(self.loc + self.scale * self.noise)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        noise = torch.randn_like(self.loc.expand((*sample_shape, *self.loc.shape)))
        return self.squash(self.loc + self.scale * noise).detach()

    def log_prob_of_last(self) -> Tensor:
        """Of the last `rsample` before it was rounded, which near a bound loses its gradient."""
        assert self.noise is not None
        x = self.loc + self.scale * self.noise
        return _log_normal(self.noise) - self.scale.log() - self.log_slope(x)

    def entropy(self) -> Tensor:
        return self.scale.log() + LOG_ROOT_TAU + 0.5 + self.mean_log_slope()

    def _mean_density(self, start: Tensor, x: Tensor, end: Tensor, width: Tensor) -> Tensor:
        """The log of the mean density over the actions that may round to `squash(x)`.

        They span `width`, and come from between `start` and `end`, which are infinite at a bound.
        So an action on a bound stands for the whole tail, and a ratio of two policies is right.
        """
        z = (x - self.loc) / self.scale
        density = _log_normal(z) - self.scale.log() - self.log_slope(x)
        # An infinite end is replaced by a far one, since it would make the gradients NaN.
        far = (z.abs() + 2 * REACH).detach()
        low = ((start.where(start.isfinite(), x) - self.loc) / self.scale).where(
            start.isfinite(), -far
        )
        high = ((end.where(end.isfinite(), x) - self.loc) / self.scale).where(end.isfinite(), far)
        is_narrow = (end - start) < NARROW * self.scale
        return density.where(is_narrow, _log_mass(low, high) - width.log())


class BetweenBounds(Squashed):
    """By tanh. An element whose bounds are equal is certain, and adds nothing to any sum."""

    def __init__(
        self, loc: Tensor, scale: Tensor, dtype: torch.dtype, low: Tensor, high: Tensor
    ) -> None:
        super().__init__(loc, scale, dtype)
        self.is_free = high > low
        # Halved first, since the bounds may be the dtype's own limits.
        self.middle, self.half = high / 2 + low / 2, (high / 2 - low / 2).where(self.is_free, 1.0)
        self.spacing = self.rounding * low.abs().maximum(high.abs()) / self.half

    def squash(self, x: Tensor) -> Tensor:
        return self.middle + self.half * x.tanh()

    def log_slope(self, x: Tensor) -> Tensor:
        return self.half.log() + 2 * (math.log(2) - x - softplus(-2 * x))

    def mean_log_slope(self) -> Tensor:
        # The slope is even, and on the positive side no large terms cancel.
        loc = self.loc.where(self.loc >= 0, -self.loc)
        return self.half.log() + 2 * (math.log(2) - loc - _mean_softplus(-2 * loc, 2 * self.scale))

    def log_prob(self, action: Tensor) -> Tensor:
        tanh = ((action - self.middle) / self.half).clamp(-1, 1)
        spacing = self.spacing.clamp(self.rounding, 0.5)
        start, end = (tanh.detach() - spacing).clamp(min=-1), (tanh.detach() + spacing).clamp(max=1)
        x = tanh.clamp(spacing - 1, 1 - spacing).atanh()
        width = (end - start) * self.half
        return self._mean_density(start.atanh(), x, end.atanh(), width).where(self.is_free, 0)

    def log_prob_of_last(self) -> Tensor:
        return super().log_prob_of_last().where(self.is_free, 0)

    def entropy(self) -> Tensor:
        return super().entropy().where(self.is_free, 0)


class BeyondBound(Squashed):
    """By softplus: above `edge` if `sign` is 1, and below it if -1."""

    def __init__(
        self, loc: Tensor, scale: Tensor, dtype: torch.dtype, edge: Tensor, sign: int
    ) -> None:
        super().__init__(loc, scale, dtype)
        self.edge, self.sign = edge, sign

    def squash(self, x: Tensor) -> Tensor:
        return self.edge + self.sign * softplus(x)

    def log_slope(self, x: Tensor) -> Tensor:
        return logsigmoid(x)

    def mean_log_slope(self) -> Tensor:
        return -_mean_softplus(-self.loc, self.scale)

    def log_prob(self, action: Tensor) -> Tensor:
        gap = (self.sign * (action - self.edge)).clamp(min=0)
        size = action.detach().abs().maximum(self.edge.abs())
        spacing = (self.rounding * size).clamp(min=self.least_spacing)
        start, end = (gap.detach() - spacing).clamp(min=0), gap.detach() + spacing
        x = _inverse_softplus(gap.clamp(min=spacing))
        return self._mean_density(_inverse_softplus(start), x, _inverse_softplus(end), end - start)


class Free(Squashed):
    """The normal itself."""

    def squash(self, x: Tensor) -> Tensor:
        return x

    def log_slope(self, x: Tensor) -> Tensor:
        return torch.zeros_like(x)

    def mean_log_slope(self) -> Tensor:
        return torch.zeros_like(self.loc)

    def log_prob(self, action: Tensor) -> Tensor:
        return _log_normal((action - self.loc) / self.scale) - self.scale.log()


def _inverse_softplus(y: Tensor) -> Tensor:
    return y + (-(-y).expm1()).log()


def _log_normal(z: Tensor) -> Tensor:
    return -z.square() / 2 - LOG_ROOT_TAU


def _log_cdf(z: Tensor) -> Tensor:
    """As `torch.special.log_ndtr`, whose gradient overflows a thousand deviations out."""
    tail = z.where(z < 0, -z)
    log_tail: Tensor = (torch.special.erfcx(-tail / ROOT_2) / 2).log() - tail.square() / 2
    return log_tail.where(z < 0, (-log_tail.exp()).log1p())


def _log_mass(low: Tensor, high: Tensor) -> Tensor:
    """Of a standard normal, between two points that are at least `NARROW` apart."""
    is_right = low + high > 0  # mirrored to the left, where the masses are small and precise
    outer, inner = _log_cdf((-high).where(is_right, low)), _log_cdf((-low).where(is_right, high))
    return inner + (-(outer - inner).clamp(max=-NARROW / 2).expm1()).log()


def _mean_softplus(loc: Tensor, scale: Tensor) -> Tensor:
    """Of a normal. `relu` has a closed form, and the bend that remains is integrated."""
    z = (loc / scale).clamp(-2 * REACH, 2 * REACH)
    straight = loc * torch.special.ndtr(z) + scale * _log_normal(z).exp()
    # The bend is even, so integrate over |x|, in deviations from |loc|. Nodes come last.
    distance, scale = loc.abs().unsqueeze(-1), scale.unsqueeze(-1)
    to_zero = z.abs().unsqueeze(-1)
    first = -to_zero.clamp(max=REACH)
    last = ((BEND - distance).clamp(-REACH * scale, REACH * scale) / scale).maximum(first)
    half = (last - first) / 2
    nodes = first + half * (1 + moved(NODES, loc.device, loc.dtype))
    density = _log_normal(nodes).exp() + _log_normal(nodes + 2 * to_zero).exp()
    bend = softplus(-(distance + scale * nodes))
    return straight + (half * moved(WEIGHTS, loc.device, loc.dtype) * density * bend).sum(-1)  # type: ignore[no-any-return]
