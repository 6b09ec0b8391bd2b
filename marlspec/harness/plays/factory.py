"""Builds fresh copies of the env under check, at the author's sizes or at others."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import closing, suppress
from functools import cached_property, partial
from typing import Any, TypeAlias

from torch import nn
from torchrl.envs import EnvBase, ParallelEnv, SerialEnv, TransformedEnv, transforms

from marlspec._compat.env_base import workers_of
from marlspec._objects import Path, spelt
from marlspec.envs.drivers.eager import driver_of
from marlspec.envs.env import Env
from marlspec.envs.preflight import arguments_with, why_count_is_fixed
from marlspec.envs.rules import rules_of
from marlspec.harness.findings import Skip
from marlspec.harness.plays.imported import as_torchrl, is_game, written_by_user
from marlspec.harness.plays.play import Sizes
from marlspec.harness.snapshot import OWN, Link, Snapshot
from marlspec.layout.reading import base_of
from marlspec.layout.validation.foreign import EnvSpecs
from marlspec.layout.validation.tolerance import equal
from marlspec.layout.wrappers import innermost
from marlspec.problems import Key, SpecError, bad_argument, describe, did_you_mean
from marlspec.report.facts import known_promises

Keywords = Mapping[str, Any]
Target: TypeAlias = EnvBase | Callable[..., EnvBase]
COPIES = 12  # A constructor's coin toss falls the same way in so many once in thousands of runs.
PLAYED_STEPS = 8  # Enough to change the counters and buffers that play changes.
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
# TorchRL's transforms that pool rows, or use time or chance, by design. Older releases lack some.
_NAMES = (
    "VecNorm",
    "VecNormV2",
    "TrajCounter",
    "Timer",
    "NoopResetEnv",
    "RandomTruncationTransform",
)
_POOLING = [getattr(transforms, name) for name in _NAMES if hasattr(transforms, name)]


def name_of(target: Any) -> str:
    if is_game(target):
        return str(target)  # its class is usually a wrapper
    target = target.func if isinstance(target, partial) else target
    return str(
        target.__name__
        if inspect.isroutine(target) or inspect.isclass(target)
        else type(target).__name__
    )


def layers(env: EnvBase) -> Iterator[EnvBase]:
    """Yield the env, and then every env that it wraps."""
    yield env
    if isinstance(env, TransformedEnv):
        yield from layers(env.base_env)
    elif isinstance(env, SerialEnv):
        for worker in workers_of(env):
            yield from layers(worker)


def transforms_of(env: EnvBase) -> list[nn.Module]:
    return list(env.transform.modules()) if isinstance(env, TransformedEnv) else []


def authored(env: EnvBase) -> list[Any]:
    """The objects whose classes the user wrote, beneath any transforms, wrappers and workers."""
    base = innermost(env)
    if isinstance(base, SerialEnv):
        return [owner for worker in workers_of(base) for owner in authored(worker)]
    return [written_by_user(base)]


def declarations(env: EnvBase) -> tuple[list[str], bool]:
    """The promises of the env's `authored` objects, and whether any of them has rules."""
    base = innermost(env)
    # The caller's own workers are never started.
    replica = _replica(base) if isinstance(base, SerialEnv | ParallelEnv) else None
    try:
        owners = authored(env if replica is None else replica)
        promises = [known_promises(owner.promises) for owner in owners if isinstance(owner, Env)]
        return [name for names in promises for name in names], any(map(rules_of, owners))
    finally:
        if replica is not None:
            discard(replica)


def pools_rows(env: EnvBase) -> bool:
    return any(isinstance(part, (*_POOLING, *BATCH_NORMS)) for part in transforms_of(env))


class EnvFactory:
    """Builds the env.

    Attributes:
        sizes: The keywords that may vary, at the author's values.
        instance: The caller's own env, which is copied and never run.
        given_game: The caller's own env, if it is a PettingZoo or Gymnasium one.
        resizable: The groups that `build` can resize though `sizes=` does not name them.
        disowned: Observations that were presumed to be masks, and have turned out not to be.
        heeds_lookalikes: Whether any flags shaped like an action mask are treated as one.
        named_sizes: The layout's other named sizes, which `build` can change too.
    """

    def __init__(self, target: Target, sizes: Keywords | None, kwargs: Keywords | None) -> None:
        self.name, self.sizes, self.kwargs = name_of(target), Sizes(sizes or {}), dict(kwargs or {})
        self.instance = target if isinstance(target, EnvBase) else None
        self.resizable: Collection[str] = ()
        self.disowned: set[Key] = set()
        self.heeds_lookalikes = False
        self.named_sizes: dict[str, int] = {}
        self.given_game: Any = None
        self._make: Callable[..., Any] = target
        self._usual: dict[str, Any] = {}  # the sizes that `build` can change though not given
        if is_game(target):
            self._refuse_sizes()
            self.given_game = target
            self._make = target = partial(_copy_of, target)
        self._check_call(target)

    def _refuse_sizes(self) -> None:
        if self.sizes or self.kwargs:
            hint = "pass the class, or a function that builds the env"
            raise bad_argument("an instance cannot be rebuilt with sizes", hint)

    def _check_call(self, target: Any) -> None:
        if self.instance is not None:
            self._refuse_sizes()
        if not callable(target):
            message = f"expected an env, its class or a factory, got {type(target).__name__}"
            raise bad_argument(message, "pass one of those")
        for name, size in self.sizes.items():
            counts = size if isinstance(size, tuple) else [size]
            if not all(type(count) is int and count > 0 for count in counts):
                hint = "pass other arguments of the constructor as kwargs="
                raise bad_argument(f"the size {name}={size!r} is not a count", hint)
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
                raise bad_argument(f"cannot call {self.name}: {error}", hint) from None

    def first(self) -> EnvBase:
        """Build an env whose specs may be read, and learn from it how to build more."""
        env = self.instance
        if env is None:
            env = self._call(self.sizes)
            again = env if inspect.isclass(self._make) else self._call(self.sizes)
            is_kept = written_by_user(base_of(again)) is written_by_user(base_of(env))
            if is_kept and not inspect.isclass(self._make):  # as by `lambda: env`
                self.instance = env
                self.sizes.clear()
            elif again is not env:
                discard(again)
        varies = isinstance(env, Env) and env.batch_size and not why_count_is_fixed(env)
        groups = env.layout.groups if varies else ()
        given = [size for name, size in self.sizes.items() if name not in groups]
        if varies and env.layout.envs not in given:
            self.sizes["envs"] = self._usual["envs"] = env.layout.envs
        if varies and all(name == "envs" or name in groups for name in self.sizes):
            self.resizable = [name for name in groups if name not in self.sizes]
            self._usual |= {name: env.layout.groups[name] for name in self.resizable}
            known = {"envs", *groups}
            self.named_sizes = {k: n for k, n in env.layout.sizes.items() if k not in known}
            self._usual |= self.named_sizes
        return env

    def build(self, sizes: Keywords, first_seed: int = 0) -> EnvBase:
        """A fresh env that runs in this process. The checks take the place of its preflight."""
        own = {name: size for name, size in sizes.items() if name not in self._usual}
        unasked = {
            name: size for name, size in sizes.items() if self._usual.get(name, size) != size
        }
        if self.instance is None and inspect.isclass(self._make):
            own, unasked = own | unasked, {}
        env = self._call(own, first_seed) if self.instance is None else _replica(self.instance)
        if unasked:
            args, kwargs = arguments_with(env, **unasked)
            discard(env)
            env = type(env)(*args, **kwargs)
        if self.instance is None and isinstance(base_of(env), ParallelEnv):
            built, env = env, _replica(env)
            discard(built)
        for layer in layers(env):
            if isinstance(layer, Env):
                driver_of(layer.eager()).untried = False
        return env

    @property
    def call(self) -> str:
        """Python code that builds the env, with "..." for arguments that cannot be written."""
        make = self._make
        if self.instance is not None and isinstance(self.instance, Env):
            args, kwargs = arguments_with(self.instance)
        elif isinstance(make, partial):
            args, kwargs = make.args, make.keywords | self.kwargs
        else:
            args, kwargs = (), self.kwargs
        if not self.name.isidentifier():  # a lambda
            return "...  # your env"
        given = [*map(_written, args), *(f"{name}={_written(x)}" for name, x in kwargs.items())]
        return f"{self.name}({', '.join(given)})"

    def make(self) -> Any:
        """What the user's factory returns, before it is converted to a TorchRL env."""
        return self._make(**self.kwargs)

    @cached_property
    def why_copies_differ(self) -> str:
        """Why copies of the given game cannot be checked in its place; empty if they can.

        Many of those libraries' envs copy themselves by calling their constructor again.
        """
        if self.given_game is None:
            return ""
        given, fresh = _settings(self.given_game), _settings(self.make())
        lost = [path for path, value in given.items() if not equal(value, fresh.get(path))]
        # What the constructor draws, and what play changes, is not the user's setting.
        for other in self._settings_of_copies() if lost else ():
            if not (lost := [path for path in lost if equal(other.get(path), fresh.get(path))]):
                break
        if not lost:
            return ""
        return (
            "copying the instance calls its constructor again, which loses its attribute "
            f"{spelt(lost[0][1:])!r}; pass a function that builds the env as you have it"
        )

    def _settings_of_copies(self) -> Iterator[dict[Path, Any]]:
        """The attributes of one copy after its reset and after play, then of fresh copies."""
        game = self.make()
        # The checks will report an env that fails.
        with suppress(Exception), closing(_imported(game, 0, "off")) as env:
            yield _settings(game)
            env.rollout(PLAYED_STEPS)
            yield _settings(game)
        yield from (_settings(self.make()) for _ in range(COPIES))

    def specs_of(self, env: EnvBase) -> EnvSpecs:
        specs = EnvSpecs(env)
        for mask in self.disowned.intersection(specs.leaves):
            specs.disown(mask)
        if self.heeds_lookalikes:
            specs.heed_lookalikes()
        return specs

    def _call(self, sizes: Keywords, first_seed: int = 0) -> EnvBase:
        env = self._make(**(self.kwargs | dict(sizes)))
        if is_game(env):
            # Values are left to the monitor, so that play goes on after one that does no harm.
            return _imported(env, first_seed, "shapes")
        if not isinstance(env, EnvBase):
            message = f"{self.name} returned {type(env).__name__}, which is no env"
            raise _wrong_call(
                message,
                "return a TorchRL or Gymnasium env, or a PettingZoo one with possible_agents",
            )
        return env


class NotAnEnv(SpecError):
    """The caller's mistake, not the env's."""


def _written(value: Any) -> str:
    text = repr(value)
    return text if len(text) < 80 and text.isprintable() and not text.startswith("<") else "..."


def _wrong_call(message: str, hint: str) -> NotAnEnv:
    return NotAnEnv(bad_argument(message, hint).problems)


def _imported(game: Any, first_seed: int, validate: str) -> EnvBase:
    try:
        return as_torchrl([game], first_seed=first_seed, validate=validate)
    except SpecError as error:
        if error.problems[0].code == "bad_argument":
            raise NotAnEnv(error.problems) from None
        raise


def _settings(game: Any) -> dict[Path, Any]:
    """Copies of a game's attributes. Links are left out, since copying may unshare objects."""
    copied = Snapshot({OWN: game}).copied()
    return {path: value for path, value in copied.items() if not isinstance(value, Link)}


def _copy_of(env: Any) -> Any:
    try:
        return copy.deepcopy(env)
    except Exception as error:
        message = f"the instance cannot be copied ({describe(error)})"
        raise _wrong_call(message, "pass a factory") from None


def _replica(env: EnvBase) -> EnvBase:
    if isinstance(env, SerialEnv | ParallelEnv):
        makers, options = env.create_env_fn, env.create_env_kwargs
        return SerialEnv(env.num_workers, makers, create_env_kwargs=options, device=env.device)
    try:
        if isinstance(env, TransformedEnv):
            return TransformedEnv(_replica(env.base_env), copy.deepcopy(env.transform.clone()))
        base = innermost(env)  # copying a ParallelEnv would close it
        twins = {id(base): _replica(base)} if isinstance(base, ParallelEnv) else {}
        return copy.deepcopy(env, twins)
    except Skip:
        raise
    except Exception as error:
        raise Skip(f"the instance cannot be copied ({describe(error)}); pass a factory") from None


def close(env: EnvBase) -> None:
    if isinstance(base_of(env), SerialEnv | ParallelEnv) and base_of(env).is_closed:
        return  # never started
    env.close()


def discard(env: EnvBase) -> None:
    """Close an env that was never played. If closing fails, the first play will report that."""
    with suppress(Exception, SystemExit):
        close(env)
