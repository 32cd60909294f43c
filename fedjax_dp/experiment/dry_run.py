"""A dry run: the privacy plan, and time and memory from a few rounds. It saves no run."""

import contextlib
import itertools
import time
from collections.abc import Callable

import jax
import numpy as np

from fedjax_dp.aliases import Json, Params
from fedjax_dp.config.loading import ConfigSource
from fedjax_dp.data.columns import Column
from fedjax_dp.engine import hardware
from fedjax_dp.engine.forward import Forward
from fedjax_dp.engine.rounds import Job, initial_state, run_rounds
from fedjax_dp.errors import InputError
from fedjax_dp.experiment import features, setup, summary
from fedjax_dp.models.backbone import Backbone

_ROUNDS, _SECONDS = 20, 5.0  # After the first round, timing ends at whichever comes first.


def dry_run(config: ConfigSource, *, backbone: Backbone | None = None) -> Json:
    """What `train` would spend. Data is converted into the cache, but no features are extracted.

    The seconds leave out evaluation and checkpoints.
    """
    loaded = setup.checked_config(config, backbone)
    summary.warn_of_unread_settings(loaded)
    if loaded.engine.coordinator:
        raise InputError("A dry run uses one process. Leave engine.coordinator empty.")
    machine = hardware.start(loaded.engine)
    extraction: list[float] = []

    def sampled_features(x: Column, identity: object, forward: Callable[[], Forward]) -> np.ndarray:
        missing = features.rows_missing(x, identity)
        if missing == 0:
            return features.cached_features(x, identity, forward)
        batches = forward()({}, x, np.arange(2 * forward().rows_per_step) % x.shape[0])
        next(batches)  # It compiles.
        started = time.monotonic()
        (sample,) = batches
        extraction.append((time.monotonic() - started) * missing / len(sample))
        return np.broadcast_to(sample[0], (x.shape[0], sample.shape[1]))

    with jax.default_device(machine.devices[0]):
        experiment = setup.Experiment(loaded, machine, backbone, extract=sampled_features)
        plan = experiment.plan(loaded)
        job = experiment.job([setup.member_of(loaded, plan, "dry run")], loaded.seed)
        params = experiment.workload().model.params
        timings = [_time_stage(job, params, index) for index in range(len(plan.stages))]
    seconds = {
        "feature_extraction": sum(extraction),
        "compilation": sum(compiling for compiling, _, _ in timings),
        "rounds": sum(
            each * s.rounds for (_, each, _), s in zip(timings, plan.stages, strict=True)
        ),
    }
    return {
        "privacy": summary.privacy(loaded, plan, experiment.format_version),
        "seconds": seconds | {"total": sum(seconds.values())},
        "seconds_per_round": timings[-1][1],
        "rounds_timed": sum(count for _, _, count in timings),
        "peak_memory_bytes": machine.peak_bytes(),
    }


def _time_stage(job: Job, params: Params, index: int) -> tuple[float, float, int]:
    """The seconds of compiling and of a round, and how many rounds that is from."""
    rounds = min(1 + _ROUNDS, job.members[0].plan.stages[index].rounds)
    times = [time.monotonic()]
    with contextlib.closing(run_rounds(job, initial_state(job, params, index))) as steps:
        for _ in itertools.islice(steps, rounds):
            times.append(time.monotonic())
            if times[-1] - times[1] > _SECONDS:
                break
    first, *later = np.diff(times).tolist()
    per_round = float(np.mean(later or [first]))
    return max(0.0, first - per_round), per_round, max(1, len(later))
