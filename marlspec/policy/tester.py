"""Calling a policy on made-up inputs, and explaining what goes wrong."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from tensordict import TensorDictBase, unravel_key
from torch import Tensor, nn
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import set_recurrent_mode

from marlspec._compat.tracing import failed_calls, refused_entry
from marlspec._frames import Location
from marlspec.harness.draws import seed_globals
from marlspec.harness.plays.factory import name_of
from marlspec.harness.scheduler import Budget, Tester
from marlspec.harness.tape import finders
from marlspec.harness.tape.lines import raising_line, user_traceback
from marlspec.harness.tape.tape import Tape, Value, ancestors
from marlspec.layout.axes import signature
from marlspec.layout.flat import flatten
from marlspec.layout.validation.tolerance import unequal
from marlspec.policy.inputs import IS_INIT, Batch, Inputs, Values
from marlspec.policy.outputs import output_problems, shape_problem
from marlspec.problems import Key, Problem, SpecError, describe, did_you_mean, dotted


def _keys(policy: Any, name: str) -> list[Key]:
    keys = map(unravel_key, getattr(policy, name, ()))
    return [(key,) if isinstance(key, str) else key for key in keys]


def _is_copy(value: Tensor, given: Tensor) -> bool:
    return value is given or (value.shape == given.shape and torch.equal(value, given))


class PolicyTester(Tester):
    """`memory` maps each key that the policy carries between steps to its shape in one env."""

    def __init__(
        self,
        policy: Callable[..., Any],
        modules: dict[nn.Module, str],
        inputs: Inputs,
        seed: int,
        ignored: Collection[str],
        budget: Budget,
    ) -> None:
        super().__init__(name_of(policy), seed, ignored, budget)
        self.policy, self.modules, self.inputs = policy, modules, inputs
        self.in_keys, self.out_keys = _keys(policy, "in_keys"), _keys(policy, "out_keys")
        self.problems: list[Problem] = []
        self.last_error: BaseException | None = None  # the last one that the policy itself raised
        self.memory: dict[Key, tuple[torch.Size, torch.dtype]] = {}

    def add(self, problem: Problem, batch: Batch) -> None:
        if not any(
            known.key == problem.key and known.severity == "error" for known in self.problems
        ):
            context = f"on a batch of [{', '.join(map(str, batch))}]"
            self.problems.append(replace(problem, context=context, reproduce=f"seed={self.seed}"))

    def draw(self, batch: Batch, subseed: int = 0, scale: float = 1) -> Values:
        size, subseed = [axis.size for axis in batch], self.seed + subseed
        acted = [key for key in self.in_keys if key not in self.out_keys]
        values = self.inputs.draw(batch, subseed, scale, acted)
        device, generator = self.inputs.device, torch.Generator().manual_seed(subseed)
        for key in (IS_INIT, *(key for key in self.in_keys if key[-1] == "is_init")):
            agents = [self.inputs.groups[group]] if (group := self.inputs.owner(key)) else []
            values.setdefault(key, torch.zeros(*size, *agents, 1, dtype=torch.bool, device=device))
        for key, (shape, dtype) in self.memory.items():
            values[key] = torch.rand((*size, *shape), generator=generator).to(device, dtype)
        return values

    def call(
        self,
        values: Values,
        batch: Batch,
        *,
        explore: bool = False,
        sequence: bool = False,
        subseed: int = 0,
        tape: Tape | None = None,
    ) -> Values:
        """Call the policy, and return the entries that it wrote or replaced."""
        self.budget.spend()
        data = self.inputs.pack(values, batch)
        given = flatten(data)
        seed_globals(self.seed + subseed)
        mode = ExplorationType.RANDOM if explore else ExplorationType.DETERMINISTIC
        with set_exploration_type(mode), set_recurrent_mode(sequence):
            try:
                with tape.watching() if tape else nullcontext():
                    result = self._run(data)
            except SpecError as error:
                # Until a first call has shown a `Memory`'s state, it can only start an episode.
                if error.problems[0].code != "memory_not_carried" or values[IS_INIT].all():
                    raise
                starts = values | {IS_INIT: torch.ones_like(values[IS_INIT])}
                return self.call(starts, batch, explore=explore, subseed=subseed, tape=tape)
            if not isinstance(result, TensorDictBase | None):
                hint = "return the tensordict; for a function of tensors, give in_keys and out_keys"
                message = f"the policy returned {type(result).__name__}, not a tensordict"
                raise SpecError([Problem("not_a_tensor", message, None, hint)])
        after = flatten(data if result is None else result)
        self.mutated = [
            key
            for key, value in given.items()
            if key not in self.out_keys and unequal(value, values[key]).any()
        ]
        return {
            key: value
            for key, value in after.items()
            if isinstance(value, Tensor) and not (key in given and _is_copy(value, given[key]))
        }

    def _run(self, data: TensorDictBase) -> Any:
        try:
            return self.policy(data)
        except (Exception, SystemExit) as error:
            self.last_error = error
            raise

    def attempt(self, values: Values, batch: Batch, **options: Any) -> Values | None:
        """Like `call`, but notes each problem. None if the outputs are of no further use."""
        try:
            written = self.call(values, batch, **options)
        except (Exception, SystemExit) as error:
            self.crashed(error, values, batch, **options)
            return None
        for key in self.mutated:
            message = "the policy changed its input in place, so the rollout records it wrong"
            self.add(Problem("input_mutated", message, key, "use an out-of-place operation"), batch)
        problems = list(output_problems(self.inputs, values, written, batch))
        # What follows a misshapen entry is usually misshapen because of it.
        misshapen = [problem for problem in problems if problem.expected][:1]
        for problem in misshapen or problems:
            self.add(
                replace(problem, location=self._locate(problem, values, batch, options)), batch
            )
        return None if misshapen else written

    def crashed(self, error: BaseException, values: Values, batch: Batch, **options: Any) -> None:
        for problem in self._crash(error, values or self.draw(batch), batch):
            location = self._locate(problem, values, batch, options, error)
            self.add(replace(problem, location=location), batch)

    def _crash(self, error: BaseException, values: Values, batch: Batch) -> Iterator[Problem]:
        chain = [error]
        while isinstance(cause := chain[-1].__cause__, Exception) and cause.__traceback__:
            chain.append(cause)
        error = chain[-1]
        if isinstance(error, SpecError):
            yield from error.problems
            return
        if refused := refused_entry(error):
            name, value, size = refused
            declared = [*self.out_keys, *(leaf.key for leaf in self.inputs.actions)]
            groups = [
                (g, name) for g, n in self.inputs.groups.items() if size[len(batch) :] == (n,)
            ]
            key = next((key for key in declared if key[-1] == name), (*groups, (name,))[0])
            if problem := shape_problem(self.inputs, key, value, batch):
                yield problem
                return
        absent = [k for k in self.in_keys if k not in values and ("next", *k) not in self.out_keys]
        if absent and isinstance(error, KeyError | TypeError | AttributeError):
            hint = did_you_mean(dotted(absent[0]), map(dotted, values))
            hint += "\nif a transform or a primer adds it, pass the env in the layout's place"
            yield Problem(
                "missing_key", "the policy reads a key that is not observed", absent[0], hint
            )
            return
        calls = [call for link in chain for call in failed_calls(link) if call[1]]
        who, got = "the policy", ""
        if calls:
            module, tensors = calls[-1]
            who = f"{self.modules.get(module, '')} ({type(module).__name__})".strip()
            got = ", ".join(
                signature(t.dtype, self.inputs.name(t.shape, batch)) for t in tensors[:3]
            )
        hint = "take any batch: count axes from the end, and flatten for layers that need it"
        trace = user_traceback(error)
        yield Problem(
            "crash", f"{who} raised {describe(error)}", None, hint, got=got, traceback=trace
        )

    def _locate(
        self,
        problem: Problem,
        values: Values,
        batch: Batch,
        options: dict[str, Any],
        error: BaseException | None = None,
    ) -> Location | None:
        tape, tensor = Tape(), None
        try:
            tensor = self.call(values, batch, tape=tape, **options).get(problem.key or ())
        except (Exception, SystemExit) as again:
            refused = refused_entry(again)
            tensor = refused[1] if refused else None
        op = None if tensor is None else _blame(problem.code, tape.value(tensor), batch)
        while error and error.__cause__ and not raising_line(error):
            error = error.__cause__
        return (op and op.location) or (error and raising_line(error)) or None


def _blame(code: str, value: Value, batch: Batch) -> Any:
    if code == "non_finite":
        return finders.first_with(value, lambda data: data.isnan().any())
    if code == "batch_collapsed" and (count := batch[0].size) > 1:
        return _pooled(value, count)
    return None


def _pooled(value: Value, count: int) -> Any:
    """The one operation whose inputs have the batch axis, and whose outputs do not."""

    def holds(data: Tensor) -> bool:
        return any(n and not n % count for n in data.shape)

    losses = [
        op
        for op in ancestors([value])
        if any(holds(v.data) for v in op.inputs) and op.outputs and not any(map(holds, op.outputs))
    ]
    return losses[0] if len(losses) == 1 else None
