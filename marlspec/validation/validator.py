"""A set of leaves and rules, with a quick verdict and a thorough diagnosis."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from marlspec.layout.leaves import Leaf
from marlspec.problems import Key, Problem
from marlspec.validation.forms import form_problem, key_problems
from marlspec.validation.rules import Rule, Values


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

    def well_formed(self, values: Mapping[Key, Any]) -> bool:
        """Whether the keys, shapes, dtypes and devices are right."""
        forms = self._forms
        for key, value in values.items():
            if key not in forms or not isinstance(value, Tensor):
                return False
            if (value.shape, value.dtype, value.device) != forms[key] and form_problem(
                self.leaves[key], value, self.device
            ):
                return False
        for key in self.required:  # noqa: SIM110 - all() costs a generator at every step
            if key not in values:
                return False
        return True

    def holds(self, values: Values) -> bool:
        """Whether well-formed values surely meet every rule."""
        for rule in self.rules:  # noqa: SIM110
            if not rule.holds(values):
                return False
        return True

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
