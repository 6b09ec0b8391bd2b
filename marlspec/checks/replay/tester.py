"""Keeps an import that the manual of 0.2.0 showed working."""

from marlspec.checks.plays.tester import EnvTester

__all__ = ["EnvTester"]
