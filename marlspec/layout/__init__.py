"""Axes, features, the `Layout`, and the specs built from it."""
