"""A PettingZoo env, parallel or turn-based, as a `Game`."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from marlspec._extras import require
from marlspec.interop.games.game import AgentSpaces, Game, Outcome, unpacked
from marlspec.interop.spaces import spaces
from marlspec.problems import bad_argument, refusal

pettingzoo: Any = require("pettingzoo", "pettingzoo")
conversions: Any = require("pettingzoo.utils.conversions", "pettingzoo")
_NO_STATE = (pettingzoo.ParallelEnv.state, pettingzoo.AECEnv.state)  # these only raise


class ParallelGame(Game):
    library = "pettingzoo"

    def spaces(self) -> dict[Any, AgentSpaces]:
        return spaces_of(self.env)

    def state_space(self) -> Any:
        if not callable(getattr(self.unwrapped, "state", None)):  # it may be the env's own data
            return None
        if all(getattr(x.state, "__func__", None) in _NO_STATE for x in (self.env, self.unwrapped)):
            return None
        declared = getattr(self.env, "state_space", None)
        try:
            state = self.env.state()
        except NotImplementedError:
            return None
        except Exception:  # it will raise again at the first reset, as a fault of that output
            return spaces.Box(-np.inf, np.inf, (1,)) if declared is None else declared
        if declared is not None or state is None:
            return declared
        is_array = isinstance(state, np.ndarray) and state.dtype.kind in "biuf"
        return spaces.Box(-np.inf, np.inf, state.shape) if is_array else None

    @property
    def possible(self) -> list[Any]:
        return list(self.env.possible_agents)

    @property
    def listed(self) -> list[Any]:
        return list(self.env.agents)

    def _reset(self, seed: int | None, options: Any) -> Outcome:
        result = self.env.reset(seed=seed, options=options)
        observations, infos = _dicts(result, "reset", ("observations", "infos"))
        return Outcome(observations, {}, {}, {}, infos)

    def _step(self, actions: dict[Any, Any]) -> Outcome:
        return Outcome(*_dicts(self.env.step(actions), "step", Outcome._fields))


class TurnBasedGame(ParallelGame):
    """An AEC env, in which a step is one agent's move."""

    turns = True

    @property
    def acting(self) -> list[Any]:
        return [self.env.agent_selection]

    def look_again(self) -> None:
        self.last = self._outcome()

    def _reset(self, seed: int | None, options: Any) -> Outcome:
        self.env.reset(seed=seed, options=options)
        return self._outcome()

    def _step(self, actions: dict[Any, Any]) -> Outcome:
        env = self.env
        env.step(actions[env.agent_selection])
        outcome, mover = self._outcome(), env.agent_selection
        for _ in list(env.agents):  # an agent that has ended takes one last, empty turn
            if env.agents and outcome.ends(env.agent_selection):
                env.step(None)
        if env.agent_selection != mover:  # what an agent sees may depend on whose turn it is
            now = self._outcome()
            seen, infos = (
                {**outcome.observations, **now.observations},
                {**outcome.infos, **now.infos},
            )
            return outcome._replace(observations=seen, infos=infos)
        return outcome

    def _outcome(self) -> Outcome:
        env = self.env
        observations = {agent: env.observe(agent) for agent in env.agents}
        tables = (env.rewards, env.terminations, env.truncations, env.infos)
        return Outcome(observations, *map(dict, tables))


def game_of(env: Any) -> Game:
    """The env needs PettingZoo's interface, and not its base class."""
    is_derived = isinstance(env, pettingzoo.ParallelEnv | pettingzoo.AECEnv)
    if not (is_derived or (hasattr(env, "possible_agents") and hasattr(env, "step"))):
        message = f"expected a PettingZoo env, got {type(env).__name__}"
        raise bad_argument(message, "return a ParallelEnv or an AECEnv")
    if isinstance(env, pettingzoo.ParallelEnv) or not callable(getattr(env, "last", None)):
        return ParallelGame(env)
    if is_derived and getattr(env, "metadata", {}).get("is_parallelizable"):
        return ParallelGame(conversions.aec_to_parallel(env))
    return TurnBasedGame(env)


def spaces_of(env: Any) -> dict[Any, AgentSpaces]:
    if not getattr(env, "possible_agents", None):
        hint = "list there every agent that can appear, since a layout has a fixed number"
        raise bad_argument("the env has no possible_agents", hint)
    # MOMAland's envs have this method. PettingZoo's wrappers do not all pass it on.
    layers = env, getattr(env, "unwrapped", env)
    holders = (x for x in layers if callable(getattr(x, "reward_space", None)))
    paying = next(holders, None)
    return {
        agent: AgentSpaces(
            env.observation_space(agent),
            env.action_space(agent),
            None if paying is None else paying.reward_space(agent),
        )
        for agent in env.possible_agents
    }


def _dicts(result: Any, method: str, names: Collection[str]) -> Any:
    hint = f"return {', '.join(names)}, each a dict by agent"
    for name, value in zip(names, unpacked(result, method, len(names), hint)):
        if not isinstance(value, Mapping):
            message = f"{method}() returned a {type(value).__name__} as its {name}"
            raise refusal(message, hint, code="broken_protocol")
    return result
