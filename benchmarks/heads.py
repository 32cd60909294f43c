"""The private heads' defaults, untuned, on other labels, features and populations.

    python benchmarks/heads.py CIFAR100_PARQUET [--public]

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
    train, owners = splits["train"], np.empty(len(splits["train"].rows), int)
    owners[train.rows] = np.repeat(np.arange(train.num_clients), train.sizes)
    arrays = {f"{split}_{part}": getattr(splits[split], part) for split in splits for part in "xy"}
    return arrays | {"train_client": owners}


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


def scores(data: Path, changes: dict[str, Any], epsilons: list[int]) -> list[str]:
    config = {"data.path": data, "model.backbone": "none", "algorithm": "whitened"} | changes
    grid = {"privacy.epsilon": epsilons, "seed": [0, 1, 2]}
    rows = fedjax_dp.sweep(config, tempfile.mkdtemp(dir=data.parent), grid)
    return [f"{100 * row['test_mean']:.1f} ± {100 * row['test_ci95']:.1f}" for row in rows]


def show(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def defaults(path: str, data: Path) -> None:
    show("Data", "Epsilon", "`closed_form`", "`whitened`")
    show(*["---"] * 4)
    for name, arrays in cases(path).items():
        np.savez(data, **arrays)
        columns = [scores(data, {"algorithm": a}, [1, 8]) for a in ("closed_form", "whitened")]
        for cells in zip([1, 8], *columns, strict=True):
            show(name, *cells)


def public_data(path: str, data: Path) -> None:
    """The first 4,000 test images supply the public ones, and the other 6,000 are scored."""
    arrays, public = features("cifar100", {"data.path": path}), data.with_name("public.npy")
    x, y = arrays["test_x"], arrays["test_y"]
    np.savez(data, **arrays | {"test_x": x[4000:], "test_y": y[4000:]})
    as_cifar = {"model.backbone": "dinov2_s", "model.image_size": 140, "model.resize": "whole"}
    digits = features("quickstart", as_cifar | {"model.tune": "head"})["train_x"]
    sources = {
        "2,000 of all classes": x[:2000],
        "2,000 of half the classes": x[:4000][y[:4000] < 50][:2000],
        "1,437 handwritten digits": digits,
    }
    show("Public images", "Epsilon 1", 2, 8)
    show(*["---"] * 4)
    show("None", *scores(data, {}, [1, 2, 8]))
    for name, rows in sources.items():
        np.save(public, rows)
        show(name, *scores(data, {"head.public_data": public}, [1, 2, 8]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--public", action="store_true", help="try head.public_data instead")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (public_data if arguments.public else defaults)(arguments.path, Path(scratch, "data.npz"))


if __name__ == "__main__":
    main()
