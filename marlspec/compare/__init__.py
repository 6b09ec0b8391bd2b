"""Comparing an env with its original or its recording, and making recordings."""
