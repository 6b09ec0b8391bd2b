"""Whether a group's agents are alike and, if not, who stands apart, in what way and where."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from marlspec.checks.agents.renumbering import OF_AXES, OF_RULES
from marlspec.checks.agents.sample import is_per_agent, require_sound
from marlspec.checks.agents.seat_lines import Evidence, line_behind
from marlspec.checks.agents.seats import Guess, Question
from marlspec.checks.agents.sizing import few_distinct_agents, many_agents, with_envs
from marlspec.checks.agents.survey import holdings_of
from marlspec.checks.agents.symmetry import RAW, Departure, Lengths, Symmetry
from marlspec.checks.agents.unplaced import odd_start
from marlspec.checks.facts import MEANINGS, Fact
from marlspec.checks.plays.draws import shift_generators
from marlspec.checks.plays.play import Sizes
from marlspec.checks.plays.player import Player
from marlspec.checks.plays.record import Frame
from marlspec.checks.plays.state import name_in
from marlspec.checks.plays.tester import QUICK, EnvTester
from marlspec.checks.runner import Skip, if_time
from marlspec.validation.foreign import EnvSpecs
from marlspec.validation.tolerance import REORDERING, same, unequal

ENVS = 61
STEPS = 24  # of a round, when thorough; else half as many
ROW_STEPS = 600  # over all rounds of a narrow batch, when thorough; else a third as many
MAX_GUESSES = 48
MAX_RULES = 6  # fixed attributes that are tried as the cause, at a play each
# By chance, REDRAWS values all lie beyond as many others once in 6,435 times.
REDRAWS, WATCHED_VALUES = 8, 32
REPEATS = 5  # and two plays both keep their own values so often once in 1,024 times at most
ALIKE = Fact(True, MEANINGS["alike"])


def usual_likeness(tester: EnvTester) -> dict[str, Fact]:
    """The fact `alike` of each group."""
    require_sound(tester)
    return tester.shared(_usual_likeness, tester.is_thorough)


def _usual_likeness(tester: EnvTester, is_thorough: bool) -> dict[str, Fact]:
    is_batched = tester.specs.batch_size.numel() > 1
    # Names sort differently as text with over ten agents, but so many take time.
    can_crowd = is_thorough and is_batched and tester.pace < QUICK
    agents = many_agents(tester) if can_crowd else few_distinct_agents(tester)
    for counts in dict.fromkeys((agents, tester.sizes)):
        if facts := likeness(tester, with_envs(tester, counts, ENVS), partial(_lengths, tester)):
            return facts
    raise Skip("the env failed in a larger batch")


def _lengths(tester: EnvTester, specs: EnvSpecs) -> dict[int, int]:
    steps = min(tester.length, STEPS if tester.is_thorough else STEPS // 2)
    wanted = (ROW_STEPS if tester.is_thorough else ROW_STEPS // 3) // (
        specs.batch_size.numel() * steps
    )
    affordable = tester.affordable_steps // (4 * steps)  # with a twin, and more agents than usual
    least = 2 if {3, 4}.intersection(specs.groups.values()) else 1  # for both kinds of order
    return dict.fromkeys(
        range(least if tester.is_small else max(min(wanted, affordable), least)), steps
    )


def likeness(
    tester: EnvTester, sizes: Sizes, lengths: Lengths, ends_in_event: bool = False
) -> dict[str, Fact]:
    """The fact of each group, from rounds of these lengths; none if the env fails in them."""
    usual, envs = tester.factory.sizes, tester.specs_at_sizes.batch_size
    unasked = {name: tester.specs.groups[name] for name in tester.factory.resizable}
    others = {
        name: tester.sizes.get(name, size + 1) if sizes.get(name, size) == size else size
        for name, size in (usual | unasked).items()
        if tester.sizes.get(name) not in (*envs, tuple(envs))
    }
    with closing(Symmetry(tester, sizes, ends_in_event)) as symmetry:
        symmetry.record(lengths, sizes.but(others))
        if symmetry.has_failed:
            return {}
        groups = [symmetry.group(name) for name in symmetry.specs.groups]
        told = [
            x.name
            for x in groups
            if x.is_resized and not (symmetry.specs.splits or tester.env.split_roles)
        ]
        plain = _plainly_alike(symmetry, told) if len(told) > 2 else []
        return {x.name: ALIKE if x.name in plain else _fact(symmetry, x.name) for x in groups}


def _plainly_alike(symmetry: Symmetry, groups: list[str]) -> list[str]:
    """Many groups are renumbered in one twin, and split in halves only if it departs."""
    if len(groups) < 2:
        return []
    if not _departures(symmetry, groups, Guess()):
        return [] if odd_start(symmetry, groups, Guess()) else groups
    half = len(groups) // 2
    return _plainly_alike(symmetry, groups[:half]) + _plainly_alike(symmetry, groups[half:])


def _departures(symmetry: Symmetry, groups: Sequence[str], guess: Guess) -> list[Departure]:
    """It takes two envs, since rounding may tip a threshold in one, unless nothing was rounded."""
    found: list[Departure] = []
    for round_ in symmetry.rounds:
        orders = {name: symmetry.order(name, round_) for name in groups}
        found += symmetry.departures(round_, orders, guess)
        if sum(x.rows for x in found) >= 2:
            return found
    is_event = symmetry.ends_in_event and any(x.step == len(x.round.steps) - 1 for x in found)
    return found if symmetry.is_exact or is_event else []


def _fact(symmetry: Symmetry, group: str) -> Fact:
    specs = symmetry.specs
    if (group,) in specs.splits:
        return Fact(False, "its agents have different specs", (group,))
    if group in symmetry.tester.env.split_roles:
        return Fact(False, "other agents of its role have different spaces", (group,))
    if () in specs.splits:
        return Fact(None, "the envs in the batch have different specs")
    if specs.groups[group] == 1:
        return Fact(True, "a lone agent has no other number")
    guess, found = _best_guess(symmetry, group)
    if found:
        return _Case(symmetry, group, guess, found[0]).fact()
    if (odd := odd_start(symmetry, [group], guess)) is None:
        return ALIKE
    evidence = Evidence(
        symmetry, group, guess, Departure(symmetry.rounds[0], 0), odd.agent, odd.name
    )
    return Fact(False, odd.message, (group,), if_time(line_behind, evidence))


def _best_guess(symmetry: Symmetry, group: str) -> tuple[Guess, list[Departure]]:
    """Change one answer at a time, as long as the twin then agrees for longer or in more values."""

    def merit(found: list[Departure]) -> tuple[float, float]:
        return (found[-1].step, -found[-1].values) if found else (torch.inf, 0)

    guess, tried, played = Guess(), list[object](), []
    while found := _departures(symmetry, [group], guess):
        played.append((guess, found))
        first, round_ = guess, found[0].round
        is_placed = found[0].step > 0 and symmetry.group(group).is_resized
        best = merit([x for x in found if x.round is round_])
        for question, answer in _other_answers(first, is_placed):
            other = guess.but(question, answer)
            if other.answers in tried or len(tried) >= MAX_GUESSES or best[0] == torch.inf:
                continue
            tried.append(other.answers)
            orders = {group: symmetry.order(group, round_)}
            departures = symmetry.departures(round_, orders, other)
            is_stray = sum(x.rows for x in departures) < 2 <= symmetry.width
            if (new := merit([] if is_stray and found[-1].rows > 1 else departures)) > best:
                guess, best = other, new
        if guess is first:
            break
    else:
        return guess, []
    # A wrong answer may mend a few values by luck, but hardly a whole step.
    guess, found = max(played, key=lambda x: (symmetry.rounds.index(x[1][0].round), x[1][0].step))
    if len(tried) >= MAX_GUESSES and found[0].step == 0:
        guess.doubts.append("there are too many ways in which it may keep its agents")
    return guess, found


def _other_answers(guess: Guess, is_placed: bool) -> Iterator[tuple[Question, int]]:
    """Axes that were told by their growth, and served for a whole step, are not in question."""
    for question, count in sorted(guess.asked.items(), key=lambda asked: asked[0].rank):
        if question.rank < (OF_AXES if is_placed else OF_RULES):
            given = guess.answers.get(question, 0)
            yield from ((question, answer) for answer in range(count) if answer != given)


@dataclass
class _Case:
    """A departure that no guess takes away."""

    symmetry: Symmetry
    group: str
    guess: Guess
    found: Departure

    @property
    def order(self) -> Tensor:
        return self.symmetry.order(self.group, self.found.round)

    def fact(self) -> Fact:
        if doubt := self._doubt():
            return Fact(None, doubt)
        found, key = self.found, self.found.key
        assert key is not None
        leaf = self.symmetry.specs.leaves[key]
        message = f"the {leaf.kind.replace('_', ' ')} changes when the agents are renumbered"
        if leaf.group == self.group and is_per_agent(leaf):
            seat = next((i for i in self._seats() if self.order[i] != i), None)
            if seat is not None:
                message = (
                    f"agent {int(self.order[seat])} gets another {leaf.kind.replace('_', ' ')}"
                )
                message += f" when it is numbered {seat}"
        message += f", at step {found.step + 1}"
        agent, rule = if_time(self._odd_agent), if_time(self._rule)
        if agent is not None or rule:
            who = "the agents differ" if agent is None else f"agent {agent} stands apart"
            message = f"{who}{f' in the attribute {rule}' if rule else ''}: {message}"
        evidence = Evidence(self.symmetry, self.group, self.guess, found, agent, rule)
        return Fact(False, message, key, if_time(line_behind, evidence))

    def _seats(self) -> list[int]:
        return self.found.wrong.any(-1).any(0).nonzero().flatten().tolist()

    def _agrees(self, order: Tensor, guess: Guess) -> bool:
        """Through the step that departed."""
        round_ = replace(self.found.round, steps=self.found.round.steps[: self.found.step + 1])
        return not self.symmetry.departures(round_, {self.group: order}, guess)

    def _odd_agent(self) -> int | None:
        """The one agent who may be kept in place for the rest to be alike."""
        count = len(self.order)
        if count < 3 or self.symmetry.takes_turns:
            return None
        suspects = [x for seat in self._seats()[:2] for x in (seat, int(self.order[seat]))]
        odd = [
            agent
            for agent in dict.fromkeys([0, count - 1, *suspects])
            if self._agrees(self.symmetry.order(self.group, self.found.round, agent), self.guess)
        ]
        return odd[0] if len(odd) == 1 else None

    def _rule(self) -> str | None:
        """The fixed attribute that may move with its agent for the twin to agree."""
        rules = [x for x in self.guess.asked if x.rank == OF_RULES][:MAX_RULES]
        causes = (x for x in rules if self._agrees(self.order, self.guess.but(x, 1)))
        return next((str(x.subject) for x in causes), None)

    def _doubt(self) -> str:
        """Why the departure may be the checker's doing."""
        symmetry, found = self.symmetry, self.found
        # A first step that agrees shows that the renumbering reached the state.
        if self.guess.doubts and (found.step == 0 or symmetry.takes_turns):
            return self.guess.doubts[0]
        if found.key is None:
            return "the env fails when its agents are renumbered"
        frames, _ = self._again(hiding=False)
        symmetry.close()  # so that the next twin is a fresh env too
        if not frames or self._agrees(self.order, self.guess):
            return "the env does not repeat a play from its seed, once it has played others"
        without, hidden = self._again(hiding=True)
        if not without:
            return f"{hidden} may hold state that cannot be renumbered"
        sources = {source for frame in frames for source, _ in frame.draws}
        # torch's earlier draws were matched to the agents, or the twin would have departed then.
        if sources and not self._is_beyond_chance(0 if "other" in sources else found.step):
            return "it draws random numbers that cannot be matched to agents"
        return ""

    def _again(self, hiding: bool) -> tuple[list[Frame], str]:
        """The usual play on a fresh env, or nothing if it differs; and what could not be read.

        With `hiding`, that is taken away. A window or a font is then not missed.
        """
        symmetry, found, frames = self.symmetry, self.found, list[Frame]()
        names: list[str] = []

        @contextmanager
        def around(step: int) -> Iterator[None]:
            with holdings_of(player) as holdings:
                for path in holdings.unreadable:
                    names.append(name_in(path))
                    holdings.put(path, None)
                yield

        with symmetry.tester.player(symmetry.sizes, replace(RAW, draws=True)) as player:
            frames = symmetry.frames(player, found, around=around if hiding else None)
        usual = found.round.steps[found.step].tensors
        is_same = frames and all(
            same(x, frames[-1].tensors[key]) for key, x in usual.items() if key == found.key
        )
        return frames if is_same else [], " or ".join(list(dict.fromkeys(names))[:3])

    def _is_beyond_chance(self, since: int) -> bool:
        """Whether some value lies apart in the twin, whatever numbers are drawn from this step on."""
        symmetry, found = self.symmetry, self.found
        output = next(x for x in symmetry.outputs if x.leaf.key == found.key)
        guess = Guess({q: a for q, a in self.guess.answers.items() if q.subject is not None})
        watched = found.wrong.nonzero()
        watched = watched[:: -(-len(watched) // WATCHED_VALUES)].unbind(1)
        seen: list[Tensor] = []  # each [play, value], of the usual play and the twin
        for redraw in range(REDRAWS):
            changes, values = symmetry.changes({self.group: self.order}, guess), []
            for salt, own in enumerate(([], changes), 2 * redraw + 1):
                with symmetry.player() as player:
                    frames = symmetry.frames(
                        player, found, own, partial(_reseeding, player, salt, since)
                    )
                    values.append(frames[-1].tensors[output.leaf.key])
            if len(values) < 2:
                return False
            pair = output.closest(values[0], values[1], changes, REORDERING)
            seen.append(torch.stack([x[watched].double() for x in pair]))
            least, most = torch.stack(seen).aminmax(dim=0)  # each [play, value]
            is_apart = (least > most.flip(0)) & unequal(least, most.flip(0), REORDERING)
            if not is_apart.any() or (
                len(seen) == REPEATS and (is_apart & (least == most).all(0)).any()
            ):
                return bool(is_apart.any())
        return True


@contextmanager
def _reseeding(player: Player, salt: int, since: int, step: int) -> Iterator[None]:
    if step == since:
        player.seed(1000 + salt)
        shift_generators(player.own_object, salt)
    yield
