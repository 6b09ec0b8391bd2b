"""What running a play gives: a frame for each reset and step, and any faults."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from marlspec._objects import Path
from marlspec.harness.draws import Draw
from marlspec.harness.plays.actions import Actions
from marlspec.harness.plays.play import Play
from marlspec.harness.tape.tape import Tape, Value
from marlspec.layout.leaves import Leaf
from marlspec.layout.validation.foreign import EnvSpecs
from marlspec.problems import Key, Problem

WIDE = 256  # values for one agent, above which an output is condensed; pictures have more
SUMS = 64  # enough to tell which part of a picture has changed
BLOCK = 2**16  # values widened at a time; large temporaries between kept frames fragment the heap
BRIEF = ("flag", "reward", "action_mask")  # the kinds of output that every frame holds


@dataclass(frozen=True)
class Capture:
    """What a run collects. Each item costs time or memory, so ask only for what you read.

    Attributes:
        outputs: Whether raw outputs are validated, and watched for being overwritten.
        keep: The outputs that a frame holds. "flags" is the flags, rewards and masks. "sums"
            adds one number for each other output. "condensed" is all outputs, with the wide ones
            reduced to sums. "raw" is all, as they are.
        draws: Whether frames list the random numbers that their call used.
        state: Whether the frame of a reset holds the env's attributes before and after it.
        tape: The numbers of the calls whose operations are taped. The run ends after the last.
    """

    outputs: bool = False
    keep: Literal["flags", "sums", "condensed", "raw"] = "condensed"
    draws: bool = False
    state: bool = False
    tape: range = range(0)


USUAL = Capture()
VALIDATING = Capture(outputs=True, keep="sums")


def last_calls(call: int, count: int = 4) -> range:
    """The calls to tape. Four reach back past a reset, to the step that a value came from."""
    return range(max(call - count + 1, 0), call + 1)


@dataclass
class Frame:
    """Copies of what one reset or step gave.

    Attributes:
        call: Its number among the run's resets and steps. The build is 0.
        ended: `[*env]`, which envs are done.
        age: `[*env]`, the steps since each env's last reset.
        actions: How the step's actions were chosen; None for a reset.
        acted: The step's actions.
        values: The outputs as values on the tape, if there is one.
    """

    when: str
    call: int
    ended: Tensor
    age: Tensor
    tensors: dict[Key, Tensor] = field(default_factory=dict)
    actions: Actions | None = None
    acted: dict[Key, Tensor] = field(default_factory=dict)
    draws: list[Draw] = field(default_factory=list)
    states: list[dict[Path, Any]] = field(default_factory=list)
    values: dict[Key, Value] = field(default_factory=dict)

    @property
    def is_reset(self) -> bool:
        return self.actions is None


@dataclass
class Fault:
    """A problem that showed in one call, with its evidence."""

    problem: Problem
    call: int
    leaf: Leaf | None = None
    tensor: Tensor | None = None
    value: Value | None = None
    error: BaseException | None = None


@dataclass
class PlayResult:
    """The frames and faults from one run of a play.

    Attributes:
        halted: Whether a fault ended the run early.
        specs: The specs of the outputs that the frames hold. None if the env could not be built.
        outer_specs: The env's own specs. They equal `specs`, unless a transform pools the envs.
    """

    play: Play
    frames: list[Frame]
    faults: list[Fault]
    halted: bool
    tape: Tape
    specs: EnvSpecs | None
    outer_specs: EnvSpecs | None

    @cached_property
    def bytes(self) -> int:
        return sum(x.nbytes for frame in self.frames for x in frame.tensors.values())

    @property
    def build_error(self) -> BaseException | None:
        return self.faults[0].error if self.faults and self.specs is None else None


def is_wide(leaf: Leaf) -> bool:
    return leaf.shape[leaf.lead :].numel() > WIDE


def condensed(value: Tensor, lead: int) -> Tensor:
    """A wide value as `[*lead, SUMS]` weighted sums of its parts. Others are left as they are.

    The sums are on the CPU, since not every device has float64. A change in any element changes
    its sum. Unequal weights keep a move from cancelling out.
    """
    width = value.shape[lead:].numel()
    if width <= WIDE:
        return value
    stretch = -(-width // SUMS)
    flat = torch.nn.functional.pad(value.flatten(lead).cpu(), (0, SUMS * stretch - width))
    blocks = flat.reshape(-1, stretch).split(max(BLOCK // stretch, 1))
    sums = torch.cat([block.double() @ _weights(stretch) for block in blocks])
    sums = sums.reshape(*value.shape[:lead], SUMS)
    return sums if value.is_floating_point() else sums.long()


@lru_cache(maxsize=32)
def _weights(count: int) -> Tensor:
    """Integer weights, so that integer sums are exact. Recordings rely on this fixed stream."""
    return torch.from_numpy(np.random.RandomState(0).randint(512, 1024, count)).double()
