"""A path that the manual of 0.2.0 gave. The code is in `plays`."""
