"""Evidence about the agent axis, gathered once and read by several checks."""
