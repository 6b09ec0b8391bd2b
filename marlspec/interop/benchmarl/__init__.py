"""A marlspec env as a BenchMARL task."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data import Composite
from torchrl.envs import EnvBase, RenameTransform, RewardSum, Transform

from marlspec._extras import require
from marlspec.envs.env import Env
from marlspec.interop.benchmarl.transforms import (
    COMPONENTS,
    AllLegal,
    AsFloats,
    FreeWhileWaiting,
    SummedRewards,
)
from marlspec.layout.axes import UNBOUNDED
from marlspec.layout.habits import IRREGULAR, refuse_habits
from marlspec.layout.layout import Layout
from marlspec.layout.leaves import Leaf
from marlspec.layout.rewards import Rewards, RewardWeights
from marlspec.problems import Key, Problem, SpecError, bad_argument, dotted

_TaskClass: Any = require("benchmarl.environments.common", "benchmarl").TaskClass

__all__ = ["to_task"]


def to_task(
    make: Callable[..., Env],
    *,
    max_steps: int | None = None,
    flatten: bool = True,
    reward_weights: RewardWeights | None = None,
    train_on_absent: bool = False,
    **kwargs: Any,
) -> Any:
    """Make a task for `benchmarl.experiment.Experiment`.

    Args:
        make: An env class, or a picklable factory that takes `envs=` and `device=`.
        max_steps: The most steps of an evaluation episode; the layout's horizon by default.
        flatten: Whether observations become vectors, as BenchMARL's MLP and recurrent models
            need. False keeps their shapes, for its CNN.
        reward_weights: As for `Wiring`. Each group learns from the weighted sum of its own
            rewards and the shared ones, and each component is logged.
        train_on_absent: Whether to accept that dead and waiting agents count in its losses.
        **kwargs: Further arguments of `make`.

    Returns:
        The task. It records evaluation videos if the env can render.

    Raises:
        SpecError: With each thing in the layout that BenchMARL cannot take.
    """
    env = make(envs=1, **kwargs) if callable(make) and not isinstance(make, EnvBase) else None
    if not isinstance(env, Env):
        hint = "pass the class, or a function of envs= and device=, rather than an instance"
        raise bad_argument("expected a way to build a marlspec env", hint)
    layout, steps = env.layout, max_steps or env.layout.horizon
    refuse_habits(layout, "BenchMARL", *IRREGULAR, "own_endings", "nested", "no_agent_axis")
    reasons = list(_refusals(layout))
    for keys in () if train_on_absent else map(layout.keys, layout.groups):
        if keys.alive or keys.turn:
            why = "would count the steps of dead or waiting agents in its losses"
            hint = "train with Wiring, or pass train_on_absent=True to accept that"
            reasons.append((keys.prefix, why, hint))
    if steps is None:
        reasons.append((None, "needs a limit on an episode's steps", "pass max_steps="))
    if reasons:
        raise SpecError(
            Problem("bad_argument", f"BenchMARL {why}", key, hint) for key, why, hint in reasons
        )
    rewards = [Rewards(layout, group, reward_weights) for group in layout.groups]
    return _Task(type(env).__name__, kwargs, make, layout, steps, flatten, rewards)


def _refusals(layout: Layout) -> Iterator[tuple[Key | None, str, str]]:
    leaves = list(layout.tensors.values())
    actions = [leaf for leaf in leaves if leaf.kind == "action"]
    for group in layout.groups:
        keys = layout.keys(group)
        if keys.actions != ((group, "action"),):
            yield (
                (group,),
                'needs one action per group, under the key "action"',
                "pass act= one feature",
            )
        if not keys.rewards:
            yield (group,), "needs a reward for each group", "add one, or a shared one"
        if not keys.observations:
            yield (group,), "needs an observation for each group", "add one"
    for leaf in actions:
        rank = len(leaf.axes) - leaf.lead
        if leaf.group is None:
            yield leaf.key, "cannot take a shared action", "move it to a group of one agent"
        elif leaf.n and (isinstance(leaf.n, tuple) or rank or leaf.one_hot):
            yield leaf.key, "needs a single index per agent", "use ms.Choice(n), or ms.Real"
        elif not leaf.n and not (rank == 1 and _is_bounded(leaf)):
            yield (
                leaf.key,
                "needs a bounded vector",
                "use ms.Real(size, low, high), or ms.Choice(n)",
            )
        elif leaf.dtype is not (dtype := torch.int64 if leaf.n else torch.float32):
            yield leaf.key, f"acts in {dtype}", "drop dtype="
    if len({bool(leaf.n) for leaf in actions}) > 1:
        yield None, "cannot mix discrete and continuous groups", "use one kind for all"
    if sum(leaf.kind in ("observation", "padding") and not leaf.group for leaf in leaves) > 1:
        yield None, "needs the shared state as one tensor", "concatenate its parts and their masks"
    for leaf in leaves:
        if UNBOUNDED in leaf.shape and leaf.kind != "padding":
            yield leaf.key, "cannot store an unbounded axis", 'write "name<=limit"'


def _owner(leaf: Leaf) -> Key:
    return (leaf.group,) if leaf.group else ()


def _is_bounded(leaf: Leaf) -> bool:
    closed = all(bound is not None and bound.isfinite().all() for bound in (leaf.low, leaf.high))
    return closed and leaf.dtype.is_floating_point


class _Task(_TaskClass):
    def __init__(
        self,
        name: str,
        config: Any,
        make: Any,
        layout: Layout,
        steps: Any,
        flatten: bool,
        rewards: list[Rewards],
    ) -> None:
        super().__init__(name, config)
        self.make, self.layout, self.steps, self.flatten = make, layout, steps, flatten
        self.rewards = rewards
        # BenchMARL logs an owner's info itself, but only as a flat dict. Any other is renamed.
        infos = [x for x in layout.tensors.values() if x.kind == "info"]
        self.odd = {_owner(x) for x in infos if len(x.key) != len(_owner(x)) + 2}
        self.renamed = {
            x.key: (*_owner(x), "other_info", *x.key[len(_owner(x)) + 1 :])
            for x in infos
            if _owner(x) in self.odd
        }

    def get_env_fun(self, num_envs: int, continuous_actions: bool, seed: Any, device: Any) -> Any:
        def build() -> Env:
            env: Env = self.make(envs=num_envs, device=device, **self.config)
            env.set_seed(seed)
            return env

        return build

    def _leaves(self, *kinds: str, shared: bool = False) -> list[Leaf]:
        return [
            x for x in self.layout.tensors.values() if x.kind in kinds and shared != bool(x.group)
        ]

    def _keys(self, *kinds: str, shared: bool = False) -> list[Key]:
        return [leaf.key for leaf in self._leaves(*kinds, shared=shared)]

    def _masks(self) -> dict[Key, Leaf]:
        """Each action by the key of its mask, if any action has one."""
        actions = self._leaves("action") if self._leaves("action_mask") else []
        return {(leaf.key[0], "action_mask"): leaf for leaf in actions}

    def _select(self, env: EnvBase, keys: list[Key]) -> Composite | None:
        spec = env.full_observation_spec_unbatched
        chosen = Composite(device=spec.device)
        for key in keys:
            if key[0] in self.layout.groups and key[0] not in chosen.keys():
                chosen[key[0]] = Composite(shape=spec[key[0]].shape, device=spec.device)
            chosen[key] = spec[key].clone()
        return chosen if keys else None

    def get_env_transforms(self, env: EnvBase) -> list[Transform]:
        seen = [*self._leaves("observation", "padding"), *self._leaves("observation", shared=True)]
        transforms: list[Transform] = [AsFloats(leaf, self.flatten) for leaf in seen]
        transforms += [AllLegal(leaf, key) for key, leaf in self._masks().items() if not leaf.mask]
        transforms += [FreeWhileWaiting(x) for x in self._leaves("action_mask") if x.turn]
        for owner in sorted(self.odd):
            transforms.append(RenameTransform([(*owner, "info")], [(*owner, "other_info")]))
        return [*transforms, SummedRewards(self.rewards)]

    def get_reward_sum_transform(self, env: EnvBase) -> Transform:
        keys = [(group, "reward") for group in self.layout.groups]
        return RewardSum(in_keys=keys, reset_keys=["_reset"] * len(keys))

    def log_info(self, batch: TensorDictBase) -> dict[str, float]:
        after = batch["next"]
        logged = {f"rewards/{name}": value for name, value in after[COMPONENTS].items()}
        logged |= {dotted(key): after[moved] for key, moved in self.renamed.items()}
        return {f"collection/{name}": value.float().mean().item() for name, value in logged.items()}

    def supports_continuous_actions(self) -> bool:
        return not self.supports_discrete_actions()

    def supports_discrete_actions(self) -> bool:
        return all(leaf.n for leaf in self._leaves("action"))

    def max_steps(self, env: EnvBase) -> int:
        return int(self.steps)

    def has_render(self, env: EnvBase) -> bool:
        return bool(env.renders)

    @staticmethod
    def render_callback(experiment: Any, env: EnvBase, data: TensorDictBase) -> Any:
        return env.render(0).cpu().numpy()

    def group_map(self, env: EnvBase) -> dict[str, list[str]]:
        return self.layout.group_map

    def observation_spec(self, env: EnvBase) -> Composite | None:
        return self._select(env, self._keys("observation", "padding"))

    def info_spec(self, env: EnvBase) -> Composite | None:
        return self._select(env, [key for key in self._keys("info") if key not in self.renamed])

    def state_spec(self, env: EnvBase) -> Composite | None:
        return self._select(env, self._keys("observation", shared=True))

    def action_mask_spec(self, env: EnvBase) -> Composite | None:
        return self._select(env, list(self._masks()))

    def action_spec(self, env: EnvBase) -> Composite:
        return env.full_action_spec_unbatched

    @staticmethod
    def env_name() -> str:
        return "marlspec"
