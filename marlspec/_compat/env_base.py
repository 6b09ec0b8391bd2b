"""The private hooks of `EnvBase` that marlspec's envs rely on."""

from __future__ import annotations

import copyreg
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import cloudpickle
from tensordict import TensorDictBase
from torchrl.envs import EnvBase, SerialEnv
from torchrl.envs.utils import _make_compatible_policy


class _Portable(type(EnvBase)):  # type: ignore[misc]
    """Marks classes that pickle by value where a spawned worker could not import them."""


def _reduce_class(cls: type) -> Any:
    in_notebook = cls.__module__ == "__main__" and not hasattr(sys.modules["__main__"], "__file__")
    if in_notebook or "<locals>" in cls.__qualname__:
        return cloudpickle.loads, (cloudpickle.dumps(cls),)
    return cls.__qualname__


copyreg.pickle(_Portable, _reduce_class)


class HookedEnv(EnvBase, metaclass=_Portable):
    """An `EnvBase` that sees both sides of a reset before TorchRL merges them."""

    def _before_merge(self, old: TensorDictBase, fresh: TensorDictBase) -> None:
        raise NotImplementedError

    def _reset_proc_data(self, tensordict: Any, tensordict_reset: TensorDictBase) -> TensorDictBase:
        if tensordict is not None and "_reset" in tensordict.keys():
            self._before_merge(tensordict, tensordict_reset)
        return super()._reset_proc_data(tensordict, tensordict_reset)


def rollout_policy(env: EnvBase, policy: Any, trusted: bool) -> Any:
    """The callable that `EnvBase.rollout` would make of `policy`."""
    if policy is None:
        return env.rand_action
    spec = env.observation_spec
    return _make_compatible_policy(policy, spec, env=env, fast_wrap=True, trust_policy=trusted)


def workers_of(env: SerialEnv) -> list[EnvBase]:
    if env.is_closed:
        env.start()
    return list(env._envs)


def tap(env: EnvBase, method: str, wrapper: Callable[..., Any]) -> None:
    """Send calls of one instance's `_step` or `_reset` to `wrapper(original, *arguments)`."""
    vars(env)[method] = partial(wrapper, getattr(env, method))


def complete_flags(env: EnvBase, output: TensorDictBase) -> None:
    """Fill in the flags that `_step` left out, as `step` does."""
    env._complete_done(env.full_done_spec, output)


def may_start_done(env: EnvBase) -> bool:
    return bool(env._allow_done_after_reset)


def module_tables(env: EnvBase) -> list[dict[str, Any]]:
    """Every dict in which a module keeps attributes."""
    return [vars(env), env._buffers, env._parameters, env._modules]


def stand_in(env: EnvBase, batch_size: Any, replaced: dict[str, Any]) -> Any:
    """A shallow copy of an env with another batch size, its specs left as they are."""
    double = object.__new__(type(env))
    vars(double).update(vars(env), _batch_size=batch_size, is_closed=True)
    for table in ("_buffers", "_parameters", "_modules"):
        vars(double)[table] = {k: v for k, v in vars(env)[table].items() if k not in replaced}
    vars(double).update(replaced)
    return double
