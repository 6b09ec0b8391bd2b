"""Whether the port gives what the original gave, when rounding and chance are allowed for."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from marlspec.compare.distributions import N_TESTS, RankTest
from marlspec.envs.episodes import Values
from marlspec.harness.chance import is_beyond_chance, is_systematic
from marlspec.harness.states.hooks import Simulator
from marlspec.harness.states.transitions import NONE, Transitions, by_row, in_any, take
from marlspec.layout.endings import DONE, TERMINATED
from marlspec.layout.validation.tolerance import LAST_BITS, Tolerance, unequal
from marlspec.problems import Key

POOL = 15  # draws of the port for every step, where it draws at all
# How often a suspect step is taken again, and for how many such steps at once.
RETRIES = ((32, 32),)
RETRIES_BY_CHANCE = ((256, 128), (4096, 8), (32768, 3))
ROUND_NUMBERS = 1024  # a multiple of one over this, such as 0.25, was not rounded
STATE = "_state"  # a prefix for the next state, beside the outputs

Span = dict[Key, tuple[Tensor, Tensor]]  # the least and the greatest that the port gave


def apart(ours: Tensor, theirs: Tensor, tolerance: Tolerance) -> Tensor:
    """The elements that differ. NaN in `theirs` means no value, and never differs."""
    return unequal(ours, theirs, tolerance) & ~theirs.isnan()


@dataclass(frozen=True)
class Mismatch:
    """The port takes the `steps` from the first one's state, and its last outputs differ.

    Attributes:
        wrong: For each key, which elements of the last step's output differ.
        ours: The port's outputs in that step.
        hidden: The elements that differ in the state after the first step, if they are the cause.
        draws: How often the port took the step, if the step is random.
    """

    steps: Transitions
    wrong: Values
    ours: Values
    hidden: Values = field(default_factory=dict)
    draws: int = 0
    row: int = NONE  # of its first step, among the transitions
    is_sure: bool = True  # whether chance is ruled out without other such steps


class Judge:
    """Compares the port with one round of transitions after another.

    Attributes:
        ending: The earliest step that one side terminates and the other truncates.
        longest_lasting: The most steps after which an episode of the other side still went on.
        inconclusive: Steps whose outputs the port never drew, as yet too few to rule out chance.
        rounded: Steps that differ, but agree if the last bits of the state's floats are changed.
    """

    def __init__(self, port: Simulator, tolerance: Tolerance) -> None:
        self.port, self.tolerance, self.rank_test = port, tolerance, RankTest()
        self.ending: Mismatch | None = None
        self.inconclusive: list[Mismatch] = []
        self.rounded: list[Mismatch] = []
        self.rows, self.draws, self.longest_lasting = 0, False, 0
        self._dtypes = {key: leaf.dtype for key, leaf in port.outputs.items()}
        self._dtypes |= {(STATE, *key): leaf.dtype for key, leaf in port.state.items()}

    @property
    def rounds_often(self) -> bool:
        return bool(self.rounded) and bool(is_systematic(len(self.rounded), self.rows))

    def mismatch(
        self, transitions: Transitions, play_on: Callable[..., Mismatch | None] | None = None
    ) -> Mismatch | None:
        """The earliest certain mismatch, if any. `play_on` looks for one that shows only later."""
        self.rows += len(transitions)
        self.draws = self.port.draws(transitions)
        keys = [key for key in transitions.theirs if key in self.port.outputs and key != TERMINATED]
        following, ours = self.pool(transitions)
        keys = [key for key in keys if key in ours]
        if self.draws:
            slack = {
                key: self.tolerance.around(ours[key][0].double(), self._dtypes[key]) for key in keys
            }
            before = self.port.observe(transitions.state, len(transitions))
            self.rank_test.add(transitions, {key: ours[key] for key in keys}, before, slack)
        suspects = in_any(self.outside(span_of(ours), transitions.theirs, keys), len(transitions))
        if self.rank_test.bias() is None and (found := self._certain(transitions, suspects, keys)):
            return self._traced(transitions, found)
        if transitions.actions is None:
            return None
        self._judge_endings(transitions, ours)
        return play_on(transitions, following, ~suspects, keys) if play_on else None

    def _judge_endings(self, transitions: Transitions, ours: Values) -> None:
        is_done = (transitions.theirs[DONE] != 0).flatten()
        lasted = (transitions.age + 1).masked_fill(is_done, 0)
        self.longest_lasting = max([self.longest_lasting, *lasted.tolist()])
        is_apart = self.outside(span_of(ours), transitions.theirs, [TERMINATED])[TERMINATED]
        suspects = is_done & (ours[DONE].all(0) & is_apart).flatten()
        if self.ending is not None:  # a mismatch at a time limit must not hide an earlier one
            suspects &= transitions.age < self.ending.steps.age[-1]
        self.ending = next(self.confirmed(transitions, suspects, [TERMINATED]), self.ending)

    def pool(self, transitions: Transitions) -> tuple[Values, Values]:
        """The port's next states and outputs, as `[draw, row, ...]`."""
        results = [self.port.evaluate(transitions) for _ in range(POOL if self.draws else 1)]
        following, out = (
            {k: torch.stack([x[k] for x in xs]) for k in xs[0]} for xs in zip(*results)
        )
        return following, out

    def outside(self, span: Span, theirs: Values, keys: Collection[Key]) -> Values:
        """The elements of `theirs` outside the span of the port's values. NaN means no value."""
        wrong = {}
        for key in keys:
            (low, high), value = span[key], theirs[key]
            slack = self.tolerance.around(value, self._dtypes[key])
            if self.draws and self._dtypes[key].is_floating_point:  # a few draws miss the tails
                slack = slack + (high - low).nan_to_num(0)
            wrong[key] = ~((value >= low - slack) & (value <= high + slack)) & ~value.isnan()
        return wrong

    def _certain(
        self, transitions: Transitions, suspects: Tensor, keys: Collection[Key]
    ) -> Mismatch | None:
        for found in self.confirmed(transitions, suspects, keys):
            if found.is_sure:
                return found
            self.inconclusive.append(found)
            # In any game, one more draw lies outside all the others with at most this chance.
            if is_beyond_chance(len(self.inconclusive), self.rows, 2 / found.draws):
                return self.inconclusive[0]
        return None

    def _traced(self, transitions: Transitions, found: Mismatch) -> Mismatch:
        """The mismatch, with the entry of the next state that causes a wrong observation."""
        if self.draws or (successor := transitions.successor[found.row][None]) == NONE:
            return found
        ours, theirs = self.port.evaluate(found.steps)[0], take(transitions.state, successor)

        def errors(state: Values) -> int:
            seen, shown = self.port.observe(state, 1), found.steps.theirs
            return sum(
                int(apart(seen[k], shown[k], self.tolerance).sum()) for k in seen.keys() & shown
            )

        wrong = {key: apart(ours[key], theirs[key], self.tolerance)[0] for key in ours}
        keys = [key for key in ours if wrong[key].any()]
        if not keys or errors(theirs) or not errors(ours):
            return found
        # Prefer the entry that corrects the observation, since the original's order may differ.
        key = min(keys, key=lambda key: errors(ours | {key: theirs[key]}))
        if errors(ours | {key: theirs[key]}):
            old = found.steps.state
            moved = (k for k in keys if not ours[k].equal(old[k]))
            sums = (k for k in keys if ours[k].sum() != theirs[k].sum())
            key = [*moved, *sums, key][0]
        return replace(found, hidden={key: wrong[key]})

    def confirmed(
        self, transitions: Transitions, suspects: Tensor, keys: Collection[Key]
    ) -> Iterator[Mismatch]:
        """The mismatches among the `suspects` that remain when their steps are retried."""
        retries = RETRIES_BY_CHANCE if self.draws else RETRIES
        for rows in transitions.earliest(suspects).split(retries[0][1]) if suspects.any() else ():
            for draws, most in retries:
                rows = rows[:most]
                wrong = self.outside(
                    self._retried(transitions[rows], draws), take(transitions.theirs, rows), keys
                )
                stays = in_any(wrong, len(rows))
                if not self.draws:
                    self.rounded += [
                        self._rounded(transitions[row[None]], keys) for row in rows[~stays]
                    ]
                # Each element lies outside so many draws with at most this chance.
                counts = torch.cat([by_row(mask).sum(0) for mask in wrong.values()])
                is_sure = bool(is_beyond_chance(counts, len(transitions), 2 / draws, N_TESTS).any())
                if not len(rows := rows[stays]) or is_sure:
                    break
            for row, place in zip(rows, stays.nonzero().flatten().tolist()):
                step = transitions[row[None]]
                ours = take(self.port.evaluate(step)[1], 0)
                yield Mismatch(
                    step,
                    take(wrong, place),
                    ours,
                    {},
                    draws * self.draws,
                    int(row),
                    is_sure or not self.draws,
                )
            if self.rounds_often:
                return

    def _rounded(self, step: Transitions, keys: Collection[Key]) -> Mismatch:
        ours = self._evaluate(step)
        wrong = {key: apart(ours[key], step.theirs[key], self.tolerance) for key in keys}
        return Mismatch(step, take(wrong, 0), take(ours, 0))

    def _evaluate(self, transitions: Transitions) -> Values:
        following, out = self.port.evaluate(transitions)
        return out | {(STATE, *key): value for key, value in following.items()}

    def _retried(self, transitions: Transitions, draws: int) -> Span:
        """The span of the port's values over `draws` tries, with the state's last bits varied."""
        span = span_of({key: value[None] for key, value in self._evaluate(transitions).items()})
        at_once = min(max(self.port.width // len(transitions), 1), draws)
        copies = replace(transitions, theirs={})[torch.arange(len(transitions)).repeat(at_once)]
        for _ in range(0, draws, at_once):
            state = {key: _nudged(value) for key, value in copies.state.items()}
            tries = self._evaluate(replace(copies, state=state))
            more = span_of({key: value.unflatten(0, (at_once, -1)) for key, value in tries.items()})
            span = {
                k: (low.fmin(more[k][0]), high.fmax(more[k][1])) for k, (low, high) in span.items()
            }
        return span


def span_of(draws: Values) -> Span:
    wide = {key: x if x.dtype is torch.int64 else x.double() for key, x in draws.items()}
    return {key: (x.amin(0), x.amax(0)) for key, x in wide.items()}


def _nudged(value: Tensor) -> Tensor:
    if not value.is_floating_point():
        return value
    shares = 2 * torch.rand(value.shape, dtype=torch.float64) - 1
    nudged = value * (1 + LAST_BITS * torch.finfo(value.dtype).eps * shares)
    return value.where(value * ROUND_NUMBERS % 1 == 0, nudged.to(value.dtype))
