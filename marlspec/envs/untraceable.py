"""Naming the line, and the fix, when code cannot run under `vmap` or be traced into a graph."""

from __future__ import annotations

import ast
import linecache
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from marlspec._frames import Location, user_frames
from marlspec.problems import SpecError, refusal

_READS_A_NUMBER = (Tensor.item, Tensor.tolist, Tensor.__int__, Tensor.__float__, Tensor.__index__)
_LEAVES_TORCH = (Tensor.numpy, Tensor.__array__)


class Untraceable(Exception):
    """What a graph would not repeat. With no `location`, the traceback gives the line."""

    def __init__(self, message: str, hint: str, location: Location | None = None) -> None:
        super().__init__(message)
        self.message, self.hint, self.location = message, hint, location


class LastCall(TorchFunctionMode):
    """Notes the torch function that is running, so that the one which raised is known."""

    function: Any = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.function = func
        self.check(func, kwargs or {})
        result = func(*args, **(kwargs or {}))
        self.function = None
        return result

    def check(self, func: Any, kwargs: dict[str, Any]) -> None:
        """Raise for a call that must not be made."""


class GraphCalls(LastCall):
    """Also stops the calls that a trace lets through, and that its graph would not repeat."""

    def check(self, func: Any, kwargs: dict[str, Any]) -> None:
        if func in (Tensor.__bool__, *_READS_A_NUMBER, *_LEAVES_TORCH):
            raise RuntimeError("a tensor's values are read")
        if kwargs.get("generator") is not None:
            raise RuntimeError("it draws from a torch.Generator of its own")


def untraceable(error: Exception, function: Any, context: str) -> SpecError:
    """The error for `function` having raised `error` in code that runs well on plain tensors."""
    frames = user_frames(error)
    location = (frames[-1].filename, frames[-1].lineno or 0) if frames else None
    if isinstance(error, Untraceable):
        message, hint, location = error.message, error.hint, error.location or location
    elif function is Tensor.__bool__:
        message = "Python branches on a tensor's value"
        hint = f"compute both sides, and choose: {_as_where(location)}"
    elif function in _READS_A_NUMBER:
        message = "a tensor's value is read as a Python number"
        hint = "keep it a tensor; to look up a table, use table.index_select(0, index.view(1))[0]"
    elif function in _LEAVES_TORCH:
        message, hint = "a tensor goes through NumPy", "use torch's functions"
    else:
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        message = f"this line needs plain tensors: {cause.split('. ')[0]}"
        hint = (
            "keep shapes fixed, write out of place with torch.where, index_put or scatter, "
            "and draw with torch.rand and its kin from the default generator"
        )
    return refusal(message, hint, code="untraceable", location=location, context=context)


def _as_where(location: Location | None) -> str:
    """The `if` at `location`, rewritten as far as its form allows."""
    file, line = location or ("", 0)
    try:
        module = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # a notebook's cell may hold more than Python
        module = ast.parse("")
    for node in ast.walk(module):
        if isinstance(node, ast.If | ast.IfExp) and node.test.lineno == line:
            test = ast.unparse(_elementwise(node.test))
            if isinstance(node, ast.IfExp):
                return f"torch.where({test}, {ast.unparse(node.body)}, {ast.unparse(node.orelse)})"
            yes, no = _assignment(node.body), _assignment(node.orelse)
            if yes and (not node.orelse or (no and no[0] == yes[0])):
                return f"{yes[0]} = torch.where({test}, {yes[1]}, {no[1] if no else yes[0]})"
            return f"torch.where({test}, if_true, if_false)"
    return "torch.where(condition, if_true, if_false)"


def _assignment(body: list[ast.stmt]) -> tuple[str, str] | None:
    """The target and the value, if `body` is one assignment."""
    match body:
        case [ast.Assign(targets=[target], value=value)]:
            return ast.unparse(target), ast.unparse(value)
        case [ast.AugAssign(target=target, op=op, value=value)]:
            return ast.unparse(target), ast.unparse(ast.BinOp(target, op, value))
    return None


def _elementwise(test: ast.expr) -> ast.expr:
    """A condition with `&`, `|` and `~` for `and`, `or` and `not`."""
    match test:
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return ast.UnaryOp(ast.Invert(), _elementwise(operand))
        case ast.BoolOp(op=op, values=[first, *others]):
            joined = _elementwise(first)
            for other in others:
                operator = ast.BitAnd() if isinstance(op, ast.And) else ast.BitOr()
                joined = ast.BinOp(joined, operator, _elementwise(other))
            return joined
    return test
