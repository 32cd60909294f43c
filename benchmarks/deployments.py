"""Accuracy and upload on CIFAR-100's features, by trust, bits, turnout, dropout and algorithm.

python benchmarks/deployments.py CIFAR100_PARQUET WORKDIR

It resumes from what WORKDIR holds.
"""

import argparse
import json
from pathlib import Path

from cifar import Settings, features, header, on_features, percent, show

import fedjax_dp

SKELLAM = {"privacy.trust": "distributed"}
LOCAL_STEPS = {"rounds": 40, "client.batch_size": 50, "data.val_clients": 50, "eval_every": 0}
# Each algorithm gets 15 candidates, of which held-out users choose one.
FEDADAM = {
    "server.learning_rate": [0.001, 0.003, 0.01, 0.03, 0.1],
    "client.learning_rate": [0.01, 0.1, 1],
}
MIME = {"client.learning_rate": [0.003, 0.01, 0.03, 0.1, 0.3], "server.eps": [1e-5, 1e-4, 1e-3]}
ROWS: list[tuple[int, str, Settings, Settings]] = [  # Users, name, settings and a grid.
    (500, "Central", {}, {}),
    (500, "Central, 30% drop out", {"client.dropout": 0.3}, {}),
    (500, "Distributed, 16 bits", SKELLAM, {}),
    (500, "Distributed, 12 bits", SKELLAM | {"privacy.bits": 12}, {}),
    (500, "Distributed, 8 bits", SKELLAM | {"privacy.bits": 8}, {}),
    (500, "Local", {"privacy.trust": "local"}, {}),
    (5000, "Central", {}, {}),
    (5000, "Central, a tenth in each round", {"head.cohort_size": 500}, {}),
    (5000, "Local", {"privacy.trust": "local"}, {}),
    (500, "FedAdam", LOCAL_STEPS | {"algorithm": "fedopt"}, FEDADAM),
    (500, "MimeLite", LOCAL_STEPS | {"algorithm": "mime_lite"}, MIME),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("workdir", type=Path)
    parser.add_argument("--seeds", type=int, default=2)
    arguments = parser.parse_args()
    arguments.workdir.mkdir(parents=True, exist_ok=True)
    configs = {
        users: on_features(
            features("cifar100", {"data.path": arguments.path, "data.num_clients": users}),
            arguments.workdir / f"{users}.npz",
        )
        for users in (500, 5000)
    }
    header("Users", "Deployment", "Accuracy", "Most in a round", "In all")
    for users, name, changes, grid in ROWS:
        config = configs[users] | changes | {"sweep.refit": bool(grid)}
        grid = grid | {"seed": list(range(arguments.seeds))}
        rows = fedjax_dp.sweep(config, arguments.workdir / f"{users} {name}", grid)
        (best,) = (row for row in rows if row["selected"])
        sent = json.loads(Path(best["runs"][0], "summary.json").read_text())["communication"]
        sizes = (f"{sent[key] / 1e6:.2f} MB" for key in ("upload_bytes", "total_upload_bytes"))
        show(f"{users:,}", name, percent(best | {"test_ci95": None}), *sizes)


if __name__ == "__main__":
    main()
