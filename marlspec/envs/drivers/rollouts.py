"""The loops behind `rollout` and `collect`, one Python call a step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from operator import attrgetter
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDictBase, is_leaf_nontensor
from torch import Tensor, nn
from torchrl.envs import EnvBase

from marlspec._compat.env_base import rollout_policy
from marlspec._compat.tensordicts import entries, first_written, is_plain, unchecked, writes_to
from marlspec.envs.drivers.random_state import GENERATOR_LOCK
from marlspec.envs.env_mask import EnvMask
from marlspec.envs.random_policy import RandomPolicy
from marlspec.layout.wrappers import innermost
from marlspec.problems import Key, SpecError, refusal

CHUNK_ELEMENTS = 2**16  # envs times steps: few enough to be freed and reused, not paged in anew
CHUNK_STEPS = 16
_dtype = attrgetter("dtype")


class _Irregular(Exception):
    """The steps differ in keys or forms, or hold more than plain tensors."""


def run_nonstop(
    env: EnvBase, max_steps: int, policy: Callable[[Any], Any], data: TensorDictBase
) -> TensorDictBase:
    """The steps, stacked as they come."""
    dim = len(env.batch_size)
    chunk = max(CHUNK_ELEMENTS // env.batch_size.numel(), CHUNK_STEPS)
    out, written, steps, regular = None, 0, [], True
    for t in range(1, max_steps + 1):
        if (result := policy(data)) is not data:
            data.update(result)
        if t == 1:
            zeros = first_memory(data)
        if t < max_steps:
            stepped, data = env.step_and_maybe_reset(data)
        else:  # TorchRL leaves the last step's envs unreset
            stepped = env.step(data)
        # Not before the step: where the env drops the memory, TorchRL would pass on the zeros.
        steps.append(stepped.update(zeros) if t == 1 else stepped)
        if regular and (len(steps) == chunk or t == max_steps):
            try:
                out = _write(steps, out, dim, written, max_steps)
                written, steps = t, []
            except _Irregular:
                regular = False
    if not regular:
        earlier = out.unbind(dim)[:written] if out is not None else ()
        out = LazyStackedTensorDict.maybe_dense_stack([*earlier, *steps], dim)
    return out.refine_names(..., "time")  # type: ignore[union-attr]


def first_memory(data: TensorDictBase) -> Any:
    """The zero memory that a policy began with. A first step needs it, so that all steps stack."""
    if (memory := data.get("next", None)) is None:
        return {}
    return memory.exclude(*data.keys(True, True)).apply(torch.zeros_like, filter_empty=False)


def guarded_policy(env: EnvBase, policy: Any, trusted: bool = False) -> Callable[..., Any]:
    """The callable that `rollout` makes of a policy, refused if it changes an observation in place.

    A network or a random policy holds torch's generator, which another thread's env would
    otherwise swap beneath it. Other code does not, since it may wait for such a thread.
    """
    act = rollout_policy(env, policy, trusted)
    keys = [] if policy is None else list(env.observation_spec.keys(True, True))
    paths = [(key,) if isinstance(key, str) else key for key in keys]
    draws = policy in (None, env.rand_action) or isinstance(policy, nn.Module | RandomPolicy)
    is_swapped = getattr(type(innermost(env)), "own_random_stream", False)
    lock = GENERATOR_LOCK if draws and is_swapped else nullcontext()

    def guarded(td: TensorDictBase) -> Any:  # TorchRL goes by the name "td"
        given = writes_to(td, paths)
        with lock:
            result = act(td)
        if key := first_written(given):
            raise changed_input(key)
        return result

    return guarded


def changed_input(key: Key) -> SpecError:
    message = "the policy changes this input in place, and so the stored steps too"
    hint = "write x = x / 10 in place of x /= 10, or change a clone"
    return refusal(message, hint, key, "input_mutated")


def run_until_done(
    ended: Callable[[Any], Tensor],
    env: EnvBase,
    max_steps: int,
    policy: Callable[[Any], Any],
    data: TensorDictBase,
    callback: Any,
    waits_for_all: bool,
) -> list[TensorDictBase]:
    """A rollout that stops when any env has ended, or all. As in TorchRL, an env that has ended
    repeats its last step.
    """
    steps: list[TensorDictBase] = []
    for t in range(1, max_steps + 1):
        running = data.get("_step", None)
        stepped = env.step(data.update(policy(data))).exclude("_step")
        data = env.step_mdp(stepped)
        steps.append(
            stepped
            if running is None
            else stepped.apply(EnvMask(running).pick, steps[-1], is_leaf=is_leaf_nontensor)
        )
        done = ended(steps[-1]["next"])
        if t == max_steps or (done.all() if waits_for_all else done.any()):
            break
        if waits_for_all:
            data.set("_step", ~done)
        if callback is not None:
            callback(env, data)
    return steps


def _write(steps: Sequence[Any], out: Any, dim: int, start: int, length: int) -> Any:
    """Copy `steps` into `out` from time `start`, making `out` on the first call."""
    first = steps[0]
    if type(first) is Tensor:
        if set(map(type, steps)) != {Tensor} or set(map(_dtype, steps)) != {first.dtype}:
            raise _Irregular
        try:
            stacked = torch.stack(list(steps))
        except RuntimeError:  # their shapes differ
            raise _Irregular from None
        if stacked.requires_grad:
            raise _Irregular
        shape = (*first.shape[:dim], length, *first.shape[dim:])
        if out is None:
            out = first.new_empty(shape)
        elif (out.shape, out.dtype) != (shape, first.dtype):
            raise _Irregular
        # Stacking along time copies a few bytes a call; two bulk copies are faster.
        out.narrow(dim, start, len(steps)).copy_(stacked.movedim(0, dim))
        return out
    if not all(map(is_plain, steps)):
        raise _Irregular
    held = list(map(entries, steps))
    names = (held[0] if out is None else entries(out)).keys()
    if any(step.keys() != names for step in held):
        raise _Irregular
    old = {} if out is None else entries(out)
    new = {n: _write([step[n] for step in held], old.get(n), dim, start, length) for n in names}
    size = first.batch_size
    return unchecked(new, torch.Size((*size[:dim], length, *size[dim:])), first.device)
