"""Finds a wrong next state that no output shows until a later step."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor

from marlspec.compare.judging import STATE, Judge, Mismatch, apart, span_of
from marlspec.envs.episodes import Values
from marlspec.envs.preflight import keeping_random_state
from marlspec.harness.states.transitions import NONE, Transitions, in_any, take
from marlspec.problems import Key

FLOAT_STEPS = 8  # the most steps that the port takes from its own floats, as rounding piles up


class PlayingOn:
    def __init__(self, judge: Judge) -> None:
        self.judge = judge

    def mismatch(
        self, transitions: Transitions, following: Values, agrees: Tensor, keys: Collection[Key]
    ) -> Mismatch | None:
        """Where the port's next state is not the original's, let the port play on from its own.

        The two may be one state written in two ways, so only a later output can tell.
        """
        fixed = {k: x[0] for k, x in following.items() if len(x) == 1 or (x == x[0]).all()}
        rows = (agrees & (transitions.successor != NONE)).nonzero().flatten()
        rows = rows[in_any(self._apart(transitions, rows, take(fixed, rows)), len(rows))]
        # Playing on from one row also passes through the later differing rows of its episode.
        firsts = ~torch.isin(rows, transitions.successor[rows]) | (
            transitions.age[rows] % FLOAT_STEPS == 0
        )
        path = self._differing(transitions, rows[firsts], fixed, keys)
        if path is None:
            return None
        rows = rows[torch.isin(rows, path[0])]
        return (self._differing(transitions, rows, fixed, keys) or path)[1]

    def _apart(self, transitions: Transitions, rows: Tensor, own: Values) -> Values:
        rows = transitions.successor[rows]
        return {
            key: apart(x, transitions.state[key][rows], self.judge.tolerance)
            for key, x in own.items()
        }

    def _differing(
        self, transitions: Transitions, rows: Tensor, fixed: Values, keys: Collection[Key]
    ) -> tuple[Tensor, Mismatch] | None:
        """Play on from these `rows`. Returns the rows of the first play that differs, and how."""
        paths, own = rows.unsqueeze(1), take(fixed, rows)  # [play, step]
        while len(paths):
            wrong, rows = (
                self._apart(transitions, paths[:, -1], own),
                transitions.successor[paths[:, -1]],
            )
            goes_on = in_any(wrong, len(rows)) & (rows != NONE)
            if paths.shape[1] > FLOAT_STEPS:
                floats = {key: x for key, x in wrong.items() if own[key].is_floating_point()}
                goes_on &= ~in_any(floats, len(rows))
            if not goes_on.any():
                break
            steps = transitions[rows]
            mixed = {key: value.where(wrong[key], steps.state[key]) for key, value in own.items()}
            steps = replace(steps, state=steps.state | mixed)
            if len(fixed) < len(transitions.state):
                goes_on &= self._look_alike(steps.state, take(transitions.state, rows), len(rows))
            if not goes_on.any():
                break
            paths = torch.cat([paths, rows.unsqueeze(1)], 1)[goes_on]
            steps = steps[goes_on.nonzero().flatten()]
            following, ours = self.judge.pool(steps)
            suspects = in_any(self.judge.outside(span_of(ours), steps.theirs, keys), len(steps))
            for place in steps.earliest(suspects).tolist():
                if found := self._hidden(
                    transitions, paths[place], steps[torch.tensor([place])], keys
                ):
                    return paths[place], found
            paths, own = paths[~suspects], {key: following[key][0][~suspects] for key in fixed}
        return None

    def _look_alike(self, first: Values, second: Values, rows: int) -> Tensor:
        """`[row]`: whether two states look the same. A mix of both sides' may be inconsistent."""
        views = []
        for state in (first, second):
            with keeping_random_state():
                views.append(self.judge.port.observe(state, rows))
        return ~in_any({key: value != views[1][key] for key, value in views[0].items()}, rows)

    def _hidden(
        self, transitions: Transitions, path: Tensor, last: Transitions, keys: Collection[Key]
    ) -> Mismatch | None:
        """The difference at a play's `last` step, unless rounding or chance explains it."""
        first = transitions[path[:1]]
        state = take(transitions.state, path[1:2])
        first = replace(first, theirs={(STATE, *k): v.double() for k, v in state.items()})
        every = torch.ones(1, dtype=torch.bool)
        began = next(self.judge.confirmed(first, every, first.theirs), None)
        if not (began and (ended := next(self.judge.confirmed(last, every, keys), None))):
            return None
        hidden = {key[1:]: wrong for key, wrong in began.wrong.items() if wrong.any()}
        return replace(ended, steps=transitions[path], hidden=hidden)
