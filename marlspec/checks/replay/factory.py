"""The env under check: how to get a fresh one, at the author's sizes or at others."""

from __future__ import annotations

import copy
import inspect
import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any, TypeAlias

from torchrl.envs import EnvBase, ParallelEnv, SerialEnv, TransformedEnv

from marlspec._compat.env_base import workers_of
from marlspec.checks.blame.frames import UserCode, describe
from marlspec.checks.replay.pettingzoo import as_torchrl, games_of, is_pettingzoo, written_by_user
from marlspec.checks.runner import Skip
from marlspec.envs.drivers.eager import driver_of
from marlspec.envs.env import Env
from marlspec.envs.preflight import arguments_with, why_no_twin
from marlspec.problems import did_you_mean, refusal

Sizes = Mapping[str, Any]
Target: TypeAlias = EnvBase | Callable[..., EnvBase]
_WRAPPERS = ("torch.", "marlspec.envs", "builtins", "typing", "pettingzoo.utils", "gymnasium.")


def name_of(target: Any) -> str:
    if is_pettingzoo(target):
        return str(target)  # its class is usually a wrapper
    target = target.func if isinstance(target, partial) else target
    return str(
        target.__name__
        if inspect.isroutine(target) or inspect.isclass(target)
        else type(target).__name__
    )


def layers(env: EnvBase) -> Iterator[EnvBase]:
    """An env, then everything that it wraps."""
    yield env
    if isinstance(env, TransformedEnv):
        yield from layers(env.base_env)
    elif isinstance(env, SerialEnv):
        for worker in workers_of(env):
            yield from layers(worker)


def core(env: EnvBase) -> EnvBase:
    """The env beneath any transforms."""
    return core(env.base_env) if isinstance(env, TransformedEnv) else env


class EnvFactory:
    """`sizes` are the keywords that may vary. `instance` is the caller's own, and is never run."""

    def __init__(self, target: Target, sizes: Sizes | None, kwargs: Sizes | None) -> None:
        self.name, self.user = name_of(target), UserCode()
        self.sizes, self.kwargs = dict(sizes or {}), dict(kwargs or {})
        self.instance = target if isinstance(target, EnvBase) else None
        self._make: Callable[..., Any] = target
        self.resizable: Collection[str] = ()  # groups that `build` can resize unasked
        self._usual: dict[str, Any] = {}  # the sizes that `build` can change unasked
        self.build_seconds = 0.0  # the least so far
        self.is_pettingzoo = False  # known once the first env is built
        if is_pettingzoo(target):
            self._refuse_sizes()
            self._make = target = partial(_copy_of, target)
        self._check_call(target)

    def _refuse_sizes(self) -> None:
        if self.sizes or self.kwargs:
            hint = "pass the class, or a function that builds the env"
            raise refusal("an instance cannot be rebuilt with sizes", hint, code="bad_argument")

    def _check_call(self, target: Any) -> None:
        if self.instance is not None:
            self._refuse_sizes()
        if not callable(target):
            message = f"expected an env, its class or a factory, got {type(target).__name__}"
            raise refusal(message, "pass one of those", code="bad_argument")
        for name, size in self.sizes.items():
            counts = size if isinstance(size, tuple) else [size]
            if not all(type(count) is int and count > 0 for count in counts):
                hint = "pass other arguments of the constructor as kwargs="
                raise refusal(f"the size {name}={size!r} is not a count", hint, code="bad_argument")
        if self.instance is None:
            # EnvBase's metaclass hides the signature of __init__, and takes keywords of its own.
            is_class = inspect.isclass(target)
            signature = inspect.signature(partial(target.__init__, None) if is_class else target)
            given = self.kwargs | self.sizes
            try:
                signature.bind(**{k: v for k, v in given.items() if k != "spec_locked"})
            except TypeError as error:
                unknown = [name for name in given if name not in signature.parameters]
                hint = "pass its arguments as sizes= or kwargs="
                hint = did_you_mean(unknown[0], signature.parameters) if unknown else hint
                raise refusal(
                    f"cannot call {self.name}: {error}", hint, code="bad_argument"
                ) from None

    def first(self) -> EnvBase:
        """An env whose specs may be read. Learns what is user code, and how to build more."""
        env = self.instance
        if env is None:
            env = self._call(self.sizes)
            again = self._call(self.sizes)
            if written_by_user(core(again)) is written_by_user(core(env)):  # as from `lambda: env`
                self.instance, self.sizes = env, {}
            else:
                close(again)
        self.is_pettingzoo = bool(games_of(core(env)))
        for cls in type(written_by_user(core(env))).__mro__:
            is_wrapper = cls.__module__.startswith(_WRAPPERS)
            if not (is_wrapper or issubclass(EnvBase, cls) or issubclass(SerialEnv, cls)):
                functions = filter(inspect.isfunction, vars(cls).values())
                self.user.files.update(inspect.unwrap(f).__code__.co_filename for f in functions)
        self.user.files -= {inspect.getfile(EnvBase), inspect.getfile(SerialEnv)}
        varies = isinstance(env, Env) and env.batch_size and not why_no_twin(env)
        groups = env.layout.groups if varies else ()
        given = [size for name, size in self.sizes.items() if name not in groups]
        if varies and env.layout.envs not in given:
            self.sizes["envs"] = self._usual["envs"] = env.layout.envs
        if varies and all(name == "envs" or name in groups for name in self.sizes):
            self.resizable = [name for name in groups if name not in self.sizes]
            self._usual |= {name: env.layout.groups[name] for name in self.resizable}
        return env

    def build(self, sizes: Sizes) -> EnvBase:
        """A fresh env that runs in this process. The checks take the place of its preflight."""
        own = {name: size for name, size in sizes.items() if name not in self._usual}
        unasked = {
            name: size for name, size in sizes.items() if self._usual.get(name, size) != size
        }
        if self.instance is None and inspect.isclass(self._make):
            own, unasked = own | unasked, {}
        env = self._call(own) if self.instance is None else _replica(self.instance)
        if unasked:
            args, kwargs = arguments_with(env, **unasked)
            close(env)
            env = type(env)(*args, **kwargs)
        if self.instance is None and isinstance(core(env), ParallelEnv):
            built, env = env, _replica(env)
            close(built)
        for layer in layers(env):
            if isinstance(layer, Env):
                driver_of(layer.eager()).untried = False
        return env

    def _call(self, sizes: Sizes) -> EnvBase:
        start = time.perf_counter()
        env = self._make(**(self.kwargs | dict(sizes)))
        self.build_seconds = min(self.build_seconds or math.inf, time.perf_counter() - start)
        env = as_torchrl(env) if is_pettingzoo(env) else env
        if not isinstance(env, EnvBase):
            raise NotAnEnv(f"{self.name} returned {type(env).__name__}, not a TorchRL env")
        return env


class NotAnEnv(TypeError):
    """The caller's mistake, not the env's."""


def _copy_of(env: Any) -> Any:
    try:
        return copy.deepcopy(env)
    except Exception as error:
        raise NotAnEnv(
            f"the instance cannot be copied ({describe(error)}); pass a factory"
        ) from None


def _replica(env: EnvBase) -> EnvBase:
    if isinstance(env, SerialEnv | ParallelEnv):
        makers, options = env.create_env_fn, env.create_env_kwargs
        return SerialEnv(env.num_workers, makers, create_env_kwargs=options, device=env.device)
    try:
        if isinstance(env, TransformedEnv):
            return TransformedEnv(_replica(env.base_env), copy.deepcopy(env.transform.clone()))
        return copy.deepcopy(env)
    except Skip:
        raise
    except Exception as error:
        raise Skip(f"the instance cannot be copied ({describe(error)}); pass a factory") from None


def close(env: EnvBase) -> None:
    if isinstance(core(env), SerialEnv | ParallelEnv) and core(env).is_closed:
        return  # never started
    env.close()
