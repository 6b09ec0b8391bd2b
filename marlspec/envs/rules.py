"""What an env's author says must always be so. The checker tries it; stepping never does."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from marlspec.problems import bad_argument

Method = TypeVar("Method", bound=Callable[..., Any])
_MARK = "__marlspec_rule__"


def rule(method: Method) -> Method:
    """Mark a method as a rule of the game, which `check` and `compare` then try to break.

    A rule returns booleans, and is broken if any is False. It costs nothing in training. In a
    `FunctionalEnv` it takes `(self, state)`, and is asked of every state, or `(self, state, action,
    step)`, the arguments and the result of `transition`. In a `VmapEnv` it sees one env. In any
    other env it takes `(self, data)`, a step's tensordict.

    Args:
        method: The rule. Its name is what a report calls it.

    Returns:
        The same method.

    Raises:
        SpecError: If it is not a plain function.

    Examples:
        >>> import marlspec as ms
        >>> from marlspec.examples import Swarm
        >>> class Fenced(Swarm):
        ...     @ms.rule
        ...     def agents_stay_inside(self, state):
        ...         return state["pos"].abs() <= 1
        >>> ms.check(Fenced, only="rules").ran
        ['rules']
    """
    if not inspect.isfunction(method):
        hint = "write @ms.rule, with no brackets, directly above the def"
        raise bad_argument(f"a {type(method).__name__} cannot be a rule", hint)
    setattr(method, _MARK, True)
    return method


def rules_of(env: object) -> dict[str, Callable[..., Any]]:
    """Its rules by name. One that a subclass overrides stays a rule, unless it is set to None."""
    names = {
        name: None
        for cls in reversed(type(env).__mro__)
        for name, value in vars(cls).items()
        if inspect.isfunction(inner := _function_in(value)) and _MARK in vars(inner)
    }
    return {name: method for name in names if (method := getattr(env, name)) is not None}


def _function_in(value: Any) -> Any:
    if isinstance(value, staticmethod | classmethod):
        return value.__func__
    return value.fget if isinstance(value, property) else value
