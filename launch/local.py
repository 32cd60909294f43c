"""Runs `fedjax-dp train` or `sweep` in several processes on this machine.

    python launch/local.py --processes=2 train --config=quickstart --workdir=runs/two

The processes of `train` share each round's users. Those of `sweep` each take other members.
Without a seed, they all use the one secret that the folder keeps. GPUs are divided among them. If
one fails, the rest are stopped; the same command then resumes.
"""

import argparse
import math
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time

# JAX takes either name, and refuses both at once.
_MEMORY_FRACTIONS = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


def commands(processes: int, command: str, arguments: list[str]) -> list[list[str]]:
    program = [sys.executable, "-m", "fedjax_dp", command, *arguments]
    if command == "sweep":
        return [program] * processes
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    engine = "--config.engine."
    shared = [f"{engine}coordinator=127.0.0.1:{port}", f"{engine}num_processes={processes}"]
    return [[*program, *shared, f"{engine}process_id={i}"] for i in range(processes)]


def visible_gpus(arguments: list[str]) -> list[str]:
    """Their names for $CUDA_VISIBLE_DEVICES. There are none if the command asks for the CPU."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config.engine.backend", dest="backend")
    if "cpu" in (parser.parse_known_args(arguments)[0].backend, os.environ.get("JAX_PLATFORMS")):
        return []
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in visible.split(",") if name not in ("", "-1", "NoDevFiles")]
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    listing = subprocess.run(query, capture_output=True, text=True)
    return [] if listing.returncode else listing.stdout.split()


def divided(gpus: list[str], processes: int, gpus_each: int, command: str) -> list[dict[str, str]]:
    """Returns each process's environment. Without it, all would take 75% of every GPU's memory."""
    needed = gpus_each * processes
    if needed > len(gpus):
        raise ValueError(f"--gpus_each={gpus_each} needs {needed} GPUs, of {len(gpus)} found.")
    if not gpus:
        return [{}] * processes
    gpus_each = gpus_each or len(gpus) // processes
    if gpus_each:
        shares = (gpus[i * gpus_each : (i + 1) * gpus_each] for i in range(processes))
        return [{"CUDA_VISIBLE_DEVICES": ",".join(share)} for share in shares]
    if command == "train":  # NCCL refuses two processes on one GPU.
        raise ValueError(f"The processes of train need a GPU each. Pass --processes={len(gpus)}.")
    name = next(filter(os.environ.get, _MEMORY_FRACTIONS), _MEMORY_FRACTIONS[0])
    memory = float(os.environ.get(name) or 0.75) / math.ceil(processes / len(gpus))
    return [
        {"CUDA_VISIBLE_DEVICES": gpus[i % len(gpus)], name: f"{memory:.3g}"}
        for i in range(processes)
    ]


def run(jobs: list[tuple[dict[str, str], list[str]]]) -> int:
    """Only the first process prints its result, since all have the same."""
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) != signal.SIG_IGN:  # As under nohup.
            signal.signal(stop, lambda number, _: sys.exit(128 + number))
    running = [
        # In a session of its own, a process gets one signal from here and none from the terminal.
        subprocess.Popen(
            line,
            env=os.environ | extra,
            stdout=subprocess.DEVNULL if i else None,
            start_new_session=True,
        )
        for i, (extra, line) in enumerate(jobs)
    ]
    try:
        while None in (statuses := [process.poll() for process in running]) and not any(statuses):
            time.sleep(0.1)
        status = next(filter(None, statuses), 0)
        return status if status >= 0 else 128 - status
    except KeyboardInterrupt:
        return 130
    finally:
        for process in running:
            process.terminate()
        for process in running:
            process.wait()


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--processes", type=int, required=True)
    parser.add_argument("--gpus_each", type=int, default=0, help="by default, an equal share")
    parser.add_argument("--dry_run", action="store_true", help="print the commands")
    parser.add_argument("command", choices=("train", "sweep"))
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="as for fedjax-dp")
    options = parser.parse_args()
    if options.processes < 1 or options.gpus_each < 0:
        parser.error("--processes must be at least 1, and --gpus_each at least 0")
    lines = commands(options.processes, options.command, options.arguments)
    try:
        gpus = visible_gpus(options.arguments)
        environments = divided(gpus, options.processes, options.gpus_each, options.command)
    except ValueError as error:
        parser.error(str(error))
    jobs = list(zip(environments, lines, strict=True))
    if not options.dry_run:
        return run(jobs)
    for extra, line in jobs:
        print(*(f"{name}={shlex.quote(value)}" for name, value in extra.items()), shlex.join(line))
    return 0


if __name__ == "__main__":
    sys.exit(main())
