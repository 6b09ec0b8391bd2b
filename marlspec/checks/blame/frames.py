"""Telling the user's frames from those of libraries."""

from __future__ import annotations

import ast
import inspect
import linecache
import traceback
from collections.abc import Collection, Iterable
from types import FrameType

from marlspec._frames import owner

Location = tuple[str, int]


class UserCode:
    """All code outside the libraries, and the `files` of what is being checked."""

    def __init__(self, files: Collection[str] = ()) -> None:
        self.files = set(files)

    def holds(self, frame: FrameType) -> bool:
        file = frame.f_code.co_filename
        return file in self.files or owner(file) == "user"

    def current(self) -> Location | None:
        """The user's line that is running now, under a call from the checker."""
        frame = inspect.currentframe()
        while frame and owner(frame.f_code.co_filename) == "checker":
            frame = frame.f_back
        while frame and owner(frame.f_code.co_filename) != "checker":
            if self.holds(frame):
                return frame.f_code.co_filename, frame.f_lineno
            frame = frame.f_back
        return None

    def raised(self, error: BaseException) -> Location | None:
        """The innermost of the user's lines in a traceback."""
        return next(((f.f_code.co_filename, n) for f, n in reversed(self._frames(error))), None)

    def traceback(self, error: BaseException) -> str:
        """The user's frames, or the last few where none is theirs."""
        frames = self._frames(error) or list(traceback.walk_tb(error.__traceback__))[-3:]
        lines = traceback.StackSummary.extract(iter(frames[-20:])).format()
        return "".join(lines) + describe(error)

    def meant(self, error: BaseException) -> bool:
        """Whether the user's own `raise` or `assert` threw it."""
        *_, (frame, line) = traceback.walk_tb(error.__traceback__)
        if not self.holds(frame):
            return False
        try:
            module = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
        except SyntaxError:  # a notebook's cell may hold more than Python
            module = ast.parse("")
        if not module.body:
            return isinstance(error, ValueError | AssertionError)
        throws = (node for node in ast.walk(module) if isinstance(node, ast.Raise | ast.Assert))
        return any(node.lineno <= line <= (node.end_lineno or 0) for node in throws)

    def _frames(self, error: BaseException) -> list[tuple[FrameType, int]]:
        walked: Iterable[tuple[FrameType, int]] = traceback.walk_tb(error.__traceback__)
        return [(frame, line) for frame, line in walked if self.holds(frame)]


def describe(error: BaseException) -> str:
    """An exception in one short line."""
    text = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {text[:300]}".removesuffix(": ")
