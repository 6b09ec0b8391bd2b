"""The validating `EnvBase`, for subclasses that write TorchRL's `_reset` and `_step`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, ClassVar

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from marlspec._compat.compiling import compile_after_warmup
from marlspec._compat.env_base import (
    HookedEnv,
    calling_wrappers,
    sample_actions_with,
    through_wrappers,
    without_repeats,
)
from marlspec.envs.attributes import Changes
from marlspec.envs.by_hand import refuse_specs_set_by_hand, specs_of
from marlspec.envs.core import Dynamics
from marlspec.envs.drivers import saving
from marlspec.envs.drivers.collecting import batches, warn_of_lost_state
from marlspec.envs.drivers.eager import Driver, driver_of
from marlspec.envs.drivers.resetting import mark_ended, merge_outside_flags
from marlspec.envs.drivers.rollouts import guarded_policy, run_until_done
from marlspec.envs.env_mask import grow
from marlspec.envs.episodes import TRACKED
from marlspec.envs.packing.trees import loose_tensordict
from marlspec.envs.plan import StepPlan
from marlspec.envs.ported import PortedDynamics, validate_calls, written
from marlspec.envs.preflight import preflight
from marlspec.envs.random_policy import needs_own_sampler
from marlspec.envs.read_only import refuse_write
from marlspec.envs.rendering import takes
from marlspec.layout.axes import whole
from marlspec.layout.flat import nest
from marlspec.layout.habits import refuse_habits
from marlspec.layout.layout import Layout
from marlspec.layout.leaves import GAME_STATE
from marlspec.layout.specs import Device, build_specs
from marlspec.problems import bad_argument, refusal


def _refuse_stray_state(env: Env) -> None:
    """`wrapper.state = {...}` only sets an attribute of the wrapper."""
    for wrapper in calling_wrappers() if driver_of(env).plan.holds_state else ():
        if isinstance(vars(wrapper).get("state"), Mapping | TensorDictBase):
            del wrapper.state
            refuse_write()


def _checked_step(env: Env, tensordict: TensorDictBase) -> TensorDictBase:
    _refuse_stray_state(env)
    return driver_of(env).step(env, tensordict)


def _checked_reset(env: Env, tensordict: Any = None, **options: Any) -> TensorDictBase:
    built_with = driver_of(env).plan.layout
    if env.layout is not built_with and env.layout != built_with:
        hint = (
            "pass layout= or sizes to the constructor; rename any attribute of yours called layout"
        )
        raise bad_argument("the layout was replaced after the env was built", hint)
    _refuse_stray_state(env)
    if driver_of(env).untried:
        preflight(env, options)
    return driver_of(env).reset(env, tensordict, options)


def legal_action(env: Env, tensordict: TensorDictBase | None = None) -> TensorDictBase:
    """`rand_action` for layouts whose specs would sample illegal or huge actions."""
    if tensordict is None:
        tensordict = TensorDict(batch_size=env.batch_size, device=env.device)
    driver = driver_of(env)
    carry = driver.carry
    for key in driver.plan.episodes.masks if carry.assigned else ():
        if key in tensordict.keys(True):  # it may be from before the assignment
            tensordict[key] = carry.episode[key].clone()
    return driver.sampler.fill(tensordict, carry.episode, env.device)


def _sampler_for(cls: type[Env], layout: Layout) -> Callable[..., Any]:
    if cls.rand_action not in (EnvBase.rand_action, legal_action):
        return cls.rand_action  # type: ignore[no-any-return]
    actions = (leaf for leaf in layout.tensors.values() if leaf.kind == "action")
    return legal_action if any(map(needs_own_sampler, actions)) else EnvBase.rand_action


def _eager_driver(env: Env) -> Driver:
    driver = Driver.taking_over(driver_of(env))
    driver.dynamics = env.__marlspec_dynamics__
    return driver


def _keeps_the_loop(cls: type[Env]) -> bool:
    """A subclass that replaces one of these needs TorchRL's own loop, which calls them."""
    return (
        cls.step is EnvBase.step
        and cls.reset is EnvBase.reset
        and cls.maybe_reset is EnvBase.maybe_reset
        and cls.any_done is Env.any_done
    )


class Env(HookedEnv):
    """An `EnvBase` built from a `layout`. Subclasses write TorchRL's usual `_reset` and `_step`.

    Actions and outputs are validated at every step. The env derives `done`, applies the horizon
    and copies what it hands out.

    Args:
        layout: Replaces the class's `layout`.
        device: Where the env's tensors live.
        validate: "full" checks forms and values, "shapes" only forms, and "off" nothing.
        preflight: Whether the first reset is preceded by a trial step on a copy.
        track: Any of "step_count", "episode_reward" and "is_init", or True for all three. A
            `FunctionalEnv` can also track "game_state", which puts its state in every step.
        **sizes: Passed to `Layout.resize`: `envs=`, `horizon=`, a group or a named axis.

    Attributes:
        layout: The description that the specs and the validation come from.
        promises: Facts that `check` must find true, such as "alike" or "zero_sum".
        own_random_stream: Whether the hooks draw from a stream of the env's own. If False they
            share torch's default generator with the policy, as a plain `EnvBase` does.
        renders: Whether the class can draw one of its envs, with `render(index=0)`.

    Raises:
        SpecError: If there is no layout, or an option or a size is not known.

    Examples:
        >>> import marlspec as ms, torch
        >>> class Counter(ms.Env):
        ...     layout = ms.Layout(envs=3, horizon=5).group(
        ...         "team", 2, observe=ms.Integer(1), act=ms.Choice(2)
        ...     )
        ...     total = 0
        ...     def _reset(self, tensordict, **kwargs):
        ...         going_on = ~self.reset_mask(tensordict)[:, None, None]
        ...         self.total = self.total * going_on.long().expand(*self.shape_of("team"), 1)
        ...         return self.pack({"team": self.total})
        ...     def _step(self, tensordict):
        ...         self.total += tensordict["team", "action"].unsqueeze(-1)
        ...         return self.pack({"team": self.total}, reward={"team": self.total.float()})
        >>> Counter(envs=4).rollout(100).batch_size
        torch.Size([4, 5])
    """

    layout: Layout
    promises: Collection[str] = ()
    own_random_stream = True
    renders = False
    __marlspec_dynamics__: ClassVar[type[Dynamics]] = PortedDynamics

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        validate_calls(cls, "_step", _checked_step)
        validate_calls(cls, "_reset", _checked_reset)
        if "renders" not in vars(cls) and hasattr(cls, "render"):
            cls.renders = takes(cls.render, index=0)
        layout = vars(cls).get("layout")
        if isinstance(layout, Layout) and cls.rand_action is not _sampler_for(cls, layout):
            cls.rand_action = _sampler_for(cls, layout)  # type: ignore[method-assign]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        env = super().__new__(cls)
        vars(env)["__marlspec_arguments__"] = (args, kwargs)  # to build it at other sizes
        return env

    def __init__(
        self,
        layout: Layout | None = None,
        *,
        device: Device = None,
        validate: str = "full",
        preflight: bool = True,
        track: str | Collection[str] | bool = (),
        **sizes: Any,
    ) -> None:
        layout = getattr(self, "layout", None) if layout is None else layout
        if not isinstance(layout, Layout):
            hint = "set `layout = ms.Layout(...)` in the class, or pass layout=; sizes are keywords"
            raise refusal(f"{type(self).__name__} needs a Layout, got {layout!r}", hint)
        layout = layout.resize(**sizes) if sizes else layout
        is_placed, device = device is not None, torch.empty(0, device=device).device
        super().__init__(device=device, batch_size=layout.batch_size)
        self.layout, self.group_map = layout, layout.group_map
        if isinstance(track, bool):
            track = TRACKED if track else ()
        track = [track] if isinstance(track, str) else [*track]
        dynamics = self.__marlspec_dynamics__
        refuse_habits(layout, f"the hooks of {type(self).__name__}", *dynamics.cannot_take)
        plan = StepPlan(layout, device, validate, track, (), dynamics.holds_state)
        if GAME_STATE in plan.track and not dynamics.holds_state:
            message = f"cannot track {GAME_STATE!r}: {type(self).__name__} keeps its own state"
            hint = "declare it as info, or subclass ms.FunctionalEnv"
            raise bad_argument(message, hint)
        # Under unusual flags, a subclass's `_reset` expects the masks of TorchRL's own loop.
        fits = plan.is_regular and (dynamics.holds_state or layout.endings.is_usual)
        direct = fits and _keeps_the_loop(type(self))
        self.__marlspec__ = Driver(plan, dynamics, preflight, direct, self.own_random_stream)
        driver_of(self).changes = Changes(self)  # until the subclass has set its attributes
        specs = build_specs(plan.leaves, layout.nesting, {}, device)
        self.full_observation_spec, self.full_action_spec = specs.observation, specs.action
        self.full_reward_spec, self.full_done_spec = specs.reward, specs.done
        if len(specs.state):
            self.full_state_spec = specs.state
            if not is_placed:  # the caller makes the inputs, and TorchRL then names no device
                self.full_state_spec.clear_device_()
        self.__dict__["__marlspec_specs__"] = specs_of(self)
        sample_actions_with(self, _sampler_for(type(self), layout))

    def __marlspec_after_init__(self) -> None:
        if (built := self.__dict__.pop("__marlspec_specs__", None)) is not None:
            refuse_specs_set_by_hand(self, built)
            driver_of(self).changes = Changes(self, self.__marlspec_arguments__)

    # For subclasses

    def shape_of(self, group: str) -> torch.Size:
        """The axes that each of a group's tensors starts with.

        Args:
            group: The group's name.

        Returns:
            `[env, agent]`.

        Raises:
            SpecError: If there is no such group.
        """
        return self.layout.shape_of(group)

    def reset_mask(self, tensordict: TensorDictBase | None) -> Tensor:
        """The envs that this call of `_reset` must restart.

        Args:
            tensordict: The argument that `_reset` was given.

        Returns:
            `[env]` booleans.
        """
        driver = driver_of(self)
        chosen = driver.to_reset(tensordict)
        return driver.plan.episodes.true.squeeze(-1).clone() if chosen is None else chosen.envs

    def pack(
        self,
        observations: Any,
        reward: Any = None,
        terminated: Tensor | bool | None = None,
        truncated: Tensor | bool | None = None,
        info: Any = None,
    ) -> TensorDictBase:
        """The output of `_reset` or `_step`, from dicts that mirror the layout.

        Args:
            observations: Observations, action masks, `alive` flags and any agents' own flags.
            reward: Rewards, at a step.
            terminated: `[env, 1]` booleans, or in the root's declared form; False when left out.
            truncated: The same. The layout's horizon is applied for you.
            info: The declared info.

        Returns:
            A tensordict, which is validated when the hook returns it.
        """
        plan = driver_of(self).plan
        results = plan.results(reward, terminated, truncated, info, plan.flags.filled)
        values = plan.pad(plan.observed.read(observations, {}) | results)
        return loose_tensordict(nest(values), self.layout.nesting, plan.device)

    def _set_seed(self, seed: int | None) -> None:
        """Seed generators other than torch's default one, which marlspec seeds itself."""
        if not self.own_random_stream and seed is not None:
            torch.manual_seed(seed)

    # Running

    def set_seed(self, seed: int | None = None, static_seed: bool = False) -> int | None:
        """Seed the env's own random stream, and call `_set_seed`.

        Args:
            seed: The seed.
            static_seed: Whether to return the same seed, as in TorchRL.

        Returns:
            The seed for the next env of a chain.
        """
        driver = driver_of(self)
        driver.set_seed(seed)
        with driver.random:
            return super().set_seed(seed, static_seed)  # type: ignore[no-any-return]

    def step_and_maybe_reset(self, tensordict: TensorDictBase) -> tuple[Any, Any]:
        """Take a step, and restart the envs that it ended.

        Args:
            tensordict: The current observations and the actions.

        Returns:
            The tensordict with the result under "next", and the one to act on next.

        Raises:
            SpecError: At a bad action or output.
        """
        driver = self.__marlspec__
        if driver.direct and driver.takes(tensordict):
            return tensordict, driver.step_and_reset(self, tensordict)
        return super().step_and_maybe_reset(tensordict)  # type: ignore[no-any-return]

    def any_done(self, tensordict: TensorDictBase) -> bool:
        """Whether any episode has ended. If so, it writes the "_reset" masks for `reset`.

        Args:
            tensordict: The input of the next step.

        Returns:
            Whether a reset is due.
        """
        return mark_ended(self, self.layout, tensordict)

    def rollout(
        self, max_steps: int, policy: Any = None, callback: Any = None, **options: Any
    ) -> TensorDictBase:
        """TorchRL's `rollout`, which is fastest with `break_when_any_done=False`.

        Args:
            max_steps: The most steps to take.
            policy: A TorchRL policy; by default, random legal actions.
            callback: Called with the env and the tensordict between steps.
            **options: The other arguments of `EnvBase.rollout`.

        Returns:
            An `[env, time]` tensordict. With `break_when_all_done=True`, an env that has ended
            repeats its last step with no reward, and `("collector", "mask")` is False there.

        Raises:
            SpecError: At a bad action or output, or if the policy changes its input in place.
        """
        if options.get("auto_reset", True):
            warn_of_lost_state(self, "rollout", "pass auto_reset=False and tensordict=, or collect")
        plain = options.keys() <= {"break_when_any_done", "trust_policy"} and callback is None
        if plain and options.get("break_when_any_done") is False and max_steps > 0:
            trusted = options.get("trust_policy", False)
            data = driver_of(self).run(self, max_steps, policy, self.reset(), trusted)
        else:
            is_nonstop = options.get("break_when_any_done") is False
            if is_nonstop and policy is not None and not options.get("auto_cast_to_device"):
                policy = guarded_policy(self, policy, options.get("trust_policy", False))
            data = super().rollout(max_steps, policy, callback, **options)
        driver_of(self).settle(self)
        return data

    @through_wrappers
    def collect(
        self, policy: Any = None, steps: int = 100, after: TensorDictBase | None = None
    ) -> Iterator[TensorDictBase]:
        """Batches without end, each going on from the last.

        As in a `Collector`, the policy runs without gradients, and explores unless an
        exploration type is set. Changes to its weights take effect in the next batch. If the env
        is played, seeded or loaded between two batches, the next one starts with a reset. What is
        given to `assign_state`, before the first batch or between two, is played from.

        Args:
            policy: A TorchRL policy; by default, random legal actions.
            steps: The length of each batch.
            after: The last step of the batch to go on from, `batch[..., -1]`, with the env in the
                state that it had then. By default the env is reset.

        Returns:
            An iterator of `[env, time]` tensordicts, as `rollout(break_when_any_done=False)` gives.

        Raises:
            SpecError: At a bad action or output, before its batch is handed out.
        """
        return batches(self, policy, whole(steps, "steps"), after)

    def compile(self, **options: Any) -> Env:  # type: ignore[override]
        """Run the subclass's `_step` through `torch.compile`; validation stays as it is.

        Args:
            **options: Passed to `torch.compile`.

        Returns:
            The env itself.

        Raises:
            SpecError: If a `policy` is given, which needs the pure hooks of a `FunctionalEnv`.
        """
        if "policy" in options:
            message = "only a FunctionalEnv or a VmapEnv can be compiled with its policy"
            raise bad_argument(message, "leave out policy=; collect works without")
        step = compile_after_warmup(written(type(self)._step), **options)
        driver_of(self).dynamics = functools.partial(PortedDynamics, step=step)
        return self

    def eager(self) -> Env:
        """Undo `compile`.

        Returns:
            The env itself.
        """
        driver_of(self).settle(self)
        self.__marlspec__ = _eager_driver(self)
        return self

    def __repr__(self) -> str:
        layout = self.layout
        sizes = layout.sizes | ({"horizon": layout.horizon} if layout.horizon else {})
        listed = ", ".join(f"{name}={size}" for name, size in sizes.items())
        return f"{type(self).__name__}({listed})"

    # Copying, moving and saving

    def __getstate__(self) -> dict[str, Any]:
        driver = _eager_driver(self)  # compiled code does not pickle
        if not driver.random.is_seeded:
            driver.random.states = []
        return {**vars(self), "__marlspec__": driver}

    def register_collector(self, collector: Any) -> None:
        super().register_collector(collector)
        driver_of(self).is_collected = True

    def to(self, device: Device) -> Env:  # type: ignore[override]
        """Move the env, with its state and clocks. A move undoes `compile`.

        Args:
            device: Where the env's tensors are to live.

        Returns:
            The env itself.
        """
        device = torch.empty(0, device=device).device
        if device != self.device:
            driver = driver_of(self.eager())  # compiled code is tied to the old plan
            super().to(device)
            driver.move(device)
        return self

    def get_extra_state(self) -> dict[str, Any]:
        """Makes `state_dict` hold the state, the clocks, the random stream and the attributes."""
        driver_of(self).settle(self)
        return saving.save(driver_of(self), self)

    def set_extra_state(self, saved: dict[str, Any]) -> None:
        saves_more = type(self).set_extra_state is not Env.set_extra_state
        saving.load(driver_of(self), self, saved, saves_more)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Go on from what `state_dict` saved.

        Args:
            state_dict: What an env of the same layout and sizes saved.
            strict: Whether the keys must match, as for any module.
            assign: Whether to take the saved tensors rather than copy them, as for any module.

        Returns:
            The missing and the unexpected keys.

        Raises:
            SpecError: If the state has other sizes, or a later release's format.
        """
        # A Collector saves no state for a bare env, and then hands it an empty dict.
        is_idle = not state_dict and driver_of(self).is_collected
        return super().load_state_dict(state_dict, strict and not is_idle, assign)

    def __marlspec_left_out__(self) -> None:
        driver_of(self).lacks = f"{type(self).__name__}, but only its transforms"

    # Hooks into TorchRL's own step, reset and rollout

    def __marlspec_check_batch__(self, tensordict: TensorDictBase) -> None:
        if tensordict.batch_size != self.batch_size:
            got, wanted = list(tensordict.batch_size), list(self.batch_size)
            message = f"the tensordict's batch size is {got}, and the env's is {wanted}"
            hint = "pass one step of every env, as reset() returns it; of a rollout, data[..., -1]"
            raise refusal(message, hint, code="wrong_shape")

    def __marlspec_before_merge__(self, old: TensorDictBase, fresh: TensorDictBase) -> None:
        """TorchRL fills what `old` lacks with zeros, and cannot merge unequal lengths."""
        plan = driver_of(self).plan
        merge_outside_flags(self, plan.layout, old, fresh)
        if "_reset" not in old.keys():
            return
        if plan.is_regular:
            old.update(fresh.exclude(*plan.reset_tree.read(old, {})))
        else:
            old.update(fresh.exclude(*old.keys()))
        for key in plan.episodes.unbounded:
            if old["_reset"].all():
                old[key] = fresh[key]
            fresh[key] = grow(fresh[key], old[key].shape)
            old[key] = grow(old[key], fresh[key].shape)

    def __marlspec_early_stop__(
        self, outer: EnvBase, usual: Callable[..., Any], **given: Any
    ) -> list[TensorDictBase]:
        plan, waits_for_all = driver_of(self).plan, bool(given["break_when_all_done"])
        given["policy"] = guarded_policy(outer, given["policy"], True)
        # TorchRL's loop cannot wait with axes that grow, flags below the root or text.
        cannot_wait = plan.episodes.unbounded or plan.flags.lasting or not plan.is_regular
        if (waits_for_all and cannot_wait) or plan.flags.endings.needs_all:
            arguments = (given[name] for name in ("max_steps", "policy", "tensordict", "callback"))
            steps = run_until_done(plan.ended, outer, *arguments, waits_for_all)  # type: ignore[call-arg]
        else:
            steps = usual(**given)
        return without_repeats(plan.ended, outer, steps) if waits_for_all else steps
