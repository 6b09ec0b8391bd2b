"""An env's own random stream, swapped in while its hooks run."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor


class RandomState:
    """Holds generator states, not a `Generator`, which neither pickles for workers nor compiles.

    A `with` block draws from them. If it raises, its draws are taken back.
    """

    def __init__(self, device: torch.device, is_own: bool = True) -> None:
        self.device, self.is_own = device, is_own  # if not, a block draws from torch's generator
        self.accelerated = device.type not in ("cpu", "meta")
        self.states: list[Tensor] = []  # drawn on first use, so copies of an unseeded env differ
        self._outer: list[Tensor] = []
        self._depth = 0
        self.counts = False  # set within a block whose draws must stand even if it raises

    def seed(self, seed: int | None) -> None:
        # Hashed, or a policy under torch.manual_seed(seed) would draw the env's own numbers.
        entropy = None if seed is None else int(seed) % 2**64
        hashed = int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0])
        devices = ["cpu", self.device][: 1 + self.accelerated]
        self.states = [torch.Generator(d).manual_seed(hashed).get_state() for d in devices]  # type: ignore[arg-type]

    def resume(self, states: list[Tensor]) -> None:
        """Go on from saved states, which may come from another device."""
        if states:
            self.seed(hash(tuple(states[0].tolist())))
        saved = [state.cpu().clone() for state in states[: len(self.states)]]
        self.states = saved + self.states[len(saved) :]

    def branch(self) -> RandomState:
        """Another stream that follows from this one, and leaves it as it is."""
        other = RandomState(self.device)
        other.seed(hash(tuple(self.states[0].tolist())) if self.states else None)
        return other

    def _swap(self, states: list[Tensor]) -> list[Tensor]:
        generator = torch.default_generator
        previous = [generator.get_state()]
        generator.set_state(states[0])
        if self.accelerated:
            module = torch.get_device_module(self.device)
            previous.append(module.get_rng_state(self.device))
            module.set_rng_state(states[1], self.device)
        return previous

    def __enter__(self) -> None:
        if self.is_own and not self._depth:
            if not self.states:
                self.seed(None)
            self._outer, self.counts = self._swap(self.states), False
        self._depth += 1

    def __exit__(self, error: object, *_: object) -> None:
        self._depth -= 1
        if self.is_own and not self._depth:
            drawn = self._swap(self._outer)
            if error is None or self.counts:
                self.states = drawn
