"""The `render` hook: written for one env's state, and called with an env's index."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marlspec.envs.drivers.eager import driver_of
from marlspec.envs.drivers.random_state import default_device
from marlspec.envs.episodes import Values
from marlspec.envs.one_env import read_state
from marlspec.envs.preflight import keeping_random_state
from marlspec.layout.axes import signature
from marlspec.layout.flat import nest
from marlspec.problems import bad_argument, refusal


def takes(method: Any, *args: Any, **kwargs: Any) -> bool:
    """Whether a method can be called with these arguments."""
    try:
        inspect.signature(method).bind(None, *args, **kwargs)
    except (TypeError, ValueError):
        return False
    return True


def by_index(method: Any) -> Any:
    """A class's `render`, taking an index too if it is the hook: if it needs a `state`."""
    if not inspect.isfunction(method) or takes(method) or not takes(method, state=None):
        return method

    @functools.wraps(method)
    def render(self: Any, *args: Any, **kwargs: Any) -> Any:
        state = kwargs.get("state", args[0] if args else None)
        if isinstance(state, TensorDictBase):  # from a rollout, and not from a subclass's hook
            kwargs.pop("state", None)
            return _draw(self, method, read_state(self, state, "render"), *args[1:], **kwargs)
        if "state" in kwargs or isinstance(state, Mapping):
            return method(self, *args, **kwargs)
        return _draw_env(self, method, *args, **kwargs)

    del render.__wrapped__  # its signature is not the hook's
    return render


def _draw_env(env: Any, hook: Callable[..., Any], index: Any = 0, **options: Any) -> Tensor:
    carry, count = driver_of(env).carry, env.batch_size.numel()
    if not carry.episode:
        raise bad_argument("the env has not been reset", "call reset() first")
    if not -count <= index < count:
        message, hint = f"there is no env {index} to draw", f"use an index below {count}"
        raise bad_argument(message, hint)
    rank = len(env.batch_size)
    state = {k: v.reshape(count, *v.shape[rank:])[index].clone() for k, v in carry.state.items()}
    return _draw(env, hook, state, **options)


def _draw(
    env: Any, hook: Callable[..., Any], state: Values, /, *args: Any, **options: Any
) -> Tensor:
    with keeping_random_state(), default_device(env.device):
        image = hook(env, nest(state), *args, **options)
    if hasattr(image, "__array_interface__"):
        image = torch.from_numpy(image.__array__().copy())
    is_tensor = isinstance(image, Tensor)
    if not (is_tensor and image.dtype is torch.uint8 and image.shape[2:] == (3,)):
        got = signature(image.dtype, image.shape) if is_tensor else type(image).__name__
        message = f"{type(env).__name__}.render returned {got}"
        raise refusal(message, "return uint8[height, width, 3]", code="wrong_shape")
    return image  # type: ignore[no-any-return]
