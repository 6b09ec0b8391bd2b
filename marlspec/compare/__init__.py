"""The ways in for an original and a recording: `compare` and `record`."""
