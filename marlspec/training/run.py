"""What the training scripts share: any TorchRL env's layout, its batches, logs and checkpoints."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.envs import (
    Compose,
    EnvBase,
    ExplorationType,
    InitTracker,
    PettingZooWrapper,
    RewardSum,
    StepCounter,
    TensorDictPrimer,
    TransformedEnv,
    UnsqueezeTransform,
    set_exploration_type,
)

from marlspec.envs.drivers.collecting import batches
from marlspec.envs.env import Env
from marlspec.envs.functional import FunctionalEnv
from marlspec.layout.axes import whole
from marlspec.layout.flat import flatten
from marlspec.layout.layout import Layout
from marlspec.layout.reading import base_of
from marlspec.problems import dotted, refusal
from marlspec.sequences.memory import memories
from marlspec.training.wiring import Wiring

BOOKKEEPING = (InitTracker, RewardSum, StepCounter, TensorDictPrimer)


def read_env(env: EnvBase, device: Any = None) -> tuple[EnvBase, Layout]:
    """The env on `device`, and its layout less what transforms add for their own records."""
    if not isinstance(env, EnvBase):
        message = f"expected a TorchRL env, got {type(env).__name__}"
        raise refusal(message, "pass an EnvBase instance", code="bad_argument")
    env = env if device is None else env.to(device)
    base = base_of(env)
    if isinstance(base, PettingZooWrapper) and base.parallel and base.use_mask:
        listed, alive = ([(group, name) for group in base.group_map] for name in ("mask", "alive"))
        env = TransformedEnv(env, UnsqueezeTransform(-1, in_keys=listed, out_keys=alive))
    transforms = Compose(env.transform.clone()) if env is not base else Compose()
    kept = [t.clone() for t in _unnested(transforms) if not isinstance(t, BOOKKEEPING)]
    layout = Layout.from_env(TransformedEnv(base, Compose(*kept)) if kept else base)
    if not layout.groups:
        hint = "nest each group's specs in a Composite that has an agent axis"
        raise refusal("the env has no group of agents", hint, code="bad_argument")
    for key in flatten(env.full_action_spec):
        if key not in layout.leaves:
            hint = "put agents whose actions differ in separate groups"
            raise refusal("one network cannot write this action", hint, key, "bad_argument")
    return env, layout


def with_memory(env: EnvBase, *networks: nn.Module) -> EnvBase:
    """The env, carrying the state of each `Memory` in the networks."""
    for memory in memories(nn.ModuleList(networks)):
        env = memory.attach(env)
    return env


def steps_of(env: EnvBase, frames_per_batch: int | None, default: int) -> int:
    """How many steps each env takes in one batch."""
    if frames_per_batch is None:
        return default
    envs = env.batch_size.numel()
    steps, rest = divmod(whole(frames_per_batch, "frames_per_batch"), envs)
    if rest:
        message = f"a batch of {frames_per_batch} frames does not divide between {envs} envs"
        raise refusal(message, f"use frames_per_batch={(steps + 1) * envs}", code="bad_argument")
    return steps


class Run:
    """Collects a script's batches, logs its rewards, and saves and resumes it.

    Args:
        env: The env to collect from.
        parts: Whatever else a checkpoint holds, by name. Each has a `state_dict`.
        seed: Seeds the env.
        logger: A TorchRL logger, or None.
        checkpoint: The file to save to, and to resume from if it exists.
        checkpoint_every: The number of iterations between checkpoints.
    """

    def __init__(
        self,
        env: EnvBase,
        parts: Mapping[str, Any],
        seed: int,
        logger: Any,
        checkpoint: str | os.PathLike[str] | None,
        checkpoint_every: int,
    ) -> None:
        self.env, self.parts, self.seed, self.logger = env, parts, seed, logger
        self.path = None if checkpoint is None else Path(checkpoint)
        self.every = whole(checkpoint_every, "checkpoint_every")
        # Only a FunctionalEnv's state_dict is sure to hold all of its state.
        self.stores_env = isinstance(base_of(env), FunctionalEnv)
        self.curve: list[float] = []
        self.frames = 0

    def batches(
        self, policy: Any, steps: int, iterations: int, wirings: list[Wiring], name: str
    ) -> Iterator[TensorDictBase]:
        """One batch for each iteration that is left. A checkpoint follows the caller's update."""
        iterations, last = whole(iterations, "iterations"), None
        self._seed()
        if self.path and self.path.exists():
            last = self._load(self.path)
        stream, left = self._collect(policy, steps, last), range(len(self.curve), iterations)
        console = Console(stderr=True)
        for iteration in track(left, name, console=console, disable=not console.is_terminal):
            with set_exploration_type(ExplorationType.RANDOM):
                batch = next(stream)
            last = batch[..., -1].clone()
            self.frames += batch.numel()
            rewards = [self._log_rewards(wiring, batch) for wiring in wirings]
            self.curve.append(rewards[0])
            yield batch
            if self.path and (iteration + 1 == iterations or (iteration + 1) % self.every == 0):
                self._save(self.path, last)
                if not self.stores_env:  # a resumed run can only start anew, so this one does too
                    self._seed()
                    stream = self._collect(policy, steps, None)

    def _collect(
        self, policy: Any, steps: int, after: TensorDictBase | None
    ) -> Iterator[TensorDictBase]:
        if isinstance(base_of(self.env), Env):
            return self.env.collect(policy, steps, after)  # type: ignore[no-any-return]
        return batches(self.env, policy, steps, after)

    def log(self, name: str, value: Tensor | float) -> None:
        if self.logger is not None:
            self.logger.log_scalar(name, float(value), step=self.frames)

    def _log_rewards(self, wiring: Wiring, batch: TensorDictBase) -> float:
        """Log each reward's mean per step and that of their weighted sum, which is returned."""
        for leaf in wiring.rewards.leaves:
            reward = batch["next"][leaf.key]
            mean = wiring.mean(reward, batch) if leaf.group else reward.mean()
            self.log(f"{wiring.group}/rewards/{dotted(leaf.key)}", mean)
        total = float(wiring.mean(wiring.rewards.per_agent(batch["next"]), batch))
        self.log(f"{wiring.group}/reward", total)
        return total

    def _seed(self) -> None:
        self.env.set_seed(self.seed + self.frames)
        torch.manual_seed(self.seed + self.frames + 1)

    def _save(self, path: Path, last: TensorDictBase) -> None:
        saved = {
            "parts": {name: part.state_dict() for name, part in self.parts.items()},
            "curve": self.curve,
            "frames": self.frames,
        }
        if self.stores_env:
            # A TransformedEnv's state_dict holds only its transforms.
            saved["env"] = self.env.state_dict(), base_of(self.env).state_dict()
            saved["last"] = to_plain(last)
            saved["random"] = torch.get_rng_state(), torch.cuda.get_rng_state_all()
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_name(f"{path.name}.part")  # a crash must not cost the last one
        torch.save(saved, unfinished)
        unfinished.replace(path)

    def _load(self, path: Path) -> TensorDictBase | None:
        """The step to go on from, or None to start with a reset."""
        try:
            saved = torch.load(path, map_location="cpu", weights_only=True)
            for name, part in self.parts.items():
                part.load_state_dict(saved["parts"][name])
            self.curve, self.frames = saved["curve"], saved["frames"]
            if not self.stores_env:
                self._seed()
                return None
            self.env.load_state_dict(saved["env"][0])
            base_of(self.env).load_state_dict(saved["env"][1])
            torch.set_rng_state(saved["random"][0])
            torch.cuda.set_rng_state_all(saved["random"][1])
            return from_plain(saved["last"], self.env.device)
        except Exception as error:
            message = f"{path} is not a checkpoint of this env and these networks: {error!r}"
            hint = "resume with the arguments that wrote it, or name another file"
            raise refusal(message, hint, code="bad_state") from error


def to_plain(data: TensorDictBase) -> tuple[torch.Size, dict[str, Any]]:
    """A tensordict in types that load without running code. Each level keeps its batch size."""
    entries = {k: to_plain(v) if isinstance(v, TensorDictBase) else v for k, v in data.items()}
    return data.batch_size, entries


def from_plain(plain: tuple[torch.Size, dict[str, Any]], device: Any = None) -> TensorDictBase:
    """The inverse of `to_plain`."""
    batch_size, entries = plain
    entries = {k: from_plain(v, device) if isinstance(v, tuple) else v for k, v in entries.items()}
    return TensorDict(entries, batch_size, device=device)


def _unnested(transform: Any) -> list[Any]:
    if not isinstance(transform, Compose):
        return [transform]
    return [inner for part in transform for inner in _unnested(part)]
