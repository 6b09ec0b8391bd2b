"""Keeping a policy and an env's transforms from learning while they are scored."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torchrl.envs import EnvBase, VecNorm, VecNormV2

from marlspec._compat.env_base import has_statistics
from marlspec._objects import Held, captured, contents, walk
from marlspec.envs.attributes import keeping_buffers
from marlspec.envs.random_policy import RandomPolicy
from marlspec.layout.wrappers import all_transforms
from marlspec.problems import bad_argument


@contextmanager
def not_learning(env: EnvBase, policy: Any) -> Iterator[None]:
    """Modules are in eval mode, normalisers are frozen, and changes to buffers are undone."""
    with ExitStack() as undo:
        for root in (*all_transforms(env), *_networks(policy)):
            if not isinstance(root, VecNorm | VecNormV2):
                undo.enter_context(keeping_buffers(root))
            elif has_statistics(root) and not root.frozen:
                undo.callback(root.freeze().unfreeze)
            elif not (isinstance(policy, RandomPolicy | None) or has_statistics(root)):
                message = f"the env's {type(root).__name__} has no statistics to evaluate with"
                hint = "load the training env's into it, or fit them with env.rollout(100)"
                raise bad_argument(message, hint)
            undo.enter_context(in_eval_mode(root))
        yield


@contextmanager
def in_eval_mode(policy: Any) -> Iterator[None]:
    modules = [x for x in policy.modules() if x.training] if isinstance(policy, nn.Module) else []
    try:
        for module in modules:
            module.training = False
        yield
    finally:
        for module in modules:
            module.training = True


def _networks(policy: Any) -> list[nn.Module]:
    """The policy, or the modules that it refers to."""

    def inside(held: Held) -> Any:
        if not held.path:
            return [("policy", policy)]
        is_closed = isinstance(held.value, nn.Module | Tensor)
        return () if is_closed else [*captured(held.value), *contents(held.value)]

    found = (held.value for held in walk(None, inside, limit=200))
    return [x for x in found if isinstance(x, nn.Module) and not isinstance(x, EnvBase)]
