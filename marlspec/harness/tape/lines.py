"""The user's own line, in the running stack or in a traceback."""

from __future__ import annotations

import ast
import inspect
import linecache
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from marlspec._frames import Location, is_installed, owner
from marlspec.problems import Problem, SpecError, describe


def current_line() -> Location | None:
    """The user's line that is running now, under a call from the checker."""
    frame = inspect.currentframe()
    while frame and owner(frame.f_code.co_filename) == "checker":
        frame = frame.f_back
    while frame and (whose := owner(frame.f_code.co_filename)) != "checker":
        if whose == "user":
            return frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return None


def raising_line(error: BaseException) -> Location | None:
    """The traceback's innermost user line. One in an installed package only if all of them are."""
    lines = [(frame.f_code.co_filename, line) for frame, line in _user_frames(error)]
    own = [line for line in lines if not is_installed(line[0])]
    return next(reversed(own or lines), None)


def user_traceback(error: BaseException) -> str:
    """The traceback, cut to the user's frames, or to the last few if none is the user's."""
    frames = _user_frames(error) or list(traceback.walk_tb(error.__traceback__))[-3:]
    lines = traceback.StackSummary.extract(iter(frames[-20:])).format()
    return "".join(lines) + describe(error)


@contextmanager
def users_code(name: str) -> Iterator[None]:
    """Wraps a function that the user passed in. If it raises, the argument is to blame."""
    try:
        yield
    except Exception as error:
        message, line = f"{name} raised {describe(error)}", raising_line(error)
        problem = Problem("bad_argument", message, location=line, traceback=user_traceback(error))
        raise SpecError([problem]) from error


def is_meant(error: BaseException) -> bool:
    """Whether the user's own `raise` or `assert` statement raised the error."""
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    if owner(frame.f_code.co_filename) != "user":
        return False
    try:
        module = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    except SyntaxError:  # a notebook's cell may hold more than Python
        module = ast.parse("")
    if not module.body:
        return isinstance(error, ValueError | AssertionError)
    throws = (node for node in ast.walk(module) if isinstance(node, ast.Raise | ast.Assert))
    return any(node.lineno <= line <= (node.end_lineno or 0) for node in throws)


def _user_frames(error: BaseException) -> list[tuple[FrameType, int]]:
    frames = traceback.walk_tb(error.__traceback__)
    return [(frame, line) for frame, line in frames if owner(frame.f_code.co_filename) == "user"]
