import json
import os
import re
import secrets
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
import layouts
from fedjax_dp.storage.rundir import read_secret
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


def test_local_processes_share_a_sweep_and_its_secret(head_config, tmp_path, monkeypatch):
    config = head_config | {"privacy.secret_seed": True}  # Each seed picks a secret of its own.
    command = ["--processes=2", "sweep", *helpers.flags(config), f"--workdir={tmp_path}/s"]
    monkeypatch.delenv("TQDM_DISABLE")
    done = launcher("local", *command, "--json", "--grid", "seed=0,1,2,3")
    assert json.loads(done.stdout)[0]["seeds"] == 4
    assert len(re.findall(r"Training: +0%", done.stderr)) == 4  # No member was trained twice.
    assert len(set(re.findall(r"(\d+) users; epsilon", done.stderr))) == 1
    assert "seed must be" in launcher("local", *command, "--grid", "seed=x", status=2).stderr

    secret = read_secret(tmp_path / "s/secret_seed")
    monkeypatch.setattr(secrets, "randbits", lambda bits: secret)
    fedjax_dp.sweep(config, tmp_path / "alone", {"seed": [0, 1, 2, 3]})
    members = [path.parent.name for path in tmp_path.glob("s/*/summary.json")]
    assert len(members) == 4
    for name in members:
        assert helpers.results(tmp_path / "s" / name) == helpers.results(tmp_path / "alone" / name)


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
    four_gpus = {"CUDA_VISIBLE_DEVICES": "4,5,6,7", "JAX_PLATFORMS": ""}  # conftest may say cpu.
    lines = launcher("local", *flags, **four_gpus).stdout.splitlines()
    assert shlex.split(lines[1])[0] == "CUDA_VISIBLE_DEVICES=6,7"
    flags = ["--tasks=2", "--dry_run", "sweep", "--config=paper_flair", AWKWARD]
    lines += launcher("slurm", *flags).stdout.splitlines()[-1:]
    assert "'seed'?" in launcher("slurm", *flags, "--grid", "sead=1", status=2).stderr
    assert [AWKWARD in shlex.split(line) for line in lines] == [True] * 3


def program(path, text):
    layouts.put(path, f"#!/bin/bash\n{text}\n".encode())
    path.chmod(0o755)


def test_local_processes_divide_the_gpus(tmp_path, monkeypatch):
    """nvidia-smi lists four. Each child is a `fedjax_dp` that only notes its environment."""
    query = "--query-gpu=index --format=csv,noheader"
    program(tmp_path / "nvidia-smi", f'[ "$*" = "{query}" ] && printf "%s\\n" 0 1 2 3')
    note = """import os, sys
names = "CUDA_VISIBLE_DEVICES", "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
os.write(2, (" ".join(os.environ.get(name, "-") for name in names) + "\\n").encode())"""
    layouts.put(tmp_path / "fedjax_dp/__main__.py", note.encode())
    layouts.put(tmp_path / "fedjax_dp/__init__.py", b"")
    monkeypatch.chdir(tmp_path)
    for name in ("CUDA_VISIBLE_DEVICES", "JAX_PLATFORMS"):
        monkeypatch.delenv(name, raising=False)

    def children(*arguments, status=0, **environment):
        done = launcher("local", *arguments, status=status, PATH=str(tmp_path), **environment)
        return sorted(done.stderr.splitlines())

    assert children("--processes=2", "train") == ["0,1 - -", "2,3 - -"]
    assert children("--processes=2", "--gpus_each=1", "sweep") == ["0 - -", "1 - -"]
    assert children("--processes=2", "train", "--config.engine.backend=cpu") == ["- - -"] * 2
    shared = children("--processes=3", "sweep", CUDA_VISIBLE_DEVICES="5,7")
    assert shared == ["5 0.375 -", "5 0.375 -", "7 0.375 -"]
    chosen = {"CUDA_VISIBLE_DEVICES": "5", "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.9"}
    assert children("--processes=2", "sweep", **chosen) == ["5 - 0.45"] * 2
    assert "Pass --processes=4" in "".join(children("--processes=5", "train", status=2))
    assert "needs 6 GPUs" in "".join(children("--processes=2", "--gpus_each=3", "sweep", status=2))


def test_a_slurm_task_that_was_given_a_gpu_does_not_settle_for_the_cpu(head_config, tmp_path):
    """The stand-in for sbatch runs the script. Its srun, like Slurm 22.05's, inherits no cores."""
    job = f"cd {tmp_path}; SLURM_JOB_ID=7 bash script; echo Ended"
    sbatch = f'cp "$1" {tmp_path}/script; ({job}) &>{tmp_path}/log & echo Submitted batch job 7'
    program(tmp_path / "bin/sbatch", sbatch)
    srun = '[ "$1 $2 $4 $6" = "--unbuffered --output --error --cpus-per-task=3" ] && exec "${@:7}"'
    program(tmp_path / "bin/srun", srun)
    flags = ["--tasks=1", "--gpus_each=1", "--cpus_each=3", f"--logs={tmp_path}/logs", "sweep"]
    command = [*helpers.flags(head_config), "--grid", "seed=0,1", f"--workdir={tmp_path}/s"]
    path = f"{tmp_path}/bin:{os.environ['PATH']}"
    assert "7_0_log" in launcher("slurm", *flags, *command, PATH=path, JAX_PLATFORMS="cpu").stdout
    while "Ended" not in (tmp_path / "log").read_text():
        time.sleep(0.05)
    wanted = {"#SBATCH --gpus-per-node=1", "#SBATCH --requeue", "#SBATCH --signal=USR2@120"}
    assert wanted <= set((tmp_path / "script").read_text().splitlines())
    assert "engine.backend=gpu: JAX finds no such device" in (tmp_path / "log").read_text()
    refused = launcher("slurm", *flags, *command, "--workdir=gs://b/s", status=2, PATH=path)
    assert "is a URL" in refused.stderr
