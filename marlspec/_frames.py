"""Whose code a file holds, so that messages point at the user's lines."""

from __future__ import annotations

import functools
import importlib.util
import sys
import sysconfig
import traceback
from pathlib import Path

Location = tuple[str, int]  # a file and a line
_PACKAGE = Path(__file__).resolve().parent
_CHECKER = ("api", "checks", "compare", "proof", "policy", "harness")
_STANDARD = Path(sysconfig.get_path("stdlib")).resolve()
# Each library, with the folder in it that holds no game. PettingZoo's games count as a user's.
_LIBRARIES = dict.fromkeys(("torch", "torchrl", "tensordict", "numpy", "IPython", "gymnasium"), "")
_LIBRARIES["pettingzoo"] = "utils"


@functools.cache
def _library_folders() -> list[Path]:
    specs = filter(None, map(importlib.util.find_spec, _LIBRARIES))
    # A mere folder of a library's name is a package with no origin.
    folders = (Path(x.origin).resolve().parent / _LIBRARIES[x.name] for x in specs if x.origin)
    return [_PACKAGE, *folders]


@functools.cache
def owner(file: str) -> str:
    """One of "user", "checker" and "library". The examples count as a user's code."""
    path = Path(file).resolve()
    if path.is_relative_to(_PACKAGE / "examples"):
        return "user"
    if any(path.is_relative_to(_PACKAGE / folder) for folder in _CHECKER):
        return "checker"
    standard = path.is_relative_to(_STANDARD) and not is_installed(file)
    generated = file.startswith(("<frozen", "<string>", "<lambda>"))
    inside = any(map(path.is_relative_to, _library_folders()))
    return "library" if standard or generated or inside else "user"


def is_installed(file: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def users_line() -> Location | None:
    """The innermost line of the user's that is running."""
    frames = traceback.walk_stack(sys._getframe())
    own = (
        (f.f_code.co_filename, line) for f, line in frames if owner(f.f_code.co_filename) == "user"
    )
    return next(own, None)


def user_frames(error: BaseException) -> list[traceback.FrameSummary]:
    """The user's part of a traceback, outermost first."""
    frames = traceback.extract_tb(error.__traceback__)
    return [frame for frame in frames if owner(frame.filename) == "user"]
