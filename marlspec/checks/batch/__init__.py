"""Checks that the envs of a batch keep apart."""
