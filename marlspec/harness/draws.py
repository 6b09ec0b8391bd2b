"""Logs an env's random draws, to tell a shifted random stream from a real dependence."""

from __future__ import annotations

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from marlspec._compat.tracing import Operation, watching
from marlspec.envs.drivers.random_state import accelerator_states, seed_torch
from marlspec.harness.snapshot import Snapshot

Draw = tuple[str, int]  # "torch" or "other", and a fingerprint
# These samplers reject some draws, so their inputs decide how much of the stream they use.
_REJECTING = ("poisson", "binomial", "_standard_gamma", "_sample_dirichlet")
_SHIFT = 101  # a prime, so that no random number is put to the same use one step later


def seed_globals(seed: int) -> None:
    seed_torch(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


@contextmanager
def noting_draws(env: object, into: list[Draw]) -> Iterator[None]:
    """Add to `into` a hash of the generator after each torch draw, and of any other that drew."""

    def note(operation: Operation) -> Any:
        result = operation.run()
        if operation.is_random:
            generator = operation.arguments.get("generator")
            state = torch.get_rng_state() if generator is None else generator.get_state()
            if generator is None and (others := accelerator_states()):
                state = torch.cat([state, *others])
            rates = operation.inputs if operation.name in _REJECTING else []
            seen = [tuple(rate.flatten().tolist()) for rate in rates]
            into.append(("torch", hash((state.numpy().tobytes(), *seen))))
        return result

    before = other_states(env)
    with watching(note):
        yield
    into.extend(("other", state) for state in sorted(other_states(env) - before))


def other_states(env: object) -> set[int]:
    """Hashes of the states of NumPy's and Python's generators, both global and the env's own."""
    states = [np.random.get_state(), random.getstate(), *_generators(env)]
    return {hash(pickle.dumps(state)) for state in states}


def shift_globals() -> None:
    """Advance NumPy's and Python's global generators, so that their next numbers are new."""
    np.random.random(_SHIFT)
    random.getrandbits(64 * _SHIFT)


def shift_generators(env: object, times: int = 1) -> None:
    """Advance the env's own generators, since a new seed may reach them only at a reset."""
    for generator in _generators(env):
        for _ in range(times * _SHIFT):
            generator.random()


def _generators(env: object) -> list[Any]:
    kinds = (np.random.Generator, np.random.RandomState, random.Random)
    held = (value for _, value in Snapshot({"env": env}).values() if isinstance(value, kinds))
    return [generator for generator in held if not isinstance(generator, random.SystemRandom)]
