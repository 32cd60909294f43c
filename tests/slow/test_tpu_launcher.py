"""launch/tpu.py with a stand-in for gcloud, and with the real pip, uv and git on its hosts."""

import json
import os
import platform
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import helpers
import layouts

pytestmark = pytest.mark.slow

STAND_INS = Path(__file__).with_name("stand_ins")
AWKWARD = "my runs/$(touch x);'a'"
TOOLS = [
    "bash",
    "cat",
    "find",
    "flock",
    "git",
    "ln",
    "mkdir",
    "nohup",
    "readlink",
    "rm",
    "setsid",
    "sleep",
    "sort",
    "tail",
    "true",
]
TOOLS += ["basename", "sed", "uname"]  # For git.
PROJECT = """
[project]
name = "fedjax_dp"
version = "1.0"
requires-python = ">=3.11"
optional-dependencies = {tpu = []}
scripts = {fedjax-dp = "project:main"}
"""


def script(path, text):
    layouts.put(path, f"#!/bin/sh\n{text}\n".encode())
    path.chmod(0o755)


class StandIn:
    """The hosts' path has no Python that can run the project: their `python3` is only pip."""

    def __init__(self, root, hosts):
        self.root, self.homes = root, [root / "hosts" / str(i) for i in range(hosts)]
        for home in self.homes:
            home.mkdir(parents=True)
        python = shlex.quote(sys.executable)
        script(root / "laptop/gcloud", f'exec {python} {STAND_INS / "gcloud.py"} "$@"')
        script(root / "bin/python3", f'[ "$1 $2" = "-m pip" ] && exec {python} "$@"')
        for tool in TOOLS:
            (root / "bin" / tool).symlink_to(shutil.which(tool))
        # In place of uv's download, this Python lies where uv keeps those that it has downloaded.
        name = f"cpython-{platform.python_version()}-linux-{platform.machine()}-gnu"
        (root / "pythons" / name).mkdir(parents=True)
        (root / "pythons" / name / "bin").symlink_to(Path(sys.base_prefix, "bin"))
        with socket.create_server(("127.0.0.1", 0)) as free:
            real = {"python": sys.executable, "coordinator": f"127.0.0.1:{free.getsockname()[1]}"}
        changes = {"XLA_FLAGS": helpers.XLA_FLAGS, "PYTHONPATH": str(helpers.ROOT)}
        kept = ("PIP_", "UV_", "SSL_", "HTTP", "NO_PROXY")  # How packages are reached from here.
        environment = {k: v for k, v in os.environ.items() if k.upper().startswith(kept)} | {
            "PATH": str(root / "bin"),
            "UV_PYTHON_INSTALL_DIR": str(root / "pythons"),
            "UV_PYTHON_DOWNLOADS": "never",
            "REAL": json.dumps(real | {"environment": os.environ | changes}),
        }
        (root / "environment.json").write_text(json.dumps(environment))
        layouts.put(root / "repository/pyproject.toml", PROJECT.encode())
        self.commit("first")

    def commit(self, name):
        code = (STAND_INS / "project.py").read_text().replace('"first"', repr(name))
        (self.root / "repository/project.py").write_text(code)
        git = ["git", "-C", self.root / "repository", "-c", "user.name=a", "-c", "user.email=a@b"]
        for words in (["init", "-q"], ["add", "."], ["commit", "-qm", name]):
            subprocess.run([*git, *words], check=True)

    def launch(self, *arguments):
        flags = ["--name=t", "--zone=z", f"--source=file://{self.root}/repository"]
        flags += [f"--python={sys.version_info.major}.{sys.version_info.minor}"]
        return subprocess.Popen(
            [sys.executable, helpers.ROOT / "launch/tpu.py", *flags, *map(str, arguments)],
            env={"PATH": str(self.root / "laptop"), "STAND_IN": str(self.root)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def run(self, *arguments, status=0):
        return helpers.finish(self.launch(*arguments), status)


def test_a_run_outlives_ctrl_c_is_stopped_and_resumes_at_a_new_commit(head_config, tmp_path):
    tpu, results = StandIn(tmp_path, hosts=1), tmp_path / "results"
    config = head_config | {"rounds": 10**6, "privacy.epsilon": "inf"}
    command = ["train", *helpers.flags(config), f"--workdir=~/{AWKWARD}"]
    workdir = tpu.homes[0] / AWKWARD
    try:
        first = tpu.launch(*command)
        helpers.wait_for_rows(workdir, 5, first)
        os.killpg(first.pid, signal.SIGINT)
        assert "is running" in tpu.run(*command, status=2)[1]
        tpu.run(f"--results={results}", "stop")
        assert "--zone=z stop" in helpers.finish(first, 130)[1]
        assert "Saved round" in tpu.run("follow", status=128 + signal.SIGTERM)[1]
        assert helpers.metrics(results) == helpers.metrics(workdir)
        assert results.stat().st_mode & 0o777 == 0o700

        tpu.commit("second")
        second = tpu.launch(*command)
        helpers.wait_for_rows(workdir, len(helpers.metrics(results)) + 5, second)
    finally:
        tpu.run("stop")
    assert "Resuming after round" in helpers.finish(second, 128 + signal.SIGTERM)[1]
    assert (tpu.homes[0] / "started").read_text().split() == ["first", "second"]
    assert not list(tmp_path.rglob("x"))


def test_a_pods_run_folder_is_found_and_copied_to_a_bucket(head_config, tmp_path):
    tpu = StandIn(tmp_path, hosts=2)
    layouts.put(tpu.homes[0] / "run/summary.json", b"An older run, from when it led.")
    command = ["train", *helpers.flags(head_config), "--workdir=run", "--json"]
    out, err = tpu.run("--results=gs://b/mine", *command)
    assert len(json.loads(out)["system"]["devices"]) == 2
    assert "on worker 1" in err
    assert helpers.results(tmp_path / "buckets/b/mine") == helpers.results(tpu.homes[1] / "run")

    layouts.put(tmp_path / "other/.copied_from", b"t:/another/run")
    assert "/another/run" in tpu.run(f"--results={tmp_path}/other", "follow", status=2)[1]
    assert "this is a pod" in tpu.run("sweep", "--workdir=s", status=2)[1]


def test_mistakes_are_found_before_anything_is_installed(tmp_path):
    tpu = StandIn(tmp_path, hosts=1)
    for arguments, message in (
        (["train", "--workdir", "gs://b/run"], "bucket as --results"),
        (["--results=s3://b/run", "train"], "or gs://"),
        ([f"--results={tmp_path}", "train"], "holds other files"),
        (["follow", "--results=r"], "before follow"),
        (["follow"], "Nothing has been started"),
    ):
        assert message in tpu.run(*arguments, status=2)[1]
    printed, _ = tpu.run("--dry_run", "--source=~/checkout", "--pod", "train")
    assert "./checkout[tpu]" in printed and "coordinator=auto" in printed
    assert not list(tpu.homes[0].rglob("venv"))
