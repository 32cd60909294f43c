"""Times fedjax_dp and Apple's pfl on the same work, taking turns. Run it on an idle machine.

    python benchmarks/speed.py [WORKLOAD ...] [--repeats 3]

Each side first runs a whole command in a new process with an empty cache, which also gives its peak
memory. One round without noise then checks that the two do the same work, and the timed rounds
follow. The extraction of features is timed against transformers or timm. On first use, the script
installs them, pfl and PyTorch into a virtual environment of their own.
"""

import argparse
import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from workloads import ALL_EXTRACTIONS, WORKLOADS, write_data

from fedjax_dp import files

HERE = Path(__file__).parent
PEER = ("pfl==0.6.0", "torch==2.13.0", "transformers==5.27.1")
TIMM = "timm==1.0.32"  # Installed without torchvision: see bare_timm.py.
# fedjax_dp has glibc keep freed memory, so the other side gets the same.
MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}
# Relative. pfl subtracts float32 weights, which rounds a small delta. In mixed precision, its
# update is 0.15 away from the float32 one.
TOLERANCE = {"float32": 1e-2, "bfloat16": 0.25}
FEATURE_TOLERANCE = {"float32": 1e-3, "bfloat16": 0.1}
TRAINING_COLUMNS = (
    "| Work | Ours, ms a round | pfl, ms a round | Times faster "
    "| Whole command, s, ours / pfl (rounds) | Our compile, s | Peak MB, ours / pfl "
    "| Effective share of matmul GFLOP/s | Update error |"
)
EXTRACTION_COLUMNS = (
    "| Work | Ours, ms an image | PyTorch, ms an image | Times faster "
    "| Peak MB, ours / PyTorch | Feature error |"
)


def pfl_python() -> str:
    folder = files.cache_dir("benchmarks") / "-".join([*PEER, TIMM]).replace("==", "-")
    if not (folder / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", *PEER], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", "--no-deps", TIMM], check=True)
        (folder / "ready").touch()
    return str(folder / "bin/python")


def matmul_rate() -> float:
    """The best float32 FLOP/s that XLA reaches on this machine."""
    import jax

    x, product = jax.numpy.ones((2048, 2048)), jax.jit(jax.numpy.matmul)
    return (
        2
        * 2048**3
        / min(timeit.repeat(lambda: product(x, x).block_until_ready(), number=1, repeat=10))
    )


class Side:
    """Processes that work only between `turn` being called and returning. The first answers.

    Attributes:
        command: the first answer, which follows the whole command, with the "seconds" since launch.
    """

    def __init__(self, command: list[Any], folder: Path, workers: int = 1) -> None:
        self._log = folder / f"{Path(command[1]).stem}.log"
        # An empty cache, so that the compile time is that of a first run.
        environment = os.environ | {"FEDJAX_DP_CACHE": str(folder / "cache")}
        if Path(command[1]).stem != "side_ours":
            environment |= MALLOC
        started = time.perf_counter()
        with self._log.open("w") as log:
            self._processes: list[Any] = [
                subprocess.Popen(
                    list(map(str, command)),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    env=environment | worker,
                    text=True,
                )
                for worker in pfl_workers(workers)
            ]
        self.command = self._answer() | {"seconds": time.perf_counter() - started}

    def turn(self) -> dict[str, float]:
        print(file=self._processes[0].stdin, flush=True)
        return self._answer()

    def close(self) -> None:
        workers = [psutil.Process(process.pid) for process in self._processes]
        samplers = [child for worker in workers for child in worker.children()]  # pfl forks them.
        for process in (*samplers, *workers):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for process in self._processes:
            process.communicate()

    def _answer(self) -> Any:
        for line in self._processes[0].stdout:
            if line.startswith("{"):  # pfl's workers also print their greetings.
                return json.loads(line)
        self.close()
        sys.exit(self._log.read_text())


def pfl_workers(count: int) -> list[dict[str, str]]:
    """Returns each worker's environment. Several meet at a free port of this machine."""
    if count == 1:
        return [{}]
    with socket.create_server(("127.0.0.1", 0)) as server:
        addresses = ",".join([f"127.0.0.1:{server.getsockname()[1]}"] * count)
    common = {"PFL_WORKER_ADDRESSES": addresses, "GLOO_SOCKET_IFNAME": "lo"}
    return [common | {"PFL_WORKER_RANK": str(rank)} for rank in range(count)]


def disagreement(folder: Path) -> float:
    """Between the two updates: the larger relative error of the head's and the backbone's."""
    ours, theirs = np.load(folder / "ours.npz"), np.load(folder / "pfl.npz")
    errors: dict[bool, np.ndarray] = {}
    for name in ours:
        short = name.removeprefix("backbone/")
        collection = "lora" if "lora_" in name else "params"
        start = np.load(folder / "weights.npz")[f"{collection}/{short}"] if short != name else 0
        squares = [
            np.square(ours[name] - other, dtype=float).sum() for other in (theirs[short], start)
        ]
        errors[short == name] = errors.get(short == name, 0) + np.array(squares)
    return max(float(np.sqrt(error / size)) for error, size in errors.values())


def take_turns(sides: list[Side], repeats: int) -> np.ndarray:
    """Returns the seconds [repeats, sides] after one turn that warms up, and ends the sides."""
    seconds = [[side.turn()["seconds"] for side in sides] for _ in range(1 + repeats)]
    for side in sides:
        side.close()
    return np.array(seconds[1:])


def spread(values: list[float]) -> str:
    digits = 0 if min(values) >= 100 else 1 if min(values) >= 5 else 2
    low, middle, high = (f"{f(values):,.{digits}f}" for f in (min, statistics.median, max))
    return f"{middle} ({low} to {high})"


def ratio(seconds: np.ndarray) -> str:
    """Divides the peer's median time by ours, given the turns [n, 2]."""
    ours, theirs = np.median(seconds, axis=0)
    return f"{theirs / ours:.2f}"


def compare(name: str, options: argparse.Namespace) -> str:
    work = WORKLOADS[name]
    workers = min(options.pfl_workers, work.cohort_size)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_data(work, folder / "data.npz")
        ours = Side([sys.executable, HERE / "side_ours.py", name, folder], folder)
        ours.turn()  # The checked round.
        theirs = Side([options.pfl_python, HERE / "side_pfl.py", name, folder], folder, workers)
        flops = theirs.turn()["flops_per_example"]
        error = disagreement(folder)
        seconds = take_turns([ours, theirs], options.repeats)
    # Measured for each row, since a shared machine's speed drifts.
    code = "import speed; print(speed.matmul_rate())"
    rate = float(subprocess.check_output([sys.executable, "-c", code], cwd=HERE))
    if not error < TOLERANCE[work.dtype]:
        sys.exit(f"{name}: the two updates differ by {error:.1e}, so the work is not the same.")

    examples = work.cohort_size * work.sizes.mean() * work.epochs
    shares = examples * flops / seconds.mean(axis=0) / rate
    commands = ours.command, theirs.command
    cells = [
        name,
        *(spread((1e3 * side).tolist()) for side in seconds.T),
        ratio(seconds),
        " / ".join(f"{side['seconds']:.1f}" for side in commands) + f" ({work.command_rounds})",
        f"{ours.command['compile_seconds']:.0f}",
        " / ".join(f"{side['peak_mb']:,.0f}" for side in commands),
        " / ".join(f"{share:.0%}" for share in shares) + f" of {rate / 1e9:.0f}",
        f"{error:.0e}",
    ]
    return f"| {' | '.join(cells)} |"


def compare_extraction(name: str, options: argparse.Namespace) -> str:
    work = ALL_EXTRACTIONS[name]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_data(work, folder / "data.npz")
        ours = Side([sys.executable, HERE / "side_ours.py", name, folder], folder)
        theirs = Side([options.pfl_python, HERE / "side_extraction.py", name, folder], folder)
        features, expected = np.load(folder / "ours.npy"), np.load(folder / "theirs.npy")
        seconds = take_turns([ours, theirs], options.repeats)
    error = np.linalg.norm(features - expected) / np.linalg.norm(expected)
    if not error < FEATURE_TOLERANCE[work.dtype]:
        sys.exit(f"{name}: the features differ by {error:.1e}, so the work is not the same.")
    cells = [
        name,
        *(spread((1e3 * side / len(features)).tolist()) for side in seconds.T),
        ratio(seconds),
        " / ".join(f"{side.command['peak_mb']:,.0f}" for side in (ours, theirs)),
        f"{error:.0e}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    known = [*WORKLOADS, *ALL_EXTRACTIONS]
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(known)}; default: all")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--pfl_python", help="a Python that has pfl, transformers and timm")
    cores = len(os.sched_getaffinity(0))
    parser.add_argument("--pfl_workers", type=int, default=cores, help="they share the cores")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(known):
        parser.error(f"unknown workloads: {', '.join(unknown)}")
    arguments.pfl_python = arguments.pfl_python or pfl_python()
    print(f"{cores} cores")
    tables = (
        (WORKLOADS, compare, TRAINING_COLUMNS),
        (ALL_EXTRACTIONS, compare_extraction, EXTRACTION_COLUMNS),
    )
    for works, row, columns in tables:
        if names := [name for name in arguments.workloads or known if name in works]:
            print(f"\n{columns}\n" + "|---" * columns.count(" |") + "|")
        for name in names:
            print(row(name, arguments), flush=True)


if __name__ == "__main__":
    main()
