"""Forecasts from a fifth and a twentieth of CIFAR-100's users, beside training on all of them.

python benchmarks/forecasts.py CIFAR100_PARQUET
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from cifar import Arrays, features, header, on_features, show

import fedjax_dp

EPSILONS = [1, 8]


def pilot(arrays: Arrays, users: int, share: int) -> Arrays:
    """The first random choice of users that holds every class, as training needs."""
    rng, y = np.random.default_rng(0), arrays["train_y"]
    kept = np.zeros(len(y), bool)
    while set(y[kept]) != set(y):
        kept = np.isin(arrays["train_client"], rng.permutation(users)[::share])
    return {key: value[kept] if key.startswith("train") else value for key, value in arrays.items()}


def forecast(arrays: Arrays, users: int) -> np.ndarray:
    with tempfile.TemporaryDirectory() as scratch:
        config = on_features(arrays, Path(scratch, "data.npz"))
        rows = fedjax_dp.forecast(config, Path(scratch, "runs"), [users], EPSILONS)["rows"]
    return np.array([100 * row["score"] for row in rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    path = parser.parse_args().path
    header("Users", "Epsilon", "Trained on all", "From a fifth", "From a twentieth")
    for users in (500, 5000):
        arrays = features("cifar100", {"data.path": path, "data.num_clients": users})
        real, *guesses = (forecast(pilot(arrays, users, share), users) for share in (1, 5, 20))
        for i, epsilon in enumerate(EPSILONS):
            cells = (f"{guess[i]:.1f} ({guess[i] - real[i]:+.1f})" for guess in guesses)
            show(f"{users:,} of {50_000 // users} images", epsilon, f"{real[i]:.1f}", *cells)


if __name__ == "__main__":
    main()
