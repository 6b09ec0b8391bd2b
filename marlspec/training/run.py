"""The loop that the training scripts share: batches, logs, a callback and checkpoints."""

from __future__ import annotations

import io
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.envs import EnvBase, ExplorationType, TransformedEnv, set_exploration_type

from marlspec._compat.env_base import tap, untap
from marlspec.envs.drivers.collecting import carry_of, caught_up, reseed, warn_of_lost_state
from marlspec.envs.drivers.random_state import accelerator_states, set_accelerator_states
from marlspec.layout.axes import whole
from marlspec.layout.files import replace_file
from marlspec.layout.reading import base_of
from marlspec.layout.wrappers import base_envs, innermost, load_whole_state
from marlspec.problems import SpecError, bad_argument, dotted, refusal
from marlspec.training.backlog import Backlog
from marlspec.training.checkpoints import EnvSaver, from_plain, restored
from marlspec.training.evaluation import Tally, collect
from marlspec.training.presence import LEFT_OUT
from marlspec.training.progress import cancels, return_against_random
from marlspec.training.wiring import Wiring

Callback = Callable[[int, Any], object]
FORMAT = 3  # format 2 lacks the plain attributes of the env and its transforms


class Run:
    """Collects a script's batches, logs its rewards, and saves and resumes it.

    Args:
        env: The env to collect from.
        wirings: Those of the groups that learn.
        parts: Whatever else a checkpoint holds, by name. Each has a `state_dict`.
        seed: Seeds the env.
        logger: A TorchRL logger, or None.
        checkpoint: The file to save to, and to resume from if it exists.
        checkpoint_every: The number of iterations between checkpoints.
        settled: The options that a resumed run cannot change, by name, in plain types.
        start: The networks, if they hold weights that the user gave to start from.
    """

    def __init__(
        self,
        env: EnvBase,
        wirings: list[Wiring],
        parts: Mapping[str, Any],
        seed: int,
        logger: Any,
        checkpoint: str | os.PathLike[str] | None,
        checkpoint_every: int,
        settled: Mapping[str, Any],
        start: nn.Module | None,
    ) -> None:
        self.env, self.wirings, self.parts = env, wirings, parts
        self.seed, self.logger, self.settled = seed, logger, dict(settled)
        self.path = None if checkpoint is None else Path(checkpoint)
        self.every = whole(checkpoint_every, "checkpoint_every")
        self.tally = Tally({wiring.group: wiring.rewards for wiring in wirings})
        self.backlog = Backlog()
        self.curve: list[float] = []
        self.frames = 0
        self.is_zero_sum: bool | None = None  # until a reward has been paid
        self.start = _weights(start)
        self.last: TensorDictBase | None = None  # the step to go on from; None to reset
        self.saver = None if self.path is None else EnvSaver(env)
        if self.path and self.path.exists():
            self._load(self.path, start)
        else:
            self._seed()
            for worker in (x for x in base_envs(env) if x is not innermost(env)):
                warn_of_lost_state(worker, "training", "keep it in restart(self, state)")

    def batches(
        self,
        policy: Any,
        steps: int,
        iterations: int,
        name: str,
        callback: Callback | None,
        trained: Any,
    ) -> Iterator[TensorDictBase]:
        """One for each iteration that is left. `callback` gets `trained` after each update."""
        if whole(iterations, "iterations") < len(self.curve):
            message = f"{self.path} is at iteration {len(self.curve)}, past iterations={iterations}"
            warnings.warn(f"{message}; that policy is returned", stacklevel=3)
        console, left = Console(stderr=True), range(len(self.curve) + 1, iterations + 1)
        for done in track(left, name, console=console, disable=not console.is_terminal):
            if self.last is None:
                self.tally.totals = None
            self.backlog.start_batch(is_reset=self.last is None)
            with set_exploration_type(ExplorationType.RANDOM):
                batch = next(collect(self.env, policy, steps, self.last))
            last = batch[..., -1].clone()
            self.frames += batch.numel()
            self._log_batch(batch, trained)
            yield batch
            self.last = (
                last if callback is None else self._after(partial(callback, done, trained), last)
            )
            if self.path and (done == iterations or done % self.every == 0):
                self._save(self.path)

    def _after(self, callback: Callable[[], object], last: TensorDictBase) -> TensorDictBase | None:
        """The step to go on from, though the callback may play the env or assign its state."""
        before, base, resets = carry_of(self.env), innermost(self.env), []
        if before is not None:
            callback()
            return caught_up(self.env, last, before)

        def counted(reset: Callable[..., Any], *args: Any, **options: Any) -> Any:
            resets.append(True)
            return reset(*args, **options)

        tap(base, "_reset", counted)
        try:
            callback()
        finally:
            untap(base, "_reset")
        return None if resets else last

    def log(self, name: str, value: Tensor | float) -> None:
        if self.logger is not None:
            self.logger.log_scalar(name, float(value), step=self.frames)

    def _log_batch(self, batch: TensorDictBase, policy: Any) -> None:
        """Each reward's mean per step, that of their weighted sum, and the episodes that ended."""
        means, ended, counted = [], self.tally.add(batch)[1], {}
        for wiring in self.wirings:
            group, is_fixed = wiring.group, batch.get(wiring.keys.under(LEFT_OUT), None)
            learns = True if is_fixed is None else ~is_fixed.flatten(0, -3)[0, :, 0].cpu()
            counted[group] = ended.played[group] & learns
            counts = (self.tally.has_played[group] & learns).view(*batch.shape, -1)
            for leaf in wiring.rewards.leaves:
                reward = batch["next"][leaf.key].float()
                mean = _mean(reward, counts) if leaf.group else reward.mean()
                self.log(f"{group}/rewards/{dotted(leaf.key)}", mean)
            means.append(_mean(wiring.rewards.per_agent(batch["next"]), counts))
            self.log(f"{group}/reward", means[-1])
        self.curve.append(self._progress(batch, policy, means[0]))
        if not len(ended.lengths):
            return
        self.log("episode_length", ended.lengths.double().mean())
        for group, seats in counted.items():
            if seats.any():
                self.log(f"{group}/episode_return", ended.returns[group][seats].mean())
        for name, values in ended.info.items():
            values = values[counted.get(self.tally.infos[name].group or "", ...)]
            if values.numel() and not values.is_complex():
                self.log(f"info/{name}", values.double().mean())

    def _progress(self, batch: TensorDictBase, policy: Any, mean_reward: float) -> float:
        """The mean reward, unless the first group plays against itself and that is always zero."""
        wiring = self.wirings[0]
        paid = wiring.rewards.per_agent(batch["next"])
        if self.is_zero_sum is None and paid.any():  # decided once, so that the curve has one unit
            has_opponent = wiring.keys.under(LEFT_OUT) in batch.keys(True)
            self.is_zero_sum = cancels(paid) and not has_opponent
        if not self.is_zero_sum:
            return mean_reward
        try:
            score = return_against_random(self.env, wiring, policy, self.seed + len(self.curve))
        except Exception as error:  # the env cannot be copied, or its episodes do not end
            reason = error.problems[0].message if isinstance(error, SpecError) else repr(error)
            message = f"a copy of the env could not be scored against random players ({reason})"
            warnings.warn(f"{message}, so the curve is the mean reward", stacklevel=5)
            self.is_zero_sum = False
            return mean_reward
        self.log(f"{wiring.group}/return_against_random", score)
        return score

    def _seed(self) -> None:
        reseed(self.env, self.seed + self.frames, keep=self.frames > 0)
        torch.manual_seed(self.seed + self.frames + 1)

    def _save(self, path: Path) -> None:
        assert self.saver is not None
        saved = self.saver.save(self.last) | {
            "format": FORMAT,
            "parts": {name: part.state_dict() for name, part in self.parts.items()},
            "curve": self.curve,
            "frames": self.frames,
            "is_zero_sum": self.is_zero_sum,
            "totals": self.tally.totals,
            "backlog": self.backlog.save(),
            "seed": self.seed,
            "settled": self.settled,
            "start": self.start,
            "random": (torch.get_rng_state(), accelerator_states()),
        }
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(saved, file := io.BytesIO())
        replace_file(path, file.getvalue())
        if not saved["goes_on"]:  # a resumed run can only start anew, so this one does too
            self.last = None
        if not (saved["goes_on"] and saved["holds_draws"]):
            self._seed()

    def _load(self, path: Path, start: nn.Module | None) -> None:
        try:
            saved = torch.load(path, map_location="cpu", weights_only=True)
            self._refuse_changes(path, saved)
            for name, part in self.parts.items():
                _load_part(part, saved["parts"][name])
            self.curve, self.frames = saved["curve"], saved["frames"]
            self.is_zero_sum = saved.get("is_zero_sum")
            self.backlog.load(saved.get("backlog", {}), self.env.device)
            known = (saved.get("start"), _weights(start))
            if self.start is not None and not any(_same(self.start, x) for x in known):
                message = f"{path} is of a run that did not start from this policy="
                raise bad_argument(message, "leave it out, or name another file")
            self.start = saved.get("start")
            self._load_env(saved if "format" in saved else self._from_format_1(saved))
        except Exception as error:
            if isinstance(error, SpecError) and error.problems[0].code == "bad_argument":
                raise
            message = f"{path} is not a checkpoint of this env and these networks: {error!r}"
            hint = "resume with the arguments that wrote it, or name another file"
            raise refusal(message, hint, code="bad_state") from error

    def _refuse_changes(self, path: Path, saved: dict[str, Any]) -> None:
        if saved.get("format", 1) > FORMAT:
            message = f"{path} has format {saved['format']}, and this release reads up to {FORMAT}"
            raise bad_argument(message, "upgrade marlspec")
        for name, value in self.settled.items():
            if (old := saved.get("settled", {}).get(name, value)) != value:
                message = (
                    f"{path} was trained with {name}={old!r}, which cannot change to {value!r}"
                )
                hint = "name another file, and pass the trained policy as policy="
                raise bad_argument(message, hint)

    def _load_env(self, saved: dict[str, Any]) -> None:
        if (carry := carry_of(self.env)) is not None and carry.assigned:
            names = ", ".join(map(dotted, carry.assigned))
            warnings.warn(
                f"{self.path} replaces the state that was given for {names}", stacklevel=5
            )
        if saved["env"]:
            self.env.reset()  # many transforms make their buffers only then
            options = {} if saved["is_whole"] else {"strict": False}
            load_whole_state(self.env, restored(saved["env"]), **options)
        assert self.saver is not None
        self.saver.load(saved.get("attributes", []))
        if saved["last"] is not None:
            self.last = from_plain(saved["last"], self.env.device)
            self.tally.totals = saved.get("totals", torch.tensor(torch.nan, device="cpu"))
        holds_draws = saved["goes_on"] and saved.get("holds_draws", True)
        if holds_draws and saved.get("seed", self.seed) == self.seed:
            torch.set_rng_state(saved["random"][0])
            set_accelerator_states(saved["random"][1])
        else:
            self._seed()

    def _from_format_1(self, saved: dict[str, Any]) -> dict[str, Any]:
        """It held the outermost transforms and a `FunctionalEnv`, and nothing of any other env."""
        if "env" not in saved:
            return {"env": {}, "last": None, "goes_on": False}
        outer, base = saved["env"]
        prefix, env = "", self.env
        while isinstance(env, TransformedEnv):
            prefix, env = prefix + "base_env.", env.base_env
        state = (dict(outer) if prefix else {}) | {prefix + k: v for k, v in base.items()}
        return saved | {"env": state, "is_whole": base_of(self.env) is self.env, "goes_on": True}


def _mean(rewards: Tensor, counts: Tensor) -> float:
    """Over the `[..., agent]` that count, or 0 if none does."""
    return float(rewards.cpu()[counts].mean()) if counts.any() else 0.0


def _load_part(part: Any, state: dict[str, Any]) -> None:
    """An optimizer keeps the learning rate that this run was given."""
    groups = part.param_groups if isinstance(part, torch.optim.Optimizer) else []
    rates = [group["lr"] for group in groups]
    part.load_state_dict(state)
    for group, rate in zip(part.param_groups if groups else (), rates):
        group["lr"] = rate


def _weights(networks: nn.Module | None) -> Tensor | None:
    if networks is None:
        return None
    return nn.utils.parameters_to_vector(networks.parameters()).detach().cpu()


def _same(weights: Tensor, other: Tensor | None) -> bool:
    return other is not None and weights.equal(other)
