"""Optional libraries, imported where they are first needed."""

from __future__ import annotations

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise `ImportError` with the command that installs it.

    >>> require("json", "plot").__name__
    'json'
    """
    try:
        return importlib.import_module(module)
    except ImportError as error:
        message = f'cannot import {module} ({error}); run: pip install "marlspec[{extra}]"'
        raise ImportError(message, name=module) from error
