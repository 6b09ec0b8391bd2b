"""Every agent should observe the state at the end of the step, and from its own point of view.

The function that computes an observation is called again, so no tape is needed.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType

from marlspec.checks.agents.views.from_state import movers_view_from_states
from marlspec.checks.agents.views.observers import (
    Call,
    Observations,
    Returned,
    noting_calls,
    observers,
)
from marlspec.checks.agents.views.turns import has_turns, late_board, movers_view
from marlspec.harness.agents.sample import require_control
from marlspec.harness.agents.sizing import usual_agents, with_envs
from marlspec.harness.experiments import Check, one_experiment
from marlspec.harness.findings import DoesNotApply, Finding, Skip
from marlspec.harness.plays.actions import RANDOM
from marlspec.harness.plays.player import Player
from marlspec.harness.plays.result import Capture
from marlspec.harness.tester import EnvTester
from marlspec.layout.validation.tolerance import same
from marlspec.problems import Key, Problem

RAW = Capture(keep="raw")
ENVS = 61
STEPS = 6  # for a batch; a single env plays SINGLE times as many
SINGLE = 10
MAX_OBSERVERS = 2  # the function that computes the values, and one that may post-process them


def check_views(tester: EnvTester) -> Iterator[Finding]:
    require_control(tester)
    takes_turns = has_turns(tester)
    if takes_turns:
        yield from late_board(tester)
    sizes, calls = with_envs(tester, usual_agents(tester), ENVS), list[Call]()
    if tester.env.is_functional:  # marlspec itself observes, once, after the step
        if takes_turns:
            with tester.player(sizes, RAW) as player:
                steps = 2 * STEPS * (1 if player.env.batch_size.numel() > 1 else SINGLE)
                found = list(movers_view_from_states(player, tester.factory.call, steps))
            yield from (tester.found_at(sizes, problem) for problem in found)
        return
    with tester.player(sizes, RAW) as player:
        player.seed()
        player.reset()
        with noting_calls(calls.append):
            frame = player.step(RANDOM)
        codes = observers(calls, Observations(player.shown, frame))[:MAX_OBSERVERS]
    if player.monitor.faults:
        raise Skip("the env failed in a larger batch")
    if not codes:
        raise DoesNotApply(
            "no function of the env returns an observation, so none can be called again"
        )
    is_in_step = {call.function.__code__ for call in calls if call.caller}
    steps = STEPS * (1 if frame.ended.numel() > 1 else SINGLE)
    for code in codes:
        problems: list[Problem] = []
        if takes_turns:
            with tester.player(sizes, RAW) as player:
                problems += movers_view(player, code, tester.at_most(2 * STEPS))
        if code in is_in_step and not problems:
            with tester.player(sizes, RAW) as player:
                problems += _too_soon(player, code, steps)
        if problems:
            yield tester.found_at(sizes, problems[0])
            return


@dataclass
class _Step:
    """The observer's calls in one step. The first call is repeated after each later one."""

    calls: list[Call] = field(default_factory=list)
    first_again: list[Returned | None] = field(default_factory=list)

    def note(self, call: Call) -> None:
        self.calls.append(call)
        if len(self.calls) > 1:
            self.first_again.append(self.calls[0].again())


def _too_soon(player: Player, code: CodeType, steps: int) -> Iterator[Problem]:
    player.seed()
    player.reset()
    due: list[Returned | None] = []  # what the last step's calls returned once it was over
    behind, on_time = [], False
    for _ in range(steps):
        with noting_calls((step := _Step()).note, code):
            frame = player.step(RANDOM)
        seen = Observations(player.shown, frame)
        given = [call for call in step.calls if seen.keys_in(call.returned)]
        given = [call for call in given if call.caller == given[0].caller]
        # Observing may clear an agent's messages, so compare from the second call on.
        if len(given) == len(step.calls) > 2 and _names_its_agent(*given[:2]):
            second, last = step.first_again[0], step.first_again[-1]
            if second and last and (key := _changed(seen, given[0], second, last)):
                message = "the world changes between one agent's observation and another's"
                hint = "finish every reward and update first, and then observe for all agents"
                yield Problem("stale_output", message, key, hint, "warning", given[0].caller)
                return
        if len(due) == len(given):
            on_time |= not all(x and same(x, call.returned) for x, call in zip(due, given))
        due = [] if on_time or frame.ended.any() else [call.again() for call in given]
        behind += [
            (key, x)
            for x, now in zip(given, due)
            if now and (key := _changed(seen, x, x.returned, now))
        ][:1]
        if frame.ended.any():
            player.reset(frame.ended)
    if len(behind) > 2 and not on_time:
        message = "it is one step behind: computing it after the step gives the next step's value"
        key, call = behind[0]
        yield Problem(
            "stale_output", message, key, "compute it after the update", "warning", call.caller
        )


def _names_its_agent(first: Call, second: Call) -> bool:
    """Whether the calls' arguments differ. If not, a repeat may observe for another agent."""
    arguments = zip([*first.args, *first.kwargs.values()], [*second.args, *second.kwargs.values()])
    return any(a is not b for a, b in arguments)


def _changed(seen: Observations, call: Call, old: Returned, new: Returned) -> Key | None:
    """The key of an observation from this call in which two of its results differ."""
    keys = seen.keys_in(call.returned) if len(old) == len(new) == len(call.returned) else {}
    return next((key for i, key in keys.items() if not same(old[i], new[i])), None)


CHECK = Check("views", one_experiment(check_views, 40), waits_for_fixes=True)
