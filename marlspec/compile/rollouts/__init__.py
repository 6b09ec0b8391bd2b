"""Whole rollouts: the policy, the step, its validation and the reset, in one graph."""
