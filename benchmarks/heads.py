"""The private heads' defaults, untuned, on other labels, features and populations.

    python benchmarks/heads.py CIFAR100_PARQUET

It uses the features of the `cifar100` config, and extracts them if the cache has none.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from workloads import flair_sizes

import fedjax_dp
from fedjax_dp.engine import hardware
from fedjax_dp.experiment import setup

Arrays = dict[str, Any]


def features(name: str, changes: dict[str, Any]) -> Arrays:
    config = setup.checked_config(fedjax_dp.load_config(name, changes))
    splits = setup.Experiment(config, hardware.start(config.engine)).workload().splits
    return {f"{split}_{part}": getattr(splits[split], part) for split in splits for part in "xy"}


def with_users(arrays: Arrays, sizes: np.ndarray) -> Arrays:
    """The first rows go to users of these sizes."""
    owners = np.repeat(np.arange(len(sizes)), sizes)
    kept = {name: arrays[name][: len(owners)] for name in ("train_x", "train_y")}
    return arrays | kept | {"train_client": owners}


def cases(path: str) -> dict[str, Arrays]:
    digits = features("quickstart", {"model.tune": "head", "model.image_size": 64})
    fine = features("cifar100", {"data.path": path})
    coarse = features("cifar100", {"data.path": path, "data.label_column": "coarse_label"})
    both = fine | {
        y: np.hstack([np.eye(100, dtype=bool)[fine[y]], np.eye(20, dtype=bool)[coarse[y]]])
        for y in ("train_y", "test_y")
    }
    return {
        "Digits, 200 users of 7": with_users(digits, np.full(200, 7)),
        "Coarse, 200 users of 10": with_users(coarse, np.full(200, 10)),
        "Coarse, 2,000 users of 10": with_users(coarse, np.full(2000, 10)),
        "Coarse, 40,000 users of 1": with_users(coarse, np.full(40_000, 1)),
        "Multi-label, 5,000 users of FLAIR's sizes": with_users(both, flair_sizes(5000)),
    }


def scores(data: Path, algorithm: str, grid: dict[str, list[Any]]) -> list[str]:
    config = {"data.path": data, "model.backbone": "none", "algorithm": algorithm}
    rows = fedjax_dp.sweep(config, tempfile.mkdtemp(dir=data.parent), grid)
    return [f"{100 * row['test_mean']:.1f}" for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    found = cases(parser.parse_args().path)
    print("| Data | Epsilon | `closed_form` | `whitened` | Step / 3 | Step x 3 |")
    print("|---" * 6 + "|")
    for name, arrays in found.items():
        with tempfile.TemporaryDirectory() as scratch:
            np.savez(data := Path(scratch, "data.npz"), **arrays)
            budgets: dict[str, list[Any]] = {"privacy.epsilon": [1, 8]}
            closed = scores(data, "closed_form", budgets)
            stepped = scores(data, "whitened", budgets | {"head.step": [1, 1 / 3, 3]})
        for i, epsilon in enumerate(budgets["privacy.epsilon"]):
            cells = [name, str(epsilon), closed[i], *stepped[3 * i : 3 * i + 3]]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
