"""Compares the chosen layer with the last one, and with FedAdam's Head and FiLM, on real writers.

    python benchmarks/layers.py MNIST_NPZ OMNIGLOT_NPZ WORKDIR [--parts layers tuning methods]

Both files have `x`, `y` and `client` after `train_` and `test_`. MNIST's clients are the writers
from QMNIST. Finished runs in WORKDIR are not trained again. `methods` needs an idle machine.
"""

import argparse
import tempfile
import time
from pathlib import Path

import measuring
import numpy as np
from cifar import SEEDS, Settings, header, percent, show

import fedjax_dp
from fedjax_dp.storage import runs

DIGITS_EACH, TEST_IMAGES = 30, 4000
SHARED = {"seed": 0, "model.image_size": 64, "privacy.delta": 1e-5, "eval_every": 0}
FEDADAM = {"rounds": 40, "cohort_size": 100, "server.schedule": "linear"}
# FiLM's candidates train a quarter of the cohort with the noise of the whole, to fit a CPU.
SIMULATED = {"cohort_size": 25, "privacy.noise_cohort_size": 100}
RATES = {
    "head": {"client.learning_rate": [0.01, 0.1, 1], "server.learning_rate": [0.03, 0.1, 0.3]},
    "film": {"client.learning_rate": [0.01, 0.1, 1], "server.learning_rate": [0.01, 0.03, 0.1]},
}


def writers(source: str, file: Path) -> Path:
    """Keeps each training writer's first digits, and the first test images."""
    arrays = dict(np.load(source))
    owners = arrays["train_client"]
    first = [np.flatnonzero(owners == writer)[:DIGITS_EACH] for writer in np.unique(owners)]
    rows = {"train": np.sort(np.concatenate(first)), "test": np.arange(TEST_IMAGES)}
    np.savez(file, **{name: array[rows[name.split("_")[0]]] for name, array in arrays.items()})
    return file


def compare_layers(paths: dict[str, Path], folder: Path) -> None:
    header("Data", "Epsilon", "`model.layer`", "Test accuracy", "Layers used")
    grid: Settings = {"model.layer": ["last", "auto"], "privacy.epsilon": [2, 8], "seed": SEEDS}
    for name, path in paths.items():
        config = SHARED | {"data.path": path, "algorithm": "whitened"}
        for row in fedjax_dp.sweep(config, folder / name, grid):
            used = [runs.load_run(Path(run)).summary["method"]["layer"] for run in row["runs"]]
            show(name, f"{row['privacy.epsilon']:g}", row["model.layer"], percent(row), used)


def tuned(path: Path, tune: str, folder: Path) -> Settings:
    """Returns FedAdam's config at epsilon 8, with the rates that 50 held-out writers choose."""
    config = SHARED | FEDADAM | {"data.path": path, "model.tune": tune}
    search = config | {"data.val_clients": 50} | (SIMULATED if tune == "film" else {})
    rows = fedjax_dp.sweep(search, folder / f"tuning_{tune}", RATES[tune])
    (best,) = (row for row in rows if row["selected"])
    return config | {key: best[key] for key in RATES[tune]}


def compare_methods(configs: dict[str, Settings]) -> None:
    """Trains each once, from the images, in a new process with an empty cache."""
    header("Method", "Test accuracy", "Seconds", "Rates")
    for name, config in configs.items():
        with tempfile.TemporaryDirectory() as scratch:
            command = ["train", *measuring.flags(config), f"--workdir={scratch}/run"]
            started = time.monotonic()
            summary, _ = measuring.run_command(command, Path(scratch))
            seconds, score = time.monotonic() - started, 100 * summary["test"]["accuracy"]
        show(name, f"{score:.1f}", f"{seconds:.0f}", [config[key] for key in RATES.get(name, ())])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mnist")
    parser.add_argument("omniglot", type=Path)
    parser.add_argument("workdir", type=Path)
    parser.add_argument("--parts", nargs="+", default=["layers", "methods"])
    arguments = parser.parse_args()
    (folder := arguments.workdir).mkdir(parents=True, exist_ok=True)
    mnist = writers(arguments.mnist, folder / "writers.npz")

    if "layers" in arguments.parts:
        compare_layers({"MNIST": mnist, "Omniglot": arguments.omniglot}, folder)
    configs = {"whitened": SHARED | {"data.path": mnist, "algorithm": "whitened"}}
    if {"tuning", "methods"} & set(arguments.parts):
        configs |= {tune: tuned(mnist, tune, folder) for tune in RATES}
    if "methods" in arguments.parts:
        compare_methods(configs)


if __name__ == "__main__":
    main()
