"""One distribution over all of an agent's actions, with one log-probability per agent."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch import distributions as d

from marlspec.layout.bounds import moved
from marlspec.layout.leaves import Leaf
from marlspec.problems import bad_argument, refusal
from marlspec.training.bounded import BetweenBounds, BeyondBound, Free, Squashed

_FORBIDDEN = -1e20  # a logit; the lowest float would overflow in a sum or in a gradient
_UNIT_SCALE = 0.5413  # softplus gives 1 here, so an untrained network explores


def width(leaf: Leaf) -> int:
    """How many numbers a network must give for this action."""
    own = leaf.shape[leaf.lead :]
    if leaf.n:
        return leaf.mask_shape[leaf.lead :].numel()
    if leaf.dtype is torch.bool:
        return own.numel()
    if not leaf.dtype.is_floating_point:
        raise bad_argument("an Integer action has no distribution", "use ms.Choice", leaf.key)
    if not all(bound is None or bound.isfinite().all() for bound in (leaf.low, leaf.high)):
        hint = "split it into one action with bounds and one without"
        raise bad_argument("only some of its elements are bounded", hint, leaf.key)
    return 2 * own.numel()


class _Choice:
    """One of the legal options, on the last axis. With none, as in a finished env, it is any."""

    has_rsample = False

    def __init__(self, logits: Tensor, legal: Tensor) -> None:
        legal = legal | ~legal.any(-1, keepdim=True)
        best = logits.detach().masked_fill(~legal, -torch.inf).amax(-1, keepdim=True)
        self.shifted = (logits - best).masked_fill(~legal, _FORBIDDEN)
        # Masked afterwards, since an exp that underflows is several times slower.
        self.weights = self.shifted.where(legal, 0).exp() * legal
        self.total = self.weights.sum(-1, keepdim=True)

    @property
    def logits(self) -> Tensor:
        return self.shifted - self.total.log()

    def sample(self, sample_shape: Any = ()) -> Tensor:
        rows = self.weights.detach().reshape(-1, self.weights.shape[-1])
        drawn = torch.multinomial(rows, math.prod(sample_shape), replacement=True)
        return drawn.T.reshape((*sample_shape, *self.weights.shape[:-1]))

    def log_prob(self, index: Tensor) -> Tensor:
        index, shifted = torch.broadcast_tensors(index.unsqueeze(-1), self.shifted)
        return (shifted.gather(-1, index[..., :1]) - self.total.log()).squeeze(-1)

    def entropy(self) -> Tensor:
        return -(self.weights / self.total * self.logits.clamp(min=_FORBIDDEN)).sum(-1)


class _Part:
    """One action, whose samples and log-probabilities start with `batch`."""

    def __init__(self, leaf: Leaf, parameters: Tensor, mask: Tensor | None) -> None:
        self.leaf, self.batch, own = leaf, parameters.shape[:-1], leaf.shape[leaf.lead :]
        self.law: Any
        self.rank = len(leaf.slot_axes) - leaf.lead + isinstance(leaf.n, tuple)
        self.dtype = torch.promote_types(parameters.dtype, torch.float32)  # as under autocast
        parameters = parameters.to(self.dtype)
        if leaf.n:
            slots = leaf.slot_shape[leaf.lead :]
            logits = parameters.reshape(*self.batch, *slots, -1)
            legal = leaf.slots(torch.ones_like(logits, dtype=torch.bool) if mask is None else mask)
            self.law = _Choice(leaf.slots(logits), legal)
            self.centre = self.law.shifted.argmax(-1)
        elif leaf.dtype is torch.bool:
            logits = parameters.reshape(*self.batch, *own)
            self.law, self.centre = d.Bernoulli(logits=logits, validate_args=False), logits > 0
        else:
            loc, scale = (x.reshape(*self.batch, *own) for x in parameters.chunk(2, -1))
            self._continuous(loc, torch.nn.functional.softplus(scale + _UNIT_SCALE) + 1e-4)

    def _bounds(self, like: Tensor) -> list[Tensor | None]:
        bounds = (self.leaf.low, self.leaf.high)
        return [x if x is None else moved(x, like.device, like.dtype) for x in bounds]

    def _continuous(self, loc: Tensor, scale: Tensor) -> None:
        leaf, (low, high) = self.leaf, self._bounds(loc)
        if low is not None and high is not None:
            self.law = BetweenBounds(loc, scale, leaf.dtype, low, high)
        elif (edge := high if low is None else low) is not None:
            self.law = BeyondBound(loc, scale, leaf.dtype, edge, -1 if low is None else 1)
        else:
            self.law = Free(loc, scale, leaf.dtype)
        self.centre = self.law.squash(loc)

    def encode(self, value: Tensor) -> Tensor:
        leaf = self.leaf
        if leaf.n:
            return leaf.encode(value)
        value = value.to(leaf.dtype)
        low, high = self._bounds(value)
        return value if low is None and high is None else value.clamp(low, high)  # rounding

    def log_prob(self, action: Tensor, is_last_sample: bool) -> Tensor:
        leaf = self.leaf
        if leaf.n:
            index = leaf.slots(action.long()).argmax(-1) if leaf.one_hot else action.long()
            return self._joint(self.law.log_prob(index))
        if is_last_sample and isinstance(self.law, Squashed):
            return self._joint(self.law.log_prob_of_last())
        return self._joint(self.law.log_prob(action.to(self.dtype)))

    def entropy(self) -> Tensor:
        return self._joint(self.law.entropy())

    def _joint(self, values: Tensor) -> Tensor:
        return values.flatten(-self.rank).sum(-1) if self.rank else values


class Joint(d.Distribution):
    """A sample is the action itself or, for several actions, all of them packed end to end."""

    arg_constraints: dict[str, Any] = {}  # type: ignore[assignment]

    def __init__(
        self, parameters: Tensor, actions: Sequence[Leaf], widths: list[int], **masks: Tensor
    ) -> None:
        if parameters.shape[-1] != sum(widths):
            message = f"the network gives {parameters.shape[-1]} numbers, not {sum(widths)}"
            raise refusal(message, "size it with Wiring.output_width", code="wrong_shape")
        pieces = enumerate(zip(actions, parameters.split(widths, -1)))
        self.parts = [_Part(leaf, piece, masks.get(f"mask{i}")) for i, (leaf, piece) in pieces]
        self.remembers = False  # whether `log_prob` knows the last `rsample` when it sees it
        self._last: Tensor | None = None
        self.has_rsample = all(part.law.has_rsample for part in self.parts)
        super().__init__(parameters.shape[:-1], validate_args=False)

    def _pack(self, values: Sequence[Tensor], lead: Sequence[int] = ()) -> Tensor:
        actions = [part.encode(value) for part, value in zip(self.parts, values)]
        if len(actions) == 1:
            return actions[0]
        dtype = torch.float64 if any(x.dtype is torch.float64 for x in actions) else torch.float32
        return torch.cat([x.reshape(*lead, *self.batch_shape, -1).to(dtype) for x in actions], -1)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self._pack([part.law.sample(sample_shape) for part in self.parts], sample_shape)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        self._last = self._pack([x.law.rsample(sample_shape) for x in self.parts], sample_shape)
        return self._last

    @property
    def deterministic_sample(self) -> Tensor:
        return self._pack([part.centre for part in self.parts])

    # TorchRL asks for these to act without exploring, and a true mean is no legal choice.
    mode = mean = median = deterministic_sample

    @property
    def logits(self) -> Tensor:
        """The log-probability of each option, which discrete SAC reads."""
        if len(self.parts) > 1 or not self.parts[0].leaf.n or self.parts[0].rank:
            hint = "use ms.Choice(n), or a loss that samples actions, such as PPO"
            raise bad_argument("this loss needs one choice per agent", hint)
        logits: Tensor = self.parts[0].law.logits
        return logits.clamp(min=-1e4)  # a loss may square it

    @property
    def probs(self) -> Tensor:
        return self.logits.exp()

    def log_prob(self, value: Tensor) -> Tensor:
        actions = unpack(value, [part.leaf for part in self.parts])
        is_last = self.remembers and value is self._last
        return torch.stack([x.log_prob(a, is_last) for x, a in zip(self.parts, actions)]).sum(0)

    def entropy(self) -> Tensor:
        return torch.stack([part.entropy() for part in self.parts]).sum(0)


def unpack(packed: Tensor, actions: Sequence[Leaf]) -> list[Tensor]:
    if len(actions) == 1:
        return [packed]
    shapes = [leaf.shape[leaf.lead :] for leaf in actions]
    pieces = zip(actions, shapes, packed.split([shape.numel() for shape in shapes], -1))
    return [x.reshape(*packed.shape[:-1], *shape).to(leaf.dtype) for leaf, shape, x in pieces]
