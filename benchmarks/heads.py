"""The private heads' defaults, untuned, on other labels, features and populations.

    python benchmarks/heads.py CIFAR100_PARQUET [--public]

It uses the features of the `cifar100` config, and extracts them if the cache has none.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from cifar import Arrays, features, header, on_features, scores, show
from workloads import flair_sizes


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


def defaults(path: str, data: Path) -> None:
    header("Data", "Epsilon", "`closed_form`", "`whitened`")
    for name, arrays in cases(path).items():
        config = on_features(arrays, data)
        columns = [scores(config | {"algorithm": a}, [1, 8]) for a in ("closed_form", "whitened")]
        for cells in zip([1, 8], *columns, strict=True):
            show(name, *cells)


def public_data(path: str, data: Path) -> None:
    """The first 4,000 test images supply the public ones, and the other 6,000 are scored."""
    arrays, public = features("cifar100", {"data.path": path}), data.with_name("public.npy")
    x, y = arrays["test_x"], arrays["test_y"]
    config = on_features(arrays | {"test_x": x[4000:], "test_y": y[4000:]}, data)
    as_cifar = {"model.backbone": "dinov2_s", "model.image_size": 140, "model.resize": "whole"}
    digits = features("quickstart", as_cifar | {"model.tune": "head"})["train_x"]
    sources = {
        "2,000 of all classes": x[:2000],
        "2,000 of half the classes": x[:4000][y[:4000] < 50][:2000],
        "1,437 handwritten digits": digits,
    }
    header("Public images", "Epsilon 1", 2, 8)
    show("None", *scores(config, [1, 2, 8]))
    for name, rows in sources.items():
        np.save(public, rows)
        show(name, *scores(config | {"head.public_data": public}, [1, 2, 8]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--public", action="store_true", help="try head.public_data instead")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (public_data if arguments.public else defaults)(arguments.path, Path(scratch, "data.npz"))


if __name__ == "__main__":
    main()
