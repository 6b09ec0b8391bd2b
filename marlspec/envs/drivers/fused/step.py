"""One step of a rollout, policy and all, as a function of named tensors, and its graph."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn.parameter import is_lazy

from marlspec._compat.graphs import trace
from marlspec._compat.tensordicts import unchecked
from marlspec.envs import core
from marlspec.envs.core import Carry
from marlspec.envs.drivers.fused.watch import FrozenValues
from marlspec.envs.drivers.marking import MarkingGate
from marlspec.envs.dynamics import Dynamics
from marlspec.envs.env_mask import EnvMask
from marlspec.envs.packing.steps import next_inputs, start_memory, write_outputs
from marlspec.envs.preflight import keeping_random_state
from marlspec.envs.untraceable import GraphCalls, untraceable
from marlspec.layout.flat import flatten
from marlspec.problems import Key, SpecError, dotted, refusal
from marlspec.validation.rules import DONE
from marlspec.validation.tolerance import REORDERING, unequal

Named = dict[Key, Tensor]
"""A carry and a step's tensordict, under keys that start with "state", "episode" or "data"."""

FAULTY, NEXT_DONE = ("faulty",), ("data", "next", *DONE)
_KEEP_IN_TENSORS = (
    "keep it in the state, in the tensordict, or in a buffer that you change in place"
)


def part(named: Named, *prefix: str) -> Named:
    return {key[len(prefix) :]: v for key, v in named.items() if key[: len(prefix)] == prefix}


def named(carry: Carry, data: Named) -> Named:
    parts = {"state": carry.state, "episode": carry.episode, "data": data}
    return {(name, *key): v for name, values in parts.items() for key, v in values.items()}


def flat(data: TensorDictBase) -> Named:
    values = flatten(data)
    for key, value in values.items():
        if not isinstance(value, Tensor) or not _lies_in_tensordicts(data, key):
            message = "a compiled rollout holds only tensors"
            raise refusal(message, "leave it out", key, "untraceable")
    return values


def _lies_in_tensordicts(data: TensorDictBase, key: Key) -> bool:
    """Not so in a tensorclass, which `nested` could not build again."""
    return all(isinstance(data.get(key[:depth]), TensorDictBase) for depth in range(1, len(key)))


def nested(like: TensorDictBase, values: Named, steps: int = 0, prefix: Key = ()) -> Any:
    """`values` in the nesting of `like`, with a time axis after the envs' if there are `steps`."""
    return _nested(like, values, (steps,) if steps else (), like.ndim, prefix)


def _nested(like: Any, values: Named, time: tuple[int, ...], dim: int, prefix: Key) -> Any:
    data = {}
    for name, child in like.items():
        key = (*prefix, name)
        data[name] = values[key] if key in values else _nested(child, values, time, dim, key)
    size = like.batch_size
    return unchecked(data, torch.Size((*size[:dim], *time, *size[dim:])), like.device)


def forms(values: Named) -> dict[Key, tuple[torch.Size, torch.dtype]]:
    return {key: (value.shape, value.dtype) for key, value in values.items()}


class RolloutStep:
    """From one step's tensordict to the next: reset the finished envs, act, and step.

    Building it traces the step. `graph` takes the values named in `needs`, and then `constants`:
    the weights and tables that it found, which are read anew at each call.
    """

    def __init__(
        self, dynamics: Dynamics, policy: Callable[..., Any], carry: Carry, start: TensorDictBase
    ) -> None:
        self.dynamics, self.policy, self.form = dynamics, policy, carry.form
        self.began_with = forms(named(carry, flat(start)))
        roots = {type(dynamics.env).__name__: dynamics.env, "policy": policy}
        with keeping_random_state():
            with _keeping_values(
                FrozenValues(roots).tensors
            ):  # lazy modules and caches settle here
                self.like, example = self.first(carry, start.clone())
            self.names = list(example)
            self.watch = FrozenValues(roots)
            # Half the envs finish, so that the comparison below covers the reset too.
            done = example[NEXT_DONE]
            example[NEXT_DONE] = (
                torch.arange(done.numel(), device=done.device).view_as(done) % 2 == 0
            )
            example = {key: value.contiguous() for key, value in example.items()}
            with _keeping_values(self.watch.tensors):  # fake tensors let `count += 1` through
                self._trace(example)
            self._compare(example)
        self.forms, self.constant_forms = forms(example), _layouts(self.constants)
        self.example = [example[key] for key in self.needs]

    def __call__(self, values: Named, constants: Sequence[Tensor] | None = None) -> Named:
        """The graph, uncompiled."""
        constants = self.constants if constants is None else constants
        return dict(zip(self.names, self.graph(*(values[key] for key in self.needs), *constants)))

    def fits(self, values: Named) -> bool:
        """Whether the graph still holds, for a rollout that starts from these values."""
        given = forms(values).items()
        return (
            self.began_with.items() <= given <= self.forms.items()
            and _layouts(self.constants) == self.constant_forms
            and not self.watch.changed()
        )

    def first(self, carry: Carry, start: TensorDictBase) -> tuple[TensorDictBase, Named]:
        """The step that begins a rollout, and its tensordict. It runs in Python."""
        return self._act(MarkingGate(self.dynamics), carry, start)

    def _later(self, values: Named) -> Named:
        dynamics, plan, gate = self.dynamics, self.dynamics.plan, MarkingGate(self.dynamics)
        gate.faulty = values[FAULTY]
        carry = Carry(part(values, "state"), part(values, "episode"), self.form)
        stepped = nested(self.like, part(values, "data"))
        out = plan.step_tree.read(stepped["next"], {})
        done = out[DONE]
        carry, following = core.auto_reset(dynamics, gate, carry, out, EnvMask(done, eager=False))
        cleared = EnvMask(done & ~done.all(), eager=False)
        data = next_inputs(plan, stepped, stepped["next"].exclude(*out), following, cleared)
        new = self._act(gate, carry, data)[1]
        before, after = forms(values), forms(new)
        for key in (k for k in before.keys() | after.keys() if before.get(k) != after.get(k)):
            message = "this entry's shape or dtype changes from one step to the next"
            raise refusal(message, "write the same keys at every step", key[1:], "untraceable")
        return new

    def _act(self, gate: MarkingGate, carry: Carry, data: Any) -> tuple[TensorDictBase, Named]:
        plan = self.dynamics.plan
        if (result := self.policy(data)) is not data:
            data.update(result)
        start_memory(data)
        given = plan.action_tree.read(data, {})
        carry, out = core.step(self.dynamics, gate, carry, given, None, data)
        write_outputs(plan, data, out)
        return data, named(carry, flat(data)) | {FAULTY: gate.faulty}

    def _trace(self, example: Named) -> None:
        def step(*tensors: Tensor) -> list[Tensor]:
            with last:
                new = self._later(dict(zip(self.names, tensors)))
            return [new[key] for key in self.names]

        last, draws = GraphCalls(), _python_draws()
        context = f"while compiling {type(self.dynamics.env).__name__} with its policy"
        try:
            self.graph, used, self.constants = trace(step, [example[key] for key in self.names])
        except SpecError:
            raise
        except Exception as error:
            raise untraceable(error, last.function, context) from error
        finally:
            changed = self.watch.undo()
        self.needs = [self.names[i] for i in used]
        if changed:
            message = f"a step changes {changed[0]}, which a compiled rollout would leave as it is"
            raise refusal(message, _KEEP_IN_TENSORS, code="untraceable")
        if _python_draws() != draws:
            message = "a step draws from NumPy's or Python's generator, and a graph draws only once"
            raise refusal(message, "use torch.rand and its kin", code="untraceable")

    def _compare(self, example: Named) -> None:
        """Python and the graph must agree, or something that the watch cannot see has changed."""
        results = []
        for step in (self._later, self):
            with keeping_random_state(), _keeping_values(self.constants):
                results.append(step({key: value.clone() for key, value in example.items()}))
        self.watch.undo()
        for key, value in results[0].items():
            if unequal(value, results[1][key], REORDERING).any():
                message = f"{dotted(key[1:])} depends on something that changes in Python at each"
                hint = "look in the policy and the hooks for a clock, an iterator or a generator"
                raise refusal(f"{message} step", hint, code="untraceable")


def _layouts(tensors: list[Tensor]) -> list[Any]:
    return [(x.shape, x.stride(), x.dtype, x.device) for x in tensors]


def _python_draws() -> tuple[Any, ...]:
    _, words, *place = np.random.get_state()
    return random.getstate(), bytes(words), place  # type: ignore[arg-type]


@contextmanager
def _keeping_values(tensors: list[Tensor]) -> Iterator[None]:
    """A trial step must not count, say in a running mean."""
    saved = [(x, x.clone()) for x in tensors if not is_lazy(x) and not x.is_meta]
    try:
        yield
    finally:
        for tensor, value in saved:
            if tensor.shape == value.shape and not tensor.equal(value):
                tensor.copy_(value)
