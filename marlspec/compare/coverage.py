"""What was compared and how often, so that agreeing on nothing does not look like a pass."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from marlspec.envs.episodes import Values
from marlspec.harness.states.transitions import by_row
from marlspec.layout.endings import DONE
from marlspec.layout.leaves import Kind, Leaf
from marlspec.layout.validation.foreign import public
from marlspec.problems import Key, Problem, dotted

FEW = 6  # a reward with at most so many values has them listed, so that a missing one shows
_EVENTS = {"reward": "not zero", "flag": "true", "action_mask": "with an option forbidden"}


class Coverage:
    def __init__(self, kinds: Mapping[Key, Kind]) -> None:
        self.kinds, self.steps, self.starts = kinds, 0, 0
        self._compared, self._eventful = Counter[Key](), Counter[Key]()
        self._least: Values = {}  # [element], as is `_most`
        self._most: Values = {}
        self._paid: dict[Key, set[str]] = {}

    @classmethod
    def of(cls, leaves: Iterable[Leaf]) -> Coverage:
        return cls({leaf.key: leaf.kind for leaf in leaves})

    @property
    def keys(self) -> list[Key]:
        return [key for key in self.kinds if self._compared[key]]

    def note(self, theirs: Values, rows: int) -> None:
        """Count the outputs of `rows` steps, as `[row, ...]`. NaN marks what was not compared."""
        self.steps += rows
        for key, value in theirs.items():
            if key not in self.kinds or not value.numel():
                continue
            value = by_row(value).double()
            self._compared[key] += int((~value.isnan()).any(1).sum())
            usual = 1 if self.kinds[key] == "action_mask" else 0
            self._eventful[key] += int((value.nan_to_num(usual) != usual).any(1).sum())
            if (
                self.kinds[key] == "reward"
                and len(paid := self._paid.setdefault(key, set())) <= FEW
            ):
                paid.update(f"{x + 0:.4g}" for x in value.unique()[:100].tolist())
            least = value.nan_to_num(torch.inf).amin(0)
            most = value.nan_to_num(-torch.inf).amax(0)
            if key in self._least and self._least[key].shape != least.shape:  # its length varies
                least, most = torch.zeros(1), torch.ones(1)
            self._least[key] = least.minimum(self._least.get(key, least))
            self._most[key] = most.maximum(self._most.get(key, most))

    def note_batch(self, outputs: Values, batch: torch.Size) -> None:
        """Like `note`, for one step of a batched env."""
        own = {key: value for key, value in outputs.items() if value.shape[: len(batch)] == batch}
        rows = batch.numel()
        self.note({k: v.reshape(rows, *v.shape[len(batch) :]) for k, v in own.items()}, rows)

    def _varies(self, key: Key) -> bool:
        least, most = self._least[key], self._most[key]
        if self.kinds[key] == "observation":  # agreeing on a fixed map does mean something
            return bool(most.max() > least.min())
        return bool((most > least).any())

    def lines(self) -> Iterator[str]:
        yield f"{self.steps:,} steps" + (f" and {self.starts:,} starts" if self.starts else "")
        for key in self.keys:
            event = _EVENTS.get(self.kinds[key])
            often = f", {event} in {self._eventful[key]:,}" if event else ""
            if 0 < len(paid := self._paid.get(key, ())) <= FEW:
                often = f" (only ever {', '.join(sorted(paid, key=float))}){often}"
            yield f"{dotted(public(key))} in {self._compared[key]:,} steps{often}"

    def problems(self) -> Iterator[Problem]:
        """A warning for each output that never varied.

        Of the flags, only `done` counts, since in many games no episode terminates or no agent
        dies.
        """
        for key in self.keys:
            is_flag = self.kinds[key] in ("flag", "alive")
            if not (self._varies(key) or (is_flag and key != DONE)):
                only = _only(self._most[key], self.kinds[key] in ("flag", "action_mask"))
                message = f"it was {only} in all {self._compared[key]:,} steps, so it shows little"
                hint = "pass a policy= that reaches its events, more seconds=, or easier settings"
                yield Problem("never_compared", message, public(key), hint, "warning")


def _only(values: Tensor, is_flag: bool) -> str:
    if (values != values[0]).any():
        return "the same"
    return str(bool(values[0])) if is_flag else f"{values[0]:.6g}"
