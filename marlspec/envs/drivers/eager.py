"""The driver that calls the core directly, and speaks in tensordicts."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marlspec._compat.env_base import is_in_a_collector, is_waiting_for_all
from marlspec._compat.tensordicts import entries, first_written, is_batch_of, writes_to
from marlspec.envs import core
from marlspec.envs.attributes import Changes
from marlspec.envs.core import Carry, Dynamics
from marlspec.envs.drivers.random_state import RandomState
from marlspec.envs.drivers.rollouts import changed_input, guarded_policy, run_nonstop
from marlspec.envs.env_mask import EnvMask
from marlspec.envs.episodes import Values
from marlspec.envs.gate import Gate
from marlspec.envs.packing.dicts import own
from marlspec.envs.plan import StepPlan
from marlspec.envs.random_policy import RandomPolicy
from marlspec.layout.endings import DONE, joined_masks, one_flag
from marlspec.layout.validation.forms import form_problem
from marlspec.problems import Key, SpecError, bad_argument, refusal

D = TypeVar("D", bound="Driver")


class Driver:
    """Holds what changes as an env runs, and replaces the carry only when a call has succeeded.

    It is handed its env at each call, so a copy of the env needs only a copy of the driver.
    """

    was_assigned = False  # whether the user has given a state since the last seed
    lacks = ""  # what a loaded `state_dict` left out of the game, until every env is reset
    is_collected = False  # whether a `Collector` keeps the outputs while its policy reads them
    handed: Any = ()  # those outputs, which are the policy's inputs too
    changes: Changes  # of the subclass's attributes, since it was built
    is_unmerged = False  # whether TorchRL has dropped some of what the last reset returned

    def __init__(
        self,
        plan: StepPlan,
        dynamics: Callable[[Any, StepPlan], Dynamics],
        untried: bool,
        direct: bool,
        own_stream: bool,
    ) -> None:
        self.plan, self.dynamics = plan, dynamics
        self.sampler = RandomPolicy(plan.layout)
        self.carry, self.random = Carry({}, {}), RandomState(plan.device, own_stream)
        self.untried = untried  # whether the preflight is still to run
        self.direct = direct  # whether the env's class leaves stepping to this driver
        self.seed: int | None = None

    @classmethod
    def taking_over(cls: type[D], other: Driver) -> D:
        """A driver of this class that goes on from where `other` is."""
        driver = object.__new__(cls)
        driver.plan, driver.dynamics, driver.sampler = other.plan, other.dynamics, other.sampler
        driver.carry, driver.random = other.carry, copy.copy(other.random)
        driver.untried, driver.direct, driver.seed = other.untried, other.direct, other.seed
        driver.was_assigned, driver.lacks = other.was_assigned, other.lacks
        driver.is_collected, driver.changes = other.is_collected, other.changes
        return driver

    def set_seed(self, seed: int | None) -> None:
        self.seed, self.carry = seed, self.carry._replace(reseeded=True)
        self.random.seed(seed)
        self.was_assigned = False

    def note_assignment(self, carry: Carry, entries: Iterable[Key]) -> None:
        self.carry = carry._replace(assigned=tuple(dict.fromkeys([*carry.assigned, *entries])))
        self.was_assigned = True

    def move(self, device: torch.device) -> None:
        plan, carry = self.plan, self.carry
        self.plan = plan.but(device)
        state, episode, shown = (
            {key: value.to(device) for key, value in part.items()}
            for part in (carry.state, carry.episode, carry.shown)
        )
        form = carry.form and self.plan.state_form(state)
        self.carry = carry._replace(state=state, episode=episode, form=form, shown=shown)
        self.random = RandomState(device, (old := self.random).is_own)
        self.random.resume(old.states)
        self.random.is_seeded = old.is_seeded

    def reset(self, env: Any, source: Any, options: dict[str, Any]) -> TensorDictBase:
        self.settle(env)
        carry, chosen, plan = self.carry, self.to_reset(source), self.plan
        if chosen is not None and (not carry.episode or chosen.mask.all()):
            # A mask of another form may choose only some agents of each env.
            source = source.exclude("_reset") if plan.flags.endings.is_usual else source
            chosen = None
        dynamics = self.dynamics(env, self.plan)
        with self.random:
            gate = Gate(dynamics, carry.steps)
            self.carry, out = core.reset(dynamics, gate, carry, chosen, source, options)
        self.lacks = self.lacks if chosen else ""
        shown = own(plan.carried(out))  # a transform may change its input in place
        if chosen is not None and carry.shown:  # an env that has ended may be left to wait
            shown |= {key: chosen.clear(carry.shown[key]) for key in plan.flags.keys}
        self.is_unmerged = bool(self.masks_below_root(source)) and bool(plan.outside_flags)
        self.carry = self.carry._replace(shown=shown)
        if chosen is None and dynamics.holds_state and options.get("state") is not None:
            self.note_assignment(self.carry, self.plan.plain.read(options["state"], {}))
        return self.plan.reset_tree.build(out, self.plan.device)

    def step(self, env: Any, source: TensorDictBase) -> TensorDictBase:
        self.settle(env)
        if self.is_unmerged:
            message = "TorchRL's wrapper restarted only the Composites that have flags, so this "
            message += "entry is still that of the last episode"
            hint = "keep the flags at the root too, or move the entry into a group that has flags"
            raise bad_argument(message, hint, self.plan.outside_flags[0])
        self.require_whole_game()
        if (chosen := self.chosen(source, "_step")) and is_waiting_for_all():
            message = "on a TorchRL wrapper, rollout(break_when_all_done=True) pays "
            message += "each env that has ended its last reward again"
            raise bad_argument(message, "call it on ms.validated(env), or use evaluate")
        with self.random:
            out = self.advance(env, source, chosen)
        self.carry = self.carry._replace(shown=own(self.plan.carried(out)))
        return self.plan.step_tree.build(out, self.plan.device)

    def require_whole_game(self) -> None:
        if self.lacks:
            message = f"the loaded state_dict does not hold {self.lacks}, so play cannot go on"
            hint = "call reset() first\nto save a simulator, extend get_extra_state and "
            hint += "set_extra_state; to save every layer, use ms.validated(env).state_dict()"
            raise refusal(message, hint, code="bad_state")

    def takes(self, source: Any) -> bool:
        """Whether `step_and_reset` does all that TorchRL's would with this input."""
        is_batch = is_batch_of(source, self.plan.step_tree.batch_size, self.plan.device)
        return is_batch and "_step" not in entries(source) and not self.lacks

    def step_and_reset(self, env: Any, source: TensorDictBase) -> TensorDictBase:
        """Write a step into `source`, and return the next input. A failed reset loses no step."""
        if self.handed and (key := first_written(self.handed)) and is_in_a_collector():
            self.handed = ()
            raise changed_input(key)
        with self.random:
            out = self.advance(env, source, None)
            memory = self.plan.write_outputs(source, out)
            done = out[DONE] if self.plan.flags.is_default else self.plan.ended(out)
            following, cleared = self.auto_reset(env, out, done)
        if self.is_collected:
            self.handed = writes_to(entries(source)["next"], self.plan.merged)
        return self.plan.next_inputs(source, memory, following, done, cleared)

    def resume(self, env: Any, stepped: TensorDictBase) -> TensorDictBase:
        """The input that follows a step whose finished envs have not been reset yet."""
        self.require_whole_game()
        out = self.plan.step_tree.read(stepped["next"], {})
        with self.random:
            following, cleared = self.auto_reset(env, out, done := self.plan.ended(out))
        memory = stepped["next"].exclude(*out)
        return self.plan.next_inputs(stepped, memory, following, done, cleared)

    def run(
        self, env: Any, steps: int, policy: Any, start: TensorDictBase, trust_policy: bool = False
    ) -> TensorDictBase:
        """A batch of steps. The envs that finish at the last one are not reset."""
        return run_nonstop(env, steps, guarded_policy(env, policy, trust_policy), start)

    def settle(self, env: Any) -> None:
        """Raise any fault that has been recorded and not yet read. This driver keeps none."""

    def advance(self, env: Any, source: TensorDictBase, chosen: EnvMask | None) -> Values:
        """One step's outputs."""
        carry, dynamics = self.carry, self.dynamics(env, self.plan)
        if not carry.episode:
            raise bad_argument("the env has not been reset", "call reset() first")
        gate, given = Gate(dynamics, carry.steps), self.plan.action_tree.read(source, {})
        self.carry, out = core.step(dynamics, gate, carry, given, chosen, source)
        return out

    def auto_reset(self, env: Any, out: Values, done: Tensor) -> tuple[Values, EnvMask | None]:
        """The next step's inputs, and the envs that were reset if only some were."""
        if done.equal(self.plan.episodes.false):
            return out, None
        self.random.counts = True  # the step stands, whatever comes of the reset
        finished = None if done.equal(self.plan.episodes.true) else EnvMask(done)
        return self.restart(env, out, finished), finished

    def restart(self, env: Any, out: Values, finished: EnvMask | None) -> Values:
        dynamics = self.dynamics(env, self.plan)
        gate = Gate(dynamics, self.carry.steps)
        self.carry, following = core.auto_reset(dynamics, gate, self.carry, out, finished)
        return following

    def chosen(self, source: TensorDictBase | None, name: str) -> EnvMask | None:
        """The envs that one of TorchRL's masks, "_reset" or "_step", chooses."""
        mask = None if source is None else source.get(name, None)
        if mask is None:
            return None
        batch_size = self.plan.layout.batch_size
        if mask.shape == batch_size:
            mask = mask.unsqueeze(-1)
        if problem := form_problem(one_flag((name,), batch_size), mask):
            raise SpecError([problem])
        return EnvMask(mask.to(self.plan.device))

    def masks_below_root(self, source: TensorDictBase | None) -> list[Tensor]:
        """TorchRL's "_reset" masks in the outermost flags' Composites, if none is the root."""
        levels = () if source is None else self.plan.flags.endings.outermost
        masks = (source.get(level.reset_key, None) for level in levels if level.prefix)  # type: ignore[union-attr]
        return [mask for mask in masks if mask is not None]

    def to_reset(self, source: TensorDictBase | None) -> EnvMask | None:
        """The envs in which a reset restarts anything. Its masks have the shapes of the flags."""
        flags, batch_size = self.plan.flags, self.plan.layout.batch_size
        if flags.endings.is_usual or source is None:
            return self.chosen(source, "_reset")
        masks = self.masks_below_root(source) or [source.get("_reset", None)]
        if masks[0] is None:
            return None
        if flags.endings.levels[0].prefix and "_reset" in source.keys():
            message = "TorchRL reads a reset's mask only beside flags, and the root has none"
            hint = f"put it under {flags.endings.outermost[0].reset_key}, in the shape of the flags"
            raise bad_argument(message, hint, ("_reset",))
        each = joined_masks(masks, batch_size)
        envs = each.any(-1, keepdim=True)
        if flags.restarts_whole_envs and (envs & ~each).any():
            message = "TorchRL asks to restart only some of an env's agents, as its wrappers do "
            message += "when one is done and the root has no flag for the whole env"
            hint = "keep the usual flags at the root too: leave out Layout(flags=)"
            raise bad_argument(message, hint, flags.endings.outermost[0].reset_key)
        return EnvMask(envs.to(self.plan.device))

    @contextmanager
    def rewinding(self, env: Any) -> Iterator[None]:
        """Undo what the block does to the carry, and to the generators of a seeded env."""
        carry, random = self.carry, copy.copy(self.random)
        try:
            yield
        finally:
            if self.seed is not None:
                env.set_seed(self.seed)
            self.carry, self.random = carry, random


def driver_of(env: Any) -> Driver:
    """The driver of a marlspec env, kept under a name that no subclass would choose."""
    return env.__marlspec__  # type: ignore[no-any-return]
