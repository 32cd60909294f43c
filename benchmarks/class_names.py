"""A head that starts from the class names, beside the names alone and a head that starts from zero.

    python benchmarks/class_names.py CIFAR100_PARQUET WORKDIR

SigLIP is slow on a CPU, so it takes the first 10,000 training and 2,000 test images. It resumes
from what WORKDIR holds.
"""

import argparse
from pathlib import Path

from cifar import EXPERIMENT, SEEDS, Settings, header, percent, show, write_subset

import fedjax_dp

EPSILONS = [0.1, 1, 2, 8]
PROMPT = {"head.prompt": "a photo of a {}."}
EVERYONE = {"privacy.sampling": "full", "rounds": 20, "client.batch_size": 20}
METHODS: dict[str, Settings] = {"whitened": {}, "closed_form": {}}
METHODS |= {"fedopt": EVERYONE, "mime_lite": EVERYONE}


def on_subset(path: Path, workdir: Path) -> Settings:
    return EXPERIMENT | {
        "data.path": write_subset(path, workdir / "data", 10_000, 2000),
        "data.label_column": "fine_label",
        "data.partition": "pachinko",
        "data.num_clients": 500,
        "model.backbone": "google/siglip-base-patch16-224",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("workdir", type=Path)
    arguments = parser.parse_args()
    config = on_subset(arguments.path, arguments.workdir)
    still = config | PROMPT | {"rounds": 1, "server.learning_rate": 0}
    alone = fedjax_dp.train(still, arguments.workdir / "alone")["test"]["accuracy"]
    header("Method", "Start", *(f"Epsilon {epsilon}" for epsilon in EPSILONS))
    show("None", "The names", *[f"{100 * alone:.1f}"] * len(EPSILONS))
    for algorithm, changes in METHODS.items():
        for start, prompt in {"Zero": {}, "The names": PROMPT}.items():
            rows = fedjax_dp.sweep(
                config | changes | prompt | {"algorithm": algorithm},
                arguments.workdir / f"{algorithm} {start}",
                {"privacy.epsilon": EPSILONS, "seed": SEEDS},
            )
            show(f"`{algorithm}`", start, *map(percent, rows))


if __name__ == "__main__":
    main()
