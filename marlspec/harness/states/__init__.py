"""Runs a `FunctionalEnv`'s hooks from given states, for rules, `compare` and `record`."""
