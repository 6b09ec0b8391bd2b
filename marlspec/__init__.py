"""Describe a multi-agent TorchRL env once; its specs, validation and checks follow."""

from marlspec.layout.features import Choice, Flag, Integer, Real
from marlspec.layout.layout import Layout
from marlspec.problems import Problem, SpecError

__all__ = ["Choice", "Flag", "Integer", "Layout", "Problem", "Real", "SpecError"]
