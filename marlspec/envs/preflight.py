"""A trial reset and step before the first real reset: on a copy, and at another env count."""

from __future__ import annotations

import copy
import inspect
import itertools
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from marlspec.envs.drivers.eager import driver_of
from marlspec.envs.drivers.random_state import (
    GENERATOR_LOCK,
    accelerator_states,
    default_device,
    set_accelerator_states,
)
from marlspec.problems import SpecError, refusal


@contextmanager
def keeping_torch_state() -> Iterator[None]:
    """Leave torch's default generators as they were. It starts no accelerator."""
    with GENERATOR_LOCK:
        on_cpu, others = torch.get_rng_state(), accelerator_states()
    try:
        yield
    finally:
        with GENERATOR_LOCK:
            torch.set_rng_state(on_cpu)
            set_accelerator_states(others)


@contextmanager
def keeping_random_state() -> Iterator[None]:
    """Leave the global generators of torch, NumPy and Python as they were."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with keeping_torch_state():
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def preflight(env: Any, reset_options: dict[str, Any]) -> None:
    """Raise what a first step would. The preflight runs again until it has passed."""
    driver = driver_of(env)
    try:
        with GENERATOR_LOCK if env.own_random_stream else nullcontext(), keeping_random_state():
            _try_copy(env, reset_options)
            _try_other_count(env)
    except BaseException:
        driver.untried = True
        raise
    driver.untried = False


def _try_copy(env: Any, reset_options: dict[str, Any]) -> None:
    try:
        # The specs are large, and a trial only reads them.
        trial = copy.deepcopy(env, {id(s): s for s in (env.input_spec, env.output_spec)})
    except Exception:  # a simulator's handle: try the env itself, then rewind it
        with driver_of(env).rewinding(env):
            _try(env, reset_options)
    else:
        trial.is_closed = True  # or its __del__ closes what it shares with the env
        _try(trial, reset_options)


def _try(env: Any, reset_options: dict[str, Any]) -> None:
    driver_of(env).untried = False
    with torch.no_grad(), default_device(env.device):
        data, driver = env.rand_action(env._reset(None, **reset_options)), driver_of(env)
        env._step(data)
        actions = driver.plan.action_tree.read(data, {})
        driver.dynamics(env, driver.plan).try_out(driver.carry, actions)


def _try_other_count(env: Any) -> None:
    """Equal sizes hide swaps and broadcasts, so try an env count that equals no other axis."""
    counts = tuple(env.batch_size)
    others = {a.size for leaf in env.layout.tensors.values() for a in leaf.axes if a.role != "env"}
    if not any(n > 1 and (n in others or counts.count(n) > 1) for n in counts):
        return
    unused = (n for n in itertools.count(3) if n not in others and n not in counts)
    distinct = tuple(itertools.islice(unused, len(counts)))
    envs = distinct[0] if len(counts) == 1 else distinct
    reason = why_count_is_fixed(env)
    if not reason and (error := _error_at(env, envs)):
        if _error_at(env, env.layout.envs) is None:
            raise _hidden_fault(env, envs, error) from error
        reason = f"a second env built from the same arguments fails with {error!r}"
    if reason:
        warnings.warn(
            f"{type(env).__name__} has {env.layout.envs} envs, the size of another axis, which "
            f"hides swapped axes. Preflight could not try another count: {reason}. "
            "Run ms.check on it, and pass preflight=False to silence this.",
            stacklevel=2,
        )


def arguments_with(env: Any, **sizes: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The env's constructor arguments with `sizes` put in, or a TypeError if it takes none."""
    args, kwargs = env.__marlspec_arguments__
    signature = inspect.signature(type(env).__init__)
    positions = list(signature.parameters)[1 : len(args) + 1]
    args = tuple(sizes.pop(name, value) for name, value in itertools.zip_longest(positions, args))
    signature.bind(env, *args, **(kwargs | sizes))
    return args, kwargs | sizes


def why_count_is_fixed(env: Any) -> str:
    """Why the env cannot be built again with another env count; empty if it can."""
    try:
        args, kwargs = arguments_with(env, envs=None)
    except TypeError:
        return "its constructor takes no envs= keyword"
    for value in (*args, *(v for name, v in kwargs.items() if name not in env.layout.groups)):
        shape = (len(value),) if isinstance(value, list) else getattr(value, "shape", ())
        if tuple(shape)[:1] == env.batch_size[:1]:
            return "one of its arguments may hold a value for each env"
    return ""


def _error_at(env: Any, envs: Any) -> Exception | None:
    """What a trial raises in the env when that is built again with this env count."""
    args, kwargs = arguments_with(env, envs=envs)
    rebuilt = None
    try:
        _try(rebuilt := type(env)(*args, **kwargs), {})
    except Exception as error:
        return error
    finally:
        if rebuilt is not None:
            rebuilt.close()
    return None


def _hidden_fault(env: Any, envs: Any, error: Exception) -> SpecError:
    context = f"with envs={envs}; envs={env.layout.envs} hides it by matching another axis"
    if isinstance(error, SpecError):
        return SpecError(
            replace(p, context=f"{p.context}, {context}".lstrip(", ")) for p in error.problems
        )
    hint = "look for a missing keepdim or unsqueeze, or a hard-coded size"
    message = f"{type(env).__name__} raised {type(error).__name__}: {error}"
    return refusal(message, hint, code="size_dependent", context=context)
