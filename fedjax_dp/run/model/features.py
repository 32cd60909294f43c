"""The frozen-feature cache: a bare head without augmentation runs the backbone once per image.

    KEY/features.npy   float32 [N, D], a row for each row of the store's split
    KEY/state.json     format_version, how many rows are safely on disk, and their CRC-32

KEY names the pixels, the network, its layer, weights and type, and the preprocessing by content. A
change to any of them is a new entry, and a moved or repartitioned data set is the same one.
"""

import contextlib
import dataclasses
import os
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedjax_dp import files
from fedjax_dp.data.columns import Column
from fedjax_dp.engine.forward import Forward
from fedjax_dp.errors import InputError, log
from fedjax_dp.progress import progress_bar

FORMAT_VERSION = 1
_SAVE_SECONDS = 5.0


class Extractor(NamedTuple):
    """Maps images to the features of some layers, end to end, which have these `widths`."""

    forward: Forward
    widths: Sequence[int]


BuildExtractor = Callable[[tuple[int, ...]], Extractor]


def cached_features(
    x: Column, identities: Mapping[int, object], extractor: BuildExtractor
) -> dict[int, np.ndarray]:
    """Returns each layer's features [N, D] of x, memory-mapped. An interrupted extraction resumes.

    Args:
        x: the images.
        identities: by layer, all that its features depend on, in a form that JSON can hold.
        extractor: builds one for the layers that lack rows, if any do. They share one pass.
    """
    folders = {layer: _folder(identities[layer]) for layer in sorted(identities)}
    with contextlib.ExitStack() as stack:
        entries = {}
        for layer, folder in folders.items():
            stack.enter_context(files.locked(folder))
            folder.mkdir(exist_ok=True)
            if (entry := _Entry(folder, *_intact_rows(folder))).done < x.shape[0]:
                entries[layer] = entry
        if entries:
            _extract(x, extractor(tuple(entries)), list(entries.values()))
    paths = {layer: folder / "features.npy" for layer, folder in folders.items()}
    return {layer: np.asarray(np.load(path, mmap_mode="r")) for layer, path in paths.items()}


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


@dataclasses.dataclass
class _Entry:
    """One layer's features, while they are written."""

    folder: Path
    done: int
    checksum: int

    def append(self, rows: np.ndarray, total: int, saves: bool) -> None:
        path, content = self.folder / "features.npy", rows.tobytes()
        if self.done == 0:
            np.lib.format.open_memmap(path, "w+", np.float32, (total, rows.shape[1]))
            self.checksum = _header_checksum(self.folder)
        # Written through the file: on a full disk a write to a mapping would kill the process.
        with path.open("r+b") as file:
            file.seek(-(total - self.done) * rows[0].nbytes, os.SEEK_END)
            file.write(content)
        self.done, self.checksum = self.done + len(rows), zlib.crc32(content, self.checksum)
        if saves:
            files.sync([path])
            state = {"format_version": FORMAT_VERSION, "rows_done": self.done}
            files.write_json(self.folder / "state.json", state | {"checksum": self.checksum})


def _extract(x: Column, extractor: Extractor, entries: Sequence[_Entry]) -> None:
    done, total, saved = min(entry.done for entry in entries), x.shape[0], time.monotonic()
    with progress_bar("Extracting features", total, "image", done) as bar:
        for batch in extractor.forward({}, x, np.arange(done, total)):
            if not np.isfinite(batch).all():
                raise InputError(
                    "The backbone gives NaN or infinite features. Check model.weights."
                )
            end = done + len(batch)
            if saves := end == total or time.monotonic() - saved > _SAVE_SECONDS:
                saved = time.monotonic()
            parts = np.split(batch, np.cumsum(extractor.widths)[:-1], axis=1)
            for entry, part in zip(entries, parts, strict=True):
                if entry.done < end:
                    with files.writing(entry.folder):
                        entry.append(part[entry.done - done :], total, saves)
            done = end
            bar.update(len(batch))
