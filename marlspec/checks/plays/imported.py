"""PettingZoo's and Gymnasium's envs as targets. Neither is imported before the user has done so."""

from __future__ import annotations

import sys
from typing import Any

from torchrl.envs import EnvBase


def _is_pettingzoo(env: Any) -> bool:
    library = sys.modules.get("pettingzoo")
    return library is not None and isinstance(env, library.ParallelEnv | library.AECEnv)


def is_game(env: Any) -> bool:
    """Whether it is an env of one of those libraries."""
    library = sys.modules.get("gymnasium")
    return _is_pettingzoo(env) or (library is not None and isinstance(env, library.Env))


def as_torchrl(env: Any, **options: Any) -> EnvBase:
    """One game, with no env axis, since it has none to get wrong. Importing resets it once."""
    if _is_pettingzoo(env):
        from marlspec.interop.pettingzoo import from_parallel_env

        return from_parallel_env(lambda: env, envs=None, **options)
    from marlspec.interop.gymnasium import from_gymnasium

    return from_gymnasium(lambda: env, envs=None, **options)


def games_of(env: EnvBase) -> list[Any]:
    """The games that an env plays, if it is an imported one."""
    module = sys.modules.get("marlspec.interop.games.env")
    return env.games if module is not None and isinstance(env, module.ImportedEnv) else []


def written_by_user(env: EnvBase) -> Any:
    """The object whose class the env's author wrote."""
    games = games_of(env)
    return games[0].env.unwrapped if games else env
