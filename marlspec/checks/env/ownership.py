"""Inputs changed in place, and outputs overwritten later. The tour of `outputs` watches both."""

from marlspec.checks.runner import Check

CHECK = Check("ownership", lambda tester: None, needs=("outputs",))
