"""Streams a `Source` into the client store, checking every row on the way."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_dp import files
from fedjax_dp.data import images, labels, store
from fedjax_dp.data.source import SPLITS, Chunk, Source
from fedjax_dp.errors import InputError
from fedjax_dp.progress import progress_bar

_MAX_DECODED_PIXELS = 64 * 64  # Larger images stay encoded, so the store is no larger than they.


def write_store(source: Source, folder: Path) -> None:
    collector = labels.LabelCollector(source.class_names)
    writers: dict[str, _SplitWriter] = {}
    with contextlib.ExitStack() as stack:
        bar = stack.enter_context(progress_bar("Converting", source.rows, "row"))
        for chunk in source.chunks:
            if len(chunk.y) == 0:
                continue
            if chunk.split not in writers:
                writers[chunk.split] = _SplitWriter(folder / chunk.split, stack)
            collector.add(chunk.split, chunk.y, chunk.where)
            writers[chunk.split].add(chunk)
            bar.update(len(chunk.y))
    if "train" not in writers:
        raise InputError(f"{source.name} has no training examples.")
    class_names, multi_label, y = collector.finish()
    splits = {name: writers[name].finish(y[name]) for name in SPLITS if name in writers}
    kinds = {name: _kind(info) for name, info in splits.items()}
    if len(set(kinds.values())) > 1:
        found = ", ".join(f"{name} has {kind}" for name, kind in kinds.items())
        raise InputError(f"The splits of {source.name} do not match: {found}.")
    for path in folder.glob("*/*"):
        with path.open("r+b") as file:
            os.fsync(file.fileno())
    meta = {"class_names": class_names, "multi_label": multi_label, "splits": splits}
    files.write_json(folder / "meta.json", {"format_version": store.FORMAT_VERSION, **meta})


def _kind(info: dict[str, Any]) -> str:
    return f"{info['shape'][1]} features" if info["dtype"] == "float32" else "images"


class _SplitWriter:
    """Writes one split.

    Image files are written both as they are and decoded, for as long as they are small and of one
    size. If that holds to the end, the decoded copy is the one that is kept.
    """

    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        folder.mkdir()
        self._folder = folder
        self._arrays = stack.enter_context((folder / "arrays").open("wb"))
        self._encoded = stack.enter_context((folder / "encoded").open("wb"))
        self._lengths: list[int] = []
        self._row_type: tuple[str, tuple[int, ...]] | None = None
        self._uniform = True
        self._rows = 0
        self._numberings = {"client": labels.Numbering(), "coarse": labels.Numbering()}
        self._columns: dict[str, list[np.ndarray]] = {}

    def add(self, chunk: Chunk) -> None:
        ids = {"client": chunk.client, "coarse": chunk.coarse}
        present = {name: values for name, values in ids.items() if values is not None}
        encoded = isinstance(chunk.x, list)
        if self._rows and (set(present) != set(self._columns) or encoded != bool(self._lengths)):
            raise InputError(f"{chunk.where(0)}: the columns differ from those of earlier rows.")
        for name, values in present.items():
            what = "user id" if name == "client" else "coarse label"
            numbers = self._numberings[name](labels.as_text(values, what, chunk.where))
            self._columns.setdefault(name, []).append(numbers)
        if isinstance(chunk.x, list):
            self._add_files(chunk.x, chunk.where)
        else:
            self._add_array(chunk.x, chunk.where)
        self._rows += len(chunk.y)

    def _add_files(self, contents: list[bytes], where: Callable[[int], str]) -> None:
        for row, content in enumerate(contents):
            try:
                pixels = images.decode(content)
            except InputError as error:
                raise InputError(f"{where(row)}: {error}. Replace or remove it.") from error
            self._encoded.write(content)
            self._lengths.append(len(content))
            self._row_type = self._row_type or ("uint8", pixels.shape)
            small = pixels.shape[0] * pixels.shape[1] <= _MAX_DECODED_PIXELS
            self._uniform = self._uniform and small and pixels.shape == self._row_type[1]
            if self._uniform:
                self._arrays.write(pixels.tobytes())

    def _add_array(self, x: np.ndarray, where: Callable[[int], str]) -> None:
        if x.ndim == 2:
            with np.errstate(over="ignore"):
                x = x.astype(np.float32, copy=False)
            wrong = np.flatnonzero(~np.isfinite(x).all(axis=1))
            if wrong.size:
                raise InputError(
                    f"{where(wrong[0])}: a feature is NaN, infinite or too large for float32."
                )
        self._row_type = self._row_type or (x.dtype.name, x.shape[1:])
        if x.shape[1:] != self._row_type[1] or x.size == 0:
            raise InputError(
                f"{where(0)}: the input has the shape {x.shape[1:]}. All rows of a split need "
                f"one shape that is not empty; the first has {self._row_type[1]}."
            )
        self._arrays.write(np.ascontiguousarray(x).data)

    def finish(self, y: np.ndarray) -> dict[str, Any]:
        """Writes the small columns, and returns the split's entry in meta.json."""
        assert self._row_type is not None
        columns = {name: np.concatenate(parts) for name, parts in self._columns.items()} | {"y": y}
        keep, drop = ("arrays", "encoded") if self._uniform else ("encoded", "arrays")
        (self._folder / keep).rename(self._folder / "x.bin")
        (self._folder / drop).unlink()
        dtype, shape = self._row_type if self._uniform else ("encoded", ())
        if not self._uniform:
            columns["x_ends"] = np.cumsum([0, *self._lengths], dtype=np.int64)
        for name, values in columns.items():
            np.save(self._folder / f"{name}.npy", values)
        info: dict[str, Any] = {"dtype": dtype, "shape": [self._rows, *shape]}
        x_digest = files.digest([info, files.file_digest(self._folder / "x.bin")])
        digests = {name: files.file_digest(self._folder / f"{name}.npy") for name in columns}
        return info | {
            "columns": sorted(columns),
            "x_digest": x_digest,
            "digest": files.digest([x_digest, digests]),
        }
