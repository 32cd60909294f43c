"""Plain NumPy implementations in float64, which share no code with the package."""
