"""Describe a multi-agent TorchRL env once; its specs, validation and checks follow."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from marlspec.api.compare import compare
    from marlspec.api.diagnose import check, diagnose
    from marlspec.api.policy import check_policy
    from marlspec.api.record import record
    from marlspec.envs.env import Env
    from marlspec.envs.functional import FunctionalEnv
    from marlspec.envs.hooks import Step
    from marlspec.envs.random_policy import RandomPolicy
    from marlspec.envs.rules import rule
    from marlspec.envs.vmap import VmapEnv
    from marlspec.layout.features import Choice, Flag, Integer, Real
    from marlspec.layout.layout import Layout
    from marlspec.layout.validation.validated import validated
    from marlspec.problems import Problem, SpecError
    from marlspec.proof.prove import prove
    from marlspec.report.facts import Fact
    from marlspec.report.influence import Influence, Reach
    from marlspec.report.report import Report
    from marlspec.sequences.plan import SequencePlan

__version__ = "0.4.0"

__all__ = [
    "Choice",
    "Env",
    "Fact",
    "Flag",
    "FunctionalEnv",
    "Influence",
    "Integer",
    "Layout",
    "Problem",
    "RandomPolicy",
    "Reach",
    "Real",
    "Report",
    "SequencePlan",
    "SpecError",
    "Step",
    "VmapEnv",
    "check",
    "check_policy",
    "compare",
    "diagnose",
    "prove",
    "record",
    "rule",
    "validated",
]

# Each is imported on first use, since importing torch takes seconds.
_MODULES = {
    "api.compare": ("compare",),
    "api.diagnose": ("check", "diagnose"),
    "api.record": ("record",),
    "envs.env": ("Env",),
    "envs.functional": ("FunctionalEnv",),
    "envs.hooks": ("Step",),
    "envs.random_policy": ("RandomPolicy",),
    "envs.rules": ("rule",),
    "envs.vmap": ("VmapEnv",),
    "layout.features": ("Choice", "Flag", "Integer", "Real"),
    "layout.layout": ("Layout",),
    "layout.validation.validated": ("validated",),
    "api.policy": ("check_policy",),
    "problems": ("Problem", "SpecError"),
    "proof.prove": ("prove",),
    "report.facts": ("Fact",),
    "report.influence": ("Influence", "Reach"),
    "report.report": ("Report",),
    "sequences": ("sequences",),
    "sequences.plan": ("SequencePlan",),
}


# Importing the folder `compare` later would put it in the place of the function of that name.
importlib.import_module("marlspec.compare")
del globals()["compare"]


def __getattr__(name: str) -> Any:
    for path, names in _MODULES.items():
        if name in names:
            module = importlib.import_module(f"marlspec.{path}")
            globals()[name] = module if name == path else getattr(module, name)
            return globals()[name]
    raise AttributeError(f"module 'marlspec' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, "__version__"})
