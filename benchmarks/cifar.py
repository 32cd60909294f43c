"""What the accuracy benchmarks share: CIFAR-100's features and subsets, and rows of Markdown."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

import fedjax_dp
from fedjax_dp.data import partitions
from fedjax_dp.engine import hardware
from fedjax_dp.run import build, settings

Arrays = dict[str, Any]
Settings = dict[str, Any]
SEEDS = [0, 1, 2]
# The terms of docs/results.md: a run that can be repeated, on the true number of users.
EXPERIMENT: Settings = {"seed": 0, "privacy.paper_delta": True}


def features(name: str, changes: Settings) -> Arrays:
    """Those of a shipped config, with the keys of an .npz. They are extracted if need be."""
    config = settings.checked_config(fedjax_dp.load_config(name, EXPERIMENT | changes))
    machine = hardware.start(config.engine)
    setup = build.set_up(config, build.load_data(config), machine)
    splits = setup.splits
    train, owners = splits["train"], np.empty(len(splits["train"].rows), int)
    owners[train.rows] = np.repeat(np.arange(train.num_clients), train.sizes)
    arrays = {f"{split}_{part}": getattr(splits[split], part) for split in splits for part in "xy"}
    return arrays | {"train_client": owners}


def cifar100(path: str) -> tuple[Arrays, Arrays]:
    """The features of the `cifar100` config, with the fine labels and with the coarse ones.

    `path` is the Parquet folder, or an .npz that has the features already: `x`, `y` and `coarse`,
    each after `train_` and `test_`.
    """
    if not path.endswith(".npz"):
        coarse = {"data.path": path, "data.label_column": "coarse_label"}
        return features("cifar100", {"data.path": path}), features("cifar100", coarse)
    stored, splits = dict(np.load(path)), ("train", "test")
    labels, rng = (stored["train_y"], stored["train_coarse"]), np.random.default_rng(0)
    arrays: Arrays = {f"{split}_x": np.float32(stored[f"{split}_x"]) for split in splits}
    arrays["train_client"] = partitions.pachinko(*labels, np.full(500, 100), 0.1, 10, rng)
    fine, grouped = ({f"{s}_y": stored[f"{s}_{name}"] for s in splits} for name in ("y", "coarse"))
    return arrays | fine, arrays | grouped


def on_features(arrays: Arrays, file: Path) -> Settings:
    """The config of an untuned whitened head on these."""
    np.savez(file, **arrays)
    return EXPERIMENT | {"data.path": file, "model.backbone": "none", "algorithm": "whitened"}


def write_subset(source: Path, folder: Path, train: int, test: int) -> Path:
    """The first rows of each split's Parquet files, for backbones that are slow on a CPU."""
    folder.mkdir(parents=True, exist_ok=True)
    for split, rows in {"train": train, "test": test}.items():
        table = pq.read_table(sorted(source.glob(f"**/{split}*.parquet")))
        pq.write_table(table.slice(0, rows), folder / f"{split}.parquet")
    return folder


def scores(config: Settings, epsilons: list[float], seeds: list[int] = SEEDS) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        rows = fedjax_dp.sweep(config, folder, {"privacy.epsilon": epsilons, "seed": seeds})
    return [percent(row) for row in rows]


def percent(row: dict[str, Any]) -> str:
    """A sweep's mean test score, with half its 95% interval."""
    spread = "" if row["test_ci95"] is None else f" ± {100 * row['test_ci95']:.1f}"
    return f"{100 * row['test_mean']:.1f}{spread}"


def header(*cells: object) -> None:
    show(*cells)
    show(*["---"] * len(cells))


def show(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
