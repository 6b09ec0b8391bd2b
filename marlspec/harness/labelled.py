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
from marlspec.harness.labels.store import MAY_CANCEL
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
        may_cancel: Whether those values may have dropped out again.
    """

    key: Key
    row: int
    when: str
    location: Location | None
    is_by_reset: bool
    may_cancel: bool
    is_info: bool

    @property
    def rank(self) -> tuple[bool, bool]:
        return self.may_cancel, self.is_info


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
        self.leak: Leak | None = None
        self._first_state: dict[Path, Tensor] = {}
        self._reset_lines: list[Location | None] = []
        for method in ("_reset", "_step"):
            tap(env, method, self._call)

    def _call(self, method: Any, given: TensorDictBase | None = None, **options: Any) -> Any:
        tracker, specs, call = self.tracker, self.player.shown, self.player.monitor.calls
        with own_work():
            if self.by_size and call == 2:
                self._first_state = {path: x.detach().clone() for path, x in self._state()}
            inputs = specs.read(given) if given is not None and call in self.calls else {}
            for tensor in filter(is_dense, (*inputs.values(), *self._varying_state(call))):
                tracker.store.label_rows(tensor)
        if call not in self.calls:
            return method(given, **options)
        rows, known = reset_rows(inputs, specs.batch_size), len(tracker.lines)
        # A reset of some envs may rightly hand them the first rows of a draw.
        tracker.labels_draws = self.by_size and rows is None
        with tracker.following():
            output = method(given, **options)
        with own_work():
            self._reset_lines += [] if rows is None else tracker.lines[known:]
            for leak in self._leaks(specs.read(output), rows):
                if self.leak is None or leak.rank < self.leak.rank:
                    self.leak = leak
        return output

    def _state(self) -> Iterator[tuple[Path, Tensor]]:
        tensors = self.player.snapshot().tensors().items()
        return ((path, x) for path, x in tensors if self.tracker.store.is_batched(x))

    def _varying_state(self, call: int) -> Iterator[Tensor]:
        """The state that differs between envs and over time, unlike a list of the envs' numbers."""
        for path, x in self._state() if self.by_size and call > 2 and call in self.calls else ():
            if not (equal(x, self._first_state.get(path)) or equal(x, x.roll(1, 0))):
                yield x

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
                may_cancel = bool((labels[is_stray] & MAY_CANCEL).all())
                line = self.tracker.line_in(labels[is_stray])
                row, when = int(is_stray.any(-1).argmax()), self.player.monitor.when
                yield Leak(
                    key, row, when, line, line in self._reset_lines, may_cancel, specs.is_info(key)
                )


def labelled(tester: EnvTester, play: Play, calls: range, by_size: bool = True) -> Labelled | None:
    """Run the play to the last of these calls, or to a leak. None if the env fails before that."""
    with tester.player(play.sizes, Capture(keep="flags"), play.seed) as player:
        result = Labelled(player, calls, by_size)
        for frame in player.perform(play):
            if (result.leak and not any(result.leak.rank)) or frame.call >= calls[-1]:
                break
        return None if player.monitor.halted else result
    return None
