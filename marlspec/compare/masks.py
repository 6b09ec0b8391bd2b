"""Whether the port's mask forbids a real move, where the original has no mask."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from marlspec.compare.judging import apart
from marlspec.envs.episodes import Values
from marlspec.harness.states.guided_play import GuidedPlay
from marlspec.harness.states.hooks import Simulator
from marlspec.harness.states.transitions import Transitions, by_row, in_any
from marlspec.layout.endings import TERMINATED
from marlspec.layout.leaves import Leaf
from marlspec.layout.validation.tolerance import Tolerance

MAX_OPTIONS = 64


class Forbidden(NamedTuple):
    """In this `step`, an `action` took an option that the `element` of its mask forbids."""

    action: Leaf
    element: tuple[int, ...]
    step: Transitions


def can_be_tried(action: Leaf) -> bool:
    return bool(action.mask) and isinstance(action.n, int) and action.n <= MAX_OPTIONS


def real_move(guided: GuidedPlay, action: Leaf, tolerance: Tolerance) -> Forbidden | None:
    """Let both sides play forbidden options, and find one whose outcome no legal option has.

    Its outcome must also be the same on both sides, or pay better in the original than any legal
    option. So an original may ignore, punish or refuse an illegal action without causing a problem.
    """
    assert action.mask is not None and isinstance(action.n, int)
    port, mask_key, options = guided.sim, action.mask, action.n
    counter, overridden = itertools.count(), []

    def override(actions: Values, masks: Values) -> Values:
        legal = masks[mask_key].reshape(guided.rows, -1, options)  # [row, slot, option]
        # An option that is seldom forbidden is tried as often as one that mostly is.
        weights = ~legal / (~legal).sum((0, 1)).clamp(min=1)
        place = (by_row(weights) / torch.empty(by_row(weights).shape).exponential_()).argmax(1)
        is_due = (torch.arange(guided.rows) + next(counter)) % 2 == 0  # the game goes on in between
        overridden.append(place.where(is_due & ~by_row(legal).all(1), -1))
        return actions | {action.key: _with_option(action, actions[action.key], overridden[-1])}

    transitions = guided.round(override)
    places = torch.cat(overridden)
    if not len(rows := transitions.earliest(places >= 0)):
        return None
    transitions, places = transitions[rows], places[rows]
    slots, masks = places // options, port.observe(transitions.state, len(rows))[mask_key]
    legal = masks.reshape(len(rows), -1, options)[torch.arange(len(rows)), slots]  # [row, option]
    actions = transitions.actions or {}
    is_alike = _agrees(
        transitions, port.step(transitions.state, actions, transitions.age)[1], tolerance
    )
    is_new, best = legal.any(1), torch.full([len(rows)], -torch.inf, dtype=torch.float64)
    for option in range(options):
        place = (slots * options + option).where(legal[:, option], -1)
        other = actions | {action.key: _with_option(action, actions[action.key], place)}
        _, ours = port.step(transitions.state, other, transitions.age)
        is_new &= ~(legal[:, option] & _agrees(transitions, ours, tolerance))
        best = best.maximum(_pay(port, action, ours, slots).where(legal[:, option], -torch.inf))
    pays = _pay(port, action, transitions.theirs, slots) > best + tolerance.around(
        best, torch.float32
    )
    is_real = is_new & (is_alike | pays)
    for row in is_real.nonzero()[:1]:
        element = torch.unravel_index(places[row[0]], port.outputs[mask_key].shape)
        return Forbidden(action, tuple(map(int, element)), transitions[row])
    return None


def _with_option(action: Leaf, value: Tensor, place: Tensor) -> Tensor:
    """The action with one slot in each row set by a `place` in the flat mask; -1 sets none."""
    assert isinstance(action.n, int)
    index = value.long().argmax(-1) if action.one_hot else value.long()
    is_slot = torch.arange(index.shape[1:].numel()) == (place // action.n).unsqueeze(1)
    changed = (place % action.n).unsqueeze(1).where(is_slot, by_row(index))
    return action.encode(changed.view(index.shape))


def _pay(port: Simulator, action: Leaf, outputs: Values, slots: Tensor) -> Tensor:
    """`[row]`: the rewards of the agent that owns each row's slot, and the shared ones."""
    total = torch.zeros(len(slots), dtype=torch.float64)
    agents = slots // action.slot_shape[1:].numel()
    for key, leaf in port.outputs.items():
        if leaf.kind == "reward" and key in outputs and leaf.group in (None, action.group):
            own = outputs[key][torch.arange(len(slots)), agents] if leaf.group else outputs[key]
            total += by_row(own).sum(1)
    return total


def _agrees(transitions: Transitions, ours: Values, tolerance: Tolerance) -> Tensor:
    keys = (ours.keys() & transitions.theirs.keys()) - {TERMINATED}
    wrong = {key: apart(ours[key], transitions.theirs[key], tolerance) for key in keys}
    return ~in_any(wrong, len(transitions))
