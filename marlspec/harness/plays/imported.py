"""Support for PettingZoo and Gymnasium envs. Neither is imported unless the user did so."""

from __future__ import annotations

import sys
from typing import Any

from torchrl.envs import EnvBase


def _is_pettingzoo(env: Any) -> bool:
    """By its base class, or else by its interface."""
    library = sys.modules.get("pettingzoo")
    if library is not None and isinstance(env, library.ParallelEnv | library.AECEnv):
        return True
    if isinstance(env, type | EnvBase) or not hasattr(env, "possible_agents"):
        return False
    return callable(getattr(env, "observation_space", None))


def is_game(env: Any) -> bool:
    """Whether it is a PettingZoo or Gymnasium env. The checker calls those imported games."""
    library = sys.modules.get("gymnasium")
    return _is_pettingzoo(env) or (library is not None and isinstance(env, library.Env))


def as_torchrl(
    games: list[Any], envs: int | None = None, state: bool = True, **options: Any
) -> EnvBase:
    """The games as one TorchRL env, by default with no env axis. This resets the first game."""
    make, options = iter(games).__next__, {"flags": False} | options
    if _is_pettingzoo(games[0]):
        from marlspec.interop.pettingzoo import from_parallel_env

        return from_parallel_env(make, envs=envs, state=state, **options)
    from marlspec.interop.gymnasium import from_gymnasium

    return from_gymnasium(make, envs=envs, **options)


def games_of(env: EnvBase) -> list[Any]:
    """The games that an env plays, if it is an imported one."""
    module = sys.modules.get("marlspec.interop.games.env")
    return env.games if module is not None and isinstance(env, module.ImportedEnv) else []


def written_by_user(env: EnvBase) -> Any:
    """The object whose class the env's author wrote."""
    games = games_of(env)
    return games[0].unwrapped if games else env
