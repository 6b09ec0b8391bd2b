"""Gets a layout or a policy from what a user names in a test or on the command line."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from marlspec.envs.preflight import keeping_random_state
from marlspec.harness.plays.factory import EnvFactory, discard
from marlspec.layout.layout import Layout


def layout_of(target: Any, kwargs: Mapping[str, Any]) -> Layout:
    """The layout of an env, a class or a factory."""
    if isinstance(target, Layout):
        return target
    factory = EnvFactory(target, None, kwargs)
    with keeping_random_state():
        env = factory.first()
    try:
        return Layout.from_env(env)
    finally:
        if factory.instance is None:
            discard(env)


def policy_of(target: Any) -> Any:
    """The policy itself or, given a class or a function of no arguments, what that builds."""
    if inspect.isclass(target):
        return target()
    parameters = (
        inspect.signature(target).parameters.values() if inspect.isfunction(target) else None
    )
    is_factory = parameters is not None and all(p.default is not p.empty for p in parameters)
    return target() if is_factory else target
