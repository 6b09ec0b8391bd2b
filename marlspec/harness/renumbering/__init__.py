"""Playing an env again with its agents renumbered, to tell whether they are alike."""
