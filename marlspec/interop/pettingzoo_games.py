"""One PettingZoo env, parallel or turn-based, played through one interface."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from marlspec._extras import require
from marlspec.interop.spaces import spaces
from marlspec.problems import did_you_mean, refusal

pettingzoo: Any = require("pettingzoo", "pettingzoo")
conversions: Any = require("pettingzoo.utils.conversions", "pettingzoo")


class Outcome(NamedTuple):
    """What a reset or a step gave: the env's own dicts, by agent."""

    observations: Mapping[Any, Any]
    rewards: Mapping[Any, Any]
    terminations: Mapping[Any, Any]
    truncations: Mapping[Any, Any]
    infos: Mapping[Any, Any]

    def ends(self, agent: Any) -> bool:
        return bool(self.terminations.get(agent) or self.truncations.get(agent))

    def cuts_short(self, agent: Any) -> bool:
        return bool(self.truncations.get(agent) and not self.terminations.get(agent))


class Game:
    """A parallel env.

    Attributes:
        env: What is played, which may wrap the `source` that the user built.
        last: The latest outcome.
        before: The agents that were alive before it.
        living: The agents that are alive after it. The episode is over when there are none.
        arrange: What is done to the dict of actions on its way to the env.
    """

    turns = False

    def __init__(self, env: Any, source: Any) -> None:
        self.env, self.source = env, source
        self.last = Outcome({}, {}, {}, {}, {})
        self.before: list[Any] = []
        self.living: list[Any] = []
        self.arrange: Callable[[dict[Any, Any]], dict[Any, Any]] = dict

    @property
    def acting(self) -> list[Any]:
        """The agents whose actions the next step takes."""
        return list(self.env.agents)

    def reset(self, seed: int | None, options: Any) -> None:
        self.before, self.living = [], []
        self._accept(self._reset(seed, options), "reset")
        if not self.living:
            message, hint = "no agent is alive after reset()", "set self.agents in reset()"
            raise refusal(message, hint, code="done_after_reset")

    def step(self, actions: dict[Any, Any]) -> None:
        self.before = self.living
        self._accept(self._step(self.arrange(actions)), "step")

    def state_space(self) -> Any:
        """The space of `state()`, or None if the env has no state. It must have been reset."""
        if not callable(self.env.unwrapped.state):  # many envs keep their own data under the name
            return None
        try:
            state = self.env.state()
        except NotImplementedError:
            return None
        declared = getattr(self.env, "state_space", None)
        if declared is not None or state is None:
            return declared
        is_array = isinstance(state, np.ndarray) and state.dtype.kind in "biuf"
        return spaces.Box(-np.inf, np.inf, state.shape) if is_array else None

    def _reset(self, seed: int | None, options: Any) -> Outcome:
        result = self.env.reset(seed=seed, options=options)
        observations, infos = _dicts(result, "reset", ("observations", "infos"))
        return Outcome(observations, {}, {}, {}, infos)

    def _step(self, actions: dict[Any, Any]) -> Outcome:
        return Outcome(*_dicts(self.env.step(actions), "step", Outcome._fields))

    def _accept(self, outcome: Outcome, method: str) -> None:
        living = [agent for agent in self.env.agents if not outcome.ends(agent)]
        for agent in set(living).difference(self.env.possible_agents):
            hint = did_you_mean(agent, map(str, self.env.possible_agents))
            raise refusal("it is not in possible_agents", hint, (str(agent),), "unknown_key")
        for name in ("rewards", "terminations", "truncations"):
            _require(self.before, getattr(outcome, name), name, method)
        # A value is estimated from the last observation of an agent that was cut short.
        observers = [*living, *filter(outcome.cuts_short, self.before)]
        _require(observers, outcome.observations, "observations", method)
        self.last, self.living = outcome, living


class TurnBasedGame(Game):
    """An AEC env, in which a step is one agent's move."""

    turns = True

    @property
    def acting(self) -> list[Any]:
        return [self.env.agent_selection]

    def _reset(self, seed: int | None, options: Any) -> Outcome:
        self.env.reset(seed=seed, options=options)
        return self._outcome()

    def _step(self, actions: dict[Any, Any]) -> Outcome:
        env = self.env
        env.step(actions[env.agent_selection])
        outcome = self._outcome()
        for _ in list(env.agents):  # an agent that has ended takes one last, empty turn
            if env.agents and outcome.ends(env.agent_selection):
                env.step(None)
        return outcome

    def _outcome(self) -> Outcome:
        env = self.env
        observations = {agent: env.observe(agent) for agent in env.agents}
        tables = (env.rewards, env.terminations, env.truncations, env.infos)
        return Outcome(observations, *map(dict, tables))


def game_of(env: Any) -> Game:
    if isinstance(env, pettingzoo.ParallelEnv):
        return Game(env, env)
    if not isinstance(env, pettingzoo.AECEnv):
        message = f"expected a PettingZoo env, got {type(env).__name__}"
        raise refusal(message, "return a ParallelEnv or an AECEnv", code="bad_argument")
    if getattr(env, "metadata", {}).get("is_parallelizable"):
        return Game(conversions.aec_to_parallel(env), env)
    return TurnBasedGame(env, env)


def _dicts(result: Any, method: str, names: Collection[str]) -> Any:
    hint = f"return {', '.join(names)}, each a dict by agent"
    if not isinstance(result, tuple | list) or len(result) != len(names):
        got = f"{len(result)} values" if isinstance(result, tuple) else type(result).__name__
        raise refusal(f"{method}() returned {got}", hint, code="broken_protocol")
    for name, value in zip(names, result):
        if not isinstance(value, Mapping):
            message = f"{method}() returned a {type(value).__name__} as its {name}"
            raise refusal(message, hint, code="broken_protocol")
    return result


def _require(agents: list[Any], given: Mapping[Any, Any], name: str, method: str) -> None:
    for agent in agents:
        if agent not in given:
            message = f"the {name} of {method}() lack this agent"
            hint = "give an entry to each agent that was alive before the step, or has just joined"
            raise refusal(message, hint, (str(agent),), "missing_key")
