"""The env that holds the state, so that its subclass is three pure functions."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from tensordict import TensorDictBase
from torch import Tensor

from marlspec.envs.compiled import CompiledStep
from marlspec.envs.env import Env
from marlspec.envs.exchange import nest, own
from marlspec.envs.ledger import Values
from marlspec.envs.rows import Rows
from marlspec.envs.state import state_form
from marlspec.problems import Key, Problem, SpecError, refusal

State = dict[str, Any]


class Step(NamedTuple):
    """What `transition` returns. Flags are `[env, 1]` booleans, and False when left out."""

    state: Mapping[str, Any]
    reward: Any = None
    terminated: Tensor | bool | None = None
    truncated: Tensor | bool | None = None
    info: Any = None


class FunctionalEnv(Env):
    """Subclasses write `initial`, `transition` and `observe`, each for all envs at once.

    The state is a dict, nested or not, of tensors that start with the env axes. marlspec holds
    it, and takes care of partial resets, the time limit, seeding and aliasing.

    >>> import marlspec as ms, torch
    >>> class Walk(ms.FunctionalEnv):
    ...     layout = ms.Layout(envs=8, horizon=10).group(
    ...         "walkers", 3, observe=ms.Real(1), act=ms.Real(1, low=-1, high=1)
    ...     )
    ...     def initial(self):
    ...         return {"x": torch.randn(*self.shape_of("walkers"), 1, device=self.device)}
    ...     def transition(self, state, action):
    ...         x = state["x"] + action["walkers"]
    ...         return ms.Step({"x": x}, reward={"walkers": -x.abs()})
    ...     def observe(self, state):
    ...         return {"walkers": state["x"]}
    >>> env = Walk(envs=2)
    >>> env.reset(state={"x": torch.ones(2, 3, 1)})["walkers", "observation"].sum()
    tensor(6.)
    """

    def initial(self) -> Mapping[str, Any]:
        """A fresh state for every env; marlspec keeps the rows that it needs."""
        raise NotImplementedError(f"{type(self).__name__} must define initial(self)")

    def transition(self, state: State, action: State) -> Step:
        """The state after one step, with its reward, flags and info."""
        raise NotImplementedError(
            f"{type(self).__name__} must define transition(self, state, action)"
        )

    def observe(self, state: State) -> Any:
        """Observations, action masks and `alive` flags, as dicts that mirror the layout."""
        raise NotImplementedError(f"{type(self).__name__} must define observe(self, state)")

    def restart(self, state: State) -> Mapping[str, Any]:
        """The state that follows an episode which ended in `state`.

        Override it to keep values across episodes. `set_seed` goes back to `initial`.
        """
        return self.initial()

    @property
    def state(self) -> State:
        """A copy of the current state; empty before the first reset."""
        return nest(own(self._run.state or {}))

    def set_seed(self, seed: int | None = None, static_seed: bool = False) -> int | None:
        self._run.reseeded = True
        return super().set_seed(seed, static_seed)

    def compile(  # type: ignore[override]
        self, *, cuda_graph: bool = False, check_every: int | None = None, **options: Any
    ) -> FunctionalEnv:
        """Compile the step, its validation and the masked reset as one graph.

        Value faults are read back every `check_every` steps, and before `rollout` returns. The
        default is every step, or 64 with `cuda_graph=True`, which is untested on a GPU. Other
        `options` go to `torch.compile`.
        """
        self._settle()
        self._compiled = CompiledStep(self, cuda_graph, check_every, options)
        return self

    def eager(self) -> Env:
        self._settle()
        return super().eager()

    def rollout(self, *args: Any, **kwargs: Any) -> TensorDictBase:
        data = super().rollout(*args, **kwargs)
        self._settle()
        return data

    def get_extra_state(self) -> dict[str, Any]:
        """Makes `state_dict` hold the state, the clocks and the random stream."""
        run = self._run
        return {
            "format": 1,
            "state": own(run.state or {}),
            "memory": own(run.memory),
            "steps": run.steps,
            "reseeded": run.reseeded,
            "random": [state.clone() for state in run.stream.states],
        }

    def set_extra_state(self, saved: dict[str, Any]) -> None:
        state, memory = (
            {key: value.to(self.device, copy=True) for key, value in saved[part].items()}
            for part in ("state", "memory")
        )
        if memory:
            self._plan.ledger.check(memory)
        run = self._run
        run.state, run.memory, run.state_form = state or None, memory, None
        run.steps, run.reseeded = saved["steps"], saved["reseeded"]
        run.stream.resume(saved["random"])

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self._checked_step(tensordict)

    def _reset(self, tensordict: TensorDictBase | None = None, **options: Any) -> TensorDictBase:
        return self._checked_reset(tensordict, **options)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in ("_step", "_reset"):
            if name in vars(cls):
                hint = "write initial, transition and observe, or subclass ms.Env instead"
                raise refusal(
                    f"{cls.__name__}.{name} would never be called", hint, code="bad_argument"
                )

    def _settle(self) -> None:
        if self._compiled is not None:
            self._compiled.settle()

    def _cycle(self, tensordict: TensorDictBase) -> tuple[Values, Values, Rows | None]:
        if self._compiled is None:
            return super()._cycle(tensordict)
        return self._compiled(tensordict)  # type: ignore[no-any-return]

    def _hook(self, phase: str, key: Key | None) -> str:
        leaf = self.layout.leaves.get(key or ())
        if phase == "reset" or (leaf and leaf.kind not in ("reward", "flag", "info")):
            return "observe"
        return "transition" if leaf else "transition or observe"

    def _reset_request(self, done: Tensor) -> None:
        return None

    def _produce_step(
        self, tensordict: TensorDictBase, actions: Values, rows: Rows | None
    ) -> tuple[dict[Key, Any], Values]:
        if self._compiled is not None:
            self._compiled.settle()
        old: Any = self._run.state
        if rows is None:
            return self._transit(old, actions)
        raw, state = self._transit(own(old), actions)
        return raw, self._merged(rows, state, old)

    def _transit(self, state: Values, actions: Values) -> tuple[dict[Key, Any], Values]:
        plan = self._plan
        action = {}
        for key, path in plan.action_paths:
            action[path] = actions[key]
        step = self.transition(nest(state), nest(action))
        if not isinstance(step, Step):
            message, hint = f"expected an ms.Step, got {type(step).__name__}", "return ms.Step(...)"
            context = self._context("step", None, "transition")
            raise SpecError([Problem("bad_state", message, None, hint, context=context)])
        state = self._checked_state(step.state, "step", "transition")
        observations = self.observe(nest(state))
        return plan.collect(observations, *step[1:]), state

    def _produce_reset(
        self, tensordict: Any, rows: Rows | None, options: dict[str, Any]
    ) -> tuple[dict[Key, Any], Values]:
        self._settle()
        run, given = self._run, options.get("state")
        for name in options.keys() - {"state"}:
            raise refusal(f"reset() has no option {name!r}", "use state=", code="bad_argument")
        anew = run.state is None or (rows is None and run.reseeded)
        state = self._fresh(None if anew else run.state, whole=rows is None)
        if given is not None:  # it may name only some entries
            state = self._checked_state(state | self._plan.plain.read(given, {}), "reset", "")
        if rows is None:
            state, run.reseeded = own(state), False
        else:
            state = self._merged(rows, state, run.state)  # type: ignore[arg-type]
        return self._plan.collect(self.observe(nest(state)), None, None, None, None), state

    def _fresh(self, ended: Values | None, whole: bool) -> Values:
        if ended is None or type(self).restart is FunctionalEnv.restart:
            return self._checked_state(self.initial(), "reset", "initial", whole)
        return self._checked_state(self.restart(nest(own(ended))), "reset", "restart", whole)

    def _checked_state(self, nested: Any, phase: str, hook: str, defines: bool = False) -> Values:
        """The state, flattened. A reset of every env `defines` its form; all else must keep it."""
        plan, run = self._plan, self._run
        state = plan.plain.read(nested, {})
        form = run.state_form
        if not plan.checks_forms or (form is not None and form.well_formed(state)):
            return state
        if defines or form is None:
            model = state if defines else run.state or state
            form = run.state_form = state_form(model, self.layout, plan.device)
        context = f"the state {self._context(phase, None, hook)}" if hook else "given to reset"
        if problems := form.problems(state):
            hint = "the state is a dict of tensors that start with the env axes and keep their form"
            raise SpecError(replace(p, context=context, hint=f"{p.hint}\n{hint}") for p in problems)
        return state

    def _merged(self, rows: Rows, new: Values, old: Values) -> Values:
        for key in new if self._plan.ledger.unbounded else ():
            if new[key].shape != old[key].shape:
                message = "a state that changes shape cannot be kept for only some envs"
                hint = "keep a buffer of fixed size and a length, or use envs=None"
                raise refusal(message, hint, key, "bad_state")
        return rows.merge(new, old)
