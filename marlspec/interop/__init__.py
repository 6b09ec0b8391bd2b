"""Adapters to other libraries. Each is an optional extra."""
