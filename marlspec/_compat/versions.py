"""Naming torch's version as the cause, where a private call of it is missing."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from marlspec._frames import owner

TESTED = "2.13 to 2.16"
_PACKAGE = Path(__file__).parent.parent


class UnsupportedTorch(RuntimeError):
    """This torch lacks something that compiling or proving relies on."""


def is_missing_name(error: BaseException) -> bool:
    """Whether a `_compat` module asked for a name that a library lacks."""
    if not isinstance(error, ImportError | AttributeError):
        return False
    files = [frame.filename for frame in reversed(traceback.extract_tb(error.__traceback__))]
    askers = (x for x in files if owner(x) != "library" or Path(x).is_relative_to(_PACKAGE))
    return "_compat" in Path(next(askers, "")).parts


@contextmanager
def needs_torch_internals(task: str = "compile") -> Iterator[None]:
    """A name that a user's own code lacks is still that code's error."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        if not is_missing_name(error):
            raise
        raise UnsupportedTorch(
            f"marlspec cannot {task} with torch {torch.__version__}, which has changed: {error}. "
            f"It is tested with torch {TESTED}. Upgrade marlspec, install one of those, or leave "
            f"out {task}()."
        ) from error
