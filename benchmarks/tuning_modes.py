"""Head, FiLM and LoRA on DINOv2-small at 112 px, on as much of CIFAR-100 as a CPU allows.

    python benchmarks/tuning_modes.py CIFAR100_PARQUET WORKDIR

All three begin with a whitened head, and FiLM and LoRA go on from it with half of the budget.
Held-out users choose their server rate at epsilon 8. It resumes from what WORKDIR holds.
"""

import argparse
from pathlib import Path

from cifar import EXPERIMENT, Settings, header, show, write_subset

import fedjax_dp
from fedjax_dp.aliases import Json

HEAD: Settings = EXPERIMENT | {
    "data.label_column": "fine_label",
    "data.partition": "iid",
    "data.num_clients": 10_000,
    "data.val_clients": 1000,
    "model.backbone": "dinov2_s",
    "model.image_size": 112,
    "model.resize": "whole",
    "algorithm": "whitened",
}
ROUNDS: Settings = {
    "model.dtype": "bfloat16",
    "head.share": 0.5,
    "rounds": 20,
    "cohort_size": 250,
    "client.batch_size": 1,
    "client.learning_rate": 0.001,
    "privacy.clip": 1e-4,
    "privacy.clip_quantile": 0,
    "server.schedule": "linear",
    "server.eps": 1e-12,
    "eval_every": 0,
}
RATES = [0.002, 0.006, 0.018]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("workdir", type=Path)
    arguments = parser.parse_args()
    data = write_subset(arguments.path, arguments.workdir / "data", 10_000, 2000)

    def train(tune: str, epsilon: float, rate: float | None) -> Json:
        config = HEAD | {"data.path": data, "model.tune": tune, "privacy.epsilon": epsilon}
        config |= ROUNDS | {"server.learning_rate": rate} if rate else {}
        return fedjax_dp.train(config, arguments.workdir / f"{tune} {epsilon} {rate}")

    header("Trained", "Parameters", "Server rate", "Epsilon 2", 8)
    for tune in ("head", "film", "lora"):
        rate = None
        if tune != "head":
            scores = {rate: train(tune, 8, rate)["val"]["accuracy"] for rate in RATES}
            rate = max(RATES, key=scores.__getitem__)
        runs = [train(tune, epsilon, rate) for epsilon in (2, 8)]
        cells = (f"{100 * run['test']['accuracy']:.1f}" for run in runs)
        show(tune, f"{runs[0]['parameters']['trainable']:,}", rate or "", *cells)


if __name__ == "__main__":
    main()
