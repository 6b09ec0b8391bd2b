"""Logs the operations that torch runs, to follow an axis or to find the line behind a value."""
