"""What lies beneath an env's wrappers, and the saved state of all of it."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torchrl.envs import Compose, EnvBase, ParallelEnv, SerialEnv, Transform, TransformedEnv

from marlspec._compat.env_base import HookedEnv, WrappingEnv, workers_of

BASE = "base_env."  # before the keys of what a TransformedEnv wraps


def layers_of(env: EnvBase) -> Iterator[EnvBase]:
    """The env and each one that it wraps, from the outside in."""
    yield env
    if issubclass(type(env), TransformedEnv | WrappingEnv):
        yield from layers_of(env.base_env)


def innermost(env: EnvBase) -> Any:
    return list(layers_of(env))[-1]


def base_envs(env: EnvBase) -> list[EnvBase]:
    """The innermost env, or those of each worker of a `SerialEnv`."""
    inner = innermost(env)
    if isinstance(inner, SerialEnv):
        return [base for worker in workers_of(inner) for base in base_envs(worker)]
    return [inner]


@contextmanager
def first_base(env: EnvBase) -> Iterator[EnvBase]:
    """The innermost env of the first worker. Where that is in no process or another, a twin."""
    with ExitStack() as stack:
        while isinstance(env := innermost(env), SerialEnv | ParallelEnv):
            if isinstance(env, SerialEnv) and not env.is_closed:
                env = workers_of(env)[0]
            elif isinstance(make := env.create_env_fn[0], EnvBase):
                env = make
            else:  # asking a worker for what it lacks would kill it
                with torch.random.fork_rng([]):
                    env = make(**env.create_env_kwargs[0])
                stack.callback(env.close, raise_if_closed=False)
        yield env


def transforms_of(env: EnvBase) -> list[Transform]:
    """Those of every layer, in the order in which they see an output."""
    layers = [layer for layer in layers_of(env) if isinstance(layer, TransformedEnv)]
    return [part for layer in reversed(layers) for part in _unnested(layer.transform)]


def all_transforms(env: EnvBase) -> list[Transform]:
    """The same, and then those of each worker of a `SerialEnv`."""
    workers = workers_of(base) if isinstance(base := innermost(env), SerialEnv) else ()
    return [*transforms_of(env), *(part for x in workers for part in all_transforms(x))]


def _unnested(transform: Transform) -> list[Transform]:
    if not isinstance(transform, Compose):
        return [transform]
    return [inner for part in transform for inner in _unnested(part)]


class SavesWholeState:
    """For a wrapper whose `state_dict` holds its base env's too, which TorchRL's leaves out."""

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        # Within another module, torch passes a destination, and loads each child by itself.
        return super().state_dict(*args, **kwargs) if args or kwargs else whole_state(self)  # type: ignore[misc]

    def load_state_dict(self, state_dict: Any, *args: Any, **options: Any) -> Any:
        options.update(zip(("strict", "assign"), args))
        return load_whole_state(self, state_dict, **options)


def whole_state(env: EnvBase) -> dict[str, Any]:
    """A `state_dict` that leaves nothing out. A `TransformedEnv`'s has only the transforms."""
    if isinstance(env, WrappingEnv):
        return whole_state(env.base_env)
    if isinstance(env, TransformedEnv):
        state = OrderedDict(env.transform.state_dict())
        state.update((BASE + key, value) for key, value in whole_state(env.base_env).items())
        return state
    if isinstance(env, SerialEnv):
        return OrderedDict((f"worker{i}", whole_state(x)) for i, x in enumerate(workers_of(env)))
    return env.state_dict()  # type: ignore[no-any-return]


def load_whole_state(env: EnvBase, state: Mapping[str, Any], **options: Any) -> Any:
    """The inverse of `whole_state`. It takes a `TransformedEnv`'s own `state_dict` too."""
    if isinstance(env, WrappingEnv):
        return load_whole_state(env.base_env, state, **options)
    if isinstance(env, SerialEnv) and "worker0" in state:
        for i, worker in enumerate(workers_of(env)):
            load_whole_state(worker, state[f"worker{i}"], **options)
        return None
    if not isinstance(env, TransformedEnv):
        return env.load_state_dict(state, **options)
    inner = OrderedDict((k.removeprefix(BASE), v) for k, v in state.items() if k.startswith(BASE))
    if inner:  # first, since it is the likelier to refuse
        load_whole_state(env.base_env, inner, **options)
    elif env.collector is None:  # a collector saves only the transforms, and plays new episodes
        for base in (x for x in base_envs(env) if isinstance(x, HookedEnv)):
            base.__marlspec_left_out__()
    own = OrderedDict((k, v) for k, v in state.items() if not k.startswith(BASE))
    return env.transform.load_state_dict(copy.deepcopy(own), **options)  # some keep what they get
