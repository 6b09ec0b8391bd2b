"""A marlspec env as a BenchMARL task."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torchrl.data import Composite, Unbounded
from torchrl.envs import EnvBase, Transform

from marlspec._extras import require
from marlspec.envs.env import Env
from marlspec.layout.axes import UNBOUNDED
from marlspec.layout.layout import Layout
from marlspec.layout.leaves import Leaf
from marlspec.problems import Key, Problem, SpecError, refusal

_TaskClass: Any = require("benchmarl.environments.common", "benchmarl").TaskClass

__all__ = ["to_task"]


def to_task(
    make: Callable[..., Env], *, max_steps: int | None = None, flatten: bool = True, **kwargs: Any
) -> Any:
    """A task for `benchmarl.experiment.Experiment`, from a class or a factory and its `kwargs`.

    `make` must take `envs=` and `device=`. Observations become float vectors, as BenchMARL's MLP
    and recurrent models need; `flatten=False` keeps their shapes, for its CNN.
    """
    env = make(envs=1, **kwargs) if callable(make) and not isinstance(make, EnvBase) else None
    if not isinstance(env, Env):
        hint = "pass the class, or a function of envs= and device=, rather than an instance"
        raise refusal("expected a way to build a marlspec env", hint, code="bad_argument")
    layout, steps = env.layout, max_steps or env.layout.horizon
    reasons = list(_refusals(layout))
    if steps is None:
        reasons.append((None, "needs a limit on an episode's steps", "pass max_steps="))
    if reasons:
        raise SpecError(
            Problem("bad_argument", f"BenchMARL {why}", key, hint) for key, why, hint in reasons
        )
    return _Task(type(env).__name__, kwargs, make, layout, steps, flatten)


def _refusals(layout: Layout) -> Iterator[tuple[Key | None, str, str]]:
    leaves = list(layout.leaves.values())
    actions = [leaf for leaf in leaves if leaf.kind == "action"]
    for group in layout.groups:
        keys = layout.keys(group)
        if keys.actions != ((group, "action"),):
            yield (
                (group,),
                'needs one action per group, under the key "action"',
                "pass act= one feature",
            )
        if keys.rewards not in (((group, "reward"),), (("reward",),)):
            yield (group,), 'needs one reward, under the key "reward"', "pass reward= one feature"
        if not keys.observations:
            yield (group,), "needs an observation for each group", "add one"
    for leaf in actions:
        rank = len(leaf.axes) - leaf.lead
        if leaf.group is None:
            yield leaf.key, "cannot take a shared action", "move it to a group of one agent"
        elif leaf.n and (isinstance(leaf.n, tuple) or rank or leaf.one_hot):
            yield leaf.key, "needs a single index per agent", "use ms.Choice(n), or ms.Real"
        elif not leaf.n and (
            rank != 1 or leaf.low is None or leaf.high is None or not leaf.dtype.is_floating_point
        ):
            yield (
                leaf.key,
                "needs a bounded vector",
                "use ms.Real(size, low, high), or ms.Choice(n)",
            )
    if len({bool(leaf.n) for leaf in actions}) > 1:
        yield None, "cannot mix discrete and continuous groups", "use one kind for all"
    if sum(leaf.kind == "observation" and not leaf.group for leaf in leaves) > 1:
        yield None, "needs the shared state as one tensor", "concatenate the shared observations"
    for leaf in leaves:
        if UNBOUNDED in leaf.shape and leaf.kind != "padding":
            yield leaf.key, "cannot store an unbounded axis", 'write "name<=limit"'


class _AsFloats(Transform):
    def __init__(self, leaf: Leaf, flatten: bool) -> None:
        super().__init__(in_keys=[leaf.key], out_keys=[leaf.key])
        self.rank, own = len(leaf.axes) - leaf.lead, leaf.shape[leaf.lead :]
        self.own = (own.numel(),) if flatten or not own else own

    def _apply_transform(self, value: Tensor) -> Tensor:
        return value.reshape(*value.shape[: value.ndim - self.rank], *self.own).float()

    def _reset(self, tensordict: Any, fresh: Any) -> Any:
        return self._call(fresh)

    def transform_observation_spec(self, spec: Composite) -> Composite:
        old = spec[self.in_keys[0]]
        shape = (*old.shape[: len(old.shape) - self.rank], *self.own)
        spec[self.in_keys[0]] = Unbounded(shape, dtype=torch.float32, device=old.device)
        return spec


class _Task(_TaskClass):
    def __init__(
        self, name: str, config: Any, make: Any, layout: Layout, steps: Any, flatten: bool
    ) -> None:
        super().__init__(name, config)
        self.make, self.layout, self.steps, self.flatten = make, layout, steps, flatten

    def get_env_fun(self, num_envs: int, continuous_actions: bool, seed: Any, device: Any) -> Any:
        def build() -> Env:
            env: Env = self.make(envs=num_envs, device=device, **self.config)
            env.set_seed(seed)
            return env

        return build

    def _leaves(self, *kinds: str, shared: bool = False) -> list[Leaf]:
        return [
            x for x in self.layout.leaves.values() if x.kind in kinds and shared != bool(x.group)
        ]

    def _select(self, env: EnvBase, *kinds: str, shared: bool = False) -> Composite | None:
        keys = [leaf.key for leaf in self._leaves(*kinds, shared=shared)]
        spec = env.full_observation_spec_unbatched
        chosen = Composite(device=spec.device)
        for key in keys:
            if key[0] in self.layout.groups and key[0] not in chosen.keys():
                chosen[key[0]] = Composite(shape=spec[key[0]].shape, device=spec.device)
            chosen[key] = spec[key].clone()
        return chosen if keys else None

    def get_env_transforms(self, env: EnvBase) -> list[Transform]:
        seen = [*self._leaves("observation", "padding"), *self._leaves("observation", shared=True)]
        return [_AsFloats(leaf, self.flatten) for leaf in seen]

    def supports_continuous_actions(self) -> bool:
        return not self.supports_discrete_actions()

    def supports_discrete_actions(self) -> bool:
        return all(leaf.n for leaf in self._leaves("action"))

    def max_steps(self, env: EnvBase) -> int:
        return int(self.steps)

    def has_render(self, env: EnvBase) -> bool:
        return False

    def group_map(self, env: EnvBase) -> dict[str, list[str]]:
        return self.layout.group_map

    def observation_spec(self, env: EnvBase) -> Composite | None:
        return self._select(env, "observation", "padding")

    def info_spec(self, env: EnvBase) -> Composite | None:
        return self._select(env, "info")

    def state_spec(self, env: EnvBase) -> Composite | None:
        return self._select(env, "observation", shared=True)

    def action_mask_spec(self, env: EnvBase) -> Composite | None:
        return self._select(env, "action_mask")

    def action_spec(self, env: EnvBase) -> Composite:
        return env.full_action_spec_unbatched

    @staticmethod
    def env_name() -> str:
        return "marlspec"
