"""Compiled steps and rollouts of a `FunctionalEnv`."""
