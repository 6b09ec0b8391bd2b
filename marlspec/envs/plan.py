"""Everything about a step that the layout settles in advance."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from marlspec.envs.episodes import Episodes, tracked_leaves
from marlspec.envs.packing.dicts import Shorthand, own
from marlspec.envs.packing.ragged import default_mask_into, pad_into
from marlspec.envs.packing.trees import Tree
from marlspec.layout.layout import Layout
from marlspec.layout.leaves import GAME_STATE, OBSERVED, Leaf
from marlspec.layout.specs import closed_bounds
from marlspec.problems import Key, Problem, did_you_mean, refusal
from marlspec.validation.rules import (
    DONE,
    TERMINATED,
    TRUNCATED,
    FlagsAgree,
    IsClear,
    IsLegal,
    mask_rules,
    value_rules,
)
from marlspec.validation.validator import Validator

LEVELS = ("full", "shapes", "off")


class Trusting(Validator):
    """What `validate="off"` leaves of a validator: it copies."""

    def admit(self, values: Mapping[Key, Any], copy: bool = True) -> dict[Key, torch.Tensor]:
        return own(values)

    def well_formed(self, values: Mapping[Key, Any]) -> bool:
        return True

    def problems(self, *args: Any, **kwargs: Any) -> list[Problem]:
        return []


class StepPlan:
    """Immutable, and free of anything that grows with the env count but one flag per env."""

    tracked_form: Validator | None = None  # the state's, if the outputs hold it

    def __init__(
        self,
        layout: Layout,
        device: torch.device,
        level: str,
        track: Collection[str],
        state: Collection[Leaf] = (),
    ) -> None:
        if level not in LEVELS:
            message = f"there is no validation level {level!r}"
            raise refusal(message, did_you_mean(level, LEVELS), code="bad_argument")
        self.layout, self.device, self.level, self.track = layout, device, level, track
        self.episodes = Episodes(layout, track, device)
        declared = layout.leaves
        self.leaves = [*declared.values(), *tracked_leaves(layout, track, state)]
        self.tracked_form = Validator(state, (), device) if state else None
        frames = {key: leaf.frame() for key, leaf in declared.items()}

        def of(*kinds: str) -> list[Leaf]:
            return [leaf for leaf in frames.values() if leaf.kind in kinds]

        self.ragged = [(x, frames[x.mask]) for x in frames.values() if x.variable and x.mask]
        self.defaulted = [(x, frames[x.default]) for x in of("action_mask") if x.default]
        self.infos = of("info")
        self.checks_forms = level != "off" or bool(self.ragged)

        # Hooks' dicts: a group with one action is passed its tensor.
        self.observed, self.earned = Shorthand(of("observation")), Shorthand(of("reward"))
        self.informed, self.plain = Shorthand(self.infos), Shorthand()
        sole = Shorthand(of("action")).sole
        self.action_paths = {
            x.key: x.key[:1] if x.group and x.key[:1] in sole else x.key for x in of("action")
        }

        def validator(leaves: list[Leaf], *rules: Any, optional: Collection[Key]) -> Validator:
            checked = [*value_rules(leaves, device), *rules] if level == "full" else []
            return (Validator if self.checks_forms else Trusting)(leaves, checked, device, optional)

        flags, masks = of("flag"), list(mask_rules(of("action_mask")))
        legal = [IsLegal(leaf, leaf.mask) for leaf in of("action") if leaf.mask]
        spare = [leaf.key for leaf in of("flag", "padding")]
        self.actions = validator(of("action", "action_mask"), *legal, optional=())
        self.step = validator(of(*OBSERVED, "reward", "flag"), *masks, optional=spare)
        self.reset = validator(of(*OBSERVED, "flag"), *masks, optional=spare)
        self.agreeing = validator(flags, FlagsAgree(flags[0]), optional=spare)
        self.cleared = validator(flags, *map(IsClear, flags), optional=spare)

        size = layout.batch_size
        emitted = [leaf for leaf in self.leaves if leaf.kind != "action"]
        carried = [leaf for leaf in emitted if leaf.kind != "reward"]
        dropped = [("next",), ("_reset",), *(leaf.key for leaf in of("reward"))]
        self.action_tree, self.step_tree = Tree(of("action"), size), Tree(emitted, size)
        self.reset_tree = Tree(carried, size, dropped)
        self.merged = [leaf.key for leaf in carried if leaf.kind != "flag"]

    def __deepcopy__(self, memo: Any) -> StepPlan:
        return self

    def but(self, device: torch.device | None = None, level: str | None = None) -> StepPlan:
        state = self.tracked_form.leaves.values() if self.tracked_form else ()
        return StepPlan(self.layout, device or self.device, level or self.level, self.track, state)

    def show_state(self, out: dict[Key, Any], state: Mapping[Key, torch.Tensor]) -> None:
        """Add a copy of the state to the outputs, if it is tracked."""
        if self.tracked_form is not None:
            out.update({(GAME_STATE, *key): value for key, value in own(state).items()})

    def carried(self, out: Mapping[Key, Any]) -> dict[Key, Any]:
        """The outputs that are the next step's inputs, which is all but the rewards."""
        return {key: out[key] for key in (*self.merged, DONE, TERMINATED, TRUNCATED)}

    def results(
        self, reward: Any, terminated: Any, truncated: Any, info: Any, flag: Callable[[bool], Any]
    ) -> dict[Key, Any]:
        """What a step returns beside its observations, as flat values not yet checked."""
        values: dict[Key, Any] = {}
        if reward is not None:
            self.earned.read(reward, values)
        if info is not None:
            self.informed.read(info, values)
        if terminated is not None:
            values[TERMINATED] = flag(terminated) if type(terminated) is bool else terminated
        if truncated is not None:
            values[TRUNCATED] = flag(truncated) if type(truncated) is bool else truncated
        return values

    def flag(self, value: bool) -> torch.Tensor:
        return torch.full_like(self.episodes.false, value)

    def pad(self, values: dict[Key, Any]) -> dict[Key, Any]:
        for leaf, mask in self.ragged:
            pad_into(values, leaf, mask, self.device)
        for leaf, mask in self.defaulted:
            default_mask_into(values, leaf, mask)
        return values

    def fill_info(self, values: dict[Key, Any]) -> None:
        """No step has run at a reset, so info left out is the allowed value nearest zero."""
        for leaf in self.infos:
            if leaf.key not in values:
                shape = [max(size, 0) for size in leaf.shape]
                zeros = torch.zeros(shape, dtype=leaf.dtype, device=self.device)
                if leaf.low is not None or leaf.high is not None:
                    zeros = zeros.clamp(*(b.to(self.device) for b in closed_bounds(leaf)))
                values[leaf.key] = zeros
                if leaf.one_hot:
                    slots = leaf.slots(zeros).shape[:-1]
                    values[leaf.key] = leaf.encode(zeros.new_zeros(slots, dtype=torch.int64))
                if leaf.mask:
                    rank = len(self.reset.leaves[leaf.mask].axes)
                    values[leaf.mask] = zeros.new_zeros(shape[:rank], dtype=torch.bool)

    def split_done(self, values: dict[Key, Any]) -> None:
        """Fill in the flags that a step's own `done` implies, as TorchRL reads them."""
        done, false = values[DONE], self.episodes.false
        if TERMINATED not in values:
            values[TERMINATED] = done & ~values.get(TRUNCATED, false)
        values.setdefault(TRUNCATED, false.clone())
