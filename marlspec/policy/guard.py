"""Finds a policy's modules, and restores them after the checks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from marlspec._objects import Entries, Held, captured, contents, spelt, walk
from marlspec.harness.plays.factory import BATCH_NORMS

DEPTH = 3  # enough to go from a function to a global dict, to an object, and to its module


def modules_of(policy: Any) -> dict[nn.Module, str]:
    """Every module in a policy, or that a callable refers to, with its name."""

    def entries(held: Held) -> Entries:
        if isinstance(held.value, nn.Module) or len(held.path) >= DEPTH:
            return ()
        return captured(held.value) or contents(held.value)

    found: dict[nn.Module, str] = {}
    for path, value, _ in (Held((), policy, None), *walk(policy, entries)):
        if isinstance(value, nn.Module):
            for name, module in value.named_modules(prefix=spelt(path)):
                found.setdefault(module, name)
    return found


@contextmanager
def guarded(modules: dict[nn.Module, str]) -> Iterator[None]:
    """A context in eval mode. Afterwards every attribute, weight and buffer is restored."""
    saved = [
        (m, {k: v.copy() if isinstance(v, dict) else v for k, v in vars(m).items()})
        for m in modules
    ]
    tensors = {t for m in modules for t in (*m.parameters(False), *m.buffers(False))}
    copies = [(t, t.detach().clone()) for t in tensors if not nn.parameter.is_lazy(t)]
    for module in modules:
        module.training = False
        if isinstance(module, BATCH_NORMS) and module.running_mean is None:
            # Without running statistics it pools the batch even in eval mode, by design.
            norm: Any = module
            device = next((weight.device for weight in module.parameters()), None)
            norm.running_mean = torch.zeros(norm.num_features, device=device)
            norm.running_var = norm.running_mean + 1
    try:
        yield
    finally:
        for module, attributes in saved:
            vars(module).clear()
            vars(module).update(attributes)
        for tensor, copy in copies:
            tensor.data.copy_(copy)


@contextmanager
def enlarged(modules: dict[nn.Module, str]) -> Iterator[None]:
    """A context in which the trainable weights are as large as training may make them."""
    weights = {p for m in modules for p in m.parameters(False) if p.requires_grad}
    usual = [(p, p.data) for p in weights if not nn.parameter.is_lazy(p)]
    for weight, data in usual:
        weight.data = 8 * data
    try:
        yield
    finally:
        for weight, data in usual:
            weight.data = data
