"""Calls the user's functions that convert between original and port, and validates results."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marlspec.envs.episodes import Values
from marlspec.harness.tape.lines import users_code
from marlspec.layout.axes import signature
from marlspec.layout.leaves import Leaf
from marlspec.layout.shorthand import Shorthand
from marlspec.layout.validation.forms import key_problems
from marlspec.problems import Key, Problem, SpecError


class Converter:
    """Wraps a function that returns these `leaves` for one env, or with `may_omit` some of them.

    It may give tensors, arrays, lists or numbers, in any dtype that loses nothing but rounding.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        leaves: Sequence[Leaf],
        may_omit: bool = False,
    ) -> None:
        self.function, self.name, self.may_omit = function, name, may_omit
        self.leaves = {leaf.key: leaf for leaf in leaves}
        # As in the hooks, a group's sole action or observation may stand for its dict.
        brief = (x for x in leaves if x.kind == "action" or (may_omit and x.kind == "observation"))
        self.shorthand = Shorthand(brief)

    def __call__(self, argument: Any, batch: Sequence[int] = ()) -> Values:
        """The result as `[row, ...]`. With a `batch`, the function returns that many envs."""
        with users_code(self.name):
            result = self.function(argument)
        given = self.shorthand.read(result, {})
        if given.keys() != self.leaves.keys():
            self._refuse(key_problems(self.leaves, given, () if self.may_omit else self.leaves))
        return {key: self._tensor(key, value, torch.Size(batch)) for key, value in given.items()}

    def each(self, arguments: Iterable[Any]) -> Values:
        """Call the function once for each env, and join the results."""
        results = [self(argument) for argument in arguments]
        for result in results:
            self._refuse(key_problems(results[0], result, results[0]))
        return {key: torch.cat([result[key] for result in results]) for key in results[0]}

    def _tensor(self, key: Key, value: Any, batch: torch.Size) -> Tensor:
        leaf = self.leaves[key]
        try:
            given = (
                value.detach().cpu() if isinstance(value, Tensor) else torch.tensor(np.array(value))
            )
        except (TypeError, ValueError):
            message = f"it is a {type(value).__name__}, and not numbers of one shape"
            raise self._error([Problem("not_a_tensor", message, key, "give a tensor")]) from None
        rows = batch.numel()
        if given.shape != (*batch, *leaf.shape) and (rows > 1 or given.shape != leaf.shape):
            hint = (
                "give the values of one env" if rows == 1 else "give a row to each env of its batch"
            )
            forms = signature(leaf.dtype, (*batch, *leaf.axes)), signature(given.dtype, given.shape)
            problem = Problem("wrong_shape", "it has the wrong shape", key, hint)
            raise self._error([replace(problem, expected=forms[0], got=forms[1])])
        cast = given.to(leaf.dtype, copy=True)
        if given.dtype != leaf.dtype and not leaf.dtype.is_floating_point and (cast != given).any():
            message = f"{leaf.dtype} cannot hold {given[cast != given].flatten()[0].item()}"
            raise self._error([Problem("wrong_dtype", message, key, "give values of that dtype")])
        return cast.reshape(rows, *leaf.shape)

    def _refuse(self, problems: list[Problem]) -> None:
        if problems:
            raise self._error(problems)

    def _error(self, problems: list[Problem]) -> SpecError:
        return SpecError(
            replace(problem, context=f"returned by {self.name}") for problem in problems
        )
