"""A play is data: sizes, a seed and moves. Running one on an env gives a `PlayResult`."""
