"""Everything about a step that the layout settles in advance."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase

from marlspec._compat.tensordicts import device_of, entries
from marlspec.envs.env_mask import EnvMask
from marlspec.envs.episodes import Episodes, Values, tracked_leaves
from marlspec.envs.packing.dicts import own
from marlspec.envs.packing.ragged import default_mask_into, pad_into
from marlspec.envs.packing.trees import IrregularTree, Tree
from marlspec.layout.axes import UNBOUNDED, Axis, env_axes
from marlspec.layout.endings import TERMINATED, TRUNCATED
from marlspec.layout.flat import nest
from marlspec.layout.habits import IRREGULAR, habits_of
from marlspec.layout.layout import Layout
from marlspec.layout.leaves import GAME_STATE, OBSERVED, Leaf, public
from marlspec.layout.shorthand import IrregularShorthand, Shorthand
from marlspec.layout.specs import closed_bounds
from marlspec.layout.validation.rules import (
    IsClear,
    IsLegal,
    align,
    has_turn,
    mask_rules,
    value_rules,
)
from marlspec.layout.validation.validator import Validator
from marlspec.problems import Key, Problem, bad_argument, did_you_mean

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
    """Immutable, and free of anything that grows with the env count but its flags."""

    def __init__(
        self,
        layout: Layout,
        device: torch.device,
        level: str,
        track: Collection[str],
        state: Collection[Leaf] = (),
        holds_state: bool = True,
    ) -> None:
        if level not in LEVELS:
            message = f"there is no validation level {level!r}"
            raise bad_argument(message, did_you_mean(level, LEVELS))
        self.layout, self.device, self.level, self.track = layout, device, level, track
        self.holds_state = holds_state
        self.episodes = Episodes(layout, track, device, holds_state)
        self.flags, self.ended = self.episodes.flags, layout.endings.ended
        self.leaves = [*layout.all_leaves, *tracked_leaves(layout, track, state)]
        # The form of the state, if the outputs hold it.
        self.tracked_form = Validator(state, (), device) if state else None
        frames = [leaf.frame() for leaf in layout.all_leaves]
        # Whether every step is the same plain tensors, which the fast paths rely on.
        self.is_regular = IRREGULAR.isdisjoint(habit for habit, _ in habits_of(layout))
        for leaf in (x for x in frames if x.variable or not x.is_tensor):
            if (group := layout.nesting.group_of(leaf.key)) and group.key in layout.nesting.unlike:
                message = "a group of unlike agents can hold only tensors of fixed length"
                hint = "put unlike agents in separate groups, or move this entry out of the group"
                raise bad_argument(message, hint, public(leaf.key))

        def of(*kinds: str) -> list[Leaf]:
            return [leaf for leaf in frames if leaf.kind in kinds]

        observed = {leaf.key: leaf for leaf in of(*OBSERVED)}
        self.ragged = [(x, observed[x.mask]) for x in observed.values() if x.variable and x.mask]
        self.defaulted = [(x, observed[x.default]) for x in of("action_mask") if x.default]
        self.empty = [x for x in observed.values() if x.is_empty and x.agent is not None]
        self.infos, self.rewards = of("info"), {leaf.key for leaf in of("reward")}
        self.checks_forms = level != "off" or bool(self.ragged)

        def shorthand(leaves: Collection[Leaf] = ()) -> Shorthand:
            return (
                Shorthand(leaves) if self.is_regular else IrregularShorthand(layout.nesting, leaves)
            )

        self.observed, self.earned = shorthand(of("observation")), shorthand(of("reward"))
        self.informed, self.outputs, self.plain = shorthand(self.infos), shorthand(), Shorthand()
        self.unlike_actions = [leaf for leaf in of("action") if leaf.agent is not None]
        # Hooks' dicts: a group with one action is passed its tensor.
        self.acted = shorthand(of("action"))
        self.action_paths = {public(leaf.key): public(leaf.key) for leaf in of("action")}
        acting = {layout.key_of(leaf.group) for leaf in of("action") if leaf.group}
        for prefix in acting & self.acted.sole.keys():
            self.action_paths[self.acted.sole[prefix]] = prefix

        def validator(leaves: list[Leaf], *rules: Any, optional: Collection[Key]) -> Validator:
            checked = [*value_rules(leaves, device, True), *rules] if level == "full" else []
            return (Validator if self.checks_forms else Trusting)(leaves, checked, device, optional)

        flags, masks = self.flags.written, list(mask_rules(of("action_mask", "flag")))
        legal = [IsLegal(leaf, leaf.mask) for leaf in of("action") if leaf.mask]
        # A hook may hand on an input, and a policy may leave out an action that an agent lacks.
        outputs = {leaf.key for leaf in of(*OBSERVED, "reward", "flag")}
        passed = [leaf for leaf in of("input") if leaf.key not in outputs]
        absent = {leaf.key for leaf in of("action") if leaf.is_empty}
        spare = {leaf.key for leaf in (*flags, *of("padding"), *passed)}
        turns = [observed[key] for key in self.episodes.turns]
        self.actions = validator([*of("action", "action_mask"), *turns], *legal, optional=absent)
        self.waits = [(x, self.nearest_zero(x.under(()))) for x in of("action") if x.turn]
        self.inputs = validator(of("input"), optional=[leaf.key for leaf in of("input")])
        self.step = validator([*of(*OBSERVED, "reward"), *flags, *passed], *masks, optional=spare)
        self.reset = validator([*of(*OBSERVED), *flags, *passed], *masks, optional=spare)
        self.agreeing = validator(
            [*flags, *of("alive")], *self.flags.rules(layout), optional=outputs | spare
        )
        self.cleared = validator(flags, *map(IsClear, flags), optional=spare)

        def tree(leaves: list[Leaf], dropped: Collection[Key] = ()) -> Tree:
            if self.is_regular:
                return Tree(leaves, layout.nesting, dropped)
            return IrregularTree(leaves, layout.nesting, self.outputs)

        emitted = [leaf for leaf in self.leaves if leaf.kind not in ("action", "input")]
        carried = [leaf for leaf in emitted if leaf.kind != "reward"]
        dropped = [("next",), ("_reset",), *(leaf.key for leaf in of("reward"))]
        self.action_tree, self.input_tree = tree(of("action")), tree(of("input"))
        self.step_tree, self.reset_tree = tree(emitted + passed), tree(carried + passed, dropped)
        flagged = [level.prefix for level in layout.endings.outermost]
        self.outside_flags = [
            public(x.key) for x in carried if not any(x.key[: len(key)] == key for key in flagged)
        ]
        self.merged = [x.key for x in carried if x.kind != "flag"]

    def __deepcopy__(self, memo: Any) -> StepPlan:
        return self

    def but(self, device: torch.device | None = None, level: str | None = None) -> StepPlan:
        state = self.tracked_form.leaves.values() if self.tracked_form else ()
        device, level = device or self.device, level or self.level
        return StepPlan(self.layout, device, level, self.track, state, self.holds_state)

    def state_form(self, state: Mapping[Key, Any]) -> Validator:
        """The form that a `FunctionalEnv`'s state must keep, read from its first value."""
        envs, leaves = self.layout.batch_size, []
        for key, value in state.items():
            is_tensor = isinstance(value, torch.Tensor)
            shape, dtype = (tuple(value.shape), value.dtype) if is_tensor else ((), torch.float32)
            if shape[: len(envs)] == envs:
                shape = shape[len(envs) :]
            elif shape[1 : len(envs) + 1] == envs:  # then the validator names the swap
                shape = (shape[0], *shape[len(envs) + 1 :])
            axes = (Axis(None, UNBOUNDED if self.episodes.unbounded else size) for size in shape)
            leaves.append(Leaf(key, "observation", (*env_axes(envs), *axes), dtype))
        return Validator(leaves, (), self.device)

    def nest_actions(self, actions: Mapping[Key, Any]) -> dict[str, Any]:
        """As `transition` takes them. Where a group's agents differ, it has a list."""
        if self.unlike_actions:
            actions, groups = dict(actions), self.layout.groups
            for leaf in self.unlike_actions:
                each = actions.setdefault(public(leaf.key), [None] * groups[leaf.group or ""])
                each[leaf.agent] = actions.get(leaf.key)
        return nest(actions, self.action_paths)

    def show_state(self, out: dict[Key, Any], state: Mapping[Key, torch.Tensor]) -> None:
        """Add a copy of the state to the outputs, if it is tracked."""
        if self.tracked_form is not None:
            out.update({(GAME_STATE, *key): value for key, value in own(state).items()})

    def carried(self, out: Mapping[Key, Any]) -> dict[Key, Any]:
        """The outputs that are the next step's inputs, which is all but the rewards."""
        return {key: out[key] for key in (*self.merged, *self.flags.keys)}

    def write_outputs(self, source: TensorDictBase, out: Values) -> TensorDictBase | None:
        """Put a step's outputs under "next", and return the memory that the policy put there."""
        held, outputs = entries(source), self.step_tree.build(out, device_of(source))
        if (memory := held.get("next")) is not None:
            memory = memory.exclude(*out)
            outputs.update(memory)
        held["next"] = outputs
        return memory

    def next_inputs(
        self,
        stepped: TensorDictBase,
        memory: TensorDictBase | None,
        following: Values,
        done: torch.Tensor,
        cleared: EnvMask | None,
    ) -> TensorDictBase:
        """What the policy gets next. Its memory is zero in the envs that were `done`."""
        inputs = self.reset_tree.carry(stepped, following, cleared, device_of(stepped))
        if memory is not None:
            inputs.update(memory.apply(EnvMask(done, eager=False).clear))
        return inputs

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

    def pad(self, values: dict[Key, Any]) -> dict[Key, Any]:
        for leaf, mask in self.ragged:
            pad_into(values, leaf, mask, self.device)
        for leaf in self.empty:
            values.setdefault(
                leaf.key, torch.zeros(leaf.shape, dtype=leaf.dtype, device=self.device)
            )
        for leaf, mask in self.defaulted:
            default_mask_into(values, leaf, mask)
        return values

    def fill_info(self, values: dict[Key, Any]) -> None:
        """No step has run at a reset, so info left out is the allowed value nearest zero."""
        for leaf in self.infos:
            if leaf.key not in values and not leaf.is_tensor:
                self.outputs.read(None, values, leaf.key)
            elif leaf.key not in values:
                values[leaf.key] = zeros = self.nearest_zero(leaf)
                if leaf.mask:
                    rank = len(self.reset.leaves[leaf.mask].axes)
                    values[leaf.mask] = zeros.new_zeros(zeros.shape[:rank], dtype=torch.bool)

    def nearest_zero(self, leaf: Leaf) -> torch.Tensor:
        """The allowed value nearest zero, or a choice's first option."""
        shape = [max(size, 0) for size in leaf.shape]
        zeros = torch.zeros(shape, dtype=leaf.dtype, device=self.device)
        if leaf.one_hot:
            return leaf.encode(zeros.new_zeros(leaf.slots(zeros).shape[:-1], dtype=torch.int64))
        if leaf.low is None and leaf.high is None:
            return zeros
        return zeros.clamp(*(bound.to(self.device) for bound in closed_bounds(leaf)))

    def ignoring_waits(self, actions: Values, shown: Mapping[Key, Any]) -> Values:
        """With the value nearest zero for each agent that, by the `shown` flags, must wait."""
        return actions | {
            x.key: actions[x.key].where(align(has_turn(x, shown), actions[x.key]), nothing)
            for x, nothing in self.waits
            if x.key in actions
        }
