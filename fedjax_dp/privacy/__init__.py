"""Sampling, clipping, noise and their accounting, held together by `plan.Plan`."""
