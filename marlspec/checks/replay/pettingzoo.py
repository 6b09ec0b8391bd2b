"""PettingZoo envs as targets. That library is imported only once the user has imported it."""

from __future__ import annotations

import sys
from typing import Any

from torchrl.envs import EnvBase


def is_pettingzoo(env: Any) -> bool:
    library = sys.modules.get("pettingzoo")
    return library is not None and isinstance(env, library.ParallelEnv | library.AECEnv)


def as_torchrl(env: Any) -> EnvBase:
    """One PettingZoo env, with no env axis, since it has none to get wrong."""
    from marlspec.interop.pettingzoo import from_parallel_env

    return from_parallel_env(lambda: env, envs=None)


def games_of(env: EnvBase) -> list[Any]:
    """The PettingZoo games that an env plays, if it is an imported one."""
    if "pettingzoo" not in sys.modules:
        return []
    from marlspec.interop.pettingzoo_import import ImportedEnv

    return env.games if isinstance(env, ImportedEnv) else []


def written_by_user(env: EnvBase) -> Any:
    """The object whose class the env's author wrote."""
    games = games_of(env)
    return games[0].source.unwrapped if games else env
