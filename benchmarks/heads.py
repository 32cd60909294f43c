"""The private heads' defaults, untuned, on other labels, features and populations.

    python benchmarks/heads.py CIFAR100 [--public | --start] [--rows TEXT]

CIFAR100 is the Parquet folder, or stored features: see `cifar.cifar100`. From Parquet it extracts
the features of the `cifar100` config, if the cache has none.

Without a flag, it fails if less noise costs either head more than a point, or if `whitened` without
noise is more than a point behind a tuned logistic regression.
"""

import argparse
import math
import sys
import tempfile
from pathlib import Path

import numpy as np
from cifar import SEEDS, Arrays, Settings, cifar100, features, header, on_features, scores, show
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import get_scorer
from sklearn.model_selection import GridSearchCV, GroupShuffleSplit
from sklearn.multiclass import OneVsRestClassifier
from workloads import flair_sizes

import fedjax_dp

HEADS = ("closed_form", "whitened")
EPSILONS = [1, 8, 64, math.inf]


def with_users(arrays: Arrays, sizes: np.ndarray) -> Arrays:
    """The first rows go to users of these sizes."""
    owners = np.repeat(np.arange(len(sizes)), sizes)
    kept = {name: arrays[name][: len(owners)] for name in ("train_x", "train_y")}
    return arrays | kept | {"train_client": owners}


def with_rows(arrays: Arrays, split: str, rows: np.ndarray | slice) -> Arrays:
    return {key: value[rows] if key.startswith(split) else value for key, value in arrays.items()}


def multi_label(fine: Arrays, coarse: Arrays) -> Arrays:
    """Each image has its fine and its coarse label."""
    both = fine | {
        y: np.hstack([np.eye(100, dtype=bool)[fine[y]], np.eye(20, dtype=bool)[coarse[y]]])
        for y in ("train_y", "test_y")
    }
    return with_users(both, flair_sizes(1000))


def ten_classes(fine: Arrays) -> Arrays:
    for split in ("train", "test"):
        fine = with_rows(fine, split, fine[f"{split}_y"] < 10)
    return fine


def cases(fine: Arrays, coarse: Arrays) -> dict[str, Arrays]:
    digits = features("quickstart", {"model.tune": "head", "model.image_size": 64})
    return {
        "Digits, 50 users of 7": with_users(digits, np.full(50, 7)),
        "Digits, 200 users of 7": with_users(digits, np.full(200, 7)),
        "Ten classes, 30 users of 10": with_users(ten_classes(fine), np.full(30, 10)),
        "Ten classes, 150 users of 4": with_users(ten_classes(fine), np.full(150, 4)),
        "Coarse, 100 users of 4": with_users(coarse, np.full(100, 4)),
        "Coarse, 200 users of 10": with_users(coarse, np.full(200, 10)),
        "Coarse, 2,000 users of 10": with_users(coarse, np.full(2000, 10)),
        "Coarse, 40,000 users of 1": with_users(coarse, np.full(40_000, 1)),
        "Multi-label, 1,000 users of FLAIR's sizes": multi_label(fine, coarse),
    }


def logistic_regression(arrays: Arrays) -> float:
    """Its test score in %. Held-out users choose the penalty, and it is fitted again on all."""
    x, y = arrays["train_x"], arrays["train_y"]
    mean, scale = x.mean(axis=0), x.var(axis=0).sum() ** 0.5
    model, penalty, score = LogisticRegression(max_iter=300), "C", "accuracy"
    if y.ndim == 2:
        model, penalty, score = OneVsRestClassifier(model), "estimator__C", "average_precision"
    splits = GroupShuffleSplit(10 if len(x) <= 2000 else 1, test_size=0.2, random_state=0)
    search = GridSearchCV(model, {penalty: [1, 3, 10, 30, 100, 300]}, scoring=score, cv=splits)
    search.fit((x - mean) / scale, y, groups=arrays["train_client"])
    return 100 * get_scorer(score)(search, (arrays["test_x"] - mean) / scale, arrays["test_y"])


def mean_scores(config: Settings) -> np.ndarray:
    """The test score in % at each of `EPSILONS`, as a mean over the seeds."""
    with tempfile.TemporaryDirectory() as folder:
        rows = fedjax_dp.sweep(config, folder, {"privacy.epsilon": EPSILONS, "seed": SEEDS})
    return 100 * np.array([row["test_mean"] for row in rows])


def defaults(fine: Arrays, coarse: Arrays, data: Path, only: str) -> None:
    header("Data", "`closed_form`, epsilon 1 / 8 / 64 / none", "`whitened`", "Logistic regression")
    missed = []
    for name, arrays in cases(fine, coarse).items():
        if only not in name:
            continue
        config, tuned = on_features(arrays, data), logistic_regression(arrays)
        heads = {head: mean_scores(config | {"algorithm": head}) for head in HEADS}
        cells = [" / ".join(f"{score:.1f}" for score in row) for row in heads.values()]
        show(name, *cells, f"{tuned:.1f}")
        for head, row in heads.items():
            if (cost := max(np.maximum.accumulate(row) - row)) > 1:
                missed.append(f"{name}: less noise costs {head} {cost:.1f} points.")
        if (gap := tuned - heads["whitened"][-1]) > 1:
            missed.append(f"{name}: whitened is {gap:.1f} points behind the regression.")
    if missed:
        sys.exit("\n".join(missed))


def public_data(fine: Arrays, coarse: Arrays, data: Path, only: str) -> None:
    """The first 4,000 test images supply the public ones, and the other 6,000 are scored."""
    x, y, public = fine["test_x"][:4000], fine["test_y"][:4000], data.with_name("public.npy")
    fine, coarse = (with_rows(each, "test", slice(4000, None)) for each in (fine, coarse))
    few = with_users(coarse, np.full(200, 10))
    rows = [
        ("Fine, 500 users of 100", fine, "None", None),
        ("Fine, 500 users of 100", fine, "2,000 of all classes", x[:2000]),
        ("Fine, 500 users of 100", fine, "2,000 of half the classes", x[y < 50][:2000]),
        ("Coarse, 200 users of 10", few, "None", None),
        ("Coarse, 200 users of 10", few, "2,000 of all classes", x[:2000]),
    ]
    header("Data", "Public images", "Epsilon 1", 2, 8)
    for name, arrays, source, inputs in rows:
        if only not in f"{name}: {source}":
            continue
        config = on_features(arrays, data)
        if inputs is not None:
            np.save(public, inputs)
            config["head.public_data"] = public
        show(name, source, *scores(config, [1, 2, 8]))


def going_on(fine: Arrays, coarse: Arrays, data: Path, only: str) -> None:
    """Trains a start at epsilon 8 for each seed, and goes on from it with further budgets."""

    def train(config: Settings, name: str) -> float:
        return 100 * fedjax_dp.train(config, data.parent / name)["test"]["accuracy"]

    half, epsilons = fine["train_client"] < 250, (0.5, 2, 8)
    rows = {
        "Fine, the same 500 users": (fine, fine),
        "Fine, 250 users and then 250 new": [with_rows(fine, "train", m) for m in (half, ~half)],
    }
    header("Data", "The start", "Then epsilon 0.5", 2, 8)
    for name, (first, then) in rows.items():
        if only not in name:
            continue
        first, then = on_features(first, data), on_features(then, data.with_name("then.npz"))
        found = []
        for seed in SEEDS:
            found.append([train(first | {"seed": seed}, start := f"{name} {seed}")])
            config = then | {"seed": seed, "model.start": data.parent / start}
            found[-1] += [train(config | {"privacy.epsilon": e}, f"{start} {e}") for e in epsilons]
        show(name, *(f"{mean:.1f}" for mean in np.mean(found, axis=0)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--public", action="store_true", help="try head.public_data instead")
    parser.add_argument("--start", action="store_true", help="try model.start instead")
    parser.add_argument("--rows", default="", help="only the rows whose name holds this text")
    arguments = parser.parse_args()
    table = public_data if arguments.public else going_on if arguments.start else defaults
    with tempfile.TemporaryDirectory() as scratch:
        table(*cifar100(arguments.path), Path(scratch, "data.npz"), arguments.rows)


if __name__ == "__main__":
    main()
