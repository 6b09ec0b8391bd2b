"""Averages that leave out absent agents and padding, and making TorchRL's losses use them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from tensordict import NonTensorData, TensorDict, TensorDictBase
from torch import Tensor

from marlspec.layout.layout import Layout
from marlspec.layout.validation.rules import align
from marlspec.problems import bad_argument, refusal
from marlspec.training.presence import LEFT_OUT, acting, real_frames

# A script may call these in place of `forward`, to update its networks at different rates.
_TERMS = ("actor_loss", "value_loss", "qvalue_loss", "loss_actor", "loss_value", "loss_critic")
_NORMALISING = ("normalize_advantage", "average_gae", "average_rewards")


class Averages:
    """Of one group's values in a batch."""

    def __init__(self, layout: Layout, group: str, batch: TensorDictBase) -> None:
        present = acting(batch, layout, group)
        left_out = batch.get(layout.keys(group).under(LEFT_OUT), None)
        masks = [real_frames(batch, layout), None if present is None else present.squeeze(-1)]
        masks.append(None if left_out is None else ~left_out.squeeze(-1))
        self.masks = [mask for mask in masks if mask is not None]  # empty if everything counts

    def counts(self, values: Tensor) -> Tensor:
        counts = torch.ones_like(values, dtype=torch.bool)
        for mask in self.masks:
            if values.shape[: mask.ndim] != mask.shape:
                message = f"values of {list(values.shape)} do not start with {list(mask.shape)}"
                hint = "give one value for each frame and agent of this batch"
                raise refusal(message, hint, code="wrong_shape")
            counts = counts & align(mask, values)
        return counts

    def reduced(
        self, values: Tensor, reduction: str = "mean", apart: Collection[int] = ()
    ) -> Tensor:
        """The mean or the sum, with the axes in `apart` kept."""
        counts, kept = self.counts(values), {axis % values.ndim for axis in apart}
        over: Any = {"dim": [i for i in range(values.ndim) if i not in kept], "keepdim": True}
        over = over if apart else {}
        total = values.masked_fill(~counts, 0).sum(**over)
        return total / counts.sum(**over).clamp(min=1) if reduction == "mean" else total

    def standardized(self, values: Tensor, apart: Collection[int] = ()) -> Tensor:
        centred = values - self.reduced(values, apart=apart)
        return centred / self.reduced(centred.square(), apart=apart).sqrt().clamp(min=1e-6)


def wrapped_methods(module: Any) -> list[str]:
    return ["forward", *(x for x in _TERMS if callable(getattr(type(module), x, None)))]


def leave_out_absent(module: Any, layout: Layout, group: str) -> None:
    """Make a loss or a value estimator average and normalise as `Averages` does."""
    for name in wrapped_methods(module):
        method = getattr(module, name)
        setattr(module, name, partial(_called, method, module, layout, group, name != "forward"))


def _called(
    method: Callable[..., Any],
    module: Any,
    layout: Layout,
    group: str,
    is_term: bool,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    batch, own = args[0] if args else kwargs.get("tensordict"), layout.keys(group)
    reduction = getattr(module, "reduction", "none")
    options = [x for x in _NORMALISING if getattr(module, x, False) and not is_term]
    if reduction == "none" and not options:
        return method(*args, **kwargs)
    if not isinstance(batch, TensorDictBase) and (own.alive or own.turn):
        message = f"{type(module).__name__} needs the flags that say which agents acted"
        raise bad_argument(message, "call it with the batch, and not with its tensors")
    if not (
        isinstance(batch, TensorDictBase) and (averages := Averages(layout, group, batch)).masks
    ):
        return method(*args, **kwargs)
    if is_term and _first(result := method(*args, **kwargs)).ndim:
        return result  # in this release of TorchRL, the method averages nothing
    keys, kwargs = module.tensor_keys, {k: v for k, v in kwargs.items() if k != "tensordict"}
    if "normalize_advantage" in options:
        if (advantage := batch.get(keys.advantage, None)) is None:
            message = "the advantage must be normalised over the living, and the batch has none"
            raise bad_argument(message, "run a configured value estimator on the batch first")
        apart = getattr(module, "normalize_advantage_exclude_dims", ())
        batch = batch.copy().set(keys.advantage, averages.standardized(advantage, apart))
    if "average_rewards" in options:
        batch["next"].set(keys.reward, averages.standardized(batch["next"].get(keys.reward)))
    settings: dict[str, Any] = dict.fromkeys(options, False)
    if reduction != "none":
        settings |= {"reduction": "none", "scalar_output_mode": "non_tensor"}
    with changed(module, settings):
        result = method(batch, *args[1:], **kwargs)
    if "average_gae" in options:
        result.set(keys.advantage, averages.standardized(result.get(keys.advantage)))
    is_weighted = getattr(module, "use_prioritized_weights", False) in (True, "auto")
    weights = (
        batch.get(getattr(keys, "priority_weight", "priority_weight"), None)
        if is_weighted
        else None
    )
    return result if reduction == "none" else _reduced(result, averages, reduction, weights)


def _first(result: Any) -> Tensor:
    return result[0] if isinstance(result, tuple) else result  # type: ignore[no-any-return]


def _reduced(result: Any, averages: Averages, reduction: str, weights: Tensor | None) -> Any:
    def reduced(term: Tensor) -> Tensor:
        if not term.ndim:
            return term
        if weights is None or reduction != "mean":
            return averages.reduced(term, reduction)
        return averages.reduced(term) / averages.reduced(align(weights, term).expand_as(term))

    if isinstance(result, tuple):
        return reduced(result[0]), *result[1:]
    if isinstance(result, Tensor):
        return reduced(result)
    # TorchRL tells terms from statistics by their names. Beside unreduced terms, it may hold a
    # scalar statistic as an entry that is no tensor.
    entries = {k: x.data if isinstance(x, NonTensorData) else x for k, x in result.items()}
    return TensorDict({k: reduced(x) if k.startswith("loss") else x for k, x in entries.items()})


@contextmanager
def changed(module: Any, settings: dict[str, Any]) -> Iterator[None]:
    """Give a module other settings for a while, of those that it has."""
    usual = {name: getattr(module, name) for name in settings if hasattr(module, name)}
    try:
        vars(module).update((name, settings[name]) for name in usual)
        yield
    finally:
        vars(module).update(usual)
