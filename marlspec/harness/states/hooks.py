"""A `FunctionalEnv`'s hooks, as functions of any number of envs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch
from tensordict import TensorDict
from torch import Tensor

from marlspec._compat.env_base import with_batch_size
from marlspec.envs.core import Carry
from marlspec.envs.drivers.eager import driver_of
from marlspec.envs.env_mask import EnvMask
from marlspec.envs.episodes import Values
from marlspec.envs.functional import FunctionalEnv
from marlspec.envs.gate import Gate
from marlspec.envs.hooks import HookDynamics, start_anew
from marlspec.envs.one_env import form_of
from marlspec.envs.packing.dicts import own
from marlspec.envs.plan import StepPlan
from marlspec.envs.vmap import VmapEnv
from marlspec.harness.draws import other_states
from marlspec.harness.findings import Skip
from marlspec.harness.plays.factory import EnvFactory, discard
from marlspec.harness.plays.monitor import problems_of
from marlspec.harness.states.transitions import Transitions, joined, take
from marlspec.layout.axes import env_axes
from marlspec.layout.endings import DONE, TERMINATED, TRUNCATED
from marlspec.layout.leaves import Leaf
from marlspec.layout.validation.validator import Validator

WIDTHS = (37, 131, 521, 1031)  # envs in one call; primes, which no other axis is likely to equal
MAX_ELEMENTS = 2**21  # in the states and outputs of one call


class Hooks:
    """The hooks at one batch size. Only shapes and dtypes are validated, so wrong values show."""

    def __init__(self, env: FunctionalEnv, state: list[Leaf], envs: int | None = None) -> None:
        kind = driver_of(env).dynamics
        if envs is not None:  # not built anew, which would lose attributes set after the build
            env = with_batch_size(env, torch.Size([envs]))
            vars(env)["layout"] = env.layout.resize(envs=envs)
        self.batch, self.plan = env.batch_size, StepPlan(env.layout, env.device, "shapes", ())
        self.dynamics: HookDynamics = kind(env, self.plan)  # type: ignore[assignment]
        self.form = Validator([leaf.under(env_axes(self.batch)) for leaf in state], ())
        self.gate = Gate(self.dynamics, 0)

    def start(self, last: Values) -> tuple[Values]:
        is_anew = not last or type(self.dynamics.env).restart is start_anew
        state = (
            self.dynamics.initial(self.gate) if is_anew else self.dynamics.restart(self.gate, last)
        )
        self.gate.check_state(self.form, state, "reset", "initial" if is_anew else "restart")
        return (state,)

    def observe(self, state: Values) -> tuple[Values]:
        out = self.plan.pad(self.dynamics.observe(self.gate, state))
        self.plan.fill_info(out)
        self.gate.check_forms(self.plan.reset, out, "reset", None)
        return (out,)

    def step(self, state: Values, actions: Values) -> tuple[Values, Values]:
        carry = Carry(state, {}, self.form)
        if self.plan.waits:
            actions = self.plan.ignoring_waits(actions, self.observe(own(state))[0])
        state, out = self.dynamics.step(self.gate, carry, actions, None, None)
        self.gate.check_forms(self.plan.step, out, "step", None)
        return state, out


def simulator_of(factory: EnvFactory) -> Simulator | None:
    """A `Simulator` for the env. None unless its state can be set, and has a fixed shape."""
    env = factory.build(factory.sizes)
    plan = driver_of(env).plan if isinstance(env, FunctionalEnv) else None
    if plan and plan.is_regular and plan.flags.endings.is_usual and not plan.episodes.unbounded:
        return Simulator(env, factory.call)
    discard(env)
    return None


class Simulator:
    """The hooks as functions of `[row, ...]` tensors on the CPU. A failing hook raises `Skip`.

    Attributes:
        call: Python code that builds the env.
        state: The leaves of one env's state. `outputs` and `actions` are also for one env.
        size: The elements of one env's state and outputs.
    """

    def __init__(self, env: FunctionalEnv, call: str) -> None:
        self.env, self.call, self.layout = env, call, env.layout
        with self.guarded():
            self.state = {key: leaf.under(()) for key, leaf in form_of(env).leaves.items()}
        leaves = [leaf.frame().under(()) for leaf in env.layout.tensors.values()]
        self.actions = [leaf for leaf in leaves if leaf.kind == "action"]
        derived = (TRUNCATED, *driver_of(env).plan.flags.lasting)  # computed from other flags
        self.outputs = {
            x.key: x for x in leaves if x.kind not in ("action", "info") and x.key not in derived
        }
        self.size = sum(x.shape.numel() for x in (*self.state.values(), *self.outputs.values()))
        self.as_built = Hooks(env, list(self.state.values()))
        self._hooks = list(self._resized()) or [self.as_built]

    @property
    def width(self) -> int:
        """The most rows that one call of a hook takes."""
        return self._hooks[-1].batch.numel()

    def _resized(self) -> Iterator[Hooks]:
        """The hooks at several env counts. None if they fail there, or may need their batch."""
        if len(self.env.batch_size) != 1 and not isinstance(self.env, VmapEnv):
            return
        with suppress(Exception):
            for envs in sorted({min(n, max(MAX_ELEMENTS // self.size, 1)) for n in WIDTHS}):
                hooks = Hooks(self.env, list(self.state.values()), envs)
                (state,) = hooks.start({})
                (seen,) = hooks.observe(own(state))
                data = TensorDict(batch_size=[envs], device=self.env.device)
                actions = driver_of(self.env).sampler.fill(data, seen, self.env.device)
                hooks.step(state, hooks.plan.action_tree.read(actions, {}))
                yield hooks

    def starts(self, rows: int, last: Values | None = None) -> Values:
        """Start states from `initial`, or from `restart` after episodes that ended in `last`."""
        return self.map(Hooks.start, rows, last or {})[0]

    @property
    def has_restart(self) -> bool:
        return type(self.env).restart is not start_anew

    def sample_of_starts(self, rows: int) -> Values:
        """Independent start states. Half come from `restart`, after an episode of no steps."""
        first = self.starts(rows)
        if not self.has_restart:
            return first
        is_second = EnvMask(torch.arange(rows).unsqueeze(1) % 2 == 1)
        return is_second.merge(self.starts(rows, first), first)

    def observe(self, state: Values, rows: int) -> Values:
        (out,) = self.map(Hooks.observe, rows, state)
        return {
            key: out[key] for key, x in self.outputs.items() if x.kind not in ("flag", "reward")
        }

    def step(self, state: Values, actions: Values, age: Tensor) -> tuple[Values, Values]:
        """The next states and the outputs, after one step."""
        following, out = self.map(Hooks.step, len(age), state, actions)
        false = torch.zeros(len(age), 1, dtype=torch.bool)
        is_late = age.unsqueeze(1) + 1 >= (self.layout.horizon or math.inf)
        out[DONE] = out.setdefault(TERMINATED, false) | out.get(TRUNCATED, false) | is_late
        return following, {key: out[key] for key in self.outputs}

    def evaluate(self, transitions: Transitions) -> tuple[Values, Values]:
        """The next states and the outputs. For starts, no states and only the observations."""
        if transitions.actions is None:
            return {}, self.observe(transitions.state, len(transitions))
        return self.step(transitions.state, transitions.actions, transitions.age)

    def draws(self, transitions: Transitions) -> bool:
        """Whether these transitions involve random numbers, or may do so."""
        before = torch.get_rng_state(), other_states(self.env)
        first, second = (self.evaluate(transitions) for _ in range(2))
        if not torch.get_rng_state().equal(before[0]) or other_states(self.env) != before[1]:
            return True
        pairs = ((a[key], b[key]) for a, b in zip(first, second) for key in a)
        return any(((a != b) & (a == a)).any() for a, b in pairs)  # NaN is unequal to itself

    def map(
        self, hook: Callable[..., tuple[Values, ...]], rows: int, *inputs: Values
    ) -> list[Values]:
        """`hook(hooks, *inputs)` on any number of rows, one batch at a time."""
        results, done = [], 0
        while done < rows:
            fitting = (x for x in self._hooks if x.batch.numel() >= rows - done)
            hooks = next(fitting, self._hooks[-1])
            width, rank = hooks.batch.numel(), len(hooks.batch)
            # The last row is repeated to fill the batch.
            chosen = (done + torch.arange(width)).clamp(max=rows - 1)
            given = [
                {
                    k: v.reshape((*hooks.batch, *v.shape[1:])).to(self.env.device)
                    for k, v in x.items()
                }
                for x in (take(part, chosen) for part in inputs)
            ]
            with self.guarded(), torch.no_grad():
                parts = hook(hooks, *given)
            results.append(
                [
                    {
                        k: v.reshape(width, *v.shape[rank:])[: rows - done].cpu()
                        for k, v in x.items()
                    }
                    for x in parts
                ]
            )
            done += width
        return [joined(parts) for parts in zip(*results)]

    @contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except Skip:
            raise
        except Exception as error:
            name = type(self.env).__name__
            raise Skip(f"{name} failed", problems_of(error, f"in {name}")) from error
