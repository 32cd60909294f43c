"""What the benchmarks' processes share. It needs only the standard library, and Linux."""

import json
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path
from typing import Any


def peak_megabytes() -> float:
    """Of this process's resident memory. getrusage would include the parent's peak."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def run_command(arguments: list[str], cache: Path) -> tuple[Any, float]:
    """Runs `fedjax-dp ... --json` in a fresh process. Returns its result and its peak in MB."""
    environment = os.environ | {"FEDJAX_DP_CACHE": str(cache)}
    out = subprocess.check_output([sys.executable, __file__, *arguments, "--json"], env=environment)
    result, _, peak = out.rstrip().rpartition(b"\n")
    return json.loads(result), float(peak)


def flags(settings: dict[str, Any], name: str = "custom") -> list[str]:
    return [f"--config={name}", *(f"--config.{key}={value}" for key, value in settings.items())]


def report(**values: Any) -> None:
    """Answers the driver, and waits until it is this process's turn again."""
    print(json.dumps({"peak_mb": peak_megabytes()} | values), flush=True)
    if not sys.stdin.readline():
        for child in multiprocessing.active_children():  # The driver is gone.
            child.kill()
        os._exit(0)


if __name__ == "__main__":
    from fedjax_dp.cli import main

    status = main()
    print(peak_megabytes())
    sys.exit(status)
