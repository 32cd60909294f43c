"""What the benchmarks' processes share. It needs only the standard library, and Linux."""

import json
import os
import subprocess
import sys
import time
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
    print(json.dumps(values | {"peak_mb": peak_megabytes()}), flush=True)
    if not sys.stdin.readline():
        os._exit(0)  # The driver has all that it needs.


class Laps:
    """Call it after each round. It reports the first, and then every `rounds` rounds."""

    def __init__(self, rounds: int) -> None:
        self._rounds, self._done, self._started = rounds, 0, time.perf_counter()

    def __call__(self) -> None:
        if self._done % self._rounds == 0:
            report(seconds=time.perf_counter() - self._started)
            self._started = time.perf_counter()
        self._done += 1


if __name__ == "__main__":
    from fedjax_dp.cli import main

    status = main()
    print(peak_megabytes())
    sys.exit(status)
