"""The validating `EnvBase`."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from marlspec._compat.env_base import HookedEnv, rollout_policy
from marlspec._compat.tensordicts import entries, is_plain
from marlspec.envs.exchange import nest, own
from marlspec.envs.ledger import TRACKED, Values
from marlspec.envs.plan import Plan
from marlspec.envs.preflight import preflight
from marlspec.envs.random_policy import RandomPolicy, needs_own_sampler
from marlspec.envs.rollouts import run_nonstop
from marlspec.envs.rows import Rows, grow
from marlspec.envs.stream import Stream
from marlspec.envs.trees import loose_tensordict
from marlspec.layout.layout import Layout
from marlspec.layout.specs import Device, build_specs
from marlspec.problems import Key, Problem, SpecError, refusal
from marlspec.validation.batches import flatten
from marlspec.validation.forms import form_problem
from marlspec.validation.rules import DONE, TERMINATED, TRUNCATED
from marlspec.validation.validator import Validator

# A subclass that replaces one of these needs TorchRL's own loop, which calls them.
_LOOP = ("step", "reset", "maybe_reset", "any_done")


@dataclass
class Run:
    """What changes as an env runs. A plain object, since setting a Module's attribute is slow."""

    stream: Stream
    untried: bool
    memory: Values = field(default_factory=dict)  # empty until the first reset
    steps: int = 0  # since every env was last reset together
    seed: int | None = None
    # The rest serves FunctionalEnv.
    reseeded: bool = False
    state: Values | None = None
    state_form: Validator | None = None


class Env(HookedEnv):
    """An `EnvBase` built from a `layout`. Subclasses write TorchRL's usual `_reset` and `_step`.

    Actions and outputs are validated at every step. The env derives `done`, applies the
    horizon and copies what it hands out. `sizes` resize the layout: `envs=`, `horizon=` and
    each group's name. `track` adds any of "step_count", "episode_reward" and "is_init".

    >>> import marlspec as ms, torch
    >>> class Counter(ms.Env):
    ...     layout = ms.Layout(envs=3, horizon=5).group(
    ...         "team", 2, observe=ms.Integer(1), act=ms.Choice(2)
    ...     )
    ...     total = 0
    ...     def _reset(self, tensordict, **kwargs):
    ...         going_on = ~self.reset_mask(tensordict)[:, None, None]
    ...         self.total = self.total * going_on.long().expand(*self.shape_of("team"), 1)
    ...         return self.pack({"team": self.total})
    ...     def _step(self, tensordict):
    ...         self.total += tensordict["team", "action"].unsqueeze(-1)
    ...         return self.pack({"team": self.total}, reward={"team": self.total.float()})
    >>> Counter(envs=4).rollout(100).batch_size
    torch.Size([4, 5])
    """

    layout: Layout
    _compiled: Any

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        env = super().__new__(cls)
        vars(env)["_arguments"] = (args, kwargs)  # to build a twin
        return env

    def __init__(
        self,
        layout: Layout | None = None,
        *,
        device: Device = None,
        validate: str = "full",
        preflight: bool = True,
        track: str | Collection[str] | bool = (),
        **sizes: Any,
    ) -> None:
        layout = getattr(self, "layout", None) if layout is None else layout
        if not isinstance(layout, Layout):
            hint = "set `layout = ms.Layout(...)` in the class, or pass layout=; sizes are keywords"
            raise refusal(f"{type(self).__name__} needs a Layout, got {layout!r}", hint)
        layout = layout.resize(**sizes) if sizes else layout
        device = torch.empty(0, device=device).device
        super().__init__(device=device, batch_size=layout.batch_size)
        self.layout, self.group_map = layout, layout.group_map
        if isinstance(track, bool):
            track = TRACKED if track else ()
        self._plan = Plan(layout, device, validate, [track] if isinstance(track, str) else [*track])
        self._run = Run(Stream(device), untried=preflight)
        specs = build_specs(self._plan.leaves, layout.batch_size, {}, device)
        self.full_observation_spec, self.full_action_spec = specs.observation, specs.action
        self.full_reward_spec, self.full_done_spec = specs.reward, specs.done

        cls = type(self)
        self._direct = all(getattr(cls, name) is getattr(Env, name) for name in _LOOP)
        # TransformedEnv calls these two directly. Shadowing them on the instance validates that
        # call too, and leaves super()._step() inside a subclass alone.
        self.__dict__.update(_step=self._checked_step, _reset=self._checked_reset)
        self._sampler, self._compiled = RandomPolicy(layout), None
        actions = (leaf for leaf in self._plan.leaves if leaf.kind == "action")
        if cls.rand_action is EnvBase.rand_action and any(map(needs_own_sampler, actions)):
            # Only where needed: TransformedEnv refuses an override once it changes the actions.
            cls.rand_action = Env._legal_action  # type: ignore[method-assign]

    # For subclasses

    def shape_of(self, group: str) -> torch.Size:
        """`[env, agent]` for a group."""
        return self.layout.shape_of(group)

    def reset_mask(self, tensordict: TensorDictBase | None) -> Tensor:
        """`[env]` booleans: the envs that this call of `_reset` must restart."""
        rows = self._rows(tensordict, "_reset")
        return ~self._plan.ledger.false.squeeze(-1) if rows is None else rows.envs

    def pack(
        self,
        observations: Any,
        reward: Any = None,
        terminated: Tensor | bool | None = None,
        truncated: Tensor | bool | None = None,
        info: Any = None,
    ) -> TensorDictBase:
        """The output of `_reset` or `_step`, from dicts that mirror the layout."""
        values = self._plan.collect(observations, reward, terminated, truncated, info)
        return loose_tensordict(nest(values), self.layout, self._plan.device)

    def _set_seed(self, seed: int | None) -> None:
        """Seed generators other than torch's default one, which marlspec seeds itself."""

    # TorchRL's interface

    def set_seed(self, seed: int | None = None, static_seed: bool = False) -> int | None:
        self._run.seed = seed
        self._run.stream.seed(seed)
        with self._run.stream:
            return super().set_seed(seed, static_seed)  # type: ignore[no-any-return]

    def step_and_maybe_reset(self, tensordict: TensorDictBase) -> tuple[Any, Any]:
        if not self._is_usual(tensordict):
            return super().step_and_maybe_reset(tensordict)  # type: ignore[no-any-return]
        plan = self._plan
        out, following, cleared = self._cycle(tensordict)
        device = tensordict.device
        upcoming = plan.reset_tree.carry(tensordict, following, cleared, device)
        entries(tensordict)["next"] = plan.step_tree.build(out, device)
        return tensordict, upcoming

    def rollout(
        self, max_steps: int, policy: Any = None, callback: Any = None, **options: Any
    ) -> TensorDictBase:
        plain = options.keys() <= {"break_when_any_done", "trust_policy"} and callback is None
        if not (plain and options.get("break_when_any_done") is False and max_steps > 0):
            return super().rollout(max_steps, policy, callback, **options)
        policy = rollout_policy(self, policy, options.get("trust_policy", False))
        return run_nonstop(self, max_steps, policy, self.reset())

    def compile(self, **options: Any) -> Env:  # type: ignore[override]
        """Run the subclass's `_step` through `torch.compile`; validation stays as it is."""
        self._compiled = torch.compile(type(self)._step, **options)
        return self

    def eager(self) -> Env:
        """Undo `compile`."""
        self._compiled = None
        return self

    def to(self, device: Device) -> Env:  # type: ignore[override]
        device = torch.empty(0, device=device).device
        if device != self.device:
            self.eager()  # compiled code is tied to the old plan
            super().to(device)
            run, plan, stream = self._run, self._plan, Stream(device)
            self._plan = Plan(self.layout, device, plan.level, plan.track)
            stream.resume(run.stream.states)
            run.stream, run.state_form = stream, None
            run.memory = {key: value.to(device) for key, value in run.memory.items()}
            run.state = run.state and {key: value.to(device) for key, value in run.state.items()}
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_compiled": None}  # compiled code does not pickle

    def _legal_action(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        if tensordict is None:
            tensordict = TensorDict(batch_size=self.batch_size, device=self.device)
        return self._sampler.fill(tensordict, self._run.memory, self.device)  # type: ignore[no-any-return]

    def _checked_step(self, tensordict: TensorDictBase) -> TensorDictBase:
        with self._run.stream:
            out = self._advance(tensordict, self._rows(tensordict, "_step"))
        return self._plan.step_tree.build(out, self._plan.device)

    def _checked_reset(self, tensordict: Any = None, **options: Any) -> TensorDictBase:
        run = self._run
        if run.untried:
            preflight(self, options)
            run.untried = False
        rows = self._rows(tensordict, "_reset")
        if rows is not None and (not run.memory or rows.mask.all()):
            rows, tensordict = None, tensordict.exclude("_reset")
        with run.stream:
            out = self._begin(tensordict, rows, options)
        if rows is None:
            run.steps = 0
        return self._plan.reset_tree.build(out, self._plan.device)

    def _before_merge(self, old: TensorDictBase, fresh: TensorDictBase) -> None:
        """TorchRL fills what `old` lacks with zeros, and cannot merge unequal lengths."""
        held = self._plan.reset_tree.read(old, {})
        old.update(fresh.exclude(*held))
        for key in self._plan.ledger.unbounded:
            fresh[key] = grow(fresh[key], old[key].shape)
            old[key] = grow(old[key], fresh[key].shape)

    # One step and one reset, on flat values

    def _is_usual(self, tensordict: Any) -> bool:
        """Whether the planned step does all that TorchRL's would with this input."""
        if not (self._direct and is_plain(tensordict)):
            return False
        held, plan = entries(tensordict), self._plan
        return (
            "next" not in held
            and "_step" not in held
            and tensordict.device in (None, plan.device)
            and tensordict.batch_size == plan.step_tree.batch_size
        )

    def _cycle(self, tensordict: TensorDictBase) -> tuple[Values, Values, Rows | None]:
        """A step's outputs, the next step's inputs, and the envs of a partial reset."""
        with self._run.stream:
            out = self._advance(tensordict, None)
            done = out[DONE]
            if not (count := int(torch.count_nonzero(done))):
                return out, out, None
            rows = Rows(done) if count < done.numel() else None
            following = self._begin(self._reset_request(done), rows, {})
        if rows is not None:
            for key in self._plan.merged:
                following[key] = rows.pick(following[key], out[key])
        else:
            self._run.steps = 0
        return out, following, rows

    def _advance(self, tensordict: TensorDictBase, rows: Rows | None) -> Values:
        plan, run = self._plan, self._run
        ledger = plan.ledger
        raw, state = self._produce_step(tensordict, self._actions(tensordict, rows), rows)
        out = plan.step.admit(raw)
        if out is None or DONE in out:
            out = self._examine_step(raw, rows)
        memory = ledger.record_step(out, run.memory)
        if rows is not None:  # the other envs wait, as under rollout(break_when_all_done=True)
            memory = rows.merge(memory, run.memory)
            held = plan.reset_tree.read(tensordict, {})
            out = {k: rows.pick(v, held.get(k, torch.zeros_like(v))) for k, v in out.items()}
        run.memory, run.state = memory, state
        run.steps += 1
        return out

    def _examine_step(self, raw: dict[Key, Any], rows: Rows | None) -> Values:
        """The slow way in, for what `admit` doubted: say, the empty mask of a finished env."""
        plan = self._plan
        if not plan.step.well_formed(raw):
            self._refuse(plan.step, raw, "step", rows)
        out = own(raw)
        if DONE in out:
            plan.split_done(out)
            self._refuse(plan.agreeing, out, "step", rows)
        flagged = dict(out)
        plan.ledger.end_step(flagged, self._run.memory)
        self._refuse(plan.step, flagged, "step", rows)
        return out

    def _begin(self, tensordict: Any, rows: Rows | None, options: dict[str, Any]) -> Values:
        plan, run = self._plan, self._run
        raw, state = self._produce_reset(tensordict, rows, options)
        if plan.infos:
            plan.fill_info(raw)
        if DONE in raw or TERMINATED in raw or TRUNCATED in raw:
            self._refuse(plan.cleared, raw, "reset", rows)
        if (out := plan.reset.admit(raw)) is None:
            self._refuse(plan.reset, raw, "reset", rows)
            out = own(raw)
        run.memory, run.state = plan.ledger.record_reset(out, run.memory, rows), state
        return out

    def _actions(self, tensordict: TensorDictBase, rows: Rows | None) -> Values:
        """Copies of the validated actions. A refusal leaves the env as it was."""
        plan, memory = self._plan, self._run.memory
        if not memory:
            raise refusal("the env has not been reset", "call reset() first", code="bad_argument")
        given = plan.action_tree.read(tensordict, {})
        for key in plan.ledger.masks:
            given[key] = memory[key]
        if (actions := plan.actions.admit(given)) is None:
            known = {leaf.key for leaf in plan.leaves}
            others = {k: v for k, v in flatten(tensordict).items() if k not in known}
            context = f"given to {type(self).__name__}, step {self._run.steps + 1}"
            envs = None if rows is None else rows.envs
            if problems := plan.actions.problems(given | others, context, envs, strict=False):
                raise SpecError(problems)
            actions = own(given)
        return actions

    def _rows(self, tensordict: TensorDictBase | None, name: str) -> Rows | None:
        mask = None if tensordict is None else tensordict.get(name, None)
        if mask is None:
            return None
        if mask.shape == self.batch_size:
            mask = mask.unsqueeze(-1)
        if problem := form_problem(replace(self.layout.leaves[DONE], key=(name,)), mask):
            raise SpecError([problem])
        return Rows(mask.to(self.device))

    def _refuse(self, validator: Validator, values: Any, phase: str, rows: Rows | None) -> None:
        """Raise what a close look finds. It may find nothing, say in rows that do not count."""
        strict = validator in (self._plan.step, self._plan.reset)
        envs = None if rows is None else rows.envs
        if found := validator.problems(values, rows=envs, strict=strict):
            raise SpecError(replace(p, context=self._context(phase, p.key)) for p in found)

    def _context(self, phase: str, key: Key | None, hook: str = "") -> str:
        steps, hook = self._run.steps, hook or self._hook(phase, key)
        when = f"step {steps + 1}" if phase == "step" else f"reset after step {steps}"
        return f"returned by {type(self).__name__}.{hook}, {when.removesuffix(' after step 0')}"

    @contextmanager
    def _rewinding(self) -> Iterator[None]:
        saved = copy.deepcopy(vars(self._run))
        try:
            yield
        finally:
            if saved["seed"] is not None:
                self.set_seed(saved["seed"])
            vars(self._run).update(saved)

    # What FunctionalEnv replaces

    def _hook(self, phase: str, key: Key | None) -> str:
        return f"_{phase}"

    def _reset_request(self, done: Tensor) -> TensorDictBase | None:
        return TensorDict({"_reset": done.clone()}, self.batch_size, device=self.device)

    def _produce_step(
        self, tensordict: TensorDictBase, actions: Values, rows: Rows | None
    ) -> tuple[dict[Key, Any], Values | None]:
        if type(tensordict) is TensorDict:
            given = self._plan.action_tree.carry(tensordict, actions, None, tensordict.device)
        else:
            given = tensordict.clone()
        return self._flat((self._compiled or type(self)._step)(self, given), "step"), None

    def _produce_reset(
        self, tensordict: Any, rows: Rows | None, options: dict[str, Any]
    ) -> tuple[dict[Key, Any], Values | None]:
        return self._flat(type(self)._reset(self, tensordict, **options), "reset"), None

    def _flat(self, output: Any, phase: str) -> dict[Key, Any]:
        if not isinstance(output, TensorDictBase | dict):
            message = f"expected a TensorDict, got {type(output).__name__}"
            hint, context = "return self.pack(...)", self._context(phase, None)
            raise SpecError([Problem("not_a_tensor", message, None, hint, context=context)])
        return self._plan.pad(self._plan.plain.read(output, {}))
