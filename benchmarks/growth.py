"""Time and peak memory at a usual size and at ten times it, on synthetic features.

    python benchmarks/growth.py

Each case is a whole command in a process of its own, which is stopped at 8 GB of data or 10 CPU
minutes. It needs Linux, and the `blt` extra.
"""

import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from cifar import header, show


def limit() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (8 * 10**9,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (600, 600))


def measure(name: str, folder: Path, arguments: list[str]) -> None:
    command, quiet = [sys.executable, "-m", "fedjax_dp", *arguments], subprocess.DEVNULL
    place = os.environ | {"FEDJAX_DP_CACHE": str(folder / "cache")}
    process = subprocess.Popen(command, stdout=quiet, stderr=quiet, env=place, preexec_fn=limit)
    _, status, used = os.wait4(process.pid, 0)
    code = os.waitstatus_to_exitcode(status)
    outcome = {0: "Done", 2: "Refused"}.get(code, f"Exit status {code}")
    show(name, outcome, f"{used.ru_utime + used.ru_stime:.0f}", f"{used.ru_maxrss / 2**20:.1f}")


def training(folder: Path, width: int, classes: int, tested: int, *settings: str) -> list[str]:
    """The command for 500 users of 20 examples."""
    rng, work = np.random.default_rng(0), Path(tempfile.mkdtemp(dir=folder))
    np.savez(
        work / "data.npz",
        train_x=rng.standard_normal((10_000, width), np.float32),
        train_y=np.arange(10_000) % classes,
        train_client=np.arange(10_000) // 20,
        test_x=rng.standard_normal((tested, width), np.float32),
        test_y=np.arange(tested) % classes,
    )
    changes = [f"data.path={work / 'data.npz'}", "model.backbone=none", *settings]
    flags = [f"--config.{change}" for change in changes]
    return ["train", "--config=custom", f"--workdir={work / 'run'}", *flags]


def main() -> None:
    header("Case", "Outcome", "CPU seconds", "Peak GiB")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for rows in (5000, 50_000):
            command = training(folder, 64, 10_000, rows, "rounds=1")
            measure(f"One round, then {rows:,} test rows of 10,000 classes", folder, command)
        for width in (384, 4096, 8192):
            command = training(folder, width, 100, 1000, "algorithm=whitened")
            measure(f"`whitened` on {width:,} features", folder, command)
        plan = ["privacy", "--population=10000", "--cohort_size=100", "--epsilon=8", "--noise=blt"]
        for rounds, again in ((500, ""), (5000, ""), (5000, ", from the cache")):
            command = [*plan, "--sampling=min_separation", f"--rounds={rounds}"]
            measure(f"Planning BLT for {rounds:,} rounds{again}", folder, command)


if __name__ == "__main__":
    main()
