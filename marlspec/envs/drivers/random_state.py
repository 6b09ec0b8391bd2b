"""An env's own random stream, swapped in while its hooks run."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor


class RandomState:
    """Holds generator states, not a `Generator`, which neither pickles for workers nor compiles.

    A `with` block draws from them. If it raises, its draws are taken back.
    """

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
        saved = [state.cpu().clone() for state in states[: len(self.states)]]
        self.states = saved + self.states[len(saved) :]

    def keep(self) -> None:
        """Count what has been drawn since entering, even if an error follows."""
        self.states = self._read()

    def _read(self) -> list[Tensor]:
        states = [torch.default_generator.get_state()]
        if self.accelerated:
            states.append(torch.get_device_module(self.device).get_rng_state(self.device))
        return states

    def _write(self, states: list[Tensor]) -> None:
        torch.default_generator.set_state(states[0])
        if self.accelerated:
            torch.get_device_module(self.device).set_rng_state(states[1], self.device)

    def __enter__(self) -> None:
        if not self._depth:
            if not self.states:
                self.seed(None)
            self._outer = self._read()
            self._write(self.states)
        self._depth += 1

    def __exit__(self, error: object, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            if error is None:
                self.keep()
            self._write(self._outer)
