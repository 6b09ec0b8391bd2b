"""Long random play, for faults that wait for a rare event, a late step or a late episode."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from marlspec.harness.agents.facts import JUDGES
from marlspec.harness.agents.sample import require_control, sample_of
from marlspec.harness.agents.sizing import with_envs
from marlspec.harness.experiments import Check, Experiment, Plan, Priority
from marlspec.harness.findings import Facts, Finding, NotRun, Skip, if_time
from marlspec.harness.leaks import INCOMPLETE, LATER_UNSEEDED, LEAK, MIXED, leaks
from marlspec.harness.pairs import Pair, difference_in
from marlspec.harness.plays.actions import Actions, Change, Rows
from marlspec.harness.plays.play import Play, Reset, Seed, Sizes, Steps, episode
from marlspec.harness.plays.result import VALIDATING, Capture
from marlspec.harness.renumbering.alike import alike_in_rounds
from marlspec.harness.search import OLDEST, Event, Search
from marlspec.harness.tester import EnvTester
from marlspec.report.codes import OF_RESETS
from marlspec.report.facts import Fact, named, of_all

ENVS = 31  # so many envs cost little more than one
# Multiples of `tester.steps`. Either takes about as long as the other checks together.
BATCHED_LENGTH, UNBATCHED_LENGTH = 1.5, 6
LEAD = 3  # steps before an event, in which its env gets other actions
KINDS = ("alive", "reward", "flag")
_REPEATED = (*OF_RESETS, "envs_mixed", "seed_ignored")  # the experiments here would find them again
AFTER = 6  # steps that are compared after the reset of an event's env


def check_long_play(tester: EnvTester) -> Plan:
    """With time left over, it plays on, twice as far each time, until nothing new happens."""
    sizes, envs = tester.factory.sizes, tester.specs.batch_size.numel()
    if 1 < envs < ENVS // 2:
        wide = tester.play(Seed(), sizes=with_envs(tester, sizes, ENVS))
        sizes = sizes if tester.result(wide).build_error else wide.sizes
    steps = int(tester.steps * (BATCHED_LENGTH if envs > 1 else UNBATCHED_LENGTH))
    capture = Capture(keep="flags") if tester.env.validates_itself else VALIDATING
    with tester.player(sizes, capture) as player:
        search, priority = Search(tester, player, tester.options.steps or OLDEST), Priority.NEEDED
        while True:
            yield Experiment(f"of {steps} steps", steps, partial(_play_on, search, steps), priority)
            # The other checks have played one episode in each env, so they saw any earlier event.
            ordinary = tester.length * envs / player.env.batch_size.numel() if search.events else 0
            rare = [x for x in search.events if x.total > ordinary and not player.monitor.halted]
            search.events.clear()
            for event in _chosen(rare):
                at_event = partial(_repeated_at, tester, sizes, event)
                yield Experiment("around a rare event", 7 * event.step, at_event, priority)
            if search.steps < steps:
                return
            steps, priority = 2 * steps, Priority.SPARE


def _chosen(events: list[Event]) -> list[Event]:
    """The latest event, the first death, the first reward and the first ending; one a round."""
    firsts = (next((x for x in events if kind in x.kinds), None) for kind in KINDS)
    by_round = {x.subseed: x for x in (*filter(None, firsts), *events[-1:])}
    return sorted(by_round.values(), key=lambda event: -event.total)


def _play_on(search: Search, steps: int) -> Iterator[Finding]:
    tester, monitor = search.tester, search.player.monitor
    if_time(list, search.frames(steps))  # a fault on the way counts, even if time runs out
    known = {(problem.code, problem.key) for problem in tester.report.problems}
    result = search.player.result(search.play, [])
    result.faults = [x for x in result.faults if (x.problem.code, x.problem.key) not in known]
    yield from tester.problems_in(result)
    if monitor.halted:
        yield NotRun(f"past step {search.steps}", "the env fails there")
    elif search.steps < steps:
        tester.budget.spend()


def _repeated_at(tester: EnvTester, sizes: Sizes, event: Event) -> Iterator[Finding]:
    """Repeat the facts and the experiments of `independence` and `resets`, up to the event."""
    if errors := [
        x.code for x in tester.report.errors if x.code in _REPEATED or not tester.is_harmless(x)
    ]:
        yield from tester.hidden_by(*errors)
        return
    play = tester.play(*event.moves(event.step), sizes=sizes).but(past=episode(0))
    row, used = Rows((event.row,)), play.but(past=play.moves)
    try:
        require_control(tester)
        is_batched = tester.frames(play)[0].ended.numel() > 1
        again = play.but(past=(Seed(), *play.past))  # or it would get the cached result
        if found := difference_in(tester, Pair(play, again)):
            problem = replace(LATER_UNSEEDED, key=found.keys[0], context=found.when)
            yield tester.found_at(sizes, problem)
            return
        yield Facts(_refuted(tester, play, event))
        if not tester.has("episode_leak"):
            # State that the event leaves behind shows best when the event happens again.
            yield from leaks(tester, LEAK, Pair(play, used))
        if is_batched:
            yield from leaks(tester, MIXED, _with_other_actions(play, event, row))
        if is_batched and not (tester.env.is_functional or tester.has_error(*_REPEATED)):
            moves = (Seed(1), Reset(row), Seed(2), Steps(AFTER))
            pair = Pair(used.but(moves=moves), play.but(moves=moves), row)
            yield from leaks(tester, INCOMPLETE, pair)
    except Skip as reason:
        yield from (*reason.findings, NotRun("around a rare event", str(reason)))


def _with_other_actions(play: Play, event: Event, row: Rows) -> Pair:
    lead, usual = min(event.calm, LEAD), Actions(subseed=event.subseed)
    near = play.but(past=event.moves(event.step - lead), moves=(Steps(lead + 1, usual),))
    other = replace(usual, change=Change(Actions(subseed=-event.subseed), row))
    return Pair(near, near.but(moves=(Steps(lead + 1, other),)), ~row)


def _refuted(tester: EnvTester, play: Play, event: Event) -> dict[str, Fact]:
    """The report's facts that turn out false in the play up to the event."""
    known, sample = tester.report.facts, sample_of(tester.result(play))
    facts = {
        name: JUDGES[kind](sample, group or None)
        for name in known
        for kind, _, group in [name.partition(":")]
        if kind in JUDGES
    }
    is_first_episode = event.age == event.step  # only there are the agents renumbered
    if is_first_episode and any(x.holds for name, x in known.items() if name.startswith("alike")):
        lengths = {event.subseed: event.step}
        by_group = alike_in_rounds(tester, play.sizes, lambda _: lengths, ends_in_event=True)
        facts |= named("alike", of_all(by_group, ""), by_group, len(by_group))
    return {name: fact for name, fact in facts.items() if fact.holds is False and name in known}


_EARLIER = ("ownership", "independence", "resets", "seeding", "reductions", "facts", "alike")
CHECK = Check("long_play", check_long_play, reads=_EARLIER)
