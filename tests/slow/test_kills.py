"""SIGKILL at random moments of a sweep that starts from an empty cache."""

import multiprocessing
import os
import signal
import time

import numpy as np
import pytest

import fedjax_dp
import helpers
import layouts
import tiny_backbone
from fedjax_dp.run.model import features

pytestmark = pytest.mark.slow

# Each phase lasts from its pattern's first match until the next one's.
PHASES = {
    "conversion": "cache/data/*.partial",
    "extraction": "cache/features/*/features.npy",
    "training and saving": "sweep/*/checkpoints/*",
    "between members": "sweep/*/summary.json",
    "the end": "sweep/results.csv",
}
KILLS = {"conversion": 2, "extraction": 2, "training and saving": 4, "between members": 2}
REPEATS = int(os.environ.get("KILL_REPEATS", 1))  # Raise it after a change to how files are saved.
GRID = {"server.learning_rate": [0.1, 0.2], "seed": [0, 1]}


def sweep(config, folder, stay):
    os.environ["FEDJAX_DP_CACHE"] = str(folder / "cache")
    features._SAVE_SECONDS = 0
    fedjax_dp.sweep(config, folder / "sweep", GRID)
    time.sleep(600 * stay)


def wait_for(phase, folder, process):
    while not any(folder.glob(PHASES[phase])):
        assert process.is_alive()
        time.sleep(0.002)
    return time.monotonic()


def outcome(folder):
    runs = {p.parent.name: helpers.results(p.parent) for p in folder.glob("sweep/*/summary.json")}
    assert len(runs) == 4
    return runs, (folder / "sweep/results.csv").read_bytes()


def test_kills_change_nothing(tmp_path, monkeypatch):
    arrays, rng = helpers.image_arrays(users=1000), np.random.default_rng(0)
    for i, (x, y) in enumerate(zip(arrays["train_x"], arrays["train_y"], strict=True)):
        layouts.put(tmp_path / f"photos/{i % 100}/{y}/{i}.png", helpers.encoded(x))
    config = tiny_backbone.CONFIG | {"data.path": tmp_path / "photos", "data.test_clients": 10}
    config |= {"rounds": 4, "checkpoint_every": 1, "cohort_size": 30, "model.image_size": 64}
    config |= {"privacy": {"noise_multiplier": 5, "sampling": "fixed"}}

    # Forked from a process that has imported everything, which saves seconds at each start.
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(helpers.ROOT), f"{helpers.ROOT}/tests"]))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["fedjax_dp.sweeps.sweep", "helpers"])

    def start(folder, stay=False):
        process = context.Process(target=sweep, args=(config, folder, stay), daemon=True)
        process.start()
        return process

    def finish(process):
        process.join(600)
        assert process.exitcode == 0

    finish(start(tmp_path / "compiling"))
    process = start(tmp_path / "whole")
    began = [wait_for(phase, tmp_path / "whole", process) for phase in PHASES]
    finish(process)
    seconds, unfinished = dict(zip(PHASES, np.diff(began), strict=False)), 0
    for phase, count in KILLS.items():
        for i in range(REPEATS * count):
            folder = tmp_path / f"{phase} {i}"
            process = start(folder, stay=True)
            wait_for(phase, folder, process)
            time.sleep(seconds[phase] * rng.random() ** 2)  # A phase ends with the next's start-up.
            process.kill()
            process.join()
            assert process.exitcode == -signal.SIGKILL
            unfinished += not (folder / "sweep/results.csv").exists()
            finish(start(folder))
            assert outcome(folder) == outcome(tmp_path / "whole"), folder.name
    assert unfinished >= 6 * REPEATS
