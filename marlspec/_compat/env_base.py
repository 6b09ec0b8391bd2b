"""The private hooks of `EnvBase` that marlspec's envs rely on."""

from __future__ import annotations

import copyreg
import sys
import traceback
from abc import ABCMeta
from collections.abc import Callable, Iterator
from functools import cache, partial, partialmethod, update_wrapper
from operator import itemgetter
from types import MethodType
from typing import Any, cast

import cloudpickle
import torch
from tensordict import TensorDictBase
from tensordict.utils import expand_as_right
from torch import nn
from torchrl.envs import Compose, EnvBase, ParallelEnv, SerialEnv, Transform, TransformedEnv
from torchrl.envs.utils import _make_compatible_policy

_WRAPPER_FRAMES = 12  # enough for several layers of wrappers


class _Finishing(ABCMeta):
    """Tells an env that every `__init__` has returned, before TorchRL reads and locks its specs."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        env = super().__call__(*args, **kwargs)
        if isinstance(env, HookedEnv):
            env.__marlspec_after_init__()
        return env


class _Portable(type(EnvBase), _Finishing):  # type: ignore[misc]
    """Marks classes that pickle by value where a spawned worker could not import them."""


def _reduce_class(cls: type) -> Any:
    if "__marlspec_variant_of__" in vars(cls):
        return _with_sampler, vars(cls)["__marlspec_variant_of__"]
    in_notebook = cls.__module__ == "__main__" and not hasattr(sys.modules["__main__"], "__file__")
    if in_notebook or "<locals>" in cls.__qualname__:
        return cloudpickle.loads, (cloudpickle.dumps(cls),)
    return cls.__qualname__


copyreg.pickle(_Portable, _reduce_class)


class MergingHook:
    """For a subclass of `EnvBase`."""

    def __marlspec_before_merge__(self, old: TensorDictBase, fresh: TensorDictBase) -> None:
        """Sees the input and the output of a reset before TorchRL merges them."""
        raise NotImplementedError

    def _reset_proc_data(self, tensordict: Any, tensordict_reset: TensorDictBase) -> TensorDictBase:
        if tensordict is not None:
            self.__marlspec_before_merge__(tensordict, tensordict_reset)
        return super()._reset_proc_data(tensordict, tensordict_reset)  # type: ignore[misc]


class StoppingHook:
    """For a subclass of `EnvBase` that is a marlspec env, or may wrap one."""

    def _rollout_stop_early(self, **given: Any) -> Any:
        base: Any = self
        while isinstance(base, TransformedEnv | WrappingEnv):
            base = base.base_env
        usual = super()._rollout_stop_early  # type: ignore[misc]
        if isinstance(base, HookedEnv):
            return base.__marlspec_early_stop__(self, usual, **given)
        steps, outer = usual(**given), cast(EnvBase, self)
        is_batch = isinstance(base, SerialEnv | ParallelEnv) and "done" in outer.done_keys
        if is_batch and given["break_when_all_done"]:  # its workers may be marlspec envs
            return without_repeats(itemgetter("done"), outer, steps)
        return steps


def without_repeats(
    ended: Callable[[Any], Any], env: EnvBase, steps: list[TensorDictBase]
) -> list[TensorDictBase]:
    """The steps that an env repeats after its end pay nothing, and are marked as padding."""
    over: Any = None
    for t, step in enumerate(steps):
        steps[t] = step = step.copy()
        is_over = ended(step["next"]).reshape(*step.shape, -1).any(-1)
        over = torch.zeros_like(is_over) if t == 0 else over
        rewards = step["next"].select(*env.reward_keys, strict=False)
        step["next"].update(
            rewards.apply(lambda x, over=over: x.masked_fill(expand_as_right(over, x), 0))
        )
        step["collector", "mask"], over = ~over, over | is_over
    return steps


class HookedEnv(MergingHook, StoppingHook, EnvBase, metaclass=_Portable):
    """An `EnvBase` that turns private methods of TorchRL and torch into hooks for `Env`."""

    def __marlspec_after_init__(self) -> None:
        """The last chance to add to the specs."""

    def __marlspec_early_stop__(
        self, outer: EnvBase, usual: Callable[..., Any], **given: Any
    ) -> list[TensorDictBase]:
        """The steps of a rollout of `outer` that stops as envs end. `usual` is TorchRL's loop."""
        raise NotImplementedError

    def __marlspec_left_out__(self) -> None:
        """Is told that a wrapper has loaded a `state_dict` with nothing of this env."""
        raise NotImplementedError

    def __marlspec_check_batch__(self, tensordict: TensorDictBase) -> None:
        """Sees the input of `step` and `reset` before TorchRL refuses its batch size."""
        raise NotImplementedError

    def _assert_tensordict_shape(self, tensordict: TensorDictBase) -> None:
        self.__marlspec_check_batch__(tensordict)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """An env that holds its own state once saved no extra state, and that must still load."""
        super()._load_from_state_dict(state_dict, prefix, *args)
        missing, key = args[2], prefix + "_extra_state"
        if key in missing and not self.__marlspec_dynamics__.holds_state:
            missing.remove(key)


def calling_wrappers() -> Iterator[EnvBase]:
    """TorchRL's wrappers that are stepping or resetting the caller's env, which they never tell."""
    frame: Any = sys._getframe(1)
    for _ in range(_WRAPPER_FRAMES):
        if (frame := frame.f_back) is None:
            return
        if frame.f_code.co_name in ("_step", "_reset"):
            env = frame.f_locals.get("self")
            yield from [env] if isinstance(env, TransformedEnv | SerialEnv) else ()


def is_in_a_collector() -> bool:
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    return any(name.startswith("torchrl.collectors") for name in modules)


def is_waiting_for_all() -> bool:
    """Whether the caller runs within TorchRL's own loop for `break_when_all_done=True`."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "_rollout_stop_early":
            given = frame.f_locals
            is_ours = isinstance(given["self"], StoppingHook)
            return bool(given.get("break_when_all_done")) and not is_ours
    return False


def has_statistics(normaliser: Any) -> bool:
    """Whether a `VecNorm` or a `VecNormV2` has seen data. Frozen without, it would give NaN."""
    sums = getattr(normaliser, "_td", getattr(normaliser, "_count", None))
    return sums is not None and bool(sums.any())


def sample_actions_with(env: EnvBase, sampler: Callable[..., Any]) -> None:
    """Make `sampler` the `rand_action` of this env alone.

    `TransformedEnv` looks `rand_action` up on the env's class: it samples past masks if the class
    has none of its own, and refuses action transforms if it has. So an env whose layout needs
    another sampler than its class's layout becomes an instance of a subclass of the same name.
    """
    cls = type(env)
    if cls.rand_action is not sampler:
        declared = vars(cls).get("__marlspec_variant_of__", (cls,))[0]
        env.__class__ = _with_sampler(declared, sampler)


@cache
def _with_sampler(cls: Any, sampler: Callable[..., Any]) -> type:
    if cls.rand_action is sampler:
        return cls  # type: ignore[no-any-return]
    body = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": cls.__doc__}
    body |= {"rand_action": sampler, "__marlspec_variant_of__": (cls, sampler)}
    return type(cls)(cls.__name__, (cls,), body)  # type: ignore[no-any-return]


def rollout_policy(env: EnvBase, policy: Any, trusted: bool) -> Any:
    """The callable that `EnvBase.rollout` would make of `policy`."""
    if policy is None:
        return env.rand_action
    spec = env.observation_spec
    return _make_compatible_policy(policy, spec, env=env, fast_wrap=True, trust_policy=trusted)


def with_batch_size(env: Any, batch_size: torch.Size) -> Any:
    """A shallow copy whose methods see another `batch_size`. Its specs are still the env's."""
    shallow = object.__new__(type(env))
    # Marked as closed, or its __del__ closes what it shares with the env.
    vars(shallow).update(vars(env), _batch_size=batch_size, is_closed=True)
    return shallow


def workers_of(env: SerialEnv) -> list[EnvBase]:
    if env.is_closed:
        env.start()
    return list(env._envs)


def tap(env: EnvBase, method: str, wrapper: Callable[..., Any]) -> None:
    """Send calls of one instance's `_step` or `_reset` to `wrapper(original, *arguments)`."""
    vars(env)[method] = partial(wrapper, getattr(env, method))


def untap(env: EnvBase, method: str) -> None:
    """Undo the last `tap`."""
    original = vars(env).pop(method).args[0]
    if getattr(env, method) != original:  # the instance had one of its own
        vars(env)[method] = original


def mend_outputs(env: EnvBase, output: TensorDictBase) -> None:
    """Reshape the rewards and flags of `_step`, and fill in missing flags, as `step` does."""
    env._step_proc_data(output)


def unspecified_outputs(env: EnvBase) -> Any:
    """A step's outputs, if a transform declares some there and not in the specs."""
    name = "transform_fake_tensordict"
    parts = [x for x in env.modules() if isinstance(x, Transform) and not isinstance(x, Compose)]
    if all(getattr(type(x), name, None) is getattr(Transform, name, None) for x in parts):
        return {}
    return env.fake_tensordict()["next"]


def replaces_seeding(env: EnvBase, base: type[EnvBase]) -> bool:
    return type(env)._set_seed is not base._set_seed


def may_start_done(env: EnvBase) -> bool:
    return bool(env._allow_done_after_reset)


MODULE_TABLES = ("_buffers", "_parameters", "_modules")


def module_tables(env: EnvBase) -> list[dict[str, Any]]:
    """Every dict in which a module keeps attributes."""
    return [vars(env), *(vars(env)[name] for name in MODULE_TABLES)]


def own_attributes(env: EnvBase) -> dict[str, Any]:
    """An env's attributes, less the specs and caches that TorchRL and marlspec keep there."""
    inherited = _inherited_attributes()
    return {name: value for name, value in vars(env).items() if name not in inherited}


@cache
def _inherited_attributes() -> set[str]:
    class Bare(EnvBase):
        _step = _reset = _set_seed = None

    caches = {"_step_mdp_value", "_simple_done_value", "_input_spec", "_output_spec", "_cache"}
    caches |= {"_collector", "_state_keys"}
    ours = {"__marlspec__", "__marlspec_arguments__"}
    return (vars(Bare()).keys() | caches | ours) - vars(nn.Module()).keys()


def through_wrappers(method: Callable[..., Any]) -> Any:
    """A method whose `self` is the wrapper, such as a `TransformedEnv`, that it was asked of.

    Wrappers pass unknown attributes on to their base env, and tell it nothing. A method that
    plays the env would then skip the transforms in silence.
    """

    class Method:
        def __get__(self, env: EnvBase | None, owner: type | None = None) -> Any:
            if env is None:
                return method
            frame = sys._getframe(1)
            while frame.f_back and frame.f_code in _PASSING_ON:
                env, frame = frame.f_locals["self"], frame.f_back
            return MethodType(method, env)

    return update_wrapper(Method(), method)  # type: ignore[arg-type]


def stand_in(env: EnvBase, batch_size: Any, replaced: dict[str, Any]) -> Any:
    """As `with_batch_size`, with some attributes or buffers `replaced` in the copy alone."""
    double = with_batch_size(env, batch_size)
    for table in MODULE_TABLES:
        vars(double)[table] = {k: v for k, v in vars(env)[table].items() if k not in replaced}
    vars(double).update(replaced)
    return double


def holder_of(env: EnvBase, name: str) -> EnvBase:
    """The layer that has this attribute. A `TransformedEnv` passes on reads, and keeps writes."""
    is_own = hasattr(type(env), name) or any(name in table for table in module_tables(env))
    return env if is_own or not isinstance(env, TransformedEnv) else holder_of(env.base_env, name)


def _of_base(name: str) -> property:
    """An attribute, or a bound method, that is the base env's."""

    def assign(env: Any, value: Any) -> None:
        if "base_env" in env._modules:  # not yet so in EnvBase.__init__
            setattr(env.base_env, name, value)

    return property(lambda env: getattr(env.base_env, name), assign)


class WrappingEnv(StoppingHook, EnvBase, metaclass=_Portable):
    """An env that stands for another: the same specs, seeds, hooks and attributes.

    A subclass writes `around_step` and `around_reset`, which see each call of the base env's
    `_step` and `_reset`.
    """

    def __init__(self, env: EnvBase) -> None:
        starts_done = may_start_done(env)
        super().__init__(
            device=env.device, batch_size=env.batch_size, allow_done_after_reset=starts_done
        )
        self.base_env, self.training = env, env.training
        self.run_type_checks = env.run_type_checks
        if "_torchrl_native_autoreset" in vars(env):
            self._torchrl_native_autoreset = env._torchrl_native_autoreset
        self._share_specs()

    batch_locked = _of_base("batch_locked")
    _supports_set_state = _of_base("_supports_set_state")
    _post_step_mdp_hooks = _of_base("_post_step_mdp_hooks")
    _reset_on_native_autoreset = _of_base("_reset_on_native_autoreset")
    _reset_proc_data = _of_base("_reset_proc_data")
    _step_proc_data = _of_base("_step_proc_data")
    _complete_done = _of_base("_complete_done")
    _skip_tensordict = _of_base("_skip_tensordict")
    _step_mdp = _of_base("_step_mdp")
    _assert_tensordict_shape = _of_base("_assert_tensordict_shape")
    step_mdp = _of_base("step_mdp")
    any_done = _of_base("any_done")
    reset_keys = _of_base("reset_keys")
    all_actions = _of_base("all_actions")
    cardinality = _of_base("cardinality")
    fake_tensordict = _of_base("fake_tensordict")
    set_state = _of_base("set_state")
    forward = _of_base("forward")
    configure_parallel = _of_base("configure_parallel")

    def around_step(self, step: Callable[..., Any], tensordict: TensorDictBase) -> Any:
        raise NotImplementedError

    def around_reset(
        self, reset: Callable[..., Any], tensordict: Any = None, **options: Any
    ) -> Any:
        raise NotImplementedError

    def _step(self, tensordict: TensorDictBase) -> Any:
        return self.around_step(self.base_env._step, tensordict)

    def _reset(self, tensordict: TensorDictBase | None = None, **options: Any) -> Any:
        return self.around_reset(self.base_env._reset, tensordict, **options)

    def _playing(self, name: str, *args: Any, **options: Any) -> Any:
        """Call TorchRL's method of this name, or the base env's if it does something else."""
        env, ours = self.base_env, getattr(EnvBase, name)
        theirs = getattr(type(env), name)
        # These classes only make it faster, and may do so past `_step`.
        plain = (EnvBase, SerialEnv, ParallelEnv, *HookedEnv.__subclasses__())
        if any(theirs is getattr(cls, name) for cls in plain):
            return ours(self, *args, **options)
        tap(env, "_step", self.around_step)
        tap(env, "_reset", self.around_reset)
        try:
            return theirs(env, *args, **options)
        finally:
            untap(env, "_step")
            untap(env, "_reset")

    step = partialmethod(_playing, "step")
    reset = partialmethod(_playing, "reset")
    maybe_reset = partialmethod(_playing, "maybe_reset")
    step_and_maybe_reset = partialmethod(_playing, "step_and_maybe_reset")
    rand_step = partialmethod(_playing, "rand_step")
    rollout = partialmethod(_playing, "rollout")

    def _share_specs(self) -> None:
        env = self.base_env
        self.__dict__.update(_input_spec=env.input_spec, _output_spec=env.output_spec)
        self._cache.clear()

    def follow_specs(self) -> None:
        """The base env may have new ones, say after `insert_transform`."""
        env = self._modules.get("base_env")
        if env is not None and env.output_spec is not vars(self).get("_output_spec"):
            self._share_specs()

    def _output(self) -> Any:
        self.follow_specs()
        return EnvBase.output_spec.fget(self)

    def _input(self) -> Any:
        self.follow_specs()
        return EnvBase.input_spec.fget(self)

    output_spec, input_spec = EnvBase.output_spec.getter(_output), EnvBase.input_spec.getter(_input)

    def __setattr__(self, name: str, value: Any) -> None:
        """What is read from the base env is written there too."""
        env = vars(self).get("_modules", {}).get("base_env")
        is_own = name.startswith("_") or name in vars(self) or hasattr(type(self), name)
        if env is None or is_own or name == "base_env" or not hasattr(env, name):
            super().__setattr__(name, value)
        else:
            setattr(holder_of(env, name), name, value)

    def empty_cache(self) -> None:
        self.base_env.empty_cache()
        self._share_specs()

    def add_truncated_keys(self) -> Any:
        self.base_env.add_truncated_keys()
        self._share_specs()
        return self

    def register_collector(self, collector: Any) -> None:
        super().register_collector(collector)
        self.base_env.register_collector(collector)

    def _set_seed(self, seed: int | None) -> None:
        self.base_env._set_seed(seed)

    def set_seed(self, seed: int | None = None, static_seed: bool = False) -> Any:
        return self.base_env.set_seed(seed, static_seed)

    def to(self, device: Any) -> Any:
        self.base_env = self.base_env.to(device)
        self.__dict__["_device"] = self.base_env.device
        self._share_specs()
        return self

    def close(self, *, raise_if_closed: bool = True) -> None:
        self.base_env.close(raise_if_closed=raise_if_closed)
        # A batched env builds its specs again from the same parts, which ours would keep locked.
        self.__dict__.update(_input_spec=None, _output_spec=None)
        self._cache.clear()
        self.is_closed = True

    def __del__(self) -> None:
        """Whoever else holds the base env may go on with it."""

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "base_env":
                raise
            return getattr(self.base_env, name)


_PASSING_ON = (TransformedEnv.__getattr__.__code__, WrappingEnv.__getattr__.__code__)


def key_cache(env: EnvBase) -> Any:
    """Where TorchRL keeps what it has worked out from an env's specs."""
    return env._cache
