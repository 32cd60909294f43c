"""From a config to files and a result. Start at `setup`, which reads from top to bottom."""
