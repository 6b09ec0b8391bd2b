"""A partial step of an `Env`, whose subclass may not know that some envs are to wait."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from marlspec.envs.attributes import arrays_of, digests_of, holder_of, trees_of
from marlspec.envs.attributes.trees import is_readable, tree_of
from marlspec.envs.env_mask import EnvMask
from marlspec.problems import bad_argument

# What a tensordict does to all of its entries, which is no sign that the mask is heeded.
_PASSING_ON = (Tensor.clone, Tensor.to, Tensor.detach, Tensor.cpu, Tensor.__getitem__)


def step_some(
    env: Any, step: Callable[..., Any], given: TensorDictBase, chosen: EnvMask, ended: Tensor
) -> Any:
    """Call `step`, and undo what it did to the rows of the envs that were not chosen.

    If it may have changed anything else, it is refused, unless it read the mask or all of those
    envs have `ended`.
    """
    reads: list[Any] = []

    class Mask(Tensor):
        @classmethod
        def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = Tensor.__torch_function__(func, (), args, kwargs)
            if isinstance(args[0], cls) and func in _PASSING_ON:
                return result.as_subclass(cls)
            if isinstance(result, Tensor | np.ndarray | list) or func in (
                Tensor.__bool__,
                Tensor.item,
            ):
                reads.append(func)
            return result

    rows = {k: (x, _copy(x)) for k, x in arrays_of(env).items() if _has_rows(x, env.batch_size)}
    is_needed = not (chosen.mask | ended).all()
    before = digests_of(_others(env, rows)) if is_needed else {}
    given["_step"] = given["_step"].as_subclass(Mask)
    reads.clear()
    output = step(env, given)
    is_needed &= not reads
    after = arrays_of(env)
    kept = {k: x for k, x in rows.items() if getattr(after.get(k), "shape", None) == x[1].shape}
    for name, (array, old) in kept.items():
        merged = _merged(chosen, after[name], old)
        if after[name] is not array:
            setattr(*holder_of(env, name), merged)
        elif (merged != array).any():
            array[...] = merged
    others = _others(env, kept) if is_needed else {}
    now = digests_of(others)
    for name, tree in others.items():
        if now[name] != before.get(name) or not is_readable(tree):
            message = f'{type(env).__name__}._step does not read the mask "_step", and marlspec '
            message += f"cannot keep self.{name} as it is for the envs that wait"
            hint = 'step only the envs in tensordict.get("_step", None), or keep that state in '
            raise bad_argument(message, f"{hint}an array that starts with the env axes")
    return output


def _has_rows(array: Any, batch_size: torch.Size) -> bool:
    return bool(array.shape[: len(batch_size)] == batch_size)


def _others(env: Any, rows: dict[str, Any]) -> dict[str, Any]:
    """Envs that wait have no claim on a generator's next numbers."""
    trees = trees_of(env) | {name: tree_of(x) for name, x in env.named_buffers()}
    return {k: x for k, x in trees.items() if k not in rows and x[0] != "generator"}


def _copy(array: Any) -> Any:
    return array.clone() if isinstance(array, Tensor) else array.copy()


def _merged(chosen: EnvMask, new: Any, old: Any) -> Any:
    if isinstance(new, Tensor):
        return EnvMask(chosen.mask.to(new.device)).pick(new, old.to(new))
    mask = chosen.envs.numpy(force=True)
    return np.where(mask.reshape(*mask.shape, *[1] * (new.ndim - mask.ndim)), new, old)
