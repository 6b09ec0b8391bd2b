"""One distribution over all of an agent's actions, with one log-probability per agent."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch import distributions as d
from torchrl.modules import TanhNormal

from marlspec.layout.leaves import Leaf
from marlspec.problems import refusal

_UNIT_SCALE = 0.5413  # softplus gives 1 here, so an untrained network explores


def width(leaf: Leaf) -> int:
    """How many numbers a network must give for this action."""
    own = leaf.shape[leaf.lead :]
    if isinstance(leaf.n, tuple):
        return own[:-1].numel() * sum(leaf.n)
    if leaf.n:
        return own.numel() * (1 if leaf.one_hot else leaf.n)
    if leaf.dtype is torch.bool:
        return own.numel()
    if not leaf.dtype.is_floating_point:
        raise refusal(
            "an Integer action has no distribution", "use ms.Choice", leaf.key, "bad_argument"
        )
    if not all(bound is None or bound.isfinite().all() for bound in (leaf.low, leaf.high)):
        hint = "split it into one action with bounds and one without"
        raise refusal("only some of its elements are bounded", hint, leaf.key, "bad_argument")
    return 2 * own.numel()


class _Part:
    """One action, whose samples and log-probabilities start with `batch`."""

    def __init__(self, leaf: Leaf, parameters: Tensor, mask: Tensor | None) -> None:
        self.leaf, self.batch, own = leaf, parameters.shape[:-1], leaf.shape[leaf.lead :]
        self.law: Any
        self.inside: tuple[Tensor | None, Tensor | None] | None = None
        if leaf.n:
            slots = leaf.slot_shape[leaf.lead :]
            logits = parameters.reshape(*self.batch, *slots, -1)
            legal = leaf.slots(torch.ones_like(logits, dtype=torch.bool) if mask is None else mask)
            logits = leaf.slots(logits).masked_fill(~legal, torch.finfo(logits.dtype).min)
            self.law, self.centre = (
                d.Categorical(logits=logits, validate_args=False),
                logits.argmax(-1),
            )
        elif leaf.dtype is torch.bool:
            logits = parameters.reshape(*self.batch, *own)
            self.law, self.centre = d.Bernoulli(logits=logits, validate_args=False), logits > 0
        else:
            loc, scale = (x.reshape(*self.batch, *own) for x in parameters.chunk(2, -1))
            self._continuous(loc, torch.nn.functional.softplus(scale + _UNIT_SCALE) + 1e-4)

    def _continuous(self, loc: Tensor, scale: Tensor) -> None:
        low, high = (b if b is None else b.to(loc) for b in (self.leaf.low, self.leaf.high))
        self.law, self.centre = d.Normal(loc, scale, validate_args=False), loc
        if low is not None and high is not None:
            self.law = TanhNormal(loc, scale, low=low, high=high, event_dims=0)
            self.centre = self.law.deterministic_sample
        elif (edge := high if low is None else low) is not None:
            steps = [d.SoftplusTransform(), d.AffineTransform(edge, -1.0 if low is None else 1.0)]
            self.law = d.TransformedDistribution(self.law, steps, validate_args=False)
            self.centre = steps[1](steps[0](loc))
            # A sample can round onto the bound, where the density is not defined.
            gap = 1e-6 * edge.abs().clamp(min=1)
            self.inside = (None, edge - gap) if low is None else (edge + gap, None)

    def encode(self, value: Tensor) -> Tensor:
        leaf = self.leaf
        if leaf.n:
            return leaf.encode(value)
        value = value.to(leaf.dtype)
        low, high = (b if b is None else b.to(value) for b in (leaf.low, leaf.high))
        return value if low is None and high is None else value.clamp(low, high)  # rounding

    def log_prob(self, action: Tensor) -> Tensor:
        leaf = self.leaf
        if leaf.n:
            action = leaf.slots(action.long()).argmax(-1) if leaf.one_hot else action.long()
        elif self.inside:
            action = action.clamp(*self.inside)
        return self._joint(self.law.log_prob(action if leaf.n else action.float()))

    def entropy(self) -> Tensor:
        if isinstance(self.law, d.TransformedDistribution):  # no closed form: a one-sample estimate
            return -self.log_prob(self.law.rsample())
        return self._joint(self.law.entropy())

    def _joint(self, values: Tensor) -> Tensor:
        return values.reshape(*self.batch, -1).sum(-1)


class Joint(d.Distribution):
    """A sample is the action itself or, for several actions, all of them packed end to end."""

    arg_constraints: dict[str, Any] = {}  # type: ignore[assignment]

    def __init__(self, parameters: Tensor, actions: Sequence[Leaf], **masks: Tensor) -> None:
        widths = list(map(width, actions))
        if parameters.shape[-1] != sum(widths):
            message = f"the network gives {parameters.shape[-1]} numbers, not {sum(widths)}"
            raise refusal(message, "size it with Wiring.output_width", code="wrong_shape")
        pieces = enumerate(zip(actions, parameters.split(widths, -1)))
        self.parts = [_Part(leaf, piece, masks.get(f"mask{i}")) for i, (leaf, piece) in pieces]
        self.has_rsample = all(part.law.has_rsample for part in self.parts)
        super().__init__(parameters.shape[:-1], validate_args=False)

    def _pack(self, values: Sequence[Tensor], lead: Sequence[int] = ()) -> Tensor:
        actions = [part.encode(value) for part, value in zip(self.parts, values)]
        if len(actions) == 1:
            return actions[0]
        return torch.cat([x.reshape(*lead, *self.batch_shape, -1).float() for x in actions], -1)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self._pack([part.law.sample(sample_shape) for part in self.parts], sample_shape)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self._pack([part.law.rsample(sample_shape) for part in self.parts], sample_shape)

    @property
    def deterministic_sample(self) -> Tensor:
        return self._pack([part.centre for part in self.parts])

    mode = deterministic_sample

    def log_prob(self, value: Tensor) -> Tensor:
        actions = unpack(value, [part.leaf for part in self.parts])
        return torch.stack([part.log_prob(x) for part, x in zip(self.parts, actions)]).sum(0)

    def entropy(self) -> Tensor:
        return torch.stack([part.entropy() for part in self.parts]).sum(0)


def unpack(packed: Tensor, actions: Sequence[Leaf]) -> list[Tensor]:
    if len(actions) == 1:
        return [packed]
    shapes = [leaf.shape[leaf.lead :] for leaf in actions]
    pieces = zip(actions, shapes, packed.split([shape.numel() for shape in shapes], -1))
    return [x.reshape(*packed.shape[:-1], *shape).to(leaf.dtype) for leaf, shape, x in pieces]
