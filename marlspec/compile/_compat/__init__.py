"""The private and version-bound calls of torch's tracer and compiler."""
