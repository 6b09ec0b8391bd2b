"""Checks of an env's specs, and of its outputs against them."""
