"""Checks that the envs of a batch do not affect one another."""
