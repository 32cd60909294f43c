"""A dry run: the privacy plan, and time and memory from a few rounds. It saves no run."""

import contextlib
import itertools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fedjax_dp import config as configs
from fedjax_dp.data.columns import Column
from fedjax_dp.engine import loop, memory
from fedjax_dp.engine.forward import Forward
from fedjax_dp.errors import InputError
from fedjax_dp.experiment import features, parts
from fedjax_dp.experiment.group import Group
from fedjax_dp.models.backbone import Backbone

_ROUNDS, _SECONDS = 20, 5.0  # After the first round, timing ends at whichever comes first.


def dry_run(config: configs.ConfigSource, *, backbone: Backbone | None = None) -> dict[str, Any]:
    """What `train` would spend. Data is converted into the cache, but no features are extracted.

    The seconds leave out evaluation and checkpoints.
    """
    loaded = configs.for_training(config, own_backbone=backbone is not None)
    if loaded.engine.coordinator:
        raise InputError("A dry run uses one process. Leave engine.coordinator empty.")
    devices = parts.devices_for(loaded)
    extraction: list[float] = []

    def sampled_features(x: Column, identity: Any, forward: Callable[[], Forward]) -> np.ndarray:
        missing = features.rows_missing(x, identity)
        if missing == 0:
            return features.cached_features(x, identity, forward)
        batches = forward()({}, x, np.arange(2 * forward().rows_per_step) % x.shape[0])
        next(batches)  # It compiles.
        started = time.monotonic()
        (sample,) = batches
        extraction.append((time.monotonic() - started) * missing / len(sample))
        return np.broadcast_to(sample[0], (x.shape[0], sample.shape[1]))

    with jax.default_device(devices[0]):
        group = Group(loaded, backbone, devices, sampled_features)
        plan = group.plan(loaded)
        run = group.run([loaded], [plan], loaded.seed)
        stages = range(len(plan.stages))
        timings = [_time_stage(run, group.task.model.params, index) for index in stages]
    seconds = {
        "feature_extraction": sum(extraction),
        "compilation": sum(compiling for compiling, _, _ in timings),
        "rounds": sum(
            each * s.rounds for (_, each, _), s in zip(timings, plan.stages, strict=True)
        ),
    }
    return {
        "privacy": parts.privacy_summary(loaded, plan),
        "seconds": seconds | {"total": sum(seconds.values())},
        "seconds_per_round": timings[-1][1],
        "rounds_timed": sum(count for _, _, count in timings),
        "peak_memory_bytes": memory.peak_bytes(devices[0]),
    }


def _time_stage(run: loop.Run, params: Any, index: int) -> tuple[float, float, int]:
    """The seconds of compiling and of a round, and how many rounds that is from."""
    rounds = min(1 + _ROUNDS, run.members[0].plan.stages[index].rounds)
    times = [time.monotonic()]
    with contextlib.closing(loop.run_rounds(run, loop.initial_state(run, params, index))) as steps:
        for _ in itertools.islice(steps, rounds):
            times.append(time.monotonic())
            if times[-1] - times[1] > _SECONDS:
                break
    first, *later = np.diff(times).tolist()
    per_round = float(np.mean(later or [first]))
    return max(0.0, first - per_round), per_round, max(1, len(later))
