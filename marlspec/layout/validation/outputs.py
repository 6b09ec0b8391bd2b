"""What is wrong with one raw output of `_reset` or `_step`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marlspec.layout.leaves import FLAGS
from marlspec.layout.validation.foreign import EnvSpecs
from marlspec.layout.validation.forms import key_problems
from marlspec.layout.validation.rules import (
    FlagsAgree,
    InRange,
    IsClear,
    LeavesAnOption,
    Rule,
    align,
    value_rules,
)
from marlspec.layout.validation.tolerance import EXACT, unequal
from marlspec.layout.validation.validator import Validator
from marlspec.problems import Key, Problem


class OutputValidator:
    def __init__(self, specs: EnvSpecs, device: torch.device | None, starts_done: bool) -> None:
        self.specs = specs
        leaves, flags = specs.leaves.values(), specs.of("flag")
        self.forms = Validator(
            leaves, (), device and torch.empty(0, device=device).device, specs.leaves
        )
        rules = list(value_rules(leaves, device))
        self.mask_rules: list[Rule] | None = None  # settled by the first output
        flags = [leaf for leaf in flags if leaf.dtype is torch.bool and leaf.key[-1] in FLAGS]
        self.rules: dict[str, list[Rule]] = {
            "step": [*rules, *(FlagsAgree(leaf) for leaf in flags if leaf.key[-1] == "done")],
            "reset": rules if starts_done else [*rules, *map(IsClear, flags)],
        }
        kinds: dict[Key, str] = {
            key: kind for key, kind in specs.opaque.items() if kind != "action"
        }
        kinds |= {key: leaf.kind for key, leaf in specs.leaves.items()}
        self.known = {*kinds, *specs.inputs, *specs.unspecified}
        self.required = {
            "step": [key for key, kind in kinds.items() if kind != "flag"],
            "reset": [key for key, kind in kinds.items() if kind not in ("flag", "reward")],
        }
        self.levels = list(dict.fromkeys(leaf.key[:-1] for leaf in flags))

    def problems(
        self, output: TensorDictBase, values: dict[Key, Any], phase: str, rows: Tensor | None
    ) -> Iterator[Problem]:
        """Values count only in `rows`; in a partial reset TorchRL discards the rest."""
        named = {key: v for key, v in values.items() if not key[-1].startswith("_")}
        yield from key_problems(self.known, named, self.required[phase])
        sound = {key: value for key, value in values.items() if key in self.specs.leaves}
        if not self.forms.well_formed(sound):
            for problem in self.forms.problems(sound):
                sound[problem.key or ()] = None
                yield problem
        unsound = {key for key, value in sound.items() if value is None}
        sound = {key: value for key, value in sound.items() if value is not None}
        if phase == "step" and self.specs.layout is None:  # a marlspec env holds its own flags
            yield from self._unwritten_flags(values, sound)
            yield from self._levels_disagree(sound)
        if self.mask_rules is None:
            self.mask_rules = self._mask_rules(sound, rows)
        for rule in (*self.rules[phase], *self.mask_rules):
            if isinstance(rule, FlagsAgree) and rule.truncated in unsound:
                continue
            if rule.needs <= sound.keys() and (found := self._apply(rule, sound, rows)):
                yield found
        for key in self.specs.ranked({k: 0 for k, v in sound.items() if v.requires_grad})[:1]:
            hint = "use .detach() or torch.no_grad(), unless the env is meant to be differentiable"
            yield Problem(
                "carries_gradient", "it holds on to a gradient graph", key, hint, "warning"
            )
        rank = len(self.specs.batch_size)
        for group in self.specs.groups if self.specs.layout is None else ():
            part, spec = output.get(group, None), self.specs.roots["observation"].get(group, None)
            if isinstance(part, TensorDictBase) and part.ndim <= rank < getattr(spec, "ndim", 0):
                message = f"its batch size, {list(part.shape)}, lacks the agent axis of its spec"
                hint = "build it as TensorDict(..., batch_size=[*env.batch_size, n_agents])"
                yield Problem("group_shape", message, (group,), hint, "warning")

    def _mask_rules(self, values: dict[Key, Any], rows: Tensor | None) -> list[Rule]:
        """Flags that allow nothing as a game starts are no mask, whatever their name suggests."""
        rules: list[Rule] = []
        for leaf in self.specs.of("action_mask"):
            rule = LeavesAnOption(leaf)
            is_presumed = self.specs.is_presumed(leaf.key) and leaf.key in values
            if is_presumed and self._apply(rule, values, rows):
                self.specs.disown(leaf.key)
            else:
                rules.append(rule)
        return rules

    def _apply(self, rule: Rule, values: dict[Key, Any], rows: Tensor | None) -> Problem | None:
        key, value = rule.key, values[rule.key]
        if isinstance(rule, LeavesAnOption):
            turn = {x: values[x] for x in [rule.leaf.turn] if x and x in values}
            values = turn | {key: value != 0, **self._finished(key, values)}
        if isinstance(rule, InRange) and value.device != rule.low.device:
            values = {key: (value := value.to(rule.low.device))}
        if rule.holds(values):
            return None
        if isinstance(rule, InRange) and value.is_floating_point():  # forgive rounding
            inside = value.clamp(rule.low, rule.high)
            values = {key: value.where(unequal(value, inside, EXACT), inside)}
        fits = (
            rows is not None
            and rule.leaf.lead >= rows.ndim
            and value.shape[: rows.ndim] == rows.shape
        )
        if rows is not None and not fits and not rows.all():
            return None
        problem = rule.problem(values, rows.to(value.device) if fits and rows is not None else None)
        if problem and self.specs.is_info(key):
            return replace(problem, severity="warning")  # nothing trains on it
        return problem

    def _finished(self, mask: Key, values: dict[Key, Any]) -> dict[Key, Tensor]:
        """Whoever is done may have no legal action. This is given to the rule as `done`."""
        slots = values[mask].shape[:-1]
        over = torch.zeros(slots, dtype=torch.bool, device=values[mask].device)
        for depth in range(len(mask)):
            for name in FLAGS:
                flag = values.get((*mask[:depth], name))
                if flag is not None and flag.shape[:-1] == slots[: flag.ndim - 1]:
                    over = over | align(flag.bool().any(-1), over)
        return {("done",): over.unsqueeze(-1)}

    def _levels_disagree(self, values: dict[Key, Any]) -> Iterator[Problem]:
        """TorchRL resets on the root flag alone, and per-agent losses read the group's alone."""
        flags = {g: values[g, "done"] for g in self.specs.groups if (g, "done") in values}
        root, cut = values.get(("done",)), values.get(("truncated",))
        if not flags or root is None or root.shape != (*self.specs.batch_size, 1):
            return
        whole = {g: flag.bool().reshape(*root.shape, -1).all(-1) for g, flag in flags.items()}
        acting = {leaf.group for leaf in self.specs.actions}
        if acting <= flags.keys() and (torch.stack([*whole.values()]).all(0) & ~root.bool()).any():
            message = "every agent is done, but the env is not, so it is never reset"
            yield Problem("done_mismatch", message, ("done",), "set it when all agents are done")
        for group in whole if cut is not None and cut.shape == root.shape else ():
            if (~whole[group] & cut.bool()).any():  # type: ignore[union-attr]
                message = "the episode is cut, but not for every agent, whose returns then run on"
                hint = "expand the root's truncated to the agents"
                yield Problem("done_mismatch", message, (group, "done"), hint, "warning")

    def _unwritten_flags(self, values: dict[Key, Any], sound: dict[Key, Any]) -> Iterator[Problem]:
        """TorchRL derives `done` and `terminated` from each other; the rest become False."""
        for level in self.levels:
            done, terminated, truncated = ((*level, name) for name in FLAGS)
            if done not in values and terminated not in values:
                message = "no flag is written here, so TorchRL never ends an episode on it"
                hint = "write it at every step, as False if episodes are endless"
                yield Problem("missing_key", message, done, hint, "warning")
            elif truncated in values and terminated not in values:
                message = "TorchRL cannot derive it from done and truncated"
                yield Problem("missing_key", message, terminated, "write it at every step")
            elif truncated in self.known and truncated not in values:
                both = done in sound and terminated in sound
                lost = both and bool((sound[done].bool() & ~sound[terminated].bool()).any())
                message = "it is declared but not written, so it is always False"
                hint = "write it at every step, or drop it from the done spec"
                yield Problem(
                    "missing_key", message, truncated, hint, "error" if lost else "warning"
                )
