"""One env of another library, in the terms that PettingZoo and Gymnasium have in common."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from marlspec.problems import did_you_mean, refusal


class Outcome(NamedTuple):
    """What a reset or a step gave, by agent. The values are the env's own, not copies."""

    observations: Mapping[Any, Any]
    rewards: Mapping[Any, Any]
    terminations: Mapping[Any, Any]
    truncations: Mapping[Any, Any]
    infos: Mapping[Any, Any]

    def ends(self, agent: Any) -> bool:
        return bool(self.terminations.get(agent) or self.truncations.get(agent))

    def cuts_short(self, agent: Any) -> bool:
        return bool(self.truncations.get(agent) and not self.terminations.get(agent))


class AgentSpaces(NamedTuple):
    """`reward` is None where the reward is one number."""

    observation: Any
    action: Any
    reward: Any = None


class Game:
    """A subclass speaks one library's interface.

    Attributes:
        env: What is played.
        last: The latest outcome.
        before: The agents that were alive before it.
        living: The agents that are alive after it. The episode is over when there are none.
        arrange: What is done to the dict of actions on its way to the env.
    """

    library: str
    turns = False

    def __init__(self, env: Any) -> None:
        self.env = env
        self.last = Outcome({}, {}, {}, {}, {})
        self.before: list[Any] = []
        self.living: list[Any] = []
        self.arrange: Callable[[dict[Any, Any]], dict[Any, Any]] = dict

    @property
    def unwrapped(self) -> Any:
        """The env beneath its library's wrappers, if it is of that library's classes."""
        return getattr(self.env, "unwrapped", self.env)

    def spaces(self) -> dict[Any, AgentSpaces]:
        """Of every agent that can appear."""
        raise NotImplementedError

    def state_space(self) -> Any:
        """The space of `env.state()`, or None if there is none. The env must have been reset."""
        return None

    @property
    def possible(self) -> list[Any]:
        """Every agent that can appear."""
        raise NotImplementedError

    @property
    def listed(self) -> list[Any]:
        """The agents that the env counts as present, among them any that have just ended."""
        raise NotImplementedError

    @property
    def acting(self) -> list[Any]:
        """The agents whose actions the next step takes."""
        return self.listed

    def reset(self, seed: int | None, options: Any) -> None:
        self.before, self.living = [], []
        self._accept(self._reset(seed, options), "reset")
        if not self.living:
            message, hint = "no agent is alive after reset()", "set self.agents in reset()"
            raise refusal(message, hint, code="done_after_reset")

    def step(self, actions: dict[Any, Any]) -> None:
        self.before = self.living
        self._accept(self._step(self.arrange(actions)), "step")

    def look_again(self) -> None:
        """Bring `last` up to date after a change to the env, if the library can be asked."""

    def _reset(self, seed: int | None, options: Any) -> Outcome:
        raise NotImplementedError

    def _step(self, actions: dict[Any, Any]) -> Outcome:
        raise NotImplementedError

    def _accept(self, outcome: Outcome, method: str) -> None:
        for flag in (*outcome.terminations.values(), *outcome.truncations.values()):
            if isinstance(flag, Iterable) and not hasattr(flag, "ndim"):  # [False] would be true
                message = f"{method}() gave a {type(flag).__name__} as an agent's flag"
                raise refusal(message, "give each agent one bool", code="broken_protocol")
        living = [agent for agent in self.listed if not outcome.ends(agent)]
        for agent in set(living).difference(self.possible):
            hint = did_you_mean(agent, map(str, self.possible))
            raise refusal("it is not in possible_agents", hint, (str(agent),), "unknown_key")
        for name in ("rewards", "terminations", "truncations"):
            _require(self.before, getattr(outcome, name), name, method)
        # A value is estimated from the last observation of an agent that was cut short.
        observers = [*living, *filter(outcome.cuts_short, self.before)]
        _require(observers, outcome.observations, "observations", method)
        self.last, self.living = outcome, living


def unpacked(result: Any, method: str, count: int, hint: str) -> Any:
    """What a reset or a step returned, provided that it is this many values."""
    if not isinstance(result, tuple | list) or len(result) != count:
        got = f"{len(result)} values" if isinstance(result, tuple) else type(result).__name__
        raise refusal(f"{method}() returned {got}", hint, code="broken_protocol")
    return result


def _require(agents: list[Any], given: Mapping[Any, Any], name: str, method: str) -> None:
    for agent in agents:
        if agent not in given:
            message = f"the {name} of {method}() lack this agent"
            hint = "give an entry to each agent that was alive before the step, or has just joined"
            raise refusal(message, hint, (str(agent),), "missing_key")
