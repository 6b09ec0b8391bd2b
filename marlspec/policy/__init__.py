"""Feeding a policy made-up batches, and checking what it writes."""
