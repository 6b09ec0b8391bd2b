"""The env classes, the one core that steps them, and its drivers."""
