"""The env that holds the state, so that its subclass is three pure functions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensordict import TensorDictBase

from marlspec._compat.versions import needs_torch_internals
from marlspec.envs.attributes import keeping_attributes
from marlspec.envs.drivers.eager import driver_of
from marlspec.envs.drivers.random_state import default_device
from marlspec.envs.env import Env
from marlspec.envs.gate import Gate
from marlspec.envs.hooks import HookDynamics, Step, start_anew
from marlspec.envs.one_env import form_of, read_actions, read_state, row_picker
from marlspec.envs.packing.dicts import own
from marlspec.envs.plan import StepPlan
from marlspec.envs.read_only import read_only, refuse_write
from marlspec.envs.rendering import by_index
from marlspec.layout.flat import nest
from marlspec.layout.leaves import GAME_STATE
from marlspec.layout.specs import build_specs
from marlspec.problems import bad_argument, refusal

State = dict[str, Any]


class FunctionalEnv(Env):
    """Subclasses write `initial`, `transition` and `observe`, each for all envs at once.

    The state is a dict, nested or not, of tensors that start with the env axes. marlspec holds
    it, and takes care of partial resets, the time limit, seeding and aliasing. The constructor
    is that of `Env`.

    An optional hook, `render(self, state)`, draws one env's state as a `[height, width, 3]` uint8
    image. Call it as `env.render(index=0)`, or as `env.render(state=...)` with a tracked state.

    Examples:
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

    __marlspec_dynamics__ = HookDynamics

    def __init_subclass__(cls, **kwargs: Any) -> None:
        for name in ("_step", "_reset"):
            if name in vars(cls):
                hint = "write initial, transition and observe, or subclass ms.Env instead"
                message = f"{cls.__name__}.{name} would never be called"
                raise bad_argument(message, hint)
        if (render := getattr(cls, "render", None)) is not (indexed := by_index(render)):
            cls.render = indexed
        super().__init_subclass__(**kwargs)

    def __marlspec_after_init__(self) -> None:
        """A tracked state needs specs, and `initial` may need all that a subclass has set up."""
        super().__marlspec_after_init__()
        driver = vars(self).get("__marlspec__")
        if driver is None or GAME_STATE not in (plan := driver.plan).track:
            return
        for key in plan.episodes.unbounded:
            message = "the state cannot be tracked where an axis grows"
            raise bad_argument(message, 'give it a limit, as in "time<=50"', key)
        state = form_of(self).leaves.values()
        driver.plan = StepPlan(plan.layout, plan.device, plan.level, plan.track, state)
        specs = build_specs(driver.plan.leaves, plan.layout.nesting, {}, self.device)
        self.full_observation_spec = specs.observation

    def initial(self) -> Mapping[str, Any]:
        """A fresh state for every env; marlspec keeps the rows that it needs.

        Returns:
            A dict, nested or not, of tensors that start with the env axes.
        """
        raise NotImplementedError(f"{type(self).__name__} must define initial(self)")

    def transition(self, state: State, action: State) -> Step:
        """The state after one step, with its reward, flags and info.

        Args:
            state: A copy of the current state.
            action: Valid actions, by group. A group with several has a dict of them.

        Returns:
            A `Step`.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define transition(self, state, action)"
        )

    def observe(self, state: State) -> Any:
        """What the agents see of a state.

        Args:
            state: The state after a reset or a step.

        Returns:
            Observations, action masks and `alive` flags, as dicts that mirror the layout.
        """
        raise NotImplementedError(f"{type(self).__name__} must define observe(self, state)")

    restart = start_anew

    @property
    def state(self) -> State:
        """A read-only copy of the current state; empty before the first reset."""
        return read_only(nest(driver_of(self).carry.state))  # type: ignore[no-any-return]

    @state.setter
    def state(self, given: Any) -> None:
        refuse_write()

    def assign_state(self, given: Mapping[str, Any]) -> None:
        """Replace some entries of the state, and leave the episodes' step counts as they are.

        The masks, the `alive` flags and the newest frame of a history follow at once. It can be
        called on a wrapper too, such as a `TransformedEnv`.

        Args:
            given: The new entries, with the shapes and dtypes of the old ones.

        Raises:
            SpecError: If an entry does not fit, or the env has not been reset.
        """
        driver = driver_of(self)
        carry, plan = driver.carry, driver.plan
        if not carry.episode:
            hint = "return the first state from initial(), or pass it to reset(state=...)"
            raise refusal("the env has no state to replace yet", hint, code="bad_state")
        driver.settle(self)
        dynamics: Any = driver.dynamics(self, plan)
        entries = plan.plain.read(given, {})
        if carry.form is not None:
            Gate(dynamics, carry.steps).check_state(carry.form, carry.state | entries, "", "")
        with driver.random.branch():
            carry = dynamics.with_state(carry, own(carry.state | entries))
        old = driver.carry.state
        driver.note_assignment(
            carry, [k for k in entries if k not in old or not old[k].equal(carry.state[k])]
        )

    def replay(self, state: Any, action: Any, index: Any = None) -> Step:
        """Call `transition` on one env's tensors, in plain Python, so that `print` and pdb work.

        The env's state, attributes, buffers and random stream are left alone. Random draws come
        from torch's default generator, so they are not those of the rollout. The actions may be
        illegal ones.

        Args:
            state: One env's state, such as `data[3, 17]["game_state"]`.
            action: Its actions, as `transition` takes them, or the tensordict `data[3, 17]`.
            index: The env that took the step, here 3. It is needed if the rules differ between
                envs, as with a table that has a row for each.

        Returns:
            The hook's `Step`, with no env axis.

        Raises:
            SpecError: If a key, a shape or a dtype is not that of one env, or `index` is needed.

        Examples:
            >>> from marlspec.examples import Swarm
            >>> env = Swarm(track="game_state")
            >>> frame = env.rollout(5)[3, 4]
            >>> step = env.replay(frame["game_state"], frame)
            >>> step.reward["agents"].equal(frame["next", "agents", "reward"])
            True
        """
        driver = driver_of(self)
        dynamics: Any = driver.dynamics(self, driver.plan)
        given = read_state(self, state, "replay"), read_actions(self, action, "replay")
        with keeping_attributes(self), default_device(self.device):
            pick = row_picker(self, index)
            return Step(*dynamics.for_one_env(dynamics.call_transition, *given, pick=pick))

    def compile(  # type: ignore[override]
        self,
        *,
        cuda_graph: bool = False,
        check_every: int | None = None,
        policy: Any = None,
        **options: Any,
    ) -> FunctionalEnv:
        """Compile the step, its validation and the masked reset.

        Args:
            cuda_graph: Whether to replay the compiled code as a CUDA graph. Untested on a GPU.
            check_every: How many steps may pass before value faults are read back; they always
                are before `rollout` returns. The default is 1, or 64 with `cuda_graph`.
            policy: A policy to compile with the env. `collect`, and `rollout` with
                `break_when_any_done=False`, then run as one compiled loop, with no
                gradients. Weights may change in place at any time.
            **options: Passed to `torch.compile`.

        Returns:
            The env itself. The compiling is done at the first step or rollout, which raises a
            `SpecError` with the code "untraceable" for what a `policy`'s graph cannot follow.
        """
        with needs_torch_internals():
            from marlspec.compile import compiled_driver  # that layer builds on this one

        self.__marlspec__ = compiled_driver(self, cuda_graph, check_every, policy, options)
        return self

    # TorchRL requires these two. Env sends every call of them to the driver.

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        raise NotImplementedError("a FunctionalEnv steps through transition and observe")

    def _reset(self, tensordict: TensorDictBase | None = None, **options: Any) -> TensorDictBase:
        raise NotImplementedError("a FunctionalEnv resets through initial and observe")
