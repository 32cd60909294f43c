"""Large cohorts, with a head on synthetic features of FLAIR-shaped users.

python benchmarks/scale.py flair     41,131 users, Poisson cohort 5,000, 5,000 rounds
python benchmarks/scale.py cohorts   cohorts of 500, 5,000 and 50,000 from a million users
"""

import argparse
import tempfile
import time
from pathlib import Path

from measuring import flags, run_command
from workloads import Workload, flair_sizes, write_data

# Users, features, and each run's (cohort size, rounds).
STUDIES = {
    "flair": (41_131, 768, [(5000, 5000)]),
    "cohorts": (1_000_000, 16, [(500, 1000), (5000, 200), (50_000, 20)]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--rounds", type=int, help="in place of the study's own")
    options = parser.parse_args()
    users, width, runs = STUDIES[options.study]
    runs = [(cohort_size, options.rounds or rounds) for cohort_size, rounds in runs]
    with tempfile.TemporaryDirectory() as scratch:
        data, cache = Path(scratch, "data.npz"), Path(scratch, "cache")
        write_data(Workload(flair_sizes(users), 0, 2, 16, 0, width, 17, True), data)
        settings = {"data.path": data, "model.backbone": "none", "engine.compilation_cache": False}
        settings |= {"client.epochs": 2, "server.schedule": "linear", "privacy.epsilon": 2}
        run_command(["data", *flags(settings)], cache)
        stored = sum(path.stat().st_size for path in cache.rglob("*") if path.is_file())
        print(f"{users:,} users, {width} features; the mapped store is {stored / 1e6:,.0f} MB\n")
        print("| Cohort | Rounds | Whole command, s | ms a round | Users a second | Peak MB | z |")
        print("|---" * 7 + "|")
        for cohort_size, rounds in runs:
            run = flags(settings | {"cohort_size": cohort_size, "rounds": rounds})
            started = time.perf_counter()
            summary, peak = run_command(
                ["train", *run, f"--workdir={scratch}/{cohort_size}"], cache
            )
            speed = summary["throughput"]
            print(
                f"| {cohort_size:,} | {rounds:,} | {time.perf_counter() - started:,.0f} "
                f"| {1e3 * speed['seconds_per_round']:.1f} | {speed['clients_per_second']:,.0f} "
                f"| {peak:,.0f} | {summary['privacy']['noise_multiplier']:.4g} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
