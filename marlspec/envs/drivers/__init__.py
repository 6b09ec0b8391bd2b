"""Drivers hold the carry and the random state, and call the core."""
