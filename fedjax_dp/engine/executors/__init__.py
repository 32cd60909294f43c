"""The ways to lay a cohort's work on the devices. `run.build` picks the fastest that applies."""
