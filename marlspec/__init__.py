"""Describe a multi-agent TorchRL env once; its specs, validation and checks follow."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from marlspec.checks.comparing.compare import compare
    from marlspec.checks.comparing.record import record
    from marlspec.checks.diagnose import check, diagnose
    from marlspec.checks.policy.check import check_policy
    from marlspec.checks.proof.prove import prove
    from marlspec.checks.report import Report
    from marlspec.envs.env import Env
    from marlspec.envs.functional import FunctionalEnv
    from marlspec.envs.hooks import Step
    from marlspec.envs.random_policy import RandomPolicy
    from marlspec.envs.rules import rule
    from marlspec.envs.vmap import VmapEnv
    from marlspec.layout.features import Choice, Flag, Integer, Real
    from marlspec.layout.layout import Layout
    from marlspec.problems import Problem, SpecError
    from marlspec.sequences.plan import SequencePlan
    from marlspec.validation.validated import validated

__version__ = "0.4.0"

__all__ = [
    "Choice",
    "Env",
    "Flag",
    "FunctionalEnv",
    "Integer",
    "Layout",
    "Problem",
    "RandomPolicy",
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
    "checks.comparing.compare": ("compare",),
    "checks.comparing.record": ("record",),
    "envs.rules": ("rule",),
    "checks.diagnose": ("check", "diagnose"),
    "checks.policy.check": ("check_policy",),
    "checks.proof.prove": ("prove",),
    "checks.report": ("Report",),
    "validation.validated": ("validated",),
    "envs.env": ("Env",),
    "envs.functional": ("FunctionalEnv",),
    "envs.hooks": ("Step",),
    "envs.random_policy": ("RandomPolicy",),
    "envs.vmap": ("VmapEnv",),
    "layout.features": ("Choice", "Flag", "Integer", "Real"),
    "layout.layout": ("Layout",),
    "problems": ("Problem", "SpecError"),
    "sequences": ("sequences",),
    "sequences.plan": ("SequencePlan",),
}


def __getattr__(name: str) -> Any:
    for path, names in _MODULES.items():
        if name in names:
            module = importlib.import_module(f"marlspec.{path}")
            globals()[name] = module if name == path else getattr(module, name)
            return globals()[name]
    raise AttributeError(f"module 'marlspec' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, "__version__"})
