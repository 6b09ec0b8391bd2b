"""The env whose hooks are written for one env; `torch.vmap` adds the env axis."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from marlspec.envs.attributes import generator_states, keeping_attributes
from marlspec.envs.attributes.trees import digest, tree_of
from marlspec.envs.core import Carry
from marlspec.envs.episodes import Values
from marlspec.envs.functional import FunctionalEnv
from marlspec.envs.gate import Gate, Raw
from marlspec.envs.hooks import Hook, HookDynamics, start_anew
from marlspec.envs.packing.dicts import own
from marlspec.envs.preflight import keeping_torch_state
from marlspec.envs.untraceable import LastCall, untraceable
from marlspec.layout.endings import DONE, TERMINATED, TRUNCATED
from marlspec.layout.validation.rules import align
from marlspec.layout.validation.validator import Validator
from marlspec.problems import Key, refusal


class VmapDynamics(HookDynamics):
    keeps_envs_apart = True
    cannot_take = ("inputs", "non_tensor")
    state_hint = "the state is a dict of tensors that keep their form"

    def initial(self, gate: Gate) -> Raw:
        return self._mapped("initial", lambda: (HookDynamics.initial(self, gate),))[0]

    def restart(self, gate: Gate, state: Values) -> Raw:
        return self._mapped("restart", lambda s: (HookDynamics.restart(self, gate, s),), state)[0]

    def observe(self, gate: Gate, state: Values) -> Raw:
        return self._mapped("observe", lambda s: (HookDynamics.observe(self, gate, s),), state)[0]

    def transition(self, gate: Gate, state: Values, actions: Values) -> tuple[Raw, Raw]:
        def one(state: Values, actions: Values) -> tuple[Raw, Raw]:
            return HookDynamics.transition(self, gate, state, actions)

        new, results = self._mapped("transition", one, state, actions)
        envs = self.plan.layout.batch_size
        for key in (TERMINATED, TRUNCATED):
            if isinstance(flag := results.get(key), Tensor) and flag.ndim == len(envs):
                like = self.plan.flags.false[DONE]  # a hook's flag is one boolean
                results[key] = align(flag, like).expand_as(like)
        return new, results

    def for_one_env(self, hook: Hook, *inputs: Values, pick: Any = None) -> tuple[Any, ...]:
        return hook(*inputs)

    def flag(self, value: bool) -> Tensor:
        return self.plan.flags.false[DONE].new_full((), value)

    def as_written(
        self, validator: Validator, values: Mapping[Key, Any]
    ) -> tuple[Validator, Mapping[Key, Any]]:
        leaves = [leaf.under(()) for leaf in validator.leaves.values()]
        optional = validator.leaves.keys() - set(validator.required)
        first = _first_env(values, len(self.plan.layout.batch_size))
        return Validator(leaves, (), validator.device, optional), first

    def try_out(self, carry: Carry, actions: Values) -> None:
        """A hook runs once for all envs, so they share any number that torch did not draw."""
        if self.plan.layout.batch_size.numel() == 1:
            return
        gate = Gate(self, carry.steps)
        calls: dict[str, Callable[[], Any]] = {
            "initial": lambda: self.initial(gate),
            "restart": lambda: self.restart(gate, own(carry.state)),
            "transition": lambda: self.transition(gate, own(carry.state), own(actions)),
            "observe": lambda: self.observe(gate, own(carry.state)),
        }
        if type(self.env).restart is start_anew:
            del calls["restart"]
        for name, call in calls.items():
            results: list[int | None] = []
            before = generator_states(self.env, with_torch=False)
            # A `restart` may fail on this state, which no episode ends in.
            for _ in range(2):
                with keeping_torch_state(), keeping_attributes(self.env), suppress(Exception):
                    results.append(digest(tree_of(call())))
                    results += [None] * (generator_states(self.env, with_torch=False) != before)
            if len(set(results)) > 1:
                message = (
                    f"{type(self.env).__name__}.{name} uses a number that torch did not draw, "
                )
                message += "and under vmap every env gets the same one"
                hint = "draw with torch.rand and its kin, and keep what changes in the state"
                raise refusal(message, hint, code="envs_identical")

    def _mapped(self, name: str, hook: Hook, *inputs: Values) -> tuple[Raw, ...]:
        rank = len(self.plan.layout.batch_size)
        try:
            return self.for_every_env(hook, *inputs)
        except RuntimeError as error:
            # A plain bug fails for one env too, and is best shown as it is.
            hook(*(_first_env(part, rank) for part in inputs))
            try:
                with LastCall() as last:
                    self.for_every_env(hook, *inputs)
            except RuntimeError as again:
                context = f"in {type(self.env).__name__}.{name}, which runs under torch.vmap"
                raise untraceable(again, last.function, context) from error
            raise

    def for_every_env(self, hook: Hook, *inputs: Values) -> tuple[Raw, ...]:
        """Only tensors can leave `vmap`. Anything else goes round it, for the gate to name."""
        keys = [list(part) for part in inputs]
        results: list[Raw] = []

        def one_env(*tensors: Tensor) -> tuple[Tensor, ...]:
            given = iter(tensors)
            results.extend(hook(*({key: next(given) for key in part} for part in keys)))
            return tuple(v for part in results for v in part.values() if isinstance(v, Tensor))

        mapped = one_env
        for _ in self.plan.layout.batch_size:
            mapped = torch.vmap(mapped, randomness="different")
        tensors = [value for part in inputs for value in part.values()]
        outputs = iter(mapped(*tensors or [self.plan.episodes.false]))  # an input gives the count
        return tuple(
            {key: next(outputs) if isinstance(v, Tensor) else v for key, v in part.items()}
            for part in results
        )


def _first_env(values: Mapping[Key, Any], rank: int) -> dict[Key, Any]:
    return {
        key: value[(0,) * rank] if isinstance(value, Tensor) and value.ndim >= rank else value
        for key, value in values.items()
    }


class VmapEnv(FunctionalEnv):
    """A `FunctionalEnv` whose hooks see one env, so there is no env axis to get wrong.

    Random draws differ between envs, and `terminated` and `truncated` are each one boolean.
    Python cannot branch on a tensor's value in a hook: use `torch.where`. Outside the hooks, as
    in `state` and `reset(state=...)`, tensors start with the env axes.

    Examples:
        >>> import marlspec as ms, torch
        >>> class Walk(ms.VmapEnv):
        ...     layout = ms.Layout(envs=8).group("walkers", 3, observe=ms.Real(1), act=ms.Real(1))
        ...     def initial(self):
        ...         return {"x": torch.randn(*self.shape_of("walkers"), 1)}
        ...     def transition(self, state, action):
        ...         x = state["x"] + action["walkers"]
        ...         return ms.Step({"x": x}, reward=-x.abs(), terminated=x.max() > 9)
        ...     def observe(self, state):
        ...         return state["x"]
        >>> Walk().reset()["walkers", "observation"].shape
        torch.Size([8, 3, 1])
    """

    __marlspec_dynamics__ = VmapDynamics

    def shape_of(self, group: str) -> torch.Size:
        """The axis that each of a group's tensors starts with in a hook.

        Args:
            group: The group's name.

        Returns:
            `[agent]`.

        Raises:
            SpecError: If there is no such group.
        """
        return self.layout.shape_of(group)[-1:]
