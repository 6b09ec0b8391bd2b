"""Checks of resets, seeds, endings and whole episodes."""
