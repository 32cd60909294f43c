import json
import os
import shlex
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

import fedjax_dp
import helpers
from fedjax_dp.sweeps import grid

pytestmark = pytest.mark.slow

AWKWARD = "--workdir=my runs/$(touch x);'a'"


def launcher(name, *arguments, status=0, **environment):
    done = subprocess.run(
        [sys.executable, helpers.ROOT / f"launch/{name}.py", *map(str, arguments)],
        env=os.environ | {"XLA_FLAGS": helpers.XLA_FLAGS} | environment,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == status, done.stderr
    return done


def test_local_processes_share_a_run(head_config, tmp_path):
    flags = helpers.flags(head_config | {"engine.num_devices": 0})
    done = launcher(
        "local", "--processes=2", "train", *flags, f"--workdir={tmp_path}/two", "--json"
    )
    assert len(json.loads(done.stdout)["system"]["devices"]) == 2
    fedjax_dp.train(head_config, tmp_path / "one")
    one, two = (helpers.flat(helpers.tensors(tmp_path / name)) for name in ("one", "two"))
    np.testing.assert_allclose(one, two, atol=1e-5)


def test_local_processes_share_a_sweep(head_config, tmp_path):
    command = ["--processes=2", "sweep", *helpers.flags(head_config), f"--workdir={tmp_path}/s"]
    done = launcher("local", *command, "--json", "--grid", "seed=0,1,2,3")
    assert json.loads(done.stdout)[0]["seeds"] == 4
    assert done.stderr.count("60 users; epsilon") == 4  # No member was trained twice.
    assert "seed must be" in launcher("local", *command, "--grid", "seed=x", status=2).stderr


def test_a_slurm_array_saves_and_is_requeued(head_config, tmp_path):
    config = head_config | {"rounds": 2000, "privacy.epsilon": "inf", "checkpoint_every": 10**6}
    command = ["sweep", *helpers.flags(config), f"--workdir={tmp_path}/s", "--grid", "seed=0,1"]
    script = [sys.executable, helpers.ROOT / "launch/slurm.py", "--tasks=1", "--local"]
    with (tmp_path / "out").open("w") as out:  # A pipe would stay open until the job ends.
        subprocess.run([*script, f"--logs={tmp_path}/logs", *command], stdout=out, check=True)
    controller, _, log = (tmp_path / "out").read_text().splitlines()[-1].partition(": ")

    def wait_for(path):
        deadline = time.monotonic() + 300
        while not path.exists() or not path.stat().st_size:
            assert time.monotonic() < deadline, [p.read_text() for p in tmp_path.glob("logs/*.err")]
            time.sleep(0.01)

    first = tmp_path / "s" / grid.folder_name({"seed": 0, "privacy.epsilon": np.inf})
    wait_for(first / "metrics.jsonl")
    (task,) = psutil.Process(int(controller)).children()
    task.send_signal(signal.SIGUSR2)  # Slurm's warning.
    wait_for(tmp_path / "s/results.csv")
    assert "Resuming after round" in (tmp_path / log).read_text()
    fedjax_dp.train(config, tmp_path / "whole")
    assert helpers.results(first) == helpers.results(tmp_path / "whole")


def test_dry_runs_keep_text_as_text():
    flags = ["--processes=2", "--gpus_each=2", "--dry_run", "train", AWKWARD]
    lines = launcher("local", *flags, CUDA_VISIBLE_DEVICES="4,5,6,7").stdout.splitlines()
    assert shlex.split(lines[1])[0] == "CUDA_VISIBLE_DEVICES=6,7"
    flags = ["--tasks=2", "--dry_run", "sweep", "--config=paper_flair", AWKWARD]
    lines += launcher("slurm", *flags).stdout.splitlines()[-1:]
    assert "'seed'?" in launcher("slurm", *flags, "--grid", "sead=1", status=2).stderr
    assert [AWKWARD in shlex.split(line) for line in lines] == [True] * 3


def test_the_tpu_launcher_with_a_stand_in_for_gcloud(tmp_path):
    (tmp_path / "gcloud").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "gcloud").chmod(0o755)
    flags = ["--name=t", "--zone=z", "--source=git+https://example.org/a.git", "--pod"]
    sent = launcher("tpu", *flags, "train", AWKWARD, PATH=str(tmp_path)).stdout.splitlines()
    assert shlex.split(launcher("tpu", *flags, "--dry_run", "train", AWKWARD).stdout)[1:] == sent
    assert "--worker=all" in sent
    remote = shlex.split(sent[-1].removeprefix("--command="))
    assert {AWKWARD, "--config.engine.coordinator=auto"} <= set(remote)
    assert "fedjax_dp[tpu] @ git+https://example.org/a.git" in remote
    local = launcher("tpu", *flags, "--source=~/fedjax_dp", "--dry_run", "train").stdout
    assert "./fedjax_dp[tpu]" in local
