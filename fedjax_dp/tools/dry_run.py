"""A dry run: the privacy plan, and time and memory from a few rounds. It saves no run."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np

from fedjax_dp.aliases import Json, Params
from fedjax_dp.config.loading import ConfigSource
from fedjax_dp.data.columns import Column
from fedjax_dp.engine import hardware
from fedjax_dp.engine.round import Job, Work, initial_state, run_rounds
from fedjax_dp.errors import InputError
from fedjax_dp.ingest.loading import InMemory
from fedjax_dp.methods.own import Algorithm
from fedjax_dp.models.backbone import Backbone
from fedjax_dp.run import build, claim, settings
from fedjax_dp.run.journal import add_work, schedule_summary
from fedjax_dp.run.model import features

_ROUNDS, _SECONDS = 20, 5.0  # After the first round, timing ends at whichever comes first.


def dry_run(
    config: ConfigSource,
    *,
    data: InMemory | None = None,
    backbone: Backbone | None = None,
    algorithm: Algorithm | None = None,
) -> Json:
    """Estimates what `train` would spend, from a few rounds.

    The data is converted into the cache, but only a sample of its features is extracted.

    Args:
        config: anything that `load_config` takes or returns.
        data, backbone, algorithm: as `train` takes them.

    Returns:
        The run's "privacy", its "seconds" without scoring and saving, its "schedule" and its
        "peak_memory_bytes". Without a seed, the run itself draws another noisy count of the users.
    """
    loaded = settings.checked_config(config, backbone, algorithm)
    settings.warn_of_idle(loaded, () if data is None else ("data.name", "data.path"))
    if loaded.engine.coordinator:
        raise InputError("A dry run uses one process. Leave engine.coordinator empty.")
    machine = hardware.start(loaded.engine, loaded.trains_on_images)
    loaded = settings.with_own_defaults(loaded)
    extraction: dict[str, float] = {}  # Seconds, by the features' identity.

    def sampled_features(
        x: Column, identities: Mapping[int, object], extractor: features.BuildExtractor
    ) -> dict[int, np.ndarray]:
        missing = max(features.rows_missing(x, identity) for identity in identities.values())
        if missing == 0:
            return features.cached_features(x, identities, extractor)
        layers = tuple(sorted(identities))
        forward, widths = extractor(layers)
        batches = forward({}, x, np.arange(2 * forward.rows_per_step) % x.shape[0])
        next(batches)  # It compiles.
        started = time.monotonic()
        sample = np.concatenate(list(batches))
        per_row = (time.monotonic() - started) / len(sample)
        extraction[str(identities[layers[-1]])] = per_row * missing
        rows = np.broadcast_to(sample[0], (x.shape[0], sample.shape[1]))
        return dict(zip(layers, np.split(rows, np.cumsum(widths)[:-1], axis=1), strict=True))

    with jax.default_device(machine.devices[0]):
        read = build.load_data(loaded, data)
        claim.check(loaded, read)
        setup = build.set_up(loaded, read, machine, backbone)
        setup = dataclasses.replace(setup, extract=sampled_features)
        plan = build.make_plan(loaded, setup.data, setup)
        job = build.make_job(setup, [build.member_of(loaded, plan, "dry run")], loaded.seed or 0)
        timings = [time_stage(job, setup.first_params(s), i) for i, s in enumerate(plan.stages)]
    pairs = zip(timings, plan.stages, strict=True)
    seconds = {
        "feature_extraction": sum(extraction.values()),
        "compilation": sum(timing.compiling for timing in timings),
        "rounds": sum(timing.per_round * stage.rounds for timing, stage in pairs),
    }
    return {
        "privacy": claim.guarantee_of(loaded, plan, setup.data).to_json(),
        "seconds": seconds | {"total": sum(seconds.values())},
        "seconds_per_round": timings[-1].per_round,
        "rounds_timed": sum(timing.rounds for timing in timings),
        "schedule": timings[-1].schedule,
        "peak_memory_bytes": machine.peak_bytes(),
    }


class Timing(NamedTuple):
    """Seconds of compiling and of a round, how many rounds were timed, and their schedule."""

    compiling: float
    per_round: float
    rounds: int
    schedule: Json


def time_stage(
    job: Job, params: Params, index: int, rounds: int = _ROUNDS, seconds: float = _SECONDS
) -> Timing:
    """Runs the stage's first round, and then `rounds` more or as many as fit in `seconds`."""
    plan = job.members[0].plan
    end = plan.first_round(index) + min(1 + rounds, plan.stages[index].rounds)
    deadline, work = math.inf, np.zeros(1 + len(Work._fields))
    steady: list[float] = []
    compiling: list[float] = []

    def pauses(done: int) -> bool:
        """Timing must end at a pause, or the devices would be at work on later rounds."""
        if time.monotonic() > deadline:
            nonlocal end
            end = min(end, done)
        return done >= end

    results = run_rounds(job, initial_state(job, params, index), pauses)
    with contextlib.closing(results):
        last = time.monotonic()
        for done, result in enumerate(results, plan.first_round(index) + 1):
            now, work = time.monotonic(), add_work(work, result.work)
            (compiling if result.includes_compilation else steady).append(now - last)
            last, deadline = now, min(deadline, now + seconds)
            if done >= end:
                break
    per_round = float(np.mean(steady or compiling))
    compile_seconds = max(0.0, sum(compiling) - per_round * len(compiling))
    return Timing(compile_seconds, per_round, len(steady or compiling), schedule_summary(work))
