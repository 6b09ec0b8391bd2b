"""One step of a rollout, policy and all, as a function of named tensors, and its graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn.parameter import is_lazy

from marlspec._compat.versions import UnsupportedTorch, needs_torch_internals
from marlspec.compile._compat.graphs import Trace, Tracer, shares_memory, trace
from marlspec.compile.marking import MarkingGate
from marlspec.compile.rollouts.spares import USED, FromSpares, is_costly, make_spares
from marlspec.compile.rollouts.values import ENDED, Named, flat, forms, named, nested, part
from marlspec.compile.rollouts.watch import FrozenValues
from marlspec.envs import core
from marlspec.envs.attributes import generator_states
from marlspec.envs.core import Carry
from marlspec.envs.drivers.rollouts import first_memory
from marlspec.envs.env_mask import EnvMask
from marlspec.envs.gate import Gate
from marlspec.envs.hooks import HookDynamics, start_anew
from marlspec.envs.preflight import keeping_random_state
from marlspec.envs.untraceable import GraphCalls, untraceable
from marlspec.layout.validation.tolerance import REORDERING, unequal
from marlspec.problems import SpecError, dotted, refusal

_KEEP_IN_TENSORS = (
    "keep it in the state, in the tensordict, or in a buffer that you change in place"
)
_CALLED_MORE = "a compiled rollout calls initial, restart and observe more often than an eager one"


class TracedGate(MarkingGate):
    def __init__(self, dynamics: HookDynamics, tracer: Tracer) -> None:
        super().__init__(dynamics)
        self.tracer = tracer

    def mark(self, faults: Tensor) -> None:
        self.tracer.check(faults)


class RolloutStep:
    """From one step's tensordict to the next: reset the finished envs, act, and step.

    Building it traces the step. The graph takes the values named in `needs`, and then the weights
    and tables that it found, which are read anew at each call. It gives the values in `names`.
    """

    def __init__(
        self,
        dynamics: HookDynamics,
        policy: Callable[..., Any],
        carry: Carry,
        start: TensorDictBase,
    ) -> None:
        self.dynamics, self.policy, self.form = dynamics, policy, carry.form
        self.began_with = forms(named(carry, flat(start)))
        roots = {type(dynamics.env).__name__: dynamics.env, "policy": policy}
        with keeping_random_state():
            with keeping_values(FrozenValues(roots).tensors):  # lazy modules and caches settle here
                self.like, example = self._act(MarkingGate(dynamics), carry, start.clone())
            self.watch = FrozenValues(roots)
            # Half the envs finish, so that the comparison below covers the reset too.
            done = example[ENDED]
            numbers = torch.arange(done.numel(), device=done.device).view_as(done)
            example = {
                k: v.contiguous() for k, v in sorted((example | {ENDED: numbers % 2 == 0}).items())
            }
            self.forms = forms(example)
            self.making = self._trace_spares(done)
            self.example = self._trace(example)
            if self.making and shares_memory(
                [x.real for x in self.making.found], self.trace.written
            ):
                self.making = None  # a start depends on when it is made
                self.example = self._trace(example)
            self._compare(self.example)
        self.found = [*self.trace.found, *(self.making.found if self.making else ())]
        self.layouts = _layouts([x.real for x in self.found])
        self.frozen = [(x, x.real.clone()) for x in self.found if x.is_frozen]

    def __call__(self, values: Named) -> Named:
        """The graph, uncompiled."""
        with self.without_autocast():
            results = self.trace.graph(*(values[key] for key in self.needs), *self.trace.constants)
        return dict(zip(self.names, results))

    def spares(self) -> Named:
        """New ones, all unused."""
        assert self.making is not None
        with self.without_autocast():
            results = self.making.graph(*self.making.constants)
        unused = self.dynamics.plan.episodes.false.clone()
        return dict(zip(self.spare_names, results)) | {USED: unused}

    def without_autocast(self) -> Any:
        """A graph holds the casts that autocast made, and must get no others."""
        return torch.autocast(self.dynamics.plan.device.type, enabled=False)

    def fits(self, values: Named) -> bool:
        """Whether the graph still holds, for a rollout that starts from these values."""
        return (
            self.began_with.items() <= forms(values).items() <= self.forms.items()
            and not self.changed()
        )

    def changed(self) -> str | None:
        """What has changed since the trace, of all that the graph holds."""
        if _layouts([x.real for x in self.found]) != self.layouts:
            return "a tensor's shape or dtype"
        for found, value in self.frozen:
            if not found.real.equal(value):
                file, line = found.location or ("a library", 0)
                return f"the tensor that {file}:{line} reads as a Python number"
        for tensor in self.trace.written:
            if shares_memory([tensor], [x.real for x in self.found if x.real is not tensor]):
                return "a tensor's memory"
        return self.watch.changed()

    def first(self, carry: Carry, start: TensorDictBase) -> Named:
        """The step that begins a rollout, in Python."""
        return self._act(Gate(self.dynamics, carry.steps), carry, start)[1]

    def _later(self, values: Named, tracer: Tracer | None = None) -> Named:
        plan, dynamics = self.dynamics.plan, self.dynamics
        gate = MarkingGate(dynamics) if tracer is None else TracedGate(dynamics, tracer)
        carry = Carry(part(values, "state"), part(values, "episode"), self.form)
        stepped = nested(self.like, part(values, "data"))
        out = plan.step_tree.read(stepped["next"], {})
        done = values[ENDED]
        resetting = FromSpares(dynamics, values) if self.making else dynamics
        with nullcontext() if tracer is None else tracer.changing_nothing(_CALLED_MORE, done.any()):
            carry, following = core.auto_reset(
                resetting, gate, carry, out, EnvMask(done, eager=False)
            )
        cleared = EnvMask(done & ~done.all(), eager=False)
        data = plan.next_inputs(stepped, stepped["next"].exclude(*out), following, done, cleared)
        new = self._act(gate, carry, data)[1]
        before, after = self.forms, forms(new)
        for key in (k for k in before.keys() | after.keys() if before.get(k) != after.get(k)):
            message = "this entry's shape or dtype changes from one step to the next"
            raise refusal(message, "write the same keys at every step", key[1:], "untraceable")
        return new | ({USED: values[USED] | done} if self.making else {})

    def _act(self, gate: Gate, carry: Carry, data: Any) -> tuple[TensorDictBase, Named]:
        plan = self.dynamics.plan
        if (result := self.policy(data)) is not data:
            data.update(result)
        data.update(first_memory(data))
        given = plan.action_tree.read(data, {})
        carry, out = core.step(self.dynamics, gate, carry, given, None, data)
        plan.write_outputs(data, out)
        return data, named(carry, flat(data)) | {ENDED: plan.ended(out).clone()}

    def _trace_spares(self, example: Tensor) -> Trace | None:
        """None if each step is to make the starts itself. Off the CPU, asking would be a wait."""
        if type(self.dynamics.env).restart is not start_anew or not example.is_cpu:
            return None

        def make(tracer: Tracer, _: Tensor) -> list[Tensor]:
            with tracer.changing_nothing(_CALLED_MORE):
                spares = make_spares(self.dynamics, MarkingGate(self.dynamics))
            self.spare_names = list(spares)
            return list(spares.values())

        making = self._traced(make, [example], is_checked=False)
        return making if is_costly(making) else None

    def _trace(self, example: Named) -> Named:
        """Returns the example, with spares if the graph takes them."""
        example = example | (self.spares() if self.making else {})
        self.names = [key for key in example if key[0] != "spare"]

        def step(tracer: Tracer, *tensors: Tensor) -> list[Tensor]:
            new = self._later(dict(zip(example, tensors)), tracer)
            return [new[key] for key in self.names]

        self.trace = self._traced(step, list(example.values()))
        self.needs = [list(example)[i] for i in self.trace.used]
        return example

    def _traced(
        self,
        function: Callable[..., list[Tensor]],
        inputs: Sequence[Tensor],
        is_checked: bool = True,
    ) -> Trace:
        last, draws = GraphCalls(), generator_states()

        def watched(*given: Any) -> list[Tensor]:
            with last:
                return function(*given)

        try:
            with needs_torch_internals():
                result = trace(watched, inputs, is_checked)
        except (SpecError, UnsupportedTorch):
            raise
        except Exception as error:
            context = f"while compiling {type(self.dynamics.env).__name__} with its policy"
            raise untraceable(error, last.function, context) from error
        finally:
            changed = self.watch.undo()
        _refuse_changes(changed)
        if generator_states() != draws:
            message = "a step draws from NumPy's or Python's generator, and a graph draws only once"
            raise refusal(message, "use torch.rand and its kin", code="untraceable")
        return result

    def _compare(self, example: Named) -> None:
        """Python and the graph must agree, or something that the watch cannot see has changed."""
        results = []
        for step in (self._later, self):
            # A `restart` may fail on this state, which no episode ends in.
            with (
                keeping_random_state(),
                keeping_values(self.trace.constants),
                suppress(RuntimeError, IndexError),
            ):
                results.append(step({key: value.clone() for key, value in example.items()}))
        results = results if len(results) == 2 else [{}, {}]
        if self.making:
            with keeping_random_state():
                results[0] |= make_spares(self.dynamics, MarkingGate(self.dynamics))
            results[1] |= {key: x for key, x in self.spares().items() if key != USED}
        _refuse_changes(self.watch.undo())
        for key, value in results[0].items():
            if unequal(value, results[1][key], REORDERING).any():
                message = f"{dotted(key[1:])} depends on something that changes in Python at each"
                hint = "look in the policy and the hooks for a clock, an iterator or a generator"
                raise refusal(f"{message} step", hint, code="untraceable")


def _refuse_changes(changed: list[str]) -> None:
    if changed:
        message = f"a step changes {changed[0]}, which a compiled rollout would leave as it is"
        raise refusal(message, _KEEP_IN_TENSORS, code="untraceable")


def _layouts(tensors: list[Tensor]) -> list[Any]:
    return [(x.shape, x.stride(), x.dtype, x.device) for x in tensors]


def _has_values(x: Tensor) -> bool:
    return not (is_lazy(x) or x.is_meta or x.is_nested) and x.layout is torch.strided


@contextmanager
def keeping_values(tensors: list[Tensor], only_on_error: bool = False) -> Iterator[None]:
    """A trial step, or a refused one, must not count, say in a running mean."""
    saved = [(x, x.clone()) for x in tensors if _has_values(x)]
    try:
        yield
        saved = [] if only_on_error else saved
    finally:
        for tensor, value in saved:
            if tensor.shape != value.shape:
                tensor.data = value
            elif not tensor.equal(value):
                tensor.copy_(value)
