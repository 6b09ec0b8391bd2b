"""Naming torch's version as the cause, where a private call of it is missing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

TESTED = "2.13 to 2.16"


class UnsupportedTorch(RuntimeError):
    """This torch lacks something that compiling or proving relies on."""


@contextmanager
def needs_torch_internals(task: str = "compile") -> Iterator[None]:
    """Around code that runs none of the user's."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise UnsupportedTorch(
            f"marlspec cannot {task} with torch {torch.__version__}, which has changed: {error}. "
            f"It is tested with torch {TESTED}. Upgrade marlspec, install one of those, or leave "
            f"out {task}()."
        ) from error
