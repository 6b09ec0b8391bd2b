"""Feeding a policy made-up batches, and judging what it writes."""
