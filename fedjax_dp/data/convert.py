"""Streams a `Source` into the client store, checking every row on the way."""

import contextlib
import hashlib
import shutil
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from fedjax_dp import files, placeholders
from fedjax_dp.aliases import Json
from fedjax_dp.data import doubts, images, labels, store, users
from fedjax_dp.data.reading import Reading
from fedjax_dp.data.source import SPLITS, Chunk, Columns, Source, Where
from fedjax_dp.errors import InputError, explained
from fedjax_dp.progress import progress_bar

_MAX_NATIVE_PIXELS = 256 * 256  # Larger image files are shrunk before they go to the device.
_FREE_BYTES = 2**24  # Past this, decoded images are kept only while within twice their files' size.


def write_store(source: Source, folder: Path, reading: Reading) -> None:
    collector = labels.LabelCollector(source.class_names, reading.columns.format_1)
    writers: dict[str, _SplitWriter] = {}
    with contextlib.ExitStack() as stack:
        bar = stack.enter_context(progress_bar("Converting", source.rows, "row"))
        for chunk in _labelled(source.chunks, reading):
            if chunk.split not in writers:
                writers[chunk.split] = _SplitWriter(folder / chunk.split, stack, reading.columns)
            collector.add(chunk.split, chunk.y, chunk.where)
            writers[chunk.split].add(chunk)
            bar.update(len(chunk.y))
    if not writers:
        raise InputError(f"{source.name} holds no examples with labels.")
    for split in () if reading.columns.format_1 else collector.drop_unlabelled():
        reading.leave_out_unlabelled(split)
        del writers[split]
        shutil.rmtree(folder / split)
    classes, y = collector.finish()
    splits = {name: writers[name].finish(y[name]) for name in SPLITS if name in writers}
    kinds = {name: _input_kind(info) for name, info in splits.items()}
    if len(set(kinds.values())) > 1:
        found = ", ".join(f"{name} has {kind}" for name, kind in kinds.items())
        raise InputError(f"The splits of {source.name} do not match: {found}.")
    files.sync(path for name in splits for path in (folder / name).iterdir())
    reading.warnings += _doubts(classes, writers, reading.columns.bit_depth)
    meta = {"labels": classes._asdict(), "splits": splits, "notes": reading.notes()}
    files.write_json(folder / "meta.json", {"format_version": store.FORMAT_VERSION, **meta})


def _labelled(chunks: Iterable[Chunk], reading: Reading) -> Iterator[Chunk]:
    """Leaves out a validation or test split in which every label is missing or negative."""

    def lacking(cell: object) -> bool:
        return labels.is_blank(cell) or (
            isinstance(cell, int | float | np.number) and bool(cell < 0)
        )

    bare: dict[str, str] = {}  # Split -> the first place without a label.
    labelled = set()
    for chunk in (chunk for chunk in chunks if len(chunk.y)):
        cells = chunk.y.flat if isinstance(chunk.y, np.ndarray) else chunk.y
        if chunk.split != "train" and all(map(lacking, cells)):
            bare.setdefault(chunk.split, chunk.where(0))
        else:
            labelled.add(chunk.split)
            yield chunk
        if chunk.split in bare and chunk.split in labelled:
            raise InputError(
                f"{bare[chunk.split]}: the label is missing or negative. Remove such rows."
            )
    for split in bare:
        reading.leave_out_unlabelled(split)


def _doubts(
    classes: labels.Labels, writers: dict[str, "_SplitWriter"], bit_depth: int
) -> Iterator[str]:
    if not classes.declared:
        yield from doubts.about_classes(classes.names)
    if "train" in writers:
        yield from doubts.about_users(writers["train"].rows_by_user())
    if (brightest := max(writer.brightest for writer in writers.values())) >= 0:
        peaks = [peak for writer in writers.values() for peak in writer.deep_peaks]
        yield from doubts.about_pixels(brightest, peaks, bit_depth)


def _input_kind(info: Json) -> str:
    return f"{info['shape'][1]} features" if info["dtype"] == "float32" else "images"


class _SplitWriter:
    """Writes one split.

    Image files are written both as they are and decoded, for as long as they have one shape and
    decoding takes little more space. If that holds to the end, the decoded copy is kept. Digests
    are of the pixels either way, so a file's format cannot change a run.
    """

    def __init__(self, folder: Path, stack: contextlib.ExitStack, how: Columns) -> None:
        folder.mkdir()
        self._folder, self._how = folder, how
        self.brightest = -1  # Of all pixels, once there are any.
        self.deep_peaks: list[int] = []  # Of each 16-bit image.
        self._array_file = stack.enter_context((folder / "arrays").open("wb"))
        self._encoded_file = stack.enter_context((folder / "encoded").open("wb"))
        self._file_sizes: list[int] = []
        self._row_type: tuple[str, tuple[int, ...]] | None = None  # The first dtype and shape.
        self._uniform = self._keeps_arrays = True
        self._value_hash, self._shape_hash = hashlib.sha256(), hashlib.sha256()
        self._checksums: list[int] = []
        self._rows = 0
        self._anonymous = False
        self._numberings = {"client": labels.Numbering(), "coarse": labels.Numbering()}
        self._columns: dict[str, list[np.ndarray]] = {}

    def add(self, chunk: Chunk) -> None:
        ids = {"client": chunk.client, "coarse": chunk.coarse}
        if chunk.split != "train":  # Scoring needs no users, so blank ids are no error there.
            self._anonymous |= chunk.client is None or any(map(labels.is_blank, chunk.client))
            if self._anonymous:
                ids["client"] = None
                self._columns.pop("client", None)
        present = {name: values for name, values in ids.items() if values is not None}
        encoded = isinstance(chunk.x, list)
        if self._rows and (set(present) != set(self._columns) or encoded != bool(self._file_sizes)):
            raise InputError(f"{chunk.where(0)}: the columns differ from those of earlier rows.")
        for name, values in present.items():
            what = "user id" if name == "client" else "coarse label"
            numbers = self._numberings[name](
                labels.as_text(values, what, chunk.where, self._how.format_1)
            )
            self._columns.setdefault(name, []).append(numbers)
        if isinstance(chunk.x, list):
            self._add_files(chunk.x, chunk.where)
        else:
            self._add_array(chunk.x, chunk.where)
        self._rows += len(chunk.y)

    def _add_files(self, contents: list[bytes], where: Where) -> None:
        for row, content in enumerate(contents):
            fix = "." if placeholders.described(content) else ". Replace or remove it."
            with explained(where(row), InputError, end=fix):
                pixels, peak = images.decode_with_peak(content, self._how.bit_depth)
            self.brightest = max(self.brightest, int(pixels.max()))
            if peak is not None:
                self.deep_peaks.append(peak)
            self._encoded_file.write(content)
            self._file_sizes.append(len(content))
            self._row_type = self._row_type or ("uint8", pixels.shape)
            self._value_hash.update(pixels.data)
            self._checksums.append(zlib.crc32(pixels.data))
            self._shape_hash.update(str(pixels.shape).encode())
            small = pixels.size <= 3 * _MAX_NATIVE_PIXELS
            self._uniform &= small and pixels.shape == self._row_type[1]
            room = max(_FREE_BYTES, 2 * self._encoded_file.tell())
            self._keeps_arrays &= self._uniform and self._array_file.tell() <= room
            if self._keeps_arrays:
                self._array_file.write(pixels.data)

    def _add_array(self, x: np.ndarray, where: Where) -> None:
        if x.ndim == 2:
            with np.errstate(over="ignore"):
                x = x.astype(np.float32, copy=False)
            if (wrong := np.flatnonzero(~np.isfinite(x).all(axis=1))).size:
                raise InputError(
                    f"{where(wrong[0])}: a feature is NaN, infinite or too large for float32."
                )
        self._row_type = self._row_type or (x.dtype.name, x.shape[1:])
        if x.shape[1:] != self._row_type[1] or x.size == 0:
            raise InputError(
                f"{where(0)}: the input has the shape {x.shape[1:]}. All rows of a split need "
                f"one shape that is not empty; the first has {self._row_type[1]}."
            )
        x = np.ascontiguousarray(x)
        if x.ndim > 2:
            self.brightest = max(self.brightest, int(x.max()))
        self._value_hash.update(x.data)
        self._checksums += [zlib.crc32(row.data) for row in x] if "client" in self._columns else []
        self._array_file.write(x.data)

    def rows_by_user(self) -> dict[str, int]:
        if "client" not in self._columns:
            return {}
        counts = np.bincount(np.concatenate(self._columns["client"])).tolist()
        return dict(zip(self._numberings["client"].index, counts, strict=True))

    def finish(self, y: np.ndarray) -> Json:
        """Writes the small columns, and returns the split's entry in meta.json."""
        assert self._row_type is not None
        columns = {name: np.concatenate(parts) for name, parts in self._columns.items()} | {"y": y}
        keep, drop = ("arrays", "encoded") if self._keeps_arrays else ("encoded", "arrays")
        (self._folder / keep).rename(self._folder / "x.bin")
        (self._folder / drop).unlink()
        for name, values in columns.items():
            np.save(self._folder / f"{name}.npy", values)
        dtype, shape = self._row_type if self._uniform else (self._shape_hash.hexdigest(), ())
        info: Json = {"dtype": dtype, "shape": [self._rows, *shape]}
        x_digest = files.digest([info, self._value_hash.hexdigest()])
        if not self._keeps_arrays:
            np.save(self._folder / "x_ends.npy", np.cumsum([0, *self._file_sizes], dtype=np.int64))
            info |= {"dtype": "encoded", "bit_depth": self._how.bit_depth}
        digests = {name: files.file_digest(self._folder / f"{name}.npy") for name in columns}
        return info | {
            "columns": sorted(columns),
            "identities": self._write_identities(y) if "client" in columns else [],
            "x_digest": x_digest,
            "digest": files.digest([x_digest, digests]),
        }

    def _write_identities(self, y: np.ndarray) -> list[str]:
        """Saves keys of users and rows that do not depend on their order. Returns their names."""
        label_keys = y if y.ndim == 1 else [zlib.crc32(row.data) for row in y]
        texts = self._numberings["client"].index
        identities = {
            "user_ids": users.hashed(text.encode(errors="surrogatepass") for text in texts),
            "row_keys": np.array(self._checksums, "u8") << 32 | np.array(label_keys, "u8"),
        }
        for name, values in identities.items():
            np.save(self._folder / f"{name}.npy", values)
        return list(identities)
