"""A set of leaves and rules, with a quick verdict and a thorough diagnosis."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from marlspec.layout.leaves import Leaf
from marlspec.layout.validation.forms import form_problem, key_problems
from marlspec.layout.validation.rules import InRange, Rule
from marlspec.problems import Key, Problem

SMALL = 1024  # elements; up to this, bounds that are tensors clamp faster than Python numbers
CLAMP_UP_TO = 4096  # elements; past this, one aminmax beats torch.equal


class Validator:
    """Checks flat `{key: tensor}` dicts. The quick methods cost little and explain nothing."""

    def __init__(
        self,
        leaves: Iterable[Leaf],
        rules: Iterable[Rule],
        device: torch.device | None = None,
        optional: Collection[Key] = (),
    ) -> None:
        self.leaves = {leaf.key: leaf for leaf in leaves}
        self.rules, self.device = list(rules), device
        self.required = [key for key in self.leaves if key not in optional]
        self._forms = {key: (leaf.shape, leaf.dtype, device) for key, leaf in self.leaves.items()}
        clamps = {
            rule.key: (rule.low, rule.high) if rule.leaf.shape.numel() <= SMALL else rule.bounds
            for rule in self.rules
            if isinstance(rule, InRange) and 0 < rule.leaf.shape.numel() <= CLAMP_UP_TO
        }
        self._gates = {key: (*form, clamps.get(key)) for key, form in self._forms.items()}
        self._others = [r for r in self.rules if not (isinstance(r, InRange) and r.key in clamps)]
        self._required = set(self.required)

    def admit(self, values: Mapping[Key, Any], copy: bool = True) -> dict[Key, Tensor] | None:
        """Private copies of values that are surely right, or None if they need a closer look."""
        gates, copies = self._gates, {}
        for key, value in values.items():
            if key not in gates or type(value) is not Tensor or value.requires_grad:
                return None
            shape, dtype, device, bounds = gates[key]
            if value.shape != shape or value.dtype is not dtype or value.device != device:
                return None
            if bounds is None:
                copies[key] = value.clone() if copy else value
            else:  # one call both copies and checks: only values in range survive, and no NaN
                copies[key] = clamped = value.clamp(*bounds)
                if not clamped.equal(value):
                    return None
        if not copies.keys() >= self._required:
            return None
        for rule in self._others:
            if not rule.holds(copies):
                return None
        return copies

    def passes(self, values: Mapping[Key, Any]) -> bool:
        """Whether the values are plain tensors of exactly the declared keys and forms."""
        forms = self._forms
        for key, x in values.items():
            if (
                type(x) is not Tensor
                or x.requires_grad
                or (x.shape, x.dtype, x.device) != forms.get(key)
            ):
                return False
        return len(values) == len(forms)

    def well_formed(self, values: Mapping[Key, Any]) -> bool:
        """Whether the keys, shapes, dtypes and devices are right."""
        forms = self._forms
        for key, value in values.items():
            if key not in forms or not isinstance(value, Tensor):
                if key in forms and not form_problem(self.leaves[key], value):
                    continue  # it is declared as no tensor
                return False
            if (value.shape, value.dtype, value.device) != forms[key] and form_problem(
                self.leaves[key], value, self.device
            ):
                return False
        return values.keys() >= self._required

    def problems(
        self,
        values: Mapping[Key, Any],
        context: str = "",
        rows: Tensor | None = None,
        strict: bool = True,
    ) -> list[Problem]:
        """Every problem, at most one for each key. Values count only in the envs of `rows`."""
        problems = key_problems(self.leaves, values, self.required, strict)
        sound = {}
        for key, value in values.items():
            if key in self.leaves:
                if problem := form_problem(self.leaves[key], value, self.device):
                    problems.append(problem)
                else:
                    sound[key] = value
        faulty = set()
        for rule in self.rules:
            can_run = rule.key not in faulty and rule.needs <= sound.keys()
            if can_run and (problem := rule.problem(sound, rows)):
                problems.append(problem)
                faulty.add(rule.key)
        return [replace(problem, context=context) for problem in dict.fromkeys(problems)]
