"""Between PettingZoo's envs and marlspec's, in both directions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from marlspec.envs.env import Env
from marlspec.interop.games.env import ImportedEnv
from marlspec.interop.games.layout import read_spaces
from marlspec.interop.pettingzoo.export import ExportedEnv
from marlspec.interop.pettingzoo.games import game_of, spaces_of
from marlspec.layout.habits import IRREGULAR, refuse_habits
from marlspec.layout.layout import Envs, Layout
from marlspec.problems import bad_argument

__all__ = ["from_parallel_env", "layout_of", "to_parallel_env"]


def from_parallel_env(
    make: Callable[[], Any], envs: Envs = 1, *, state: bool = True, **options: Any
) -> Env:
    """Several PettingZoo envs as one batched, validating env.

    Args:
        make: A function or class that builds a new PettingZoo env, parallel or turn-based.
        envs: A count, a tuple, or None for one env with no env axis.
        state: Whether to observe `state()`, if the env has it, under the key "state".
        **options: `horizon`; `flags=True`, which gives each agent its own flags, as an env needs
            that truncates some agents early; and the `device`, `validate` and `track` of `Env`.

    Returns:
        An `Env` with the groups that `layout_of` finds, each with an `alive` flag.

    Raises:
        SpecError: If `make` does not build a new PettingZoo env at each call, or if a layout
            cannot hold one of its spaces.
    """
    return ImportedEnv(make, game_of, envs, state, **options)


def to_parallel_env(env: Env, *, keep_dead: bool = False) -> Any:
    """PettingZoo's view of one marlspec env.

    An agent's reward is the sum of its own and the shared ones.

    Args:
        env: An env built with `envs=1` or `envs=None`.
        keep_dead: Whether agents stay in `agents` while they are not alive, with `alive` in their
            info. PettingZoo forbids a terminated agent to return, so a game with revivals needs it.

    Returns:
        A `pettingzoo.ParallelEnv`.

    Raises:
        SpecError: If the env is a batch, has a shared action, or has an axis of unbounded length.
    """
    if not isinstance(env, Env) or env.batch_size.numel() != 1:
        message = "PettingZoo runs one marlspec env at a time"
        raise bad_argument(message, "build it with envs=1 or envs=None")
    refuse_habits(env.layout, "to_parallel_env", *IRREGULAR, "own_endings", "nested")
    for leaf in env.layout.tensors.values():
        if leaf.kind == "action" and leaf.group is None:
            hint = "move it to a group of one agent"
            raise bad_argument("every PettingZoo action is an agent's", hint, leaf.key)
    return ExportedEnv(env, keep_dead)


def layout_of(env: Any, envs: Envs = None, horizon: int | None = None) -> Layout:
    """A layout from a PettingZoo env's spaces.

    Agents form a group when their spaces, and their names but for a final number, are the same.

    Args:
        env: A parallel or turn-based PettingZoo env. It is not run.
        envs: The layout's env count.
        horizon: The layout's horizon.

    Returns:
        The layout, with the env's `state_space`, if it has one, under the key "state".

    Raises:
        SpecError: If a layout cannot hold one of the spaces.
    """
    state_space = getattr(env, "state_space", None)
    return read_spaces(spaces_of(env), Layout(envs, horizon), state_space).layout
