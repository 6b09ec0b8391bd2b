"""Finds the line that returned a tensor which the env later changes in place."""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Collection, Iterator

from torch import Tensor

from marlspec._compat.tracing import storage_id
from marlspec._frames import Location, owner
from marlspec.harness.tape.tape import Tape


def handed_out(tape: Tape, env: object, output: Tensor, key: str) -> Location | None:
    """The line that made the output as a view of the state, or returned an attribute itself."""
    view = tape.maker(output)
    if view and view.inputs and not view.written and view.inputs[0].memory == storage_id(output):
        return view.location
    names = [name for name, value in _attributes(env) if value is output]
    lines = dict(_bare_uses(type(env), names))
    named = [line for line, text in lines.items() if key in text]
    return next(iter(named or lines)) if len(named or lines) == 1 else None


def _attributes(env: object) -> Iterator[tuple[str, object]]:
    yield from vars(env).items()
    yield from getattr(env, "named_buffers", tuple)()


def _bare_uses(cls: type, names: Collection[str]) -> Iterator[tuple[Location, str]]:
    """Lines that pass on one of these attributes. That runs no op, so only the source shows it."""
    functions = (f for base in cls.__mro__ for f in vars(base).values() if inspect.isfunction(f))
    for code in (function.__code__ for function in functions):
        if owner(code.co_filename) != "user":
            continue
        try:
            source, first = inspect.getsourcelines(code)
            tree = ast.parse(textwrap.dedent("".join(source)))
        except (OSError, SyntaxError):
            continue
        for node in (value for parent in ast.walk(tree) for value in _passed_on(parent)):
            if isinstance(node, ast.Attribute) and node.attr in names:
                yield (code.co_filename, first + node.lineno - 1), source[node.lineno - 1]


def _passed_on(node: ast.AST) -> list[ast.expr | None]:
    if isinstance(node, ast.Return | ast.keyword):
        return [node.value]
    if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Subscript):
        return [node.value]
    if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "set":
        return [*node.args[1:]]
    return [*node.values] if isinstance(node, ast.Dict) else []
