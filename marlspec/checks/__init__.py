"""The checker: one file for each family of checks, and the report."""
