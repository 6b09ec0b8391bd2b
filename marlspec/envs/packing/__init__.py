"""Between the three forms of a step: hooks' dicts, flat values and tensordicts."""
