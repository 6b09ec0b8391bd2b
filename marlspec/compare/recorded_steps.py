"""Chooses the steps and the starts to record, for an env whose state can be set."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from marlspec.compare.judging import Judge
from marlspec.compare.recording import Recording, fitted, forms_of
from marlspec.envs.episodes import Values
from marlspec.envs.preflight import keeping_random_state
from marlspec.harness.draws import seed_globals
from marlspec.harness.scheduler import Budget
from marlspec.harness.search import Rarity
from marlspec.harness.states.guided_play import GuidedPlay, SelfPlay
from marlspec.harness.states.hooks import Simulator
from marlspec.harness.states.traits import precedence, state_traits
from marlspec.harness.states.transitions import NONE, Transitions, joined
from marlspec.layout.validation.tolerance import Tolerance

# Compressed. With the seeded plays, they stay under the 500 kB at which git hooks object.
STEP_BYTES, START_BYTES = 280_000, 100_000
MOST_STEPS, MOST_STARTS = 8192, 2048  # so that comparing takes about a second
FOLLOWERS = 3  # steps that are kept after a rare one, in which a wrong state may show
OUTPUTS_FIRST = 4  # steps kept for each kind of output, for every one kept for a kind of state
TRIED_AGAIN = 1024  # steps, in other rows, to learn whether a step depends on its row
TOLERANCE = Tolerance(1e-4, 1e-5)


def with_steps(
    recording: Recording, sim: Simulator, policy: Any, seconds: float | None
) -> Recording | None:
    """The recording, with steps and starts added.

    None if the hooks depend on more than their arguments, such as a setting for each env.
    """
    seed_globals(recording.seed)
    guided = GuidedPlay(sim, SelfPlay(sim), recording.seed, Budget(), policy)
    guided.starts()
    kept, most = guided.round(), min(MOST_STEPS, guided.most)
    while not guided.has_played_an_episode:  # whatever the budget
        kept = _rarest(sim, _both(kept, guided.round()), most)
    with guided.budget.limited_to(seconds):
        while seconds or not guided.is_done:
            kept = _rarest(sim, _both(kept, guided.round()), most)
    count = min(MOST_STARTS, guided.most)
    drawn = Transitions.of_starts(sim.sample_of_starts(count), {}, count)
    bare = replace(recording, frames=[], state=forms_of(sim.state.values()))
    steps = fitted(
        lambda n: replace(bare, steps=_rarest(sim, kept, n)), len(kept), STEP_BYTES
    ).steps
    starts = fitted(
        lambda n: replace(bare, starts=drawn[torch.arange(n)]), count, START_BYTES
    ).starts
    assert steps is not None
    judge, shuffled = Judge(sim, TOLERANCE), torch.randperm(len(steps))[:TRIED_AGAIN]
    if judge.mismatch(steps[shuffled]) or judge.rounds_often:
        return None
    return replace(recording, state=bare.state, steps=steps, starts=starts)


def _both(first: Transitions, second: Transitions) -> Transitions:
    shifted = (second.successor + len(first)).masked_fill(second.successor == NONE, NONE)
    return Transitions(
        joined([first.state, second.state]),
        joined([first.actions or {}, second.actions or {}]),
        torch.cat([first.age, second.age]),
        joined([first.theirs, second.theirs]),
        torch.cat([first.successor, shifted]),
    )


def _rarest(sim: Simulator, transitions: Transitions, count: int) -> Transitions:
    """The `count` steps of the rarest kinds, each with a few steps that follow it."""
    with keeping_random_state():
        following, _ = sim.evaluate(transitions)

    def ranks(state: Values) -> Tensor:
        more = state_traits(sim, state, following, transitions.theirs)
        return precedence(
            Rarity(sim.outputs.values()).traits(transitions.theirs, len(transitions), more)
        )

    # Rewards and endings count for more than the state's many traits.
    rank = (OUTPUTS_FIRST * ranks(transitions.state)).minimum(ranks({}))
    has_next = transitions.successor != NONE
    for _ in range(FOLLOWERS):
        rank = rank.scatter_reduce(0, transitions.successor[has_next], rank[has_next], "amin")
    return transitions.linked(rank.argsort(stable=True)[:count].sort().values)
