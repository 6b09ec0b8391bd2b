"""Runs a play with each env's values labelled, and finds an output with another env's label."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor

from marlspec._compat.env_base import tap
from marlspec._frames import Location
from marlspec._objects import Path
from marlspec.harness.findings import own_work
from marlspec.harness.labels.store import UNSURE
from marlspec.harness.labels.tracker import Tracker
from marlspec.harness.plays.factory import pools_rows
from marlspec.harness.plays.play import Play
from marlspec.harness.plays.player import Player
from marlspec.harness.plays.result import Capture
from marlspec.harness.snapshot import is_dense
from marlspec.harness.tester import EnvTester
from marlspec.layout.reading import base_of
from marlspec.layout.validation.foreign import reset_rows
from marlspec.layout.validation.tolerance import equal
from marlspec.problems import Key

LABEL_COST = 8  # steps that one labelled call costs


@dataclass(frozen=True)
class Leak:
    """The output `key` of env `row` was computed from another env's values.

    Attributes:
        is_by_reset: Whether the `location` first ran in a reset of only some envs.
        is_unsure: Whether those values may have dropped out again.
    """

    key: Key
    row: int
    when: str
    location: Location | None
    is_by_reset: bool
    is_unsure: bool
    is_info: bool

    @property
    def rank(self) -> tuple[bool, bool]:
        return self.is_unsure, self.is_info


class Labelled:
    """What the labels show in some `calls` of one play, numbered from 1.

    The inputs are labelled by their rows. With `by_size`, so are the random draws and the state,
    whose env axes are known only by their sizes.

    Attributes:
        leak: The first of the lowest rank.
    """

    def __init__(self, player: Player, calls: range, by_size: bool) -> None:
        env = base_of(player.env) if pools_rows(player.env) else player.env
        self.player, self.calls, self.by_size = player, calls, by_size
        self.tracker = Tracker(env.batch_size)
        self.tracker.labels_draws = by_size
        if env is not player.env:
            self.tracker.doubts["a transform pools the envs by design"] = None
        self.leak: Leak | None = None
        self._first_state: dict[Path, Any] = {}
        self._reset_lines: list[Location | None] = []
        for method in ("_reset", "_step"):
            tap(env, method, self._call)

    def _call(self, method: Any, given: TensorDictBase | None = None, **options: Any) -> Any:
        tracker, specs, call = self.tracker, self.player.shown, self.player.monitor.calls
        with own_work():
            if self.by_size and call == 2:
                self._first_state = self.player.snapshot().copied()
            inputs = specs.read(given) if given is not None and call in self.calls else {}
            for tensor in filter(is_dense, inputs.values()):
                tracker.store.label_rows(tensor)
            if self.by_size and call > 2 and call in self.calls:
                self._label_state()
        if call not in self.calls:
            return method(given, **options)
        rows, known = reset_rows(inputs, specs.batch_size), len(tracker.lines)
        with tracker.following():
            output = method(given, **options)
        with own_work():
            self._reset_lines += [] if rows is None else tracker.lines[known:]
            for leak in self._leaks(specs.read(output), rows):
                if self.leak is None or leak.rank < self.leak.rank:
                    self.leak = leak
        return output

    def _label_state(self) -> None:
        """Label what differs between envs and over time, unlike a list of the envs' numbers."""
        for path, x in self.player.snapshot().tensors().items():
            is_shared = self.tracker.store.is_batched(x) and equal(x, x.roll(1, 0))
            if not (is_shared or equal(x, self._first_state.get(path))):
                self.tracker.store.label_state(x.detach())

    def _leaks(self, outputs: dict[Key, Any], rows: Tensor | None) -> Iterator[Leak]:
        """Of a reset's outputs, TorchRL keeps only the `rows` that it restarts."""
        store, specs = self.tracker.store, self.player.shown
        for key in specs.ranked({key: None for key in outputs if key in specs.leaves}):
            if not (is_dense(value := outputs[key]) and store.is_batched(value) and value.numel()):
                continue
            labels = store.of(value).reshape(*store.batch, -1)
            is_stray = store.foreign(labels) != 0
            if rows is not None:
                is_stray &= rows.numpy(force=True)[..., None]
            if is_stray.any():
                is_unsure = bool((labels[is_stray] & UNSURE).all())
                line = self.tracker.line_in(labels[is_stray])
                row, when = int(is_stray.any(-1).argmax()), self.player.monitor.when
                is_by_reset = line in self._reset_lines
                # Python may have chosen rows of a pool of starts, which belong to no env.
                is_unsure |= is_by_reset and bool(self.tracker.reads)
                yield Leak(key, row, when, line, is_by_reset, is_unsure, specs.is_info(key))


def labelled(tester: EnvTester, play: Play, calls: range, by_size: bool = True) -> Labelled | None:
    """Run the play to the last of these calls, or to a leak. None if the env fails before that."""
    with tester.player(play.sizes, Capture(keep="flags"), play.seed) as player:
        result = Labelled(player, calls, by_size)
        for frame in player.perform(play):
            if (result.leak and not any(result.leak.rank)) or frame.call >= calls[-1]:
                break
        return None if player.monitor.halted else result
    return None
