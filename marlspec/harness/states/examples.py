"""One env's counterexample: the tensors, the code that plays them, and the line behind a value."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from marlspec._frames import Location
from marlspec.envs.drivers.eager import driver_of
from marlspec.envs.episodes import Values
from marlspec.harness.states.hooks import Simulator
from marlspec.harness.states.transitions import Transitions, take
from marlspec.harness.tape.finders import computing_op
from marlspec.harness.tape.tape import Tape
from marlspec.layout.flat import nest
from marlspec.problems import Key

MAX_NUMBERS = 400  # the most numbers in an example that is written out as code
_USUAL_DTYPES = (torch.float32, torch.int64, torch.bool)


def example_of(sim: Simulator, steps: Transitions) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The first step's state and action, as `replay` takes them. A start has no action."""
    return nest(take(steps.state, 0)), _action(sim, steps, 0)


def _action(sim: Simulator, steps: Transitions, row: int) -> dict[str, Any] | None:
    paths = driver_of(sim.env).plan.action_paths
    return None if steps.actions is None else nest(take(steps.actions, row), paths)


def code_of(sim: Simulator, steps: Transitions, seed: int | None = None) -> str:
    """Python code that takes the steps again. A large example is read from the problem instead."""
    state, action = example_of(sim, steps)
    lines = [f"env = {sim.call}"]
    if (
        sum(x[0].numel() for x in (*steps.state.values(), *(steps.actions or {}).values()))
        > MAX_NUMBERS
    ):
        lines.append("state, action = problem.example")
    else:
        lines.append(f"state = {_source(state)}")
        lines += [] if action is None else [f"action = {_source(action)}"]
    if seed is not None:
        lines.append(f"torch.manual_seed({seed})")
    if action is None:
        batch = tuple(sim.env.batch_size)
        spread = f"TensorDict(state).expand({', '.join(map(str, batch))})" if batch else "state"
        imports = ["from tensordict import TensorDict"] if batch else []
        return "\n".join([*imports, *lines, f"data = env.reset(state={spread})"])
    lines.append("step = env.replay(state, action)")
    later = (_action(sim, steps, row) for row in range(1, len(steps)))
    return "\n".join([*lines, *(f"step = env.replay(step.state, {_source(x)})" for x in later)])


def _source(value: Any) -> str:
    if isinstance(value, Mapping):
        items = (
            f"{json.dumps(name, ensure_ascii=False)}: {_source(x)}" for name, x in value.items()
        )
        return f"{{{', '.join(items)}}}"
    dtype = "" if value.dtype in _USUAL_DTYPES and value.numel() else f", dtype={value.dtype}"
    return f"torch.tensor({_numbers(value)}{dtype})"


def _numbers(value: Tensor) -> str:
    if value.ndim:
        return f"[{', '.join(map(_numbers, value))}]"
    if value.is_floating_point() and not math.isfinite(value):
        return re.sub("inf|nan", r"torch.\g<0>", str(value.item()))
    # NumPy gives the fewest digits that read back as the same float32.
    return str(value.numpy() if value.dtype is torch.float32 else value.item())


def line_of(
    sim: Simulator, steps: Transitions, key: Key, index: tuple[int, ...], in_state: bool
) -> Location | None:
    """The line at which the first step computes this element of an output or of the next state."""
    tape, found = Tape(), list[Tensor]()

    def taped(hooks: Any, state: Values, actions: Values) -> tuple[Values]:
        with tape.watching():
            parts = hooks.observe(state) if steps.actions is None else hooks.step(state, actions)
        found.append(parts[0 if in_state else -1][key])
        found.append(found[0][(0,) * len(hooks.batch)][index])
        return ({},)

    with suppress(Exception):  # marlspec may compute a flag itself, and a hook may fail on a tape
        sim.map(taped, 1, steps.state, steps.actions or {})
        op = computing_op(tape.value(found[0]), found[1])
        return op.location if op else None
    return None
