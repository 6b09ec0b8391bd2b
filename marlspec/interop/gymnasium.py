"""Gymnasium's multi-agent envs, which have a tuple or a list with an entry for each agent."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np

from marlspec._extras import require
from marlspec.envs.env import Env
from marlspec.interop.games.batch import flat_mask
from marlspec.interop.games.env import ImportedEnv
from marlspec.interop.games.game import AgentSpaces, Game, Outcome, unpacked
from marlspec.interop.games.layout import mask_in
from marlspec.interop.spaces import Path, assembled, parts_of, spaces
from marlspec.layout.layout import Envs
from marlspec.layout.validation.foreign import MASK
from marlspec.problems import bad_argument, refusal

__all__ = ["from_gymnasium"]
gymnasium: Any = require("gymnasium", "gymnasium")


def from_gymnasium(make: Callable[[], Any], envs: Envs = 1, **options: Any) -> Env:
    """Several of Gymnasium's multi-agent envs as one batched, validating env.

    The agents are "agent_0", "agent_1" and so on. Those with the same spaces form a group, which
    is "agent" if there is one. A reward or a flag may also be one value for all agents.

    Args:
        make: A function or class that builds a new env, whose observation and action spaces are
            each a `Tuple` or a list with an entry for each agent.
        envs: A count, a tuple, or None for one env with no env axis.
        **options: `horizon` and `flags`, as for `from_parallel_env`, and the `device`,
            `validate` and `track` of `Env`.

    Returns:
        An `Env` whose groups each have an `alive` flag.

    Raises:
        SpecError: If `make` does not build a new env of that kind at each call, or if a layout
            cannot hold one of its spaces.
    """
    return ImportedEnv(make, GymnasiumGame, envs, **options)


class GymnasiumGame(Game):
    """An agent whose own flag is set has left. The env still wants an action in its place."""

    library = "gymnasium"

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        if not isinstance(env, gymnasium.Env):
            message = f"expected a Gymnasium env, got {type(env).__name__}"
            raise bad_argument(message, "return a gymnasium.Env")
        views, choices = (_by_agent(env, name) for name in ("observation_space", "action_space"))
        if len(views) != len(choices):
            message = f"the env has {len(views)} observation and {len(choices)} action spaces"
            raise bad_argument(message, "give each agent one of each")
        paid = (
            env.get_wrapper_attr("reward_space") if env.has_wrapper_attr("reward_space") else None
        )
        objectives = _by_agent(env, "reward_space") if _is_sequence(paid) else [paid] * len(views)
        if len(objectives) != len(views):
            message = f"the env has {len(objectives)} reward spaces for {len(views)} agents"
            raise bad_argument(message, "give one to each agent, or one for all")
        self._spaces = {
            f"agent_{i}": AgentSpaces(*own) for i, own in enumerate(zip(views, choices, objectives))
        }
        self._starts_masked = False
        self._shares_reward_space = not _is_sequence(paid)
        self._present = self.possible

    def spaces(self) -> dict[Any, AgentSpaces]:
        return self._spaces

    @property
    def possible(self) -> list[Any]:
        return list(self._spaces)

    @property
    def listed(self) -> list[Any]:
        return self._present

    @property
    def acting(self) -> list[Any]:
        return self.living

    def _reset(self, seed: int | None, options: Any) -> Outcome:
        result = self.env.reset(seed=seed, **({"options": options} if options else {}))
        seen, info = unpacked(result, "reset", 2, "return the observations and an info dict")
        self._present, infos = self.possible, self._infos(info)
        self._starts_masked = _has_masks(infos)
        return Outcome(self._each(seen, "observations"), {}, {}, {}, infos)

    def _step(self, actions: dict[Any, Any]) -> Outcome:
        given = [actions[a] if a in actions else self._idle_action(a) for a in self._spaces]
        result = self.env.step(given if isinstance(self.env.action_space, list) else tuple(given))
        hint = "return observations, rewards, terminated, truncated and an info dict"
        seen, rewards, terminated, truncated, info = unpacked(result, "step", 5, hint)
        self._present, infos = self.before, self._infos(info)
        if _has_masks(infos) and not self._starts_masked:
            message = f"the info of step() has {MASK!r}, and that of reset() has not"
            raise refusal(message, "return the masks from reset() too", code="broken_protocol")
        return Outcome(
            self._each(seen, "observations"),
            self._each(rewards, "rewards", self._is_one_reward(rewards)),
            self._each(terminated, "terminated", not _is_sequence(terminated)),
            self._each(truncated, "truncated", not _is_sequence(truncated)),
            infos,
        )

    def _idle_action(self, agent: Any) -> Any:
        """What the env is given for an agent that has left."""
        holders = (self.last.observations[agent], self.last.infos[agent])
        masks = (mask for mask in map(mask_in, holders) if mask is not None)
        return _idle(self._spaces[agent].action, next(masks, None))

    def _is_one_reward(self, rewards: Any) -> bool:
        """Whether it is one number, or one vector of objectives, for all agents."""
        if not _is_sequence(rewards):
            return True
        space = self._spaces["agent_0"].reward
        is_vector = self._shares_reward_space and space is not None and np.prod(space.shape) > 1
        return bool(is_vector) and not any(map(_is_sequence, rewards))

    def _each(self, values: Any, name: str, is_shared: bool = False) -> dict[Any, Any]:
        if is_shared and not isinstance(values, Mapping):
            return dict.fromkeys(self._spaces, values)
        if not _is_sequence(values) or len(values) != len(self._spaces):
            got = f"{len(values)} values" if _is_sequence(values) else f"a {type(values).__name__}"
            message = f"the env returned {got} as its {name}, for {len(self._spaces)} agents"
            hint = "return a tuple or a list with one entry for each agent"
            raise refusal(message, hint, code="broken_protocol")
        return dict(zip(self._spaces, values))

    def _infos(self, info: Any) -> dict[Any, Any]:
        """Of the info, only the agents' masks are read."""
        if _is_sequence(info):
            return self._each(info, "infos")
        masks = mask_in(info)
        if masks is None:
            return {agent: {} for agent in self._spaces}
        return {agent: {MASK: mask} for agent, mask in self._each(masks, MASK).items()}


def _is_sequence(value: Any) -> bool:
    if isinstance(value, tuple | list | spaces.Tuple):
        return True
    return not isinstance(value, spaces.Space) and getattr(value, "ndim", 0) > 0


def _has_masks(infos: Mapping[Any, Any]) -> bool:
    return any(mask_in(info) is not None for info in infos.values())


def _by_agent(env: Any, name: str) -> list[Any]:
    space = env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None
    if not _is_sequence(space) or not len(space):  # type: ignore[arg-type]
        message = f"the env's {name} is a {type(space).__name__}, with no entry for each agent"
        hint = "make it a Tuple of spaces; for a single agent, use TorchRL's GymWrapper"
        raise bad_argument(message, hint)
    return list(space)  # type: ignore[arg-type]


def _idle(space: Any, mask: Any) -> Any:
    """The first legal option of each choice, and the allowed numbers nearest zero."""
    parts: dict[Any, Any] = {}
    for path, part in parts_of(space).items():
        if isinstance(part, spaces.Discrete):
            parts[path] = int(part.start + _first_legal(mask, path, part.n))
        elif isinstance(part, spaces.MultiDiscrete):
            parts[path] = part.start + _first_legal(mask, path, part.nvec).astype(part.dtype)
        elif isinstance(part, spaces.Box):
            parts[path] = np.zeros(part.shape, part.dtype).clip(part.low, part.high)
        else:
            parts[path] = np.zeros(part.shape, part.dtype)
    return assembled(space, parts)


def _first_legal(mask: Any, path: Path, options: Any) -> np.ndarray:
    """For each slot of the choice at `path`, whose counts of `options` give the shape."""
    try:
        legal = flat_mask(reduce(getitem, path, mask))
    except (KeyError, IndexError, TypeError):  # this choice has no mask
        legal = np.empty(0)
    if mask is None or legal.size != np.sum(options):
        return np.zeros_like(options)
    slots = np.split(legal, np.cumsum(options)[:-1])
    return np.reshape([slot.argmax() for slot in slots], np.shape(options))
