"""The public functions of the checker. Each reads its arguments, and runs a list of checks."""
