"""Runs a play on one env, calling it as a TorchRL collector would."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from marlspec._compat.env_base import key_cache, mend_outputs
from marlspec.envs.drivers.eager import driver_of
from marlspec.envs.env import Env, legal_action
from marlspec.envs.preflight import keeping_random_state
from marlspec.harness.draws import noting_draws, seed_globals, shift_globals
from marlspec.harness.findings import Skip
from marlspec.harness.plays.actions import Actions, Given
from marlspec.harness.plays.factory import EnvFactory, close, layers, pools_rows
from marlspec.harness.plays.imported import games_of, written_by_user
from marlspec.harness.plays.monitor import Halt, Monitor
from marlspec.harness.plays.play import Arrange, Move, Noise, Play, Reset, Seed, Sizes, Steps
from marlspec.harness.plays.result import BRIEF, Capture, Frame, PlayResult, condensed
from marlspec.harness.plays.unseen import Unseen
from marlspec.harness.scheduler import Budget
from marlspec.harness.snapshot import INPUT, OWN, Snapshot, is_dense
from marlspec.layout.axes import UNBOUNDED
from marlspec.layout.reading import base_of
from marlspec.layout.validation.foreign import EnvSpecs
from marlspec.layout.validation.rules import align
from marlspec.layout.wrappers import innermost
from marlspec.problems import Key, dotted

LEAST_STEPS = 12  # of a move that plays until every env has ended, in case episodes are very short


class Player:
    """Runs a whole `Play`, or single moves if an experiment must do something between them.

    The env is built at the first move. A move in which it fails leaves a fault with the monitor,
    and raises `Halt`. That ends a `with` block on the player, which also closes the env.

    Attributes:
        specs: The env's specs. `shown` are the specs of the outputs that frames hold.
        data: The input of the next step. `stepped` is the whole tensordict of the last step.
        acted: The action tensors that the last step was given, not copies.
    """

    specs: EnvSpecs
    shown: EnvSpecs
    data: TensorDictBase
    stepped: TensorDictBase

    def __init__(
        self,
        factory: EnvFactory,
        sizes: Sizes,
        seed: int,
        capture: Capture,
        budget: Budget,
        unseen: Unseen,
    ) -> None:
        self.factory, self.sizes, self.capture, self.budget = factory, sizes, capture, budget
        self.monitor, self.unseen = Monitor(capture), unseen
        self.acted: dict[Key, Tensor] = {}
        self.is_built = False
        self.rewind(seed)

    def rewind(self, seed: int) -> None:
        """Count from the start again, for another play on the same env."""
        self._seed, self._steps, self._steps_since_seed, self._in_past = seed, 0, 0, False
        self._latest_seed, self.monitor.calls = seed, 0

    def __enter__(self) -> Player:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> bool:
        self.close()
        return isinstance(error, Halt)

    def going_on(self) -> AbstractContextManager[None]:
        """A `with` block that ends if the env fails, but does not close the env."""
        return suppress(Halt)

    def close(self) -> None:
        if self.is_built:
            with suppress(Halt), self._guarded():
                self.monitor.when = "close"
                close(self.env)

    @cached_property
    def env(self) -> EnvBase:
        self.budget.spend()
        seed_globals(self._seed)
        with self._guarded(), self.monitor.taping():
            env = self.factory.build(self.sizes, self._latest_seed)
        self.specs = self.factory.specs_of(env)
        self._zeros = env.full_action_spec.zero()
        self._age = torch.zeros(env.batch_size, dtype=torch.long)
        # Transforms such as VecNorm pool the rows by design, so runs are compared beneath them.
        shown = base_of(env) if pools_rows(env) else env
        self.shown = self.specs if shown is env else self.factory.specs_of(shown)
        if self.capture.outputs or self.capture.tape or shown is not env:
            for layer in layers(env):
                known = self.specs if layer is env else self.shown if layer is shown else None
                self.monitor.watch(layer, known or EnvSpecs(layer), layer is env, layer is shown)
        if games_of(base := base_of(env)):
            base.batch.on_state_error = self.monitor.state_failed
        self.is_built = True
        return env

    @property
    def own_object(self) -> Any:
        """The object whose class the env's author wrote."""
        return written_by_user(base_of(self.env))

    def snapshot(self, whole: bool = False) -> Snapshot:
        """A snapshot of the game's state. `whole` adds the wrappers and the next step's input."""
        envs = list(layers(self.env))
        carries = [driver_of(env).carry for env in envs if isinstance(env, Env)]
        own = {"env": self.own_object} | {f"state {i}": x.state for i, x in enumerate(carries)}
        root = {OWN: own} | {f"episode {i}": x.episode for i, x in enumerate(carries)}
        if whole:
            root |= {"wrapped": {"env": self.env}, INPUT: self.data}
        games = games_of(base := base_of(self.env))
        copies = [base.batch, *(game.last for game in games)] if games else []  # of the outputs
        return Snapshot(root, {id(x) for x in (*copies, *map(key_cache, envs))})

    def perform(self, play: Play) -> Iterator[Frame]:
        """The frames of a play's moves, until they end or the env fails."""
        with suppress(Halt):
            self._in_past = True
            for move in play.past:
                for _ in self.make(move):
                    pass
            self._in_past = False
            for move in play.moves:
                yield from self.make(move)

    def result(self, play: Play, frames: list[Frame]) -> PlayResult:
        monitor, specs = self.monitor, (self.shown, self.specs) if self.is_built else (None, None)
        return PlayResult(play, frames, monitor.faults, monitor.halted, monitor.tape, *specs)

    def make(self, move: Move) -> Iterator[Frame]:
        if isinstance(move, Seed):
            self.seed(move.subseed, move.noise)
        elif isinstance(move, Reset):
            rows = None if move.rows is None else move.rows.mask(self.env.batch_size)
            if rows is None or rows.any():
                yield self.reset(rows)
        elif isinstance(move, Steps):
            yield from self._steps_of(move)
        elif isinstance(move, Noise):
            shift_globals()
        elif isinstance(move, Arrange):
            for game in games_of(base_of(self.env)):
                game.arrange = move.function

    def _steps_of(self, move: Steps) -> Iterator[Frame]:
        if move.start is not None:
            self._steps_since_seed = move.start
        has_ended = torch.zeros(self.env.batch_size, dtype=torch.bool)
        for count in range(1, move.count + 1):
            yield (frame := self.step(move.actions))
            if move.at_end == "ignore" or not frame.ended.any():
                continue
            if move.at_end == "stop":
                return
            yield self.reset(frame.ended)
            has_ended |= frame.ended
            if move.at_end == "finish" and has_ended.all() and count >= LEAST_STEPS:
                return

    def seed(self, subseed: int = 0, noise: int = 0) -> None:
        self._latest_seed = seed = self._seed + 1000 * subseed  # clear of the workers' seeds
        env = self.env
        seed_globals(seed + 77 * noise + 1)
        self.monitor.when, self._steps_since_seed = "set_seed", 0
        with self._guarded():
            env.set_seed(seed)

    def reset(self, rows: Tensor | None = None) -> Frame:
        """Reset every env with no input, or the given `rows` through TorchRL's `_reset` mask."""
        env = self.env
        when = f"reset after step {self._steps}" if self._steps else "reset"
        self._age = self._age * 0 if rows is None else self._age.masked_fill(rows, 0)
        states = [self.snapshot().copied()] if self._keeps_state else []
        with self._call(when) as frame:
            if rows is None or not rows.ndim:
                self.data = env.reset()
            else:
                for key, (flag, *_) in zip(env.reset_keys, env.done_keys_groups):
                    like = self.data.get(flag)
                    self.data.set(key, align(rows.to(like.device), like).expand(like.shape).clone())
                self.data = env.reset(self.data, select_reset_only=True)
        if self._keeps_state:
            frame.states = [*states, self.snapshot().copied()]
        return self._fill(frame, self.data)

    def look_again(self) -> None:
        """Read a turn-based imported game's observations again, to choose the next actions by."""
        with self._guarded():
            self._observed = base_of(self.env).look_again()

    def step(self, actions: Actions) -> Frame:
        self._steps += 1
        self._steps_since_seed += 1
        self._age = self._age + 1
        given = self._act(actions)
        acted, base = self.acted, innermost(self.env)
        if isinstance(base, Env) and set(driver_of(base).plan.episodes.turns) <= {*self._observed}:
            acted = driver_of(base).plan.ignoring_waits(acted, self._observed)
        acted = {key: value.to("cpu", copy=True) for key, value in acted.items()}
        with self._call(f"step {self._steps}, {actions}") as frame:
            stepped = self.env.step(given) if self.capture.outputs else self._bare_step(given)
        frame.actions, frame.acted, self.stepped = actions, acted, stepped
        self._fill(frame, stepped.get("next"))
        with self._guarded():
            self.data = self.env.step_mdp(stepped)
        return frame

    @property
    def _keeps_state(self) -> bool:
        return self.capture.state and not self._in_past

    def _bare_step(self, given: TensorDictBase) -> TensorDictBase:
        """Like `env.step`, but quicker where the outputs need no mending."""
        output = self.env._step(given)
        values, leaves = self.specs.read(output), (*self.specs.of("flag"), *self.specs.of("reward"))
        if any(getattr(values.get(x.key), "shape", None) != x.shape for x in leaves):
            mend_outputs(self.env, output)
        return given.set("next", output)

    def _act(self, actions: Actions) -> TensorDictBase:
        # A copy, so that a write to the input can be told from one to an earlier output.
        given = self.data.clone() if self.capture.outputs else self.data
        chosen, step = self._zeros.clone(), self._steps_since_seed
        if self._samples_itself or "action" in self.specs.opaque.values():
            with keeping_random_state(), self._guarded():
                seed_globals(hash((self._seed, step, actions.subseed)) % 2**32)
                if self._samples_itself:
                    return self._sampled(self.env.rand_action(given), actions)
                chosen = self.env.full_action_spec.rand()
        slots = self.specs.read(chosen)
        for i, leaf in enumerate(self.specs.actions):
            slots[leaf.key].copy_(actions.choose(leaf, self._observed, hash((self._seed, i)), step))
        self.acted = {leaf.key: slots[leaf.key] for leaf in self.specs.actions}
        return given.update(chosen)

    def _sampled(self, given: TensorDictBase, actions: Actions) -> TensorDictBase:
        """The env's own sample. Only actions that it has sampled before may take its place."""
        slots, change = self.specs.read(given), actions.change
        self.acted = {x.key: slots[x.key] for x in self.specs.actions if x.key in slots}
        for key, own in self.acted.items():
            if change and isinstance(change.to, Given):
                rows = align(change.rows.mask(given.shape), own).to(own.device)
                own.copy_(change.to.values[key].to(own).where(rows, own))
        return given

    @cached_property
    def _samples_itself(self) -> bool:
        return samples_itself(self.env, self.specs)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Wraps a call of the env's own code, and turns any exception into a fault."""
        try:
            yield
        except Skip:
            raise
        except (Exception, SystemExit) as error:
            self.monitor.crashed(error)
            raise Halt from None

    @contextmanager
    def _call(self, when: str) -> Iterator[Frame]:
        monitor, tape = self.monitor, self.capture.tape
        if tape and monitor.calls == tape[-1]:
            raise Halt
        self.budget.spend()
        monitor.calls, monitor.when = monitor.calls + 1, when
        frame = Frame(when, monitor.calls, torch.zeros_like(self._age, dtype=torch.bool), self._age)
        notes_draws = self.capture.draws and not self._in_past
        with noting_draws(self.env, frame.draws) if notes_draws else nullcontext(), self._guarded():
            yield frame

    def _fill(self, frame: Frame, data: TensorDictBase) -> Frame:
        self._observed = values = self.specs.read(data)
        shown = values if self.shown is self.specs else self.monitor.raw
        if not self.capture.outputs:
            with self._guarded():
                self._require_sizes(shown, frame.is_reset)
        self.unseen.note(self.specs, values, frame.is_reset)
        for key in self._done_keys:
            frame.ended |= values[key].reshape(*frame.ended.shape, -1).any(-1).cpu().bool()
        keep = "flags" if self._in_past else self.capture.keep
        for key, leaf in self.shown.leaves.items():
            value = shown.get(key)
            is_brief = leaf.kind in BRIEF or self.shown.is_alive_flag(key)
            if not is_dense(value) or (keep == "flags" and not is_brief):
                continue
            value = value.detach()
            if keep == "sums" and not is_brief:
                value = condensed(value, 0).sum()
            # Masks stay as they are, since other actions are drawn from them.
            if keep == "condensed" and leaf.kind != "action_mask" and value.shape == leaf.shape:
                value = condensed(value, leaf.lead)
            frame.tensors[key] = value.to("cpu", copy=True)
        if self.capture.tape:
            raw = {key: value for key, value in self.monitor.raw.items() if is_dense(value)}
            frame.values = {key: self.monitor.tape.value(value) for key, value in raw.items()}
        return frame

    def _require_sizes(self, values: dict[Key, Any], is_reset: bool) -> None:
        """A quick stand-in for validation, so that no check reads an output that has gone wrong."""
        for key, leaf in self.shown.leaves.items():
            is_unread = self.shown.is_spare(key) or (is_reset and leaf.kind == "reward")
            if is_unread or UNBOUNDED in leaf.shape or leaf.kind == "flag":
                continue
            value = values.get(key)
            if value is None or (is_dense(value) and value.numel() != leaf.shape.numel()):
                raise ValueError(f"{dotted(key)} is missing, or has the wrong shape")

    @cached_property
    def _done_keys(self) -> list[Key]:
        keys = [leaf.key for leaf in self.specs.of("flag") if leaf.key[-1] == "done"]
        return [("done",)] if ("done",) in keys else keys


def samples_itself(env: EnvBase, specs: EnvSpecs) -> bool:
    """Whether only the env knows its legal actions: it has a sampler of its own, and no mask."""
    sampler = type(innermost(env)).rand_action
    overrides = sampler not in (EnvBase.rand_action, legal_action)
    return overrides and not any(leaf.mask for leaf in specs.actions)
