"""Times a head, ResNet-18 FiLM and ViT-B FiLM on whatever device JAX finds.

    python benchmarks/accelerator.py [--small]

It needs no network: the weights are random, and the data is synthetic, with users of FLAIR's sizes.
Each row also checks its executor against vmapped users, and a mismatch ends with status 1.
`--small` shrinks everything for a CPU, to show that the command works; its figures mean nothing.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from workloads import Workload, flair_sizes, write_data

from fedjax_dp import Backbone
from fedjax_dp.engine import hardware
from fedjax_dp.engine import round as rounds
from fedjax_dp.engine.executors.vmapped import VmappedUsers
from fedjax_dp.models import resnet, transformer, vit
from fedjax_dp.models.backbone import unflatten, variable_shapes
from fedjax_dp.run import build
from fedjax_dp.run.model.workloads import training_limits
from fedjax_dp.run.settings import checked_config
from fedjax_dp.tools.dry_run import time_stage

ROWS = ["head float32"] + [
    f"{m} {t}" for m in ("resnet18", "vit_b16") for t in ("float32", "bfloat16")
]
# Relative. An accelerator's float32 products round as TF32 or bfloat16 by default.
TOLERANCE = {"float32": 0.02, "bfloat16": 0.2}
EPOCHS, BATCH_SIZE, CLASSES = 2, 16, 17


class Case(NamedTuple):
    """`flops` is for one example in one step of the plain algorithm, forward and backward."""

    backbone: Backbone | None
    work: Workload
    flops: float


def random_backbone(module: resnet.ResNet | transformer.VisionTransformer, side: int) -> Backbone:
    rng = np.random.default_rng(0)

    def variable(path: str, shape: tuple[int, ...]) -> np.ndarray:
        if path.endswith("kernel"):
            return rng.standard_normal(shape, np.float32) / np.float32(np.prod(shape[:-1]) ** 0.5)
        return np.full(shape, path.endswith(("scale", "var")), np.float32)

    variables = {path: variable(path, s) for path, s in variable_shapes(module, side).items()}
    return Backbone(module, unflatten(variables), r"(.*/)?(bn[12]|norm[12]?)/(scale|bias)")


def case(model: str, small: bool, on_cpu: bool) -> Case:
    if model == "head":
        users, width = (40, 16) if small else (41_131, 768)
        sizes = np.minimum(flair_sizes(users), 4 if small else 512)
        work = Workload(sizes, users // 8, EPOCHS, BATCH_SIZE, 0, width, CLASSES, True)
        return Case(None, work, 4 * width * CLASSES)
    side, sizes = (16, np.full(8, 2)) if small else (224, flair_sizes(400))
    work = Workload(
        sizes, len(sizes) // 2, EPOCHS, BATCH_SIZE, 0, side, CLASSES, True, "custom", "film"
    )
    if model == "resnet18":  # 1.81e9 multiply-adds at 224 px.
        return Case(random_backbone(resnet.ResNet(), side), work, 4 * 1.81e9 * (side / 224) ** 2)
    arch = transformer.Architecture(width=16, heads=2, patch=8, depth=2) if small else vit.VIT_B16
    tokens = (side // arch.patch) ** 2 + 1
    # Frozen weights need one product for the gradient, and attention two.
    flops = arch.depth * tokens * arch.width * (4 * 12 * arch.width + 6 * 2 * tokens)
    return Case(
        random_backbone(transformer.VisionTransformer(arch, on_cpu=on_cpu), side), work, flops
    )


def matmul_rate(dtype: str, side: int) -> float:
    """The FLOP/s of one large product on one device."""
    x = jax.random.normal(jax.random.key(0), (side, side), dtype)
    product = jax.jit(jax.numpy.matmul)
    times = timeit.repeat(lambda: product(x, x).block_until_ready(), number=1, repeat=8)
    return 2 * side**3 / min(times)


def set_up(chosen: Case, dtype: str, data: Path, **changes: object) -> build.Setup:
    work = chosen.work
    write_data(work, data)
    settings = {
        "data.path": data,
        "model": {"backbone": work.backbone, "tune": work.tune, "dtype": dtype},
        "model.image_size": work.inputs if chosen.backbone else 224,
        "rounds": 10**4,
        "cohort_size": work.cohort_size,
        "client": {"epochs": EPOCHS, "batch_size": BATCH_SIZE},
        "privacy.noise_multiplier": 1,
    }
    config = checked_config(settings | changes, chosen.backbone)
    return build.set_up(config, build.load_data(config), hardware.find(), chosen.backbone)


def job_of(setup: build.Setup) -> rounds.Job:
    member = build.member_of(setup.config, build.make_plan(setup.config, setup.data), "benchmark")
    return build.make_job(setup, [member], 0)


def disagreement(chosen: Case, dtype: str, data: Path) -> float:
    """The relative difference of the updates, in one round of four users without noise."""
    few = chosen._replace(work=chosen.work._replace(sizes=np.full(4, 2), cohort_size=4))
    exact = {
        "privacy": {"sampling": "full", "noise_multiplier": 0},
        "server": {"optimizer": "sgd", "learning_rate": 100},
    }
    setup = set_up(few, dtype, data, rounds=1, **exact)
    job, model, machine = job_of(setup), setup.whole.model, setup.hardware
    limits = training_limits(setup.whole, machine)
    (fast,) = job.placements
    plain = VmappedUsers(fast.executor.computation, model.frozen, machine, limits, 512)
    vmapped = fast._replace(executor=plain, layout=plain.lay_out(fast.users, 4))
    updates = []
    for each in (job, job._replace(placements=[vmapped])):
        (result,) = rounds.run_rounds(each, rounds.initial_state(each, model.params))
        after = jax.device_get(result.state().params)
        updates.append(np.concatenate([(after[k][0] - v).ravel() for k, v in model.params.items()]))
    return float(np.linalg.norm(updates[0] - updates[1]) / np.linalg.norm(updates[1]))


def measure(row: str, small: bool) -> bool:
    """Prints the row, and returns whether its executor agrees with vmapped users."""
    (model, dtype), machine = row.split(), hardware.find()
    chosen = case(model, small, machine.is_cpu)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FEDJAX_DP_CACHE"] = scratch
        setup = set_up(chosen, dtype, Path(scratch, "timed.npz"))
        job, params = job_of(setup), setup.params
        timing = time_stage(job, params, 0, rounds=3 if small else 2000, seconds=10)
        peak, error = machine.peak_bytes(), disagreement(chosen, dtype, Path(scratch, "few.npz"))
    rate = len(machine.devices) * matmul_rate(dtype, 256 if small else 8192)
    users = chosen.work.cohort_size / timing.per_round
    share = users * chosen.work.sizes.mean() * EPOCHS * chosen.flops / rate
    print(
        f"| {model} | {dtype} | {machine.devices[0].device_kind} x {len(machine.devices)} "
        f"| {type(job.placements[0].executor).__name__} | {users:,.0f} | {timing.compiling:.0f} "
        f"| {peak / 1e6:,.0f} | {share:.1%} of {rate / 1e12:.3g} | {error:.0e} |",
        flush=True,
    )
    return error < TOLERANCE[dtype]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--row", choices=ROWS, help="only this one, without the heading")
    options = parser.parse_args()
    if options.row:
        return int(not measure(options.row, options.small))
    print(
        "| Model | Type | Devices | Executor | Users a second | Compile, s | Peak MB "
        "| Share of matmul TFLOP/s | Against vmapped |\n" + "|---" * 9 + "|",
        flush=True,
    )
    if options.small:
        return int(not all([measure(row, small=True) for row in ROWS]))  # noqa: C419
    # A process for each row, since a device's peak memory cannot be reset.
    statuses = [subprocess.call([sys.executable, __file__, "--row", row]) for row in ROWS]
    return int(any(statuses))


if __name__ == "__main__":
    sys.exit(main())
