"""Tables in memory, whose inputs may be Python objects. Each is read as its file would be.

A table of paths is a manifest, relative to the working folder. Any other is read like Parquet.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pyarrow as pa
from PIL import Image

from fedjax_dp import files
from fedjax_dp.data import images
from fedjax_dp.data.readers import arrow, manifest
from fedjax_dp.data.readers.table import find_column, plain
from fedjax_dp.data.reading import Reading
from fedjax_dp.data.source import Source, Where, is_missing, rows_of, text_of
from fedjax_dp.errors import InputError, explained, some

_BATCH_ROWS = 256
_Cells: TypeAlias = pa.ChunkedArray | np.ndarray | list[object]


class _Frame:
    """Named columns of one length, from any library. `metadata` is Arrow's, with class names."""

    def __init__(self, name: str, split: str | None, table: object) -> None:
        self.name, self.split, self.metadata = name, split, None
        if hasattr(table, "with_format"):  # A Hugging Face Dataset. Its images stay encoded.
            table = table.with_format("arrow")[:]
        if hasattr(table, "reset_index") and any(table.index.names):  # type: ignore[attr-defined]
            table = table.reset_index()  # An index with a name is a column in its file too.
        if hasattr(table, "items"):  # A dict, or pandas, whose Python objects Arrow would refuse.
            pairs = list(table.items())
        elif isinstance(table, Sequence) and all(isinstance(row, Mapping) for row in table):
            keys = dict.fromkeys(key for row in table for key in row)
            pairs = [(key, [row.get(key) for row in table]) for key in keys]
        elif hasattr(table, "__arrow_c_stream__"):
            with explained(f"{name} is not a table", pa.ArrowException, TypeError):
                whole = pa.table(table)
            pairs = list(zip(whole.column_names, whole.columns, strict=True))
            self.metadata = whole.schema.metadata
        else:
            raise InputError(
                f"{name} cannot be a {type(table).__name__}. Give a dict with train_x and train_y, "
                "a table with columns of inputs and labels, or a dict of such tables by split."
            )
        self.columns = {str(key): _cells(f"{name}: {key!r}", column) for key, column in pairs}
        if len(self.columns) < len(pairs):
            raise InputError(f"{name} has two columns of one name. Remove one.")
        lengths = {key: len(cells) for key, cells in self.columns.items()}
        if len(set(lengths.values())) > 1:
            found = some((f"{key} has {length}" for key, length in lengths.items()), 20)
            raise InputError(f"{name}: the numbers of rows differ: {found}.")
        self.rows = max(lengths.values(), default=0)
        if not self.rows:
            raise InputError(f"{name} is empty. Fill it or leave it out.")


def read(name: str, tables: Sequence[tuple[str, str | None, object]], reading: Reading) -> Source:
    """`tables` has the name, the split (if that is known) and the content of each."""
    frames = [_Frame(*table) for table in tables]
    pairs = [(frame, _input_column(frame, reading.columns.input)) for frame in frames]
    if all(_is_manifest(*pair) for pair in pairs):
        reading.note(format="a table of image paths")
        return manifest.read(name, manifest.listed_in([_as_listing(*p) for p in pairs], reading))
    reading.note(format="a table")
    return arrow.read(name, [_as_arrow(*p, reading.columns.bit_depth) for p in pairs], reading)


def _cells(name: str, column: object) -> _Cells:
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return pa.chunked_array([column]) if isinstance(column, pa.Array) else column
    if getattr(column, "ndim", 0) > 1:
        return np.asarray(column)
    if isinstance(column, str | bytes | Mapping) or not isinstance(column, Iterable):
        raise InputError(f"{name} must be a column of cells, not a {type(column).__name__}.")
    return column.tolist() if hasattr(column, "tolist") else list(column)


def _objects(cells: _Cells) -> list:
    return cells.to_pylist() if isinstance(cells, pa.ChunkedArray) else list(cells)


def _input_column(frame: _Frame, chosen: str) -> str:
    """By its name, or else the one with images, or else the one that is named like paths."""

    def is_image(cell: object) -> bool:
        embedded = isinstance(cell, Mapping) and "bytes" in cell
        return embedded or isinstance(cell, Image.Image | bytes) or getattr(cell, "ndim", 0) > 1

    names = list(frame.columns)
    pictures = [name for name in names if is_image(_objects(frame.columns[name][:1])[0])]
    paths = [
        name
        for each in (*manifest.PATH_NAMES, *manifest.ID_NAMES)
        for name in names
        if plain(name) == each
    ]
    paths = [name for name in paths if _is_manifest(frame, name)]
    return str(find_column("input", names, frame.name, chosen, pictures or paths[:1]))


def _is_manifest(frame: _Frame, column: str) -> bool:
    cells = frame.columns[column]
    if isinstance(cells, pa.ChunkedArray):
        return b"huggingface" not in (frame.metadata or {}) and isinstance(cells[0].as_py(), str)
    return all(isinstance(cell, str | os.PathLike) for cell in cells)


def _as_listing(frame: _Frame, input_column: str) -> manifest.Listing:
    cells = zip(*map(_objects, frame.columns.values()), strict=True)
    rows = [(rows_of(frame.name)(i), [*map(text_of, row)]) for i, row in enumerate(cells)]
    header, here = list(frame.columns), Path.cwd()
    return manifest.Listing(frame.name, frame.split, header, rows, input_column, here, here)


def _as_arrow(frame: _Frame, input_column: str, bit_depth: int) -> arrow.Table:
    others = {name: _array(cells) for name, cells in frame.columns.items() if name != input_column}
    table = pa.table(others, metadata=frame.metadata)

    def batches(names: list[str]) -> Iterator[pa.RecordBatch]:
        return iter(table.select(names).combine_chunks().to_batches(_BATCH_ROWS))

    inputs = _inputs(f"{frame.name}: {input_column!r}", frame.columns[input_column], bit_depth)
    return arrow.Table(
        frame.name, frame.split, frame.rows, table.schema, batches, inputs, input_column
    )


def _array(cells: _Cells) -> pa.Array | pa.ChunkedArray:
    """A column that Arrow has no type for, such as numbers mixed with text, becomes text."""
    if isinstance(cells, pa.ChunkedArray):
        return cells
    plain_cells = [c.tolist() if isinstance(c, np.generic) else c for c in cells]
    try:
        return pa.array(plain_cells, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError):
        return pa.array([None if is_missing(c) else str(c) for c in plain_cells])


def _inputs(name: str, cells: _Cells, bit_depth: int) -> arrow.Inputs:
    """Arrays of one shape are read as in an .npz. Other cells become image files one by one."""
    if isinstance(cells, pa.ChunkedArray):
        cells = arrow.tensors(cells)
    if isinstance(cells, list) and all(_is_array(cell) for cell in cells):
        with explained(f"{name} holds a cell that is not an array", ValueError, TypeError):
            arrays = [np.asarray(cell) for cell in cells]
        odd = [row for row, array in enumerate(arrays) if array.shape != arrays[0].shape]
        if odd and arrays[0].ndim < 2:
            shapes = f"{arrays[odd[0]].shape}, not {arrays[0].shape}"
            raise InputError(f"{name}, row {odd[0]}: the features have the shape {shapes}.")
        cells = cells if odd else np.stack(arrays)
    if isinstance(x := cells, np.ndarray):
        if x.ndim < 2 or not x.size or x.dtype.kind not in "biuf":
            raise InputError(
                f"{name} must hold images or feature vectors, not {x.dtype} {x.shape}."
            )
        if x.ndim == 2:
            return lambda rows, _: x[rows]
        pixels, scale = images.channels_last(x, name), images.pixel_scale([x], name, bit_depth)
        return lambda rows, _: images.to_uint8(pixels[rows], scale)

    def image_files(rows: np.ndarray, where: Where) -> list[bytes]:
        return [_image_file(x[int(row)], where(i), bit_depth) for i, row in enumerate(rows)]

    return image_files


def _is_array(cell: object) -> bool:
    return isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) > 0


def _image_file(cell: object, where: str, bit_depth: int) -> bytes:
    cell = cell.as_py() if isinstance(cell, pa.Scalar) else cell
    if isinstance(cell, Mapping):  # As Hugging Face keeps an image.
        cell = cell.get("bytes") or cell.get("path")
    with explained(where, InputError, ValueError, end="."):
        if isinstance(cell, bytes | bytearray | memoryview):
            return bytes(cell)
        if isinstance(cell, str | os.PathLike):
            return images.read_file(files.user_path(cell))
        if _is_array(cell):
            x = images.channels_last(np.asarray(cell)[None], "the input")
            pixels = images.to_uint8(x, images.pixel_scale([x], "the input", bit_depth))[0]
            cell = Image.fromarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3)))
        if isinstance(cell, Image.Image):
            return images.as_file(cell)
    found = "missing" if is_missing(cell) else f"a {type(cell).__name__}"
    raise InputError(
        f"{where}: the input is {found}. Give an image, its path or bytes, or an array."
    )
