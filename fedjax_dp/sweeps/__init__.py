"""Grids of runs: their members, training them together, and choosing among them."""
