"""Checks of the agent axis."""
