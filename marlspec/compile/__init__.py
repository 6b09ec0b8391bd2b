"""Compiled steps and rollouts of a `FunctionalEnv`."""

from __future__ import annotations

from typing import Any

from marlspec.compile.rollouts.driver import FusedDriver
from marlspec.compile.steps import CompiledDriver, DeferringDriver
from marlspec.envs.drivers.eager import driver_of
from marlspec.layout.axes import whole
from marlspec.layout.habits import IRREGULAR, refuse_habits

GRAPH_CHECK_EVERY = 64


def compiled_driver(
    env: Any, cuda_graph: bool, check_every: int | None, policy: Any, options: dict[str, Any]
) -> CompiledDriver:
    """The driver for these arguments of `FunctionalEnv.compile`. It goes on from the env's own."""
    refuse_habits(env.layout, "a compiled env", *IRREGULAR)
    options = {name: value for name, value in options.items() if value is not None}
    default = GRAPH_CHECK_EVERY if cuda_graph else 1
    every = default if check_every is None else whole(check_every, "check_every")
    kind = CompiledDriver if every == 1 else DeferringDriver
    driver = (kind if policy is None else FusedDriver).taking_over(driver_of(env.eager()))
    driver.compile(cuda_graph, every, options)
    if isinstance(driver, FusedDriver):
        driver.fuse(env, policy, cuda_graph, options)
    return driver
