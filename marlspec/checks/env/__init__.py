"""One file for each check of an env. Each defines a `CHECK`, which is how it comes to be run."""
