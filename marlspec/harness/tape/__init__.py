"""The operations that torch ran, the axes that they carry, and the line behind a value."""
