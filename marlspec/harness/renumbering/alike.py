"""Whether a group's agents are alike: searches for a way to renumber them that changes nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial

import torch

from marlspec.harness.agents.sample import require_control
from marlspec.harness.agents.sizing import few_distinct_agents, keywords, many_agents, with_envs
from marlspec.harness.findings import Skip, if_time
from marlspec.harness.plays.play import Sizes
from marlspec.harness.renumbering.guesses import OF_AXES, OF_CONSTANTS, Guess, Question
from marlspec.harness.renumbering.lines import Evidence, line_behind
from marlspec.harness.renumbering.rounds import Lengths, Mismatch, Rounds
from marlspec.harness.renumbering.starts import unequal_start
from marlspec.harness.renumbering.unlike import Asymmetry
from marlspec.harness.reset_lines import fixed_entry_at_start
from marlspec.harness.tester import EnvTester
from marlspec.layout.validation.foreign import EnvSpecs
from marlspec.report.facts import MEANINGS, Fact

ENVS = 61
STEPS = 24  # of a round; half as many if a round with over ten agents will follow
ROW_STEPS = 600  # steps times envs, over all rounds of a small batch
MAX_GUESSES = 48
ALIKE = Fact(True, MEANINGS["alike"])


def alike_facts(tester: EnvTester, crowded: bool) -> dict[str, Fact]:
    """The fact `alike` of each group, with few agents or, if `crowded`, with over ten."""
    require_control(tester)
    return tester.shared(_alike_facts, crowded and can_crowd(tester))


def can_crowd(tester: EnvTester) -> bool:
    """Whether to try over ten agents too, where names sort differently. Unbatched is too slow."""
    is_batched = tester.specs.batch_size.numel() > 1
    return is_batched and many_agents(tester) != few_distinct_agents(tester)


def _alike_facts(tester: EnvTester, crowded: bool) -> dict[str, Fact]:
    agents = many_agents(tester) if crowded else few_distinct_agents(tester)
    steps = tester.at_most(STEPS // 2 if can_crowd(tester) and not crowded else STEPS)
    for counts in dict.fromkeys((agents, tester.sizes)):
        if facts := alike_in_rounds(
            tester, with_envs(tester, counts, ENVS), partial(_lengths, steps)
        ):
            return facts
    raise Skip("the env failed in a larger batch")


def _lengths(steps: int, specs: EnvSpecs) -> dict[int, int]:
    least = 2 if {3, 4}.intersection(specs.groups.values()) else 1  # a cycle, then a swap
    return dict.fromkeys(range(max(ROW_STEPS // (specs.batch_size.numel() * steps), least)), steps)


def alike_in_rounds(
    tester: EnvTester, sizes: Sizes, lengths: Lengths, ends_in_event: bool = False
) -> dict[str, Fact]:
    """Each group's fact, from rounds of these lengths. Empty if the env fails in them."""
    with closing(Rounds(tester, sizes, ends_in_event)) as played:
        played.play(lengths, _resized(tester, sizes))
        if played.has_failed:
            return {}
        groups = [played.group(name) for name in played.specs.groups]
        is_whole = not (played.specs.splits or tester.env.split_roles)
        counts = Counter(group.count for group in groups)  # an axis is told by its size
        # At an event, the groups have already been found alike one by one.
        told = [x.name for x in groups if ends_in_event or (x.is_resized and counts[x.count] == 1)]
        plain = _plainly_alike(played, told) if is_whole and len(told) > 2 else []
        return {x.name: ALIKE if x.name in plain else _fact(played, x.name) for x in groups}


def _resized(tester: EnvTester, sizes: Sizes) -> Sizes:
    """The same sizes with other agent counts: the author's, unless `sizes` already has those."""
    unasked = {name: tester.specs.groups[name] for name in tester.factory.resizable}
    others = {}
    for name in keywords(tester).groups.values():
        own = (tester.factory.sizes | unasked)[name]
        others[name] = own if sizes.get(name, own) != own else tester.sizes.get(name, own + 1)
    return sizes.but(others)


def _plainly_alike(played: Rounds, groups: list[str]) -> list[str]:
    """The groups that are alike, found by renumbering many at once, and bisecting on failure."""
    if len(groups) < 2:
        return []
    if not _mismatches(played, groups, Guess()):
        return [] if unequal_start(played, groups, Guess()) else groups
    half = len(groups) // 2
    return _plainly_alike(played, groups[:half]) + _plainly_alike(played, groups[half:])


def _mismatches(played: Rounds, groups: Sequence[str], guess: Guess) -> list[Mismatch]:
    """The mismatches under this guess, over all rounds.

    Rounding may tip a threshold in one env, so it takes two, unless nothing was rounded or the
    mismatch is at a rare event.
    """
    found: list[Mismatch] = []
    for round_ in played.rounds:
        orders = {name: played.order(name, round_) for name in groups}
        found += played.mismatches(round_, orders, guess)
        if sum(x.rows for x in found) >= 2:
            return found
    is_event = played.ends_in_event and any(x.step == len(x.round.steps) - 1 for x in found)
    return found if played.is_exact or is_event else []


def _fact(played: Rounds, group: str) -> Fact:
    specs = played.specs
    if (group,) in specs.splits:
        return Fact(False, "its agents have different specs", (group,))
    if group in played.tester.env.split_roles:
        line = if_time(played.tester.shared, fixed_entry_at_start, played.sizes, specs)
        return Fact(False, "other agents of its role have different spaces", (group,), line)
    if () in specs.splits:
        return Fact(None, "the envs in the batch have different specs")
    if specs.groups[group] == 1:
        return Fact(True, "the group has only one agent")
    guess, found = _best_guess(played, group)
    if found:
        return Asymmetry(played, group, guess, found[0]).fact()
    if (unequal := unequal_start(played, [group], guess)) is None:
        return ALIKE
    evidence = Evidence(
        played, group, guess, Mismatch(played.rounds[0], 0), unequal.agent, unequal.name
    )
    return Fact(False, unequal.message, (group,), if_time(line_behind, evidence))


def _best_guess(played: Rounds, group: str) -> tuple[Guess, list[Mismatch]]:
    """Change one answer at a time while the plays then agree for longer or in more values."""

    def merit(found: list[Mismatch]) -> tuple[float, float]:
        return (found[-1].step, -found[-1].values) if found else (torch.inf, 0)

    guess, tried, outcomes = Guess(), list[object](), []
    while found := _mismatches(played, [group], guess):
        outcomes.append((guess, found))
        first, round_ = guess, found[0].round
        is_placed = found[0].step > 0 and first.has_members and played.group(group).is_resized
        best = merit([x for x in found if x.round is round_])
        orders = {group: played.order(group, round_)}
        for question, answer in _other_answers(first, is_placed):
            for other in (first.but(question, answer), guess.but(question, answer)):
                if other.answers in tried or len(tried) >= MAX_GUESSES or best[0] == torch.inf:
                    continue
                tried.append(other.answers)
                mismatches = played.mismatches(round_, orders, other)
                is_stray = sum(x.rows for x in mismatches) < 2 <= found[-1].rows
                if (new := merit([] if is_stray else mismatches)) > best:
                    guess, best = other, new
        if guess is first:
            break
    else:
        return guess, []
    guess, found = max(outcomes, key=lambda outcome: _progress(played, outcome[1][0]))
    if len(tried) >= MAX_GUESSES and found[0].step == 0:
        guess.caveats.append("there are too many ways in which the env may store its agents")
    return guess, found


def _progress(played: Rounds, first: Mismatch) -> tuple[int, int, int]:
    """How far the plays agree. Luck may correct a few values, but hardly a whole output."""
    keys = [None, *(output.leaf.key for output in played.outputs)]
    return played.rounds.index(first.round), first.step, keys.index(first.key)


def _other_answers(guess: Guess, is_placed: bool) -> Iterator[tuple[Question, int]]:
    """The other answers to try. Axes are left alone once moving agents' objects has worked."""
    for question, count in sorted(guess.asked.items(), key=lambda asked: asked[0].rank):
        if question.rank < (OF_AXES if is_placed else OF_CONSTANTS):
            given = guess.answers.get(question, 0)
            yield from ((question, answer) for answer in range(count) if answer != given)
