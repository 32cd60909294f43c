"""Test accuracy in float32 and in bfloat16, on the same users.

    python benchmarks/precision.py CIFAR100_PARQUET

A CPU without bfloat16 units is made to round in the same way, although that is slower there.
"""

import argparse
import math
import tempfile
from pathlib import Path
from unittest import mock

from cifar import EXPERIMENT, Settings, header, scores, show, write_subset

import fedjax_dp
from fedjax_dp.engine.hardware import Hardware

HEAD: Settings = EXPERIMENT | {
    "data.label_column": "coarse_label",
    "data.partition": "iid",
    "data.num_clients": 1000,
    "model.backbone": "dinov2_s",
    "model.image_size": 112,
    "model.resize": "whole",
    "algorithm": "whitened",
}
TYPES = ("float32", "bfloat16")


def compare(name: str, config: Settings, epsilons: list[float], seeds: int) -> None:
    columns = [scores(config | {"model.dtype": t}, epsilons, list(range(seeds))) for t in TYPES]
    for epsilon, *cells in zip(epsilons, *columns, strict=True):
        show(name, epsilon, seeds, *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    path = parser.parse_args().path
    header("Trained", "Epsilon", "Seeds", *TYPES)
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.object(Hardware, "has_bfloat16_units", True),
    ):
        subset = {"data.path": write_subset(path, Path(scratch), 3000, 2000)}
        compare("DINOv2-small head", HEAD | subset, [8, math.inf], 20)
        compare("ResNet-18 FiLM", fedjax_dp.load_config("quickstart", EXPERIMENT).to_dict(), [8], 3)


if __name__ == "__main__":
    main()
