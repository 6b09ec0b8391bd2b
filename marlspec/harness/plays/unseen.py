"""Tracks the events that happened in no play, so that no check has tested them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from marlspec.harness.snapshot import is_dense
from marlspec.layout.endings import TERMINATED
from marlspec.layout.validation.foreign import EnvSpecs, public
from marlspec.problems import Key, dotted

NAMED = 5  # the most options that one line lists


class Unseen:
    """Watches all plays of a report for constant rewards, no termination and illegal options."""

    def __init__(self) -> None:
        self._has_stepped = self._has_terminated = False
        self._rewards: dict[Key, float | None] = {}  # the only value so far; None once it varied
        self._illegal: dict[tuple[Key, int], Tensor | None] = {}  # [option], by key and their count

    def note(self, specs: EnvSpecs, values: Mapping[Key, Any], is_reset: bool) -> None:
        for key, value in values.items():
            if (leaf := specs.leaves.get(key)) is None or not (is_dense(value) and value.numel()):
                continue
            if leaf.kind == "action_mask" and value.ndim:
                if (
                    illegal := self._illegal.get(place := (key, value.shape[-1]), True)
                ) is not None:
                    illegal = ~value.reshape(-1, value.shape[-1]).any(0).cpu().bool() & illegal
                    self._illegal[place] = illegal if illegal.any() else None
            elif leaf.kind == "reward" and not is_reset:
                if key not in self._rewards:
                    self._rewards[key] = float(value.detach().flatten()[0])
                if (only := self._rewards[key]) is not None and (value != only).any():
                    self._rewards[key] = None
            elif key == TERMINATED and not self._has_terminated:
                self._has_terminated = bool(value.any())
        self._has_stepped |= not is_reset

    def lines(self, specs: EnvSpecs) -> Iterator[str]:
        for key, only in self._rewards.items():
            if only is not None:
                yield f"{dotted(public(key))} never varied: it was always {only:.3g}"
        if self._has_stepped and TERMINATED in specs.leaves and not self._has_terminated:
            yield "no episode terminated"
        for mask in specs.of("action_mask") if self._has_stepped else ():
            if (illegal := self._illegal.get((mask.key, mask.shape[-1]))) is not None:
                options = illegal.nonzero().flatten().tolist()
                listed = ", ".join(map(str, options[:NAMED]))
                more = f" and {len(options) - NAMED} more" if len(options) > NAMED else ""
                yield f"{dotted(public(mask.key))} never allowed option {listed}{more}"
