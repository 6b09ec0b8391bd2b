"""An env's own random stream, swapped in while its hooks run."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor


class Stream:
    """Holds generator states, not a `Generator`, which neither pickles for workers nor compiles."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.accelerated = device.type not in ("cpu", "meta")
        self.states: list[Tensor] = []  # drawn on first use, so copies of an unseeded env differ
        self._outer: list[Tensor] = []
        self._depth = 0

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
        self.states[: len(states)] = [s.cpu().clone() for s in states[: len(self.states)]]

    def rewind(self) -> None:
        """Take back what has been drawn since entering."""
        self._swap(self.states)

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
        if not self._depth:
            if not self.states:
                self.seed(None)
            self._outer = self._swap(self.states)
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self.states = self._swap(self._outer)
