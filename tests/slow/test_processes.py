"""Real processes: kills, races and memory."""

import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import helpers

pytestmark = pytest.mark.slow


def test_a_killed_or_stopped_command_carries_on(head_config, tmp_path):
    # With a save in every round, most of the time is spent saving, so most kills hit a save.
    command = ["train", *helpers.flags(head_config | {"rounds": 80, "checkpoint_every": 1})]
    helpers.finish(helpers.launch(*command, f"--workdir={tmp_path / 'whole'}"))
    workdir, rng = tmp_path / "run", np.random.default_rng(0)
    for rows, how in [
        (1, signal.SIGKILL),
        (20, signal.SIGTERM),
        (40, signal.SIGINT),
    ]:
        process = helpers.launch(*command, f"--workdir={workdir}")
        helpers.wait_for_rows(workdir, rows, process)
        time.sleep(rng.uniform(0, 0.05))
        process.send_signal(how)
        _, err = helpers.finish(process, 130 if how == signal.SIGINT else -how)
        assert ("Saved round" in err) == (how != signal.SIGKILL)
    assert (
        "Resuming after round"
        in helpers.finish(helpers.launch(*command, f"--workdir={workdir}"))[1]
    )
    assert helpers.results(workdir) == helpers.results(tmp_path / "whole")


def test_two_processes_share_one_cache_and_give_the_same_bits(tmp_path, cache, resnet_file):
    config = {
        "data.path": helpers.save_npz(tmp_path / "a.npz", helpers.image_arrays(users=200)),
        "model.weights": resnet_file,
        "model.image_size": 32,
        "seed": 0,
        "rounds": 5,
    }
    command = ["train", *helpers.flags(config)]
    for process in [helpers.launch(*command, f"--workdir={tmp_path / name}") for name in "ab"]:
        helpers.finish(process)
    assert helpers.results(tmp_path / "a") == helpers.results(tmp_path / "b")
    assert len(list(cache.glob("data/*/"))) == 1
    assert len(list(cache.glob("features/*/"))) == 2  # Train and test.


def test_a_second_writer_is_refused(head_config, tmp_path):
    config = head_config | {"rounds": 10**6, "privacy.epsilon": "inf"}
    command = ["train", *helpers.flags(config), f"--workdir={tmp_path / 'run'}"]
    first = helpers.launch(*command)
    try:
        helpers.wait_for_rows(tmp_path / "run", 1, first)
        assert "Another process" in helpers.finish(helpers.launch(*command), 2)[1]
    finally:
        first.kill()
        first.communicate()


@pytest.mark.thorough
def test_compiled_programs_are_kept_and_give_the_same_bits(head_config, tmp_path, cache):
    def train(name, **environment):
        command = ["train", *helpers.flags(head_config), f"--workdir={tmp_path / name}"]
        # With the tests' own flags, nothing would compile for long enough to be kept.
        environment |= {"JAX_COMPILATION_CACHE_DIR": "", "XLA_FLAGS": ""}
        return helpers.finish(helpers.launch(*command, **environment))[1]

    train("a")
    assert list(cache.glob("compiled/*"))
    assert "Persistent compilation cache hit" in train("b", JAX_LOG_COMPILES="1")
    assert helpers.results(tmp_path / "a") == helpers.results(tmp_path / "b")


MEMORY = """
import gc, sys, pathlib, fedjax_dp
from fedjax_dp.storage import rundir

def resident():
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * 4096 / 2**20

add_metrics = rundir.RunDir.add_metrics
def sample(self, row):
    add_metrics(self, row)
    if row["round"] in (200, 1000):
        print(resident())
rundir.RunDir.add_metrics = sample

config = {"data.path": sys.argv[1], "model.backbone": "none", "rounds": 1000, "cohort_size": 100}
for seed in range(3):
    fedjax_dp.train(config | {"seed": seed, "engine.num_devices": 1}, f"{sys.argv[2]}/{seed}")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.thorough
def test_memory_stays_flat_over_rounds_and_runs(tmp_path):
    data = helpers.save_npz(tmp_path / "a.npz", helpers.feature_arrays(400, 512, 30))
    out = subprocess.check_output([sys.executable, "-c", MEMORY, data, tmp_path], cwd=helpers.ROOT)
    megabytes = np.array(out.split(), float).reshape(3, 2)  # A round's blocks are 0.8 MB.
    assert (megabytes[:, 1] - megabytes[:, 0]).max() < 20, megabytes
    assert megabytes[2, 1] - megabytes[1, 1] < 40, megabytes


@pytest.mark.thorough
@pytest.mark.skipif(os.cpu_count() < 2, reason="It needs two cores.")
def test_a_cpu_gets_a_device_a_core_and_a_resumed_run_keeps_its_own(
    head_config, tmp_path, monkeypatch
):
    def devices(name, **environment):
        command = ["train", *helpers.flags(config), f"--workdir={tmp_path / name}", "--json"]
        out, _ = helpers.finish(helpers.launch(*command, **environment))
        return len(json.loads(out)["system"]["devices"])

    helpers.interrupted(head_config | {"checkpoint_every": 1}, tmp_path / "old", monkeypatch, 3)
    config = head_config | {"engine.num_devices": 0}
    assert devices("new") > 1
    assert devices("chosen", JAX_NUM_CPU_DEVICES="1") == devices("old") == 1
