"""Times the host's side of FiLM rounds alone, to show whether it could keep an accelerator fed.

    python benchmarks/host.py

The device calls are taken out, and the block sizes are an accelerator's. The data is synthetic:
JPEGs of 1,000 users of FLAIR's sizes, of whom each quarter in turn trains for 2 epochs. Their first
turn decodes the images, and later ones find them in the pixel cache.
"""

import dataclasses
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from PIL import Image
from workloads import flair_sizes

from fedjax_dp.data.columns import EncodedImages
from fedjax_dp.data.pixels import CachedPixels
from fedjax_dp.data.store import ClientData
from fedjax_dp.engine.computation import Batching, Computation
from fedjax_dp.engine.executors.shared import SharedBatches
from fedjax_dp.engine.feeding import RowCache
from fedjax_dp.engine.hardware import Hardware
from fedjax_dp.engine.round import RoundDraws

USERS, EPOCHS, COHORTS, SIDE = 1000, 2, 4, 224


@dataclasses.dataclass(frozen=True)
class Accelerator(Hardware):
    """The CPU, with an accelerator's block sizes and this much room for rows."""

    row_cache_bytes: int = 0
    is_cpu = False


def users_with_photos(folder: Path) -> ClientData:
    sizes, rng = flair_sizes(USERS), np.random.default_rng(0)
    photo = Image.fromarray(rng.integers(256, size=(30, 40, 3), dtype=np.uint8)).resize((400, 300))
    photo.save(folder / "photo.jpg", quality=90)
    content, rows = (folder / "photo.jpg").read_bytes(), int(sizes.sum())
    (folder / "x.bin").write_bytes(content * rows)
    x = EncodedImages(folder / "x.bin", len(content) * np.arange(rows + 1))
    offsets, ids = np.cumsum([0, *sizes]), np.arange(USERS, dtype=np.uint64)
    y = np.zeros(rows, np.int32)
    return ClientData(CachedPixels(x, folder / "pixels"), y, rng.permutation(rows), offsets, ids)


def measure(name: str, users: ClientData, room: float, untimed: int, passes: int) -> None:
    """Prints a row for a device that has `room` for this share of the images.

    It times `passes` passes over all users, after `untimed` others.
    """
    hardware = Accelerator(tuple(jax.devices()[:1]), int(room * np.prod(users.x.shape)))
    computation = Computation(None, None, batching=Batching(16, EPOCHS))  # type: ignore[arg-type]
    executor = SharedBatches(
        computation, {}, hardware, hardware.useful_limits((SIDE, SIDE, 3), 1), 512
    )
    layout, key = executor.lay_out(users, USERS // COHORTS), np.zeros(2, np.uint32)
    cache = RowCache(users.x, hardware, layout[0].slots)

    def rows_sent(passes: int) -> int:
        cohorts = np.split(np.arange(USERS), COHORTS) * passes
        draws = (RoundDraws(0, t, own, key, key[None], False) for t, own in enumerate(cohorts))
        calls = executor.stream(users, layout, draws, cache)
        return sum(len(each.loaded[0]) for each in calls if each.loaded is not None)

    rows_sent(untimed)
    wall, cpu = time.perf_counter(), time.process_time()
    sent, steps = rows_sent(passes), passes * EPOCHS * len(users.rows)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"| {name} | {steps / wall:,.0f} | {steps / cpu:,.0f} | {EPOCHS * sent / steps:.2f} |")


def main() -> None:
    print("| Pixels | Example-steps a second | A CPU-second | Times an image is sent a round |")
    print("|---" * 4 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        users = users_with_photos(Path(scratch))
        measure("Decoded from JPEGs of 400 x 300, on their first use", users, 0.4, 0, 1)
        measure("Streamed from the pixel cache", users, 0.4, 1, 3)
        measure("Resident on the device", users, 2, 1, 3)


if __name__ == "__main__":
    main()
