"""Faults in an env's use of the PettingZoo or Gymnasium API, which converting it would hide."""

from __future__ import annotations

import copy
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from marlspec.harness.experiments import Check, Experiment, Plan
from marlspec.harness.findings import Finding, NotRun
from marlspec.harness.pairs import NO_REPEAT, draws, first_difference
from marlspec.harness.plays.actions import Actions
from marlspec.harness.plays.imported import games_of
from marlspec.harness.plays.play import Arrange, Play, episode
from marlspec.harness.plays.result import Capture, Frame
from marlspec.harness.tester import EnvTester
from marlspec.layout.reading import base_of
from marlspec.layout.validation.tolerance import REORDERING, equal
from marlspec.problems import Problem

EPISODES = 3
ORDER_STEPS = 30  # of an episode that is played again with its actions in another order


def check_protocol(tester: EnvTester) -> Plan:
    yield Experiment("of its own values", EPISODES * tester.steps, partial(_breaches, tester))
    if tester.env.library == "pettingzoo" and not tester.env.takes_turns:  # it takes a dict
        steps = 2 * EPISODES * ORDER_STEPS
        yield Experiment("order of actions", steps, partial(_order_problems, tester))


def _breaches(tester: EnvTester) -> Iterator[Problem]:
    episodes = (episode(tester.steps, Actions(subseed=i), i) for i in range(EPISODES))
    play = tester.play(*(move for moves in episodes for move in moves))
    with tester.player(play.sizes, Capture(keep="flags")) as player:
        env = base_of(player.env)
        watcher = Watcher(games_of(env)[0], env.batch)
        told: set[str] = set()  # a fault that several agents have is reported once
        for frame in player.perform(play):
            for problem in watcher.problems(frame.is_reset):
                if problem.message not in told or problem.code != "broken_protocol":
                    told.add(problem.message)
                    yield replace(problem, context=frame.when)
    if player.monitor.faults:
        tester.fail(player.result(play, []))


class Watcher:
    """Reads one game's own values after each reset and step."""

    def __init__(self, game: Any, batch: Any) -> None:
        self.game, self.batch = game, batch
        self.held: deque[list[tuple[Any, Callable[..., Any], Any]]] = deque(maxlen=2)
        self.ended: set[Any] = set()
        self.owed: Counter[Any] = Counter()  # rewards since each agent's last move
        self.mover: Any = None

    def problems(self, is_reset: bool) -> Iterator[Problem]:
        if is_reset:
            self.ended, self.owed = set(), Counter()
        yield from self._overwritten()
        yield from self._observations()
        if self.game.library == "pettingzoo":
            yield from self._roster()
        if self.game.turns and self.game.living:
            yield from self._turn(is_reset)

    def _seen(self) -> Iterator[tuple[Any, Any]]:
        """Each agent that the latest call gave an observation, with its group."""
        game = self.game
        present = {*game.before, *game.living}.intersection(game.last.observations)
        return ((a, group) for group in self.batch.groups for a in group.agents if a in present)

    def _overwritten(self) -> Iterator[Problem]:
        for key, read, then in (entry for entries in self.held for entry in entries):
            if not equal(read(), then):
                message = "an observation that was already returned was later overwritten"
                hint = (
                    "return a new container, and a .copy() of each array that you update in place"
                )
                yield Problem("output_overwritten", message, key, hint)
        given, entries = self.game.last.observations, []
        for agent, group in self._seen():
            for part in (*group.observations, *(() if group.masks_in_info else group.masks)):

                def read(path: Any = (agent, *part.path)) -> Any:
                    return _at(given, path)

                entries.append((part.key, read, copy.deepcopy(read())))
        self.held.append(entries)

    def _observations(self) -> Iterator[Problem]:
        game = self.game
        for agent, group in self._seen():
            seen = game.last.observations[agent]
            for key, path, space in group.observations:
                value = _at(seen, path)
                if _is_refused_for_dtype(value, space):
                    message = f"it is {value.dtype}, so its {space.dtype} space does not contain it"
                    hint = f"return it with .astype(np.{space.dtype})"
                    yield Problem("wrong_dtype", message, key, hint, "warning")
            holder = game.last.infos.get(agent) if group.masks_in_info else seen
            for key, path, _ in (
                group.masks if agent in game.living and agent in game.acting else ()
            ):
                if _has_empty_slot(_at(holder, path)):
                    message = "the mask allows no action to an agent that must act"
                    hint = "keep one action legal, such as a no-op; the first is played meanwhile"
                    severity: Any = "error" if game.turns else "warning"
                    yield Problem("empty_mask", message, key, hint, severity)

    def _roster(self) -> Iterator[Problem]:
        game, last = self.game, self.game.last
        listed = list(game.env.agents)
        for agent in game.before:
            if agent not in listed and not last.ends(agent):
                message = "it left `agents` without being terminated or truncated"
                yield _broken(message, agent, "set one of its flags in the step in which it leaves")
            elif agent in listed and last.ends(agent) and not game.turns:
                message = "it is still in `agents` after it was terminated or truncated"
                yield _broken(message, agent, "remove it from self.agents in the same step")
        for agent in self.ended.intersection(game.living):
            message = "it is alive again after it was terminated or truncated"
            yield _broken(message, agent, "keep it in `agents`, unflagged, while it is away")
        self.ended.update(filter(last.ends, game.before))
        for agent in game.living:
            if agent not in last.infos:
                message, hint = "the infos lack this agent", "give it an empty dict"
                yield Problem("missing_key", message, (str(agent),), hint, "warning")

    def _turn(self, is_reset: bool) -> Iterator[Problem]:
        env = self.game.env
        if not is_reset:
            del self.owed[self.mover]
            self.owed.update({a: float(np.sum(r)) for a, r in self.game.last.rewards.items()})
        self.mover = env.agent_selection
        if not np.allclose(env.last(observe=False)[1], self.owed[self.mover], atol=1e-5):
            message = "last() does not give the sum of its rewards since its previous move"
            hint = "in step(), zero the mover's _cumulative_rewards, then _accumulate_rewards()"
            yield _broken(message, self.mover, hint)


def _broken(message: str, agent: Any, hint: str) -> Problem:
    return Problem("broken_protocol", message, (str(agent),), hint)


def _at(value: Any, path: tuple[Any, ...]) -> Any:
    try:
        for name in path:
            value = value[name]
    except (KeyError, IndexError, TypeError):
        return None
    return value


def _is_refused_for_dtype(value: Any, space: Any) -> bool:
    """Some kinds of space, such as MultiBinary, take any dtype."""
    if not isinstance(value, np.ndarray) or np.can_cast(value.dtype, space.dtype):
        return False
    return bool(space.contains(value.astype(space.dtype)) and not space.contains(value))


def _has_empty_slot(mask: Any) -> bool:
    if isinstance(mask, tuple) and not np.isscalar(mask[0]):
        return any(map(_has_empty_slot, mask))
    return not np.any(mask)


def _backwards(actions: Mapping[Any, Any]) -> dict[Any, Any]:
    return {agent: actions[agent] for agent in reversed(list(actions))}


def _values_backwards(actions: Mapping[Any, Any]) -> dict[Any, Any]:
    return dict(zip(actions, reversed(list(actions.values()))))


def _arranged(tester: EnvTester, play: Play, function: Callable[..., Any]) -> list[Frame]:
    """The frames until the env fails, since an action given to the wrong agent may crash it."""
    return tester.run(play.but(past=(Arrange(function),))).frames


def _first_differing(tester: EnvTester, old: list[Frame], new: list[Frame]) -> int | None:
    """The index of the first frame that is missing, or differs by more than rounding."""
    if found := first_difference(tester.specs, old, new, tolerance=REORDERING):
        return found.index
    return len(new) if len(new) < len(old) else None


def _order_problems(tester: EnvTester) -> Iterator[Finding]:
    for subseed in range(EPISODES):
        usual = tester.play(*episode(tester.at_most(ORDER_STEPS), subseed=subseed))
        base, other = tester.frames(usual), _arranged(tester, usual, _backwards)
        if (index := _first_differing(tester, base, other)) is None:
            continue
        if _first_differing(tester, base[: index + 1], _arranged(tester, usual, dict)) is not None:
            yield NotRun("order of actions", NO_REPEAT)
            return
        swapped = _arranged(tester, usual, _values_backwards)
        by_position = _first_differing(tester, other[: index + 1], swapped) is None
        message = "the same actions give another result when their dict is in another order"
        hint = "loop over self.agents and read actions[agent], not over the dict itself"
        problem = Problem("order_dependent", message, None, hint, context=base[index].when)
        if not by_position and draws(tester, usual, index)[-1]:
            message += ", perhaps only in who gets which random draw"
            problem = replace(problem, message=message, severity="warning")
        yield problem
        return


def _check_of(library: str) -> Check:
    def applies(tester: EnvTester) -> bool:
        return tester.traits is not None and tester.env.library == library

    return Check(library, check_protocol, applies=applies)


PETTINGZOO, GYMNASIUM = _check_of("pettingzoo"), _check_of("gymnasium")
