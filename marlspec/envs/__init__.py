"""The two base classes, and the step plan that they share."""
