"""The CPU time of a tiny private run with warm caches, over that of importing its libraries.

python benchmarks/startup.py
"""

import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from measuring import flags
from workloads import Workload, write_data

IMPORTS = """
import dp_accounting, flax.linen, h5py, jax, jinja2, matplotlib.figure, ml_collections, optax
import orbax.checkpoint, pyarrow.parquet
"""


def cpu_seconds(*arguments: str) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2])


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        write_data(Workload(np.full(60, 4), 0, 1, 16, 0, 8, 3), data := Path(scratch, "data.npz"))
        settings = {"data.path": data, "model.backbone": "none", "rounds": 20, "cohort_size": 20}
        train = "-m", "fedjax_dp", "train", *flags(settings)
        _, *pairs = [
            (cpu_seconds(*train, f"--workdir={scratch}/{i}"), cpu_seconds("-c", IMPORTS))
            for i in range(6)
        ]
    run, importing = (statistics.median(each) for each in zip(*pairs, strict=True))
    print(f"{run:.1f} s against {importing:.1f} s, which is {run / importing:.2f} times as much.")


if __name__ == "__main__":
    main()
