"""What the checker returns: problems, facts and the influence picture."""
