"""Times the rows of `speed.py`, and larger ones that fill a GPU, on whatever device JAX finds.

    python benchmarks/accelerator.py [ROW ...] [--at_once N]

It needs no network: the weights are random, and the data is synthetic. Each row has a process of
its own. N of them compile at once, and are then timed in turn while the others wait. A row with a
fast executor is also checked against vmapped users, and a mismatch ends with status 1.
"""

import argparse
import contextlib
import functools
import json
import os
import secrets
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path
from subprocess import PIPE
from typing import Any
from unittest import mock

import jax
import numpy as np
import side_ours
from measuring import report
from workloads import EXTRACTIONS, WORKLOADS, flair_sizes, settings, write_data

from fedjax_dp.engine import hardware
from fedjax_dp.engine.executors.vmapped import VmappedUsers
from fedjax_dp.engine.round import Job, draw_round, initial_state, settings_for, sum_cohort
from fedjax_dp.models import checkpoints, hub
from fedjax_dp.models.backbone import unflatten
from fedjax_dp.run import build
from fedjax_dp.run.model.workloads import extractor, training_limits
from fedjax_dp.run.settings import checked_config
from fedjax_dp.tools.dry_run import time_stage

_FILM = WORKLOADS["film_224"]._replace(sizes=flair_sizes(400), cohort_size=200)
_IMAGES = EXTRACTIONS["extract_bf16"]._replace(sizes=np.full(512, 4))
ROWS = WORKLOADS | EXTRACTIONS
ROWS |= {
    "head_flair_large": WORKLOADS["head_flair"]._replace(
        sizes=flair_sizes(41_131), cohort_size=5000
    ),
    "film_224_large": _FILM,
    "film_224_large_bf16": _FILM._replace(dtype="bfloat16"),
    "vit_film_large": _FILM._replace(backbone="vit_b16"),
    "vit_film_large_bf16": _FILM._replace(backbone="vit_b16", dtype="bfloat16"),
    "extract_large_bf16": _IMAGES,
}
# Relative. An accelerator's float32 products round as TF32 or bfloat16 by default.
TOLERANCE = {"float32": 0.02, "bfloat16": 0.2}
COLUMNS = (
    "| Work | Device | ms a round or image | Examples a second | Compile, s | Peak MB | Error |"
)
_MOST_ROUNDS, _SECONDS = 2000, 2.0  # After the first round, timing ends at whichever comes first.


def random_variables(
    file: Path, tensors: object, shapes: dict[str, tuple[int, ...]], *_: object
) -> dict[str, Any]:
    """Stands in for the import of a checkpoint."""
    rng, variables = np.random.default_rng(0), {}
    for path, shape in shapes.items():
        if path.endswith("kernel"):
            deviation = np.float32(np.prod(shape[:-1]) ** -0.5)
            variables[path] = deviation * rng.standard_normal(shape, np.float32)
        else:
            variables[path] = np.full(shape, path.endswith(("scale", "var")), np.float32)
    return unflatten(variables)


def disagreement(setup: build.Setup, job: Job) -> float | None:
    """Gives the relative difference from vmapped users, in the sum over the four smallest users."""
    (fast,), model = job.placements, setup.whole.model
    if type(fast.executor) is VmappedUsers:
        return None
    limits = training_limits(setup.whole, setup.hardware)
    plain = VmappedUsers(fast.executor.computation, model.frozen, setup.hardware, limits, 512)
    vmapped = fast._replace(executor=plain, layout=plain.lay_out(fast.users, 4))
    draws = draw_round(job, 0)._replace(cohort=np.sort(np.argsort(fast.users.sizes)[:4]))
    given = initial_state(job, model.params), settings_for(job, 0), draws
    sums = (sum_cohort(placement, *given).contribution.vector for placement in (fast, vmapped))
    ours, theirs = (np.concatenate([np.ravel(x) for x in jax.tree.leaves(s)]) for s in sums)
    return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))


def timer_of(name: str, data: Path) -> tuple[Callable[[], float], Callable[[], float | None]]:
    """Returns functions that give the seconds of a round or an image, and the row's error."""
    work = ROWS[name]
    if work.as_function:
        return side_ours.round_timer(work._replace(rounds=10), data), lambda: None
    config = checked_config(settings(work, data) | {"rounds": _MOST_ROUNDS + 1})
    machine = hardware.start(config.engine, config.trains_on_images)
    setup = build.set_up(config, build.load_data(config), machine)
    if name.startswith("extract"):
        assert setup.network
        forward, images = extractor(setup.network, setup.hardware), np.load(data)["train_x"]
        rows = np.arange(len(images))
        seconds = timeit.Timer(lambda: list(forward({}, images, rows))).timeit
        return lambda: seconds(1) / len(rows), lambda: None
    member = build.member_of(config, build.make_plan(config, setup.data), "")
    job = build.make_job(setup, [member], secrets.randbits(256))
    timing = functools.partial(time_stage, job, setup.params, 0, _MOST_ROUNDS, _SECONDS)
    return lambda: timing().per_round, functools.partial(disagreement, setup, job)


def work_on(name: str, folder: Path) -> None:
    """Compiles a row and checks it, and then times it when it is this process's turn."""
    write_data(ROWS[name], folder / "data.npz")
    compiling: list[float] = []

    def listen(event: str, duration_secs: float, **kwargs: Any) -> None:
        if event == "/jax/core/compile/backend_compile_duration":
            compiling.append(duration_secs)

    jax.monitoring.register_event_duration_secs_listener(listen)
    with (
        mock.patch.object(hub, "locate", Path),
        mock.patch.multiple(checkpoints, read_tensors=lambda file: {}),
        mock.patch.multiple(checkpoints, import_strictly=random_variables),
    ):
        timer, error = timer_of(name, folder / "data.npz")
    timer()
    report(compiling=sum(compiling), peak=hardware.find().peak_bytes(), error=error())
    report(seconds=timer(), device=jax.devices()[0].device_kind)


def measure(names: list[str]) -> bool:
    """Prints some rows, and returns whether all ran and agree with vmapped users."""
    with contextlib.ExitStack() as stack:
        workers = []
        for name in names:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            given = {"FEDJAX_DP_CACHE": folder, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
            command = [sys.executable, __file__, name, "--in_folder", folder]
            worker = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, env=os.environ | given)
            workers.append(stack.enter_context(worker))
        lines = [worker.stdout.readline() for worker in workers if worker.stdout]
        passed = all(lines)
        for name, worker, line in zip(names, workers, lines, strict=True):
            timed = worker.communicate(b"\n")[0]
            if not timed:
                print(f"| {name} | failed |", flush=True)
                passed = False
                continue
            row, work = json.loads(line) | json.loads(timed), ROWS[name]
            steps = work.epochs * work.cohort_size * work.sizes.mean()
            rate = (1 if name.startswith("extract") else steps) / row["seconds"]
            error = "" if row["error"] is None else f"{row['error']:.0e}"
            passed &= (row["error"] or 0) < TOLERANCE[work.dtype]
            print(
                f"| {name} | {row['device']} | {1e3 * row['seconds']:,.2f} | {rate:,.0f} "
                f"| {row['compiling']:.0f} | {row['peak'] / 1e6:,.0f} | {error} |",
                flush=True,
            )
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"of {', '.join(ROWS)}; default: all")
    parser.add_argument("--at_once", type=int, default=max(1, (os.cpu_count() or 1) // 2))
    parser.add_argument("--in_folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"unknown rows: {', '.join(unknown)}")
    if options.in_folder:
        work_on(options.rows[0], options.in_folder)
    print(f"{COLUMNS}\n" + "|---" * COLUMNS.count(" |") + "|", flush=True)
    names = options.rows or list(ROWS)
    groups = -(-len(names) // options.at_once)  # Every group gets only a share of the large rows.
    passed = [measure(names[first::groups]) for first in range(groups)]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
