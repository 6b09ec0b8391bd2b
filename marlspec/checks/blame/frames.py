"""Telling the user's frames from those of libraries."""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import sysconfig
import traceback
from collections.abc import Collection, Iterable
from pathlib import Path
from types import FrameType

import numpy
import tensordict
import torch
import torchrl

Location = tuple[str, int]

_PACKAGE = Path(__file__).resolve().parents[2]
_LIBRARIES = [Path(m.__file__ or "").resolve().parent for m in (torch, torchrl, tensordict, numpy)]
_STANDARD = Path(sysconfig.get_path("stdlib")).resolve()


@functools.cache
def _owner(file: str) -> str:
    path = Path(file).resolve()
    if path.is_relative_to(_PACKAGE / "examples"):
        return "user"
    if path.is_relative_to(_PACKAGE / "checks"):
        return "checker"
    standard = path.is_relative_to(_STANDARD) and "site-packages" not in path.parts
    generated = file.startswith(("<frozen", "<string>", "<lambda>"))
    inside = any(map(path.is_relative_to, (_PACKAGE, *_LIBRARIES)))
    return "library" if standard or generated or inside else "user"


class UserCode:
    """All code outside the libraries, and the `files` of what is being checked."""

    def __init__(self, files: Collection[str] = ()) -> None:
        self.files = set(files)

    def holds(self, frame: FrameType) -> bool:
        file = frame.f_code.co_filename
        return file in self.files or _owner(file) == "user"

    def current(self) -> Location | None:
        """The user's line that is running now, under a call from the checker."""
        frame = inspect.currentframe()
        while frame and _owner(frame.f_code.co_filename) == "checker":
            frame = frame.f_back
        while frame and _owner(frame.f_code.co_filename) != "checker":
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
