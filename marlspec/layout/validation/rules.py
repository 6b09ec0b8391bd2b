"""What the values of well-formed tensors must satisfy, one rule for each kind of fault."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from marlspec.layout.bounds import limits
from marlspec.layout.endings import DONE, Endings
from marlspec.layout.leaves import FLAGS, Leaf
from marlspec.layout.specs import Device, closed_bounds
from marlspec.problems import Key, Problem

Values = Mapping[Key, Tensor]
_DISCRETE = ("Binary", "MultiCategorical")
# Beyond any action that is meant, and below most of the samples.
_FAR = {
    torch.float32: 1e30,
    torch.bfloat16: 1e30,
    torch.float64: 1e30,
    torch.int64: 10**15,
    torch.int32: 10**8,
}


def align(mask: Tensor, like: Tensor) -> Tensor:
    """`mask`, which covers the leading axes of `like`, shaped to broadcast against it."""
    return mask.reshape(*mask.shape, *(1,) * (like.ndim - mask.ndim)) if like.ndim else mask


class Rule:
    """`faults` marks the offending elements with no host sync, so it can be compiled."""

    code: str
    message: str
    hint: str

    def __init__(self, leaf: Leaf) -> None:
        self.leaf, self.key = leaf, leaf.key
        self.needs = {leaf.key}

    def faults(self, values: Values) -> Tensor:
        raise NotImplementedError

    def holds(self, values: Values) -> bool:
        """A quick verdict. False only means that `problem` must have a closer look."""
        return not self.faults(values).any()

    def problem(self, values: Values, rows: Tensor | None = None) -> Problem | None:
        """The first fault, counting only the envs in `rows`."""
        faults = self.faults(values)
        if rows is not None:
            faults = faults & align(rows, faults)
        if not (count := int(faults.sum())):
            return None
        first = faults.flatten().to(torch.uint8).argmax()
        index = tuple(map(int, torch.unravel_index(first, faults.shape))) if faults.ndim else ()
        place = ", ".join(f"{a.name or 'feature'} {i}" for a, i in zip(self.leaf.axes, index))
        code, message, hint = self.explain(values, index)
        if place:
            message += f" at {place}"
        if count > 1:
            message += f", and in {count - 1} more"
        return Problem(code, message, self.key, hint)

    def explain(self, values: Values, index: tuple[int, ...]) -> tuple[str, str, str]:
        return self.code, self.message, self.hint


class InRange(Rule):
    code, message = "out_of_range", "a value is out of range, NaN or infinite"
    hint = "clamp the value, or widen the declared bounds"

    def __init__(self, leaf: Leaf, device: Device) -> None:
        super().__init__(leaf)
        low, high = closed_bounds(leaf)
        self.least, self.most = low.max().item(), high.min().item()
        self.uniform = self.least == low.min().item() and self.most == high.max().item()
        self.low, self.high = low.to(device), high.to(device)
        # Numbers where they will do: a compiler builds those into its kernel.
        self.bounds = (self.least, self.most) if self.uniform else (self.low, self.high)

    def faults(self, values: Values) -> Tensor:
        value, (low, high) = values[self.key], self.bounds
        inside = (value >= low) & (value <= high)
        return _except_padding(self.leaf, values, ~inside, value)

    def holds(self, values: Values) -> bool:
        value = values[self.key]
        if self.uniform and value.numel():
            least, most = torch.aminmax(value)
            return self.least <= least.item() and most.item() <= self.most  # NaN fails both
        return torch.equal(value.clamp(*self.bounds), value)

    def explain(self, values: Values, index: tuple[int, ...]) -> tuple[str, str, str]:
        value = values[self.key]
        number = value[index].item()
        if not math.isfinite(number):
            hint = "look for a division by zero, or a log or root of zero or less"
            return "non_finite", f"the value is {'NaN' if math.isnan(number) else number}", hint
        low, high = (
            default if bound is None else _show(bound.to(value.dtype).expand(value.shape)[index])
            for bound, default in ((self.leaf.low, "-inf"), (self.leaf.high, "inf"))
        )
        hint = "choices are numbered from 0 to n - 1" if self.leaf.n else self.hint
        return self.code, f"{_show(value[index])} is outside [{low}, {high}]", hint


class IsModerate(InRange):
    """For an action with an open side, which TorchRL's spec samples up to the dtype's limit."""

    def __init__(self, leaf: Leaf, device: Device) -> None:
        self.declared, (low, high) = InRange(leaf, device), closed_bounds(leaf)
        least, most = limits(leaf.dtype)
        self.far = far = _FAR[leaf.dtype]
        near = {
            "low": low.masked_fill(low == least, -far),
            "high": high.masked_fill(high == most, far),
        }
        super().__init__(replace(leaf, **near), device)  # type: ignore[arg-type]

    def explain(self, values: Values, index: tuple[int, ...]) -> tuple[str, str, str]:
        if self.declared.faults(values)[index]:
            return self.declared.explain(values, index)
        hint = "TorchRL samples such values where a bound is open; give the collector "
        hint += "ms.RandomPolicy(env), or close the action's bounds"
        return self.code, f"{_show(values[self.key][index])} is absurdly large", hint


def _show(number: Tensor) -> str:
    """The shortest text that tells this value from its neighbours."""
    return str((number.float() if number.dtype is torch.bfloat16 else number).numpy(force=True))


def _except_padding(leaf: Leaf, values: Values, faults: Tensor, value: Tensor) -> Tensor:
    """Zeros are right in the padding, whatever the bounds."""
    if leaf.variable and leaf.mask and leaf.mask in values:
        return faults & ((value != 0) | align(values[leaf.mask], value))
    return faults


class IsWhole(Rule):
    code, message = "wrong_encoding", "the value is not a whole number, as a discrete spec's are"
    hint = "round it, or declare it as ms.Real"

    def faults(self, values: Values) -> Tensor:
        return values[self.key].frac() != 0


class IsOneHot(Rule):
    code, message = "wrong_encoding", "the value is not one-hot"
    hint = "set exactly one option to 1 in each slot"

    def faults(self, values: Values) -> Tensor:
        slots = self.leaf.slots(values[self.key])
        chosen = (slots != 0).sum(-1)
        right = (chosen == 1) & ((slots == 1).sum(-1) == 1)
        return _except_padding(self.leaf, values, ~right, chosen)


class IsLegal(Rule):
    code, message = "illegal_action", "the mask forbids the action"
    hint = "give the mask to the policy; for random actions use ms.RandomPolicy(env)"

    def __init__(self, leaf: Leaf, mask: Key) -> None:
        super().__init__(leaf)
        self.mask, self.needs = mask, {leaf.key, mask}

    def faults(self, values: Values) -> Tensor:
        action, legal = values[self.key], self.leaf.slots(values[self.mask])
        if self.leaf.one_hot:
            allowed = (legal & (self.leaf.slots(action) != 0)).any(-1)
        else:
            index = action.long().clamp(0, legal.shape[-1] - 1)
            allowed = legal.gather(-1, index.unsqueeze(-1)).squeeze(-1)
        # A finished env may have no legal action.
        return _except_waiting(self.leaf, values, ~allowed & legal.any(-1))


def has_turn(leaf: Leaf, values: Values) -> Tensor:
    """For an action or a mask with a `turn`: booleans for its env axes and any agent axis."""
    turn = values[leaf.turn or ()].squeeze(-1)
    return turn if leaf.agent is None else turn[..., leaf.agent]


def _except_waiting(leaf: Leaf, values: Values, faults: Tensor) -> Tensor:
    return faults & align(has_turn(leaf, values), faults) if leaf.turn in values else faults


class LeavesAnOption(Rule):
    code, message = "empty_mask", "the mask allows no action"
    hint = "keep one action legal, such as a no-op; for agents that wait, declare turns=True"

    def __init__(self, leaf: Leaf, flags: Collection[Leaf] = ()) -> None:
        """Whoever is done needs no option: `flags` are those of this agent and of its env."""
        super().__init__(leaf)
        self.flags = flags

    def faults(self, values: Values) -> Tensor:
        empty = _except_waiting(self.leaf, values, ~self.leaf.slots(values[self.key]).any(-1))
        if not self.flags and DONE in values:
            return empty & ~align(values[DONE].squeeze(-1), empty)
        for flag in (x for x in self.flags if x.key in values):
            is_own = flag.group is not None and flag.group == self.leaf.group
            lead = flag.lead if is_own or not flag.group else flag.lead - 1
            done = values[flag.key].bool().reshape(*values[flag.key].shape[:lead], -1).all(-1)
            if is_own and self.leaf.agent is not None:
                done = done[..., self.leaf.agent]
            empty = empty & ~align(done, empty)
        return empty


class FlagsAgree(Rule):
    code, message = "done_mismatch", "done is not terminated | truncated"
    hint = "set terminated and truncated, and let done follow from them"

    def __init__(self, leaf: Leaf) -> None:
        super().__init__(leaf)
        self.terminated, self.truncated = ((*leaf.key[:-1], name) for name in FLAGS[1:])
        self.needs = {leaf.key, self.terminated}

    def faults(self, values: Values) -> Tensor:
        done, terminated = values[self.key].bool(), values[self.terminated].bool()
        truncated = values.get(self.truncated, done).bool()  # as TorchRL reads two flags without it
        return _without_trailing_one(self.leaf, done != (terminated | truncated))


class IsClear(Rule):
    code, message = "done_after_reset", "the flag is set straight after a reset"
    hint = "start each episode in a state that is not final"

    def faults(self, values: Values) -> Tensor:
        return _without_trailing_one(self.leaf, values[self.key].bool())


def _without_trailing_one(leaf: Leaf, flag: Tensor) -> Tensor:
    return flag.squeeze(-1) if len(leaf.axes) > leaf.lead else flag


def _is_half_open(leaf: Leaf) -> bool:
    if leaf.kind != "action" or leaf.dtype not in _FAR or (leaf.low is None and leaf.high is None):
        return False
    (low, high), (least, most) = closed_bounds(leaf), limits(leaf.dtype)
    return bool((low == least).any() or (high == most).any())


def value_rules(
    leaves: Collection[Leaf], device: Device = None, for_play: bool = False
) -> Iterator[Rule]:
    """The rules that each tensor must meet by itself. `for_play` refuses absurd actions too."""
    for leaf in leaves:
        if not leaf.is_tensor or leaf.dtype.is_complex or leaf.is_empty:
            continue
        if leaf.one_hot:
            yield IsOneHot(leaf)
        elif leaf.dtype.is_floating_point or (
            leaf.dtype is not torch.bool and (leaf.low is not None or leaf.high is not None)
        ):
            yield (IsModerate if for_play and _is_half_open(leaf) else InRange)(leaf, device)
            declared = leaf.written_as.spec if leaf.written_as else None
            if leaf.dtype.is_floating_point and (leaf.n or declared in _DISCRETE):
                yield IsWhole(leaf)


def mask_rules(leaves: Collection[Leaf]) -> Iterator[Rule]:
    """The rules for action masks, and for the actions taken under them."""
    endings = Endings(leaves)
    for leaf in leaves:
        if leaf.kind == "action_mask":
            own = (x for x in endings.levels if leaf.group and x.done.group == leaf.group)
            yield LeavesAnOption(leaf, [x.done for x in (*endings.outermost, *own)])
        elif leaf.kind == "action" and leaf.mask:
            yield IsLegal(leaf, leaf.mask)
