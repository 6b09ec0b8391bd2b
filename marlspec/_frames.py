"""Whose code a file holds, so that messages point at the user's lines."""

from __future__ import annotations

import functools
import importlib.util
import sysconfig
import traceback
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_STANDARD = Path(sysconfig.get_path("stdlib")).resolve()
_LIBRARIES = ("torch", "torchrl", "tensordict", "numpy", "IPython")


@functools.cache
def _library_folders() -> list[Path]:
    specs = filter(None, map(importlib.util.find_spec, _LIBRARIES))
    return [_PACKAGE, *(Path(spec.origin or "").resolve().parent for spec in specs)]


@functools.cache
def owner(file: str) -> str:
    """One of "user", "checker" and "library". The examples count as a user's code."""
    path = Path(file).resolve()
    if path.is_relative_to(_PACKAGE / "examples"):
        return "user"
    if path.is_relative_to(_PACKAGE / "checks"):
        return "checker"
    standard = path.is_relative_to(_STANDARD) and "site-packages" not in path.parts
    generated = file.startswith(("<frozen", "<string>", "<lambda>"))
    inside = any(map(path.is_relative_to, _library_folders()))
    return "library" if standard or generated or inside else "user"


def user_frames(error: BaseException) -> list[traceback.FrameSummary]:
    """The user's part of a traceback, outermost first."""
    frames = traceback.extract_tb(error.__traceback__)
    return [frame for frame in frames if owner(frame.filename) == "user"]
