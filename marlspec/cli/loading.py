"""Importing what a target on the command line names."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

from marlspec.problems import SpecError, bad_argument, describe, did_you_mean

TARGET = "MODULE:NAME or path/to/file.py:NAME"


def load(target: str) -> Any:
    source, _, name = target.rpartition(":")
    if not (source and name):
        raise bad_argument(f"cannot read the target {target!r}", f"write {TARGET}")
    try:
        module = (
            _import_file(Path(source))
            if source.endswith(".py")
            else importlib.import_module(source)
        )
    except (Exception, SystemExit) as error:
        cause = str(error) if isinstance(error, SpecError) else describe(error)
        raise bad_argument(f"cannot import {source}: {cause}", "fix that first") from None
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        hint = did_you_mean(name, (n for n in vars(module) if not n.startswith("_")))
        raise bad_argument(f"{source} has no {name!r}", hint) from None


@functools.cache
def _import_file(path: Path) -> Any:
    sys.path.insert(0, str(path.resolve().parent))  # as `python file.py` would
    name = path.stem if path.stem not in sys.modules else f"marlspec_target_{path.stem}"
    spec: Any = importlib.util.spec_from_file_location(name, path.resolve())
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
