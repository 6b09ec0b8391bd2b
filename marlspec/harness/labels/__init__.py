"""Follows, for each element of each tensor, the envs that it was computed from."""
