"""Accuracy and upload on CIFAR-100's features, by trust, bits, turnout and dropout.

python benchmarks/deployments.py CIFAR100_PARQUET WORKDIR

It resumes from what WORKDIR holds.
"""

import argparse
import json
from pathlib import Path

from cifar import SEEDS, Settings, features, header, on_features, percent, show

import fedjax_dp

SKELLAM = {"privacy.trust": "distributed"}
ROWS: list[tuple[int, str, Settings]] = [  # Users, name and settings.
    (500, "Central", {}),
    (500, "Central, 30% drop out", {"client.dropout": 0.3}),
    (500, "Distributed, 16 bits", SKELLAM),
    (500, "Distributed, 12 bits", SKELLAM | {"privacy.bits": 12}),
    (500, "Local", {"privacy.trust": "local"}),
    (5000, "Central", {}),
    (5000, "Central, a tenth in each round", {"head.cohort_size": 500}),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("workdir", type=Path)
    arguments = parser.parse_args()
    arguments.workdir.mkdir(parents=True, exist_ok=True)
    configs = {
        users: on_features(
            features("cifar100", {"data.path": arguments.path, "data.num_clients": users}),
            arguments.workdir / f"{users}.npz",
        )
        for users in (500, 5000)
    }
    header("Users", "Deployment", "Accuracy", "A user's upload, MB")
    for users, name, changes in ROWS:
        folder = arguments.workdir / f"{users} {name}"
        (row,) = fedjax_dp.sweep(configs[users] | changes, folder, {"seed": SEEDS})
        sent = json.loads(Path(row["runs"][0], "summary.json").read_text())["communication"]
        show(f"{users:,}", name, percent(row), f"{sent['total_upload_bytes'] / 1e6:.1f}")


if __name__ == "__main__":
    main()
