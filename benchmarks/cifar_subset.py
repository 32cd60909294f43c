"""The first rows of CIFAR-100's Parquet files, for backbones that are slow on a CPU."""

from pathlib import Path

import pyarrow.parquet as pq


def write_subset(source: Path, folder: Path, train: int, test: int) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for split, rows in {"train": train, "test": test}.items():
        table = pq.read_table(sorted(source.glob(f"**/{split}*.parquet")))
        pq.write_table(table.slice(0, rows), folder / f"{split}.parquet")
    return folder
