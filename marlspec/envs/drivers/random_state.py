"""An env's own random stream, and its device, which are torch's defaults while its hooks run."""

from __future__ import annotations

import os
import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import has_torch_function

from marlspec.problems import bad_argument

PATIENCE = 120  # seconds; longer than any step or compile of one, so only a deadlock lasts so long
_CPU = torch.default_generator
_ANY_TENSOR = (torch.empty(0, device="cpu"),)


class _GeneratorLock:
    """All threads share torch's default generator, so they take turns with it."""

    def __init__(self) -> None:
        self.lock = threading.RLock()

    def __enter__(self) -> None:
        if not self.lock.acquire(True, PATIENCE):
            message = f"another thread has held torch's generator for {PATIENCE} s; a hook or a "
            message += "policy may be waiting for this thread's env"
            raise bad_argument(message, "set own_random_stream = False in the envs' classes")

    def __exit__(self, *_: object) -> None:
        self.lock.release()


GENERATOR_LOCK = _GeneratorLock()
if hasattr(os, "register_at_fork"):  # the thread that holds the lock does not exist in a child
    os.register_at_fork(after_in_child=GENERATOR_LOCK.__init__)  # type: ignore[misc]


def default_device(device: torch.device) -> AbstractContextManager[Any]:
    """A context that makes it torch's default. That slows every call, so only if it is not yet."""
    if device.type == "cpu" and not has_torch_function(_ANY_TENSOR):
        return nullcontext()
    return nullcontext() if torch.get_default_device() == device else device


def started_accelerator() -> Any:
    """Its module, such as `torch.cuda`. None if reading its generators would start it."""
    if (device := torch.accelerator.current_accelerator()) is None:
        return None
    module: Any = torch.get_device_module(device)
    return module if getattr(module, "is_initialized", module.is_available)() else None


def accelerator_states() -> list[Tensor]:
    """The state of each of its devices' default generators."""
    module = started_accelerator()
    return [module.get_rng_state(i) for i in range(module.device_count())] if module else []


def set_accelerator_states(states: list[Tensor]) -> None:
    """They may come from a machine with more devices, or from another kind of accelerator."""
    for i, (new, old) in enumerate(zip(states, accelerator_states())):
        if getattr(new, "shape", None) == getattr(old, "shape", None):
            started_accelerator().set_rng_state(new, i)


def seed_torch(seed: int) -> None:
    """As `torch.manual_seed`, which also leaves the seed for an accelerator that starts later."""
    torch.default_generator.manual_seed(seed)
    if module := started_accelerator():
        getattr(module, "manual_seed_all", module.manual_seed)(seed)


class RandomState:
    """Holds generator states, not a `Generator`, which neither pickles for workers nor compiles.

    A `with` block draws from them, and makes its tensors on the `device`. If it raises, its draws
    are taken back.
    """

    def __init__(self, device: torch.device, is_own: bool = True) -> None:
        self.device, self.is_own = device, is_own  # if not, a block draws from torch's generator
        self.is_cpu, self.accelerated = device.type == "cpu", device.type not in ("cpu", "meta")
        self.states: list[Tensor] = []  # drawn on first use
        self.is_seeded = False  # if not, a copy of the env gets a stream of its own
        self._outer: list[Tensor] = []
        self._depth = 0
        self._placing: Any = None
        self.counts = False  # set within a block whose draws must stand even if it raises

    def seed(self, seed: int | None) -> None:
        # Hashed, or a policy under torch.manual_seed(seed) would draw the env's own numbers.
        entropy = None if seed is None else int(seed) % 2**64
        hashed = int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0])
        devices = ["cpu", self.device][: 1 + self.accelerated]
        self.states = [torch.Generator(d).manual_seed(hashed).get_state() for d in devices]  # type: ignore[arg-type]
        self.is_seeded = seed is not None

    def resume(self, states: list[Tensor]) -> None:
        """Go on from saved states, which may come from another device."""
        if states:
            self.seed(hash(tuple(states[0].tolist())))
        for i, (saved, own) in enumerate(zip(states, self.states)):
            self.states[i] = saved.cpu().clone() if len(saved) == len(own) else own

    def branch(self) -> RandomState:
        """Another stream that follows from this one, and leaves it as it is."""
        other = RandomState(self.device)
        other.seed(hash(tuple(self.states[0].tolist())) if self.states else None)
        return other

    def __enter__(self) -> None:
        """Every step passes here and through `__exit__`, so on the CPU they make few calls."""
        if not self._depth:
            if self.is_own:
                if not self.states:
                    self.seed(None)
                if not GENERATOR_LOCK.lock.acquire(False):
                    GENERATOR_LOCK.__enter__()
                self._outer, self.counts = [_CPU.get_state()], False
                _CPU.set_state(self.states[0])
                if self.accelerated:
                    self._outer.append(self._swap_on_device(self.states[1]))
            if not self.is_cpu or has_torch_function(_ANY_TENSOR):
                self._placing = default_device(self.device)
                self._placing.__enter__()
        self._depth += 1

    def __exit__(self, error: object, value: object, traceback: object) -> None:
        self._depth -= 1
        if self._depth:
            return
        if self._placing is not None:
            self._placing = self._placing.__exit__(None, None, None)
        if self.is_own:
            drawn = [_CPU.get_state()]
            _CPU.set_state(self._outer[0])
            if self.accelerated:
                drawn.append(self._swap_on_device(self._outer[1]))
            GENERATOR_LOCK.lock.release()
            if error is None or self.counts:
                self.states = drawn

    def _swap_on_device(self, state: Tensor) -> Tensor:
        module = torch.get_device_module(self.device)
        previous: Tensor = module.get_rng_state(self.device)
        module.set_rng_state(state, self.device)
        return previous
