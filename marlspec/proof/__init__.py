"""Running a FunctionalEnv on symbolic sizes."""
