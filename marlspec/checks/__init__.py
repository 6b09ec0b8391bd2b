"""The checks of an env. Each module in these folders has a `Check`, which is found here."""

from __future__ import annotations

import importlib
import pkgutil

from marlspec.harness.experiments import Check

# The needed checks come first, and one that finds a cause before those that would find its effects.
# A check that is not named takes the place of "others".
_ORDER = """
specs outputs ownership sizes independence resets seeding rules
starts pettingzoo gymnasium endings facts reductions updates
actions axes routing tables timing views masks deaths alike others long_play promises
""".split()  # noqa: SIM905


def _found() -> list[Check]:
    names = (module.name for module in pkgutil.walk_packages(__path__, f"{__name__}."))
    held = (value for name in names for value in vars(importlib.import_module(name)).values())
    return [value for value in held if isinstance(value, Check)]


def in_order(*others: Check) -> list[Check]:
    """All checks of these folders, and the `others`."""
    places = {name: place for place, name in enumerate(_ORDER)}
    return sorted([*_found(), *others], key=lambda check: places.get(check.name, places["others"]))
