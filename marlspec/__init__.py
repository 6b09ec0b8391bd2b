"""Describe a multi-agent TorchRL env once; its specs, validation and checks follow."""

from marlspec.checks.diagnose import check, diagnose
from marlspec.checks.policy.check import check_policy
from marlspec.checks.proof.prove import prove
from marlspec.checks.report import Report
from marlspec.envs.env import Env
from marlspec.envs.functional import FunctionalEnv
from marlspec.envs.hooks import Step
from marlspec.envs.random_policy import RandomPolicy
from marlspec.layout.features import Choice, Flag, Integer, Real
from marlspec.layout.layout import Layout
from marlspec.problems import Problem, SpecError
from marlspec.sequences.plan import SequencePlan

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
    "check",
    "check_policy",
    "diagnose",
    "prove",
]
