"""One env, driven as a collector would."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.envs import EnvBase, TransformedEnv, transforms

from marlspec._compat.env_base import complete_flags, may_start_done, tap
from marlspec.checks.blame.tape import Value
from marlspec.checks.replay.actions import Actions
from marlspec.checks.replay.draws import Draw, noting_draws, seed_globals
from marlspec.checks.replay.factory import EnvFactory, Sizes, close, core, layers
from marlspec.checks.replay.recorder import CallRecorder, Halt, Watch, own_work
from marlspec.checks.replay.specs import EnvSpecs
from marlspec.checks.replay.validator import OutputValidator
from marlspec.envs.env import legal_action
from marlspec.envs.preflight import keeping_random_state
from marlspec.problems import Key
from marlspec.validation.rules import align

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
# TorchRL's transforms that pool rows, or use time or chance, by design. Older releases lack some.
_NAMES = (
    "VecNorm",
    "VecNormV2",
    "TrajCounter",
    "Timer",
    "NoopResetEnv",
    "RandomTruncationTransform",
)
_POOLING = [getattr(transforms, name) for name in _NAMES if hasattr(transforms, name)]


@dataclass
class Frame:
    """Copies of what one reset or step gave. `draws` and `values` are filled only on request."""

    tensors: dict[Key, Tensor]
    when: str
    call: int
    ended: Tensor
    is_reset: bool = False
    draws: list[Draw] = field(default_factory=list)
    values: dict[Key, Value] = field(default_factory=dict)


class Play(CallRecorder):
    def __init__(
        self,
        factory: EnvFactory,
        sizes: Sizes,
        seed: int,
        watch: Watch,
        keep_time: Callable[[float], None],
    ) -> None:
        super().__init__(factory.user, watch)
        self.factory, self.sizes, self.seed = factory, sizes, seed
        self.steps = self.clock = 0
        self.acted: dict[Key, Tensor] = {}  # the tensors that the last step was given
        self._keep_time = keep_time
        self._env: EnvBase | None = None

    def start(self) -> None:
        """Build the env, unless this play has one from an earlier script."""
        seed_globals(self.seed)
        self.steps = self.calls = 0
        if self._env is None:
            self._keep_time(self.factory.build_seconds)
            with self._taping():
                self._env = self.env = env = self.factory.build(self.sizes)
            self._prepare(env, list(layers(env)))

    @own_work()
    def _prepare(self, env: EnvBase, stack: list[EnvBase]) -> None:
        self.specs = EnvSpecs(env)
        self.all = torch.ones(env.batch_size, dtype=torch.bool)
        self._template = env.full_action_spec.zero()
        # Transforms such as VecNorm pool the rows by design, so runs are compared beneath them.
        self._shown = core(env) if _pools_rows(env) else env
        self.shown = self.specs if self._shown is env else EnvSpecs(self._shown)
        overrides = type(core(env)).rand_action not in (EnvBase.rand_action, legal_action)
        self._own_sampler = overrides and not any(leaf.mask for leaf in self.specs.actions)
        for layer in stack:
            if self.watch.tape_until is None and not self.watch.outputs and self._shown is env:
                break  # nothing looks at raw calls
            specs = self.specs if layer is env else EnvSpecs(layer)
            validator = OutputValidator(specs, layer.device, may_start_done(layer))
            for phase in ("reset", "step"):
                tap(layer, f"_{phase}", partial(self._tapped, layer, validator, phase))

    def close(self) -> None:
        if self._env is not None:
            close(self._env)

    # What scripts call

    def reseed(self, salt: int = 0, noise: int = 0) -> None:
        """Seed the env. `noise` sets the global generators first, which should not matter."""
        seed_globals(self.seed + 1000 * salt + 77 * noise + 1)
        self.env.set_seed(self.seed + 1000 * salt)
        self.clock = 0

    def reset(self, rows: Tensor | None = None) -> Frame:
        """Reset every env afresh, or the given `rows` through TorchRL's `_reset` mask."""
        self.when = f"reset after step {self.steps}".removesuffix(" after step 0")
        with self._call() as frame:
            if rows is None or not rows.ndim:
                self.data = self.env.reset()
            else:
                for key, (flag, *_) in zip(self.env.reset_keys, self.env.done_keys_groups):
                    like = self.data.get(flag)
                    self.data.set(key, align(rows.to(like.device), like).expand(like.shape).clone())
                self.data = self.env.reset(self.data, select_reset_only=True)
        frame.is_reset = True
        return self._frame(frame, self.data)

    def step(self, actions: Actions) -> Frame:
        self.steps, self.clock = self.steps + 1, self.clock + 1
        self.when = f"step {self.steps}, {actions}"
        given = self._act(actions)
        with self._call() as frame:
            stepped = self.env.step(given) if self.watch.outputs else self._bare_step(given)
        self._frame(frame, stepped.get("next"))
        self.data = self.env.step_mdp(stepped)
        return frame

    # Around each call

    def _bare_step(self, given: TensorDictBase) -> TensorDictBase:
        """`step`, less the reshaping of outputs that are known by now to be well formed."""
        output = self.env._step(given)
        if any(output.get(key, None) is None for key in self.env.done_keys):
            complete_flags(self.env, output)
        return given.set("next", output)

    def _act(self, actions: Actions) -> TensorDictBase:
        # A copy, so that a write to the input can be told from one to an earlier output.
        given = self.data.clone() if self.watch.outputs else self.data
        chosen = self._template.clone()
        if self._own_sampler or "action" in self.specs.opaque.values():
            with keeping_random_state():
                seed_globals(hash((self.seed, self.clock, actions.salt)) % 2**32)
                if self._own_sampler:
                    return self.env.rand_action(given)
                chosen = self.env.full_action_spec.rand()
        with own_work():
            slots = self.specs.read(chosen)
            for i, leaf in enumerate(self.specs.actions):
                seed = hash((self.seed, i))
                slots[leaf.key].copy_(actions.choose(leaf, self._observed, seed, self.clock))
            self.acted = {leaf.key: slots[leaf.key] for leaf in self.specs.actions}
            return given.update(chosen)

    @property
    def steers(self) -> bool:
        """Whether the run chooses the actions; not so where only the env knows the legal ones."""
        return bool(self.specs.actions) and not self._own_sampler

    @contextmanager
    def _call(self) -> Iterator[Frame]:
        if self.calls == self.watch.tape_until:
            raise Halt
        self._keep_time(0)
        self.calls += 1
        frame = Frame({}, self.when, self.calls, ~self.all)
        with ExitStack() as stack:
            if self.watch.draws:
                stack.enter_context(noting_draws(self.env, frame.draws))
            yield frame

    @own_work()
    def _frame(self, frame: Frame, data: TensorDictBase) -> Frame:
        self._observed = values = self.specs.read(data)
        flags = [leaf.key for leaf in self.specs.of("flag") if leaf.key[-1] == "done"]
        for key in [("done",)] if ("done",) in flags else flags:
            frame.ended = (
                frame.ended | values[key].reshape(*self.all.shape, -1).any(-1).cpu().bool()
            )
        for key, value in (values if self._shown is self.env else self._raw).items():
            if key in self.shown.leaves and isinstance(value, Tensor) and not value.is_nested:
                frame.tensors[key] = value.detach().to("cpu", copy=True)
        if self.watch.tape_until is not None:
            tensors = {k: v for k, v in self._raw.items() if isinstance(v, Tensor)}
            frame.values = {key: self.tape.value(value) for key, value in tensors.items()}
        self.last = frame
        return frame


def _pools_rows(env: EnvBase) -> bool:
    parts = env.transform.modules() if isinstance(env, TransformedEnv) else ()
    return any(isinstance(part, (*_POOLING, *BATCH_NORMS)) for part in parts)
