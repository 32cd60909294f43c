"""The frozen-feature cache: a bare head without augmentation runs the backbone once per image.

    KEY/features.npy   float32 [N, D], a row for each row of the store's split
    KEY/state.json     format_version, how many rows are safely on disk, and their CRC-32

KEY names the pixels, the network, its weights, its type and the preprocessing by content. A change
to any of them is a new entry, and a moved or repartitioned data set is the same one.
"""

import os
import time
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from fedjax_dp import files
from fedjax_dp.data.columns import Column
from fedjax_dp.engine.forward import Forward
from fedjax_dp.errors import InputError, log
from fedjax_dp.progress import progress_bar

FORMAT_VERSION = 1
_SAVE_SECONDS = 5.0


def cached_features(x: Column, identity: object, forward: Callable[[], Forward]) -> np.ndarray:
    """Returns the features [N, D] of x, memory-mapped. An interrupted extraction resumes.

    Args:
        x: the images.
        identity: everything that the features depend on, in a form that JSON can hold.
        forward: builds the extractor. It is called only if rows are missing.
    """
    folder = _folder(identity)
    with files.locked(folder):
        folder.mkdir(exist_ok=True)
        done, checksum = _intact_rows(folder)
        if done < x.shape[0]:
            with files.writing(folder):
                _extract(x, forward(), folder, done, checksum)
    return np.asarray(np.load(folder / "features.npy", mmap_mode="r"))


def rows_missing(x: Column, identity: object) -> int:
    return x.shape[0] - _intact_rows(_folder(identity))[0]


def _folder(identity: object) -> Path:
    return files.cache_dir("features") / files.digest([FORMAT_VERSION, identity])[:32]


def _intact_rows(folder: Path) -> tuple[int, int]:
    """Returns how many rows are on the disk as they were written, and their checksum."""
    if not (folder / "state.json").exists():
        return 0, 0
    try:
        state = files.read_json(folder / "state.json")
        rows = np.load(folder / "features.npy", mmap_mode="r")[: state["rows_done"]]
        checksum = zlib.crc32(rows.data, _header_checksum(folder))
        if "checksum" not in state:  # An entry without one is checked from now on.
            files.write_json(folder / "state.json", state | {"checksum": checksum})
        elif checksum != state["checksum"]:
            raise ValueError("their checksum is wrong")
    except Exception as error:  # NumPy passes on whatever parsing a damaged header raises.
        log.warning("Extracting again, since the features in %s are damaged: %s", folder, error)
        (folder / "state.json").unlink(missing_ok=True)
        return 0, 0
    return len(rows), checksum


def _header_checksum(folder: Path) -> int:
    with (folder / "features.npy").open("rb") as file:
        return zlib.crc32(file.readline())


def _extract(x: Column, forward: Forward, folder: Path, done: int, checksum: int) -> None:
    path, total = folder / "features.npy", x.shape[0]
    saved = time.monotonic()
    with progress_bar("Extracting features", total, "image", done) as bar:
        for batch in forward({}, x, np.arange(done, total)):
            if not np.isfinite(batch).all():
                raise InputError(
                    "The backbone gives NaN or infinite features. Check model.weights."
                )
            if done == 0:
                np.lib.format.open_memmap(path, "w+", np.float32, (total, batch.shape[1]))
                checksum = _header_checksum(folder)
            # Written through the file: on a full disk a write to a mapping would kill the process.
            with path.open("r+b") as file:
                file.seek(-(total - done) * batch[0].nbytes, os.SEEK_END)
                file.write(batch.tobytes())
                done, checksum = done + len(batch), zlib.crc32(batch.tobytes(), checksum)
                if done == total or time.monotonic() - saved > _SAVE_SECONDS:
                    file.flush()
                    os.fsync(file.fileno())
                    state = {"format_version": FORMAT_VERSION, "rows_done": done}
                    files.write_json(folder / "state.json", state | {"checksum": checksum})
                    saved = time.monotonic()
            bar.update(len(batch))
