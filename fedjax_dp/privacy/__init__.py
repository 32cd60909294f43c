"""Samplers, aggregators and their accounting, held together by `plan.Plan`."""
