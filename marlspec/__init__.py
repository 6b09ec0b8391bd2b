"""Describe a multi-agent TorchRL env once; its specs, validation and checks follow."""

from marlspec.envs.env import Env
from marlspec.envs.functional import FunctionalEnv, Step
from marlspec.envs.random_policy import RandomPolicy
from marlspec.layout.features import Choice, Flag, Integer, Real
from marlspec.layout.layout import Layout
from marlspec.problems import Problem, SpecError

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
    "SpecError",
    "Step",
]

_LATER = {
    "check": "checks.env",
    "diagnose": "checks.env",
    "Report": "checks.report",
    "check_policy": "checks.policy",
    "prove": "checks.proof",
    "SequencePlan": "sequences.plan",
}


def __getattr__(name: str) -> object:
    import importlib

    if name not in _LATER:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"marlspec.{_LATER[name]}"), name)
