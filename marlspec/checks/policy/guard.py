"""Finding a policy's modules, and putting them back as they were."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from marlspec.checks.replay.play import BATCH_NORMS


def modules_of(policy: Any, name: str = "", depth: int = 0) -> dict[nn.Module, str]:
    """Every module in a policy, or that a callable refers to, with its name."""
    if isinstance(policy, nn.Module):
        return {module: path for path, module in policy.named_modules(prefix=name)}
    held: dict[str, Any] = {}
    if isinstance(policy, functools.partial):
        held = {
            "": policy.func,
            **{str(i): a for i, a in enumerate(policy.args)},
            **policy.keywords,
        }
    elif inspect.ismethod(policy):
        held = {"": policy.__self__}
    elif inspect.isfunction(policy):
        variables = inspect.getclosurevars(policy)
        held = {**variables.globals, **variables.nonlocals}
    elif isinstance(policy, dict | list | tuple):
        pairs = policy.items() if isinstance(policy, dict) else enumerate(policy)
        held = {f"{name}[{key}]": value for key, value in pairs if callable(value)}
    elif not (inspect.ismodule(policy) or inspect.isclass(policy)):
        held = dict(getattr(policy, "__dict__", {}))
    found: dict[nn.Module, str] = {}
    for label, value in held.items() if depth < 3 else ():
        found |= modules_of(value, label, depth + 1)
    return found


@contextmanager
def guarded(modules: dict[nn.Module, str]) -> Iterator[None]:
    """Eval mode within; afterwards every attribute, weight and buffer is as it was."""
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
    """Trainable weights as large as training may make them."""
    weights = {p for m in modules for p in m.parameters(False) if p.requires_grad}
    usual = [(p, p.data) for p in weights if not nn.parameter.is_lazy(p)]
    for weight, data in usual:
        weight.data = 8 * data
    try:
        yield
    finally:
        for weight, data in usual:
            weight.data = data
