"""Time and memory with many users who keep state, beside the same run without any.

    python benchmarks/user_state.py [--users 100000]

Each user has 4 synthetic examples, and a control of 9,600 numbers, as large as ResNet-18's FiLM.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from measuring import flags, run_command

FEATURES, CLASSES = 95, 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, default=100_000)
    users, rng = parser.parse_args().users, np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        data, cache = Path(scratch, "data.npz"), Path(scratch, "cache")
        x, y = rng.random((4 * users, FEATURES), np.float32), rng.integers(CLASSES, size=4 * users)
        np.savez(data, train_x=x, train_y=y, train_client=np.arange(4 * users) // 4)
        settings = {"data.path": data, "model.backbone": "none", "cohort_size": users // 100}
        settings |= {"seed": 0, "privacy.paper_delta": True}
        run_command(["data", *flags(settings)], cache)
        print("| Algorithm | Whole command, s | ms a round | Peak MB | Last checkpoint, MB |")
        print("|---" * 5 + "|")
        for algorithm in ("fedopt", "scaffold"):
            run, started = flags(settings | {"algorithm": algorithm}), time.perf_counter()
            summary, peak = run_command(["train", *run, f"--workdir={scratch}/{algorithm}"], cache)
            saved = Path(scratch, algorithm, "checkpoints/100").rglob("*")
            print(
                f"| {algorithm} | {time.perf_counter() - started:,.0f} "
                f"| {1e3 * summary['throughput']['seconds_per_round']:.0f} | {peak:,.0f} "
                f"| {sum(path.stat().st_size for path in saved) / 1e6:,.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
