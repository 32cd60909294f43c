"""fedjax_dp's side of `speed.py`. It times the real `train`, through a hook on its metrics."""

import gc
import itertools
import json
import shutil
import sys
import time
import timeit
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
import safetensors.numpy
from measuring import report
from workloads import CHECK_RATE, EXTRACTIONS, WORKLOADS, Workload, settings

import fedjax_dp
from fedjax_dp.config.schema import Config
from fedjax_dp.engine import hardware, memory
from fedjax_dp.engine.shuffling import shuffled
from fedjax_dp.models.backbone import flatten
from fedjax_dp.privacy import randomness
from fedjax_dp.run import build, resume
from fedjax_dp.run.model.network import load_network
from fedjax_dp.run.model.workloads import extractor
from fedjax_dp.run.settings import checked_config
from fedjax_dp.run.train import train_together
from fedjax_dp.storage import rundir


def write_for_pfl(work: Workload, config: Config, folder: Path) -> list[list[int]]:
    """The weights, the cohorts, and the first round's order of examples. Returns the cohorts.

    Users and their examples are numbered as they stand in the file.
    """
    data = build.load_data(config)
    plan, users = build.make_plan(config, data), data.dataset.splits["train"]
    starts = np.cumsum([0, *work.sizes])
    in_file = np.searchsorted(starts, users.rows[users.offsets[:-1]], side="right") - 1
    cohorts = [in_file[plan.cohort(config.seed, t)].tolist() for t in range(plan.rounds)]
    orders, round_key = {}, randomness.as_key(randomness.key_data(config.seed, "users", 0))
    for user in plan.cohort(config.seed, 0):
        rows = users.rows[users.offsets[user] : users.offsets[user + 1]] - starts[in_file[user]]
        if len(rows) > work.batch_size:
            key = jax.random.fold_in(round_key, users.ids[user].astype(np.uint32))
            epochs = (shuffled(key, e, len(rows), len(rows)) for e in range(work.epochs))
            orders[int(in_file[user])] = [rows[np.asarray(order)].tolist() for order in epochs]
    shared: dict[str, Any] = {"cohorts": cohorts, "orders": orders}
    if network := load_network(config.model, config.augment, hardware.find()):
        np.savez(folder / "weights.npz", **flatten(network.backbone.variables))
        shared |= {
            "trainable": network.trainable,
            "mean": network.backbone.mean,
            "std": network.backbone.std,
        }
    (folder / "shared.json").write_text(json.dumps(shared))
    return cohorts


def main(name: str, folder: Path, repeats: int) -> None:
    work = WORKLOADS[name]
    rounds = 2 + repeats * work.rounds
    timed = settings(work, folder / "data.npz") | {"rounds": rounds, "checkpoint_every": 10**6}
    exact = {
        "rounds": 1,
        "privacy.noise_multiplier": 0,
        "server.optimizer": "sgd",
        "server.learning_rate": CHECK_RATE,
    }

    compiling: list[float] = []

    def listen(event: str, duration_secs: float, **kwargs: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            compiling.append(duration_secs)

    jax.monitoring.register_event_duration_secs_listener(listen)
    fedjax_dp.train(timed | exact, folder / "check")
    compile_seconds = sum(compiling)
    trained: dict[str, Any] = safetensors.numpy.load_file(folder / "check/model.safetensors")
    np.savez(folder / "ours.npz", **trained)
    memory.release_old_programs()  # Each phase loads the weights, as a new run would.
    cohorts = write_for_pfl(work, checked_config(timed), folder)
    gc.collect()
    report(
        compile_seconds=compile_seconds,
        examples=[int(work.sizes[cohort].sum()) for cohort in cohorts],
    )

    config = checked_config(timed | {"rounds": 1 + work.rounds * work.our_factor})
    setup, times = build.set_up(config, build.load_data(config), hardware.start(config.engine)), []
    add_metrics = rundir.RunDir.add_metrics

    def after_round(folder: rundir.RunDir, row: dict[str, Any]) -> None:
        add_metrics(folder, row)
        times.append(time.perf_counter())

    # Each turn is a whole run, so that no round is computed ahead during pfl's turn. It is timed
    # from the end of its first round, which the engine never runs ahead of.
    for turn in itertools.count():
        times.clear()
        with (
            mock.patch.object(rundir.RunDir, "add_metrics", after_round),
            rundir.open_run(folder / f"timed{turn}") as run,
        ):
            train_together(setup, [resume.planned(setup, config, run, resume.seed_of(config, run))])
        shutil.rmtree(run.path)
        report(seconds=(times[-1] - times[0]) / work.our_factor)


def time_extraction(name: str, folder: Path) -> None:
    """Times what fills the feature cache."""
    given = settings(EXTRACTIONS[name], folder / "data.npz") | {"model.resize": "whole"}
    config = checked_config(given)
    machine = hardware.start(config.engine)
    network = load_network(config.model, config.augment, machine)
    assert network
    forward, images = extractor(network, machine), np.load(folder / "data.npz")["train_x"]

    def extract() -> np.ndarray:
        return np.concatenate(list(forward({}, images, np.arange(len(images)))))

    np.save(folder / "ours.npy", extract())
    report()
    while True:
        report(seconds=timeit.timeit(extract, number=1))


if __name__ == "__main__":
    if sys.argv[1] in EXTRACTIONS:
        time_extraction(sys.argv[1], Path(sys.argv[2]))
    else:
        main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
