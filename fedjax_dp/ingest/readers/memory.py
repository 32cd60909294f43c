"""Data that the caller holds in memory, whose inputs may be Python objects."""

import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
import pyarrow as pa
from PIL import Image

from fedjax_dp import files
from fedjax_dp.data import images
from fedjax_dp.data.rgb import Window
from fedjax_dp.data.spelling import split_named
from fedjax_dp.errors import InputError, explained, some
from fedjax_dp.ingest.examples import Source, from_tables
from fedjax_dp.ingest.readers import arrays, parquet
from fedjax_dp.ingest.reading import Reading
from fedjax_dp.ingest.table import Cell, Column, Kind, Table, is_missing, named_columns, rows_of

_NAME = "data"  # In messages, as the argument is called.
_Rows: TypeAlias = Sequence[Mapping[str, object]]
_Cells: TypeAlias = pa.ChunkedArray | np.ndarray | list[object]


class ArrowTable(Protocol):
    """A table of pyarrow, pandas, Polars and the like."""

    def __arrow_c_stream__(self) -> object: ...


class HuggingFaceDataset(Protocol):
    def with_format(self, type: str, /) -> object: ...


# A mapping holds the arrays of an .npz, or columns, or a table for each split.
InMemory: TypeAlias = Mapping[str, object] | _Rows | ArrowTable | HuggingFaceDataset


def read(data: InMemory, reading: Reading) -> Source:
    """Reads arrays as an .npz file's would be, and anything else as one table or one per split."""
    keyed = data if isinstance(data, Mapping) else {}
    if any(arrays.split_and_field(str(key)) for key in keyed):
        reading.note(format="arrays")
        return arrays.in_memory(_NAME, {str(key): keyed[key] for key in keyed}, reading)
    splits = {key: split_named(str(key)) for key in keyed}
    if not (splits and all(splits.values())) and not any(map(_is_table, keyed.values())):
        tables = [_table(_NAME, None, data, reading)]
    elif unknown := [key for key, split in splits.items() if not split]:
        raise InputError(f"{_NAME}: the split {unknown[0]!r} is not train, val or test. Remove it.")
    else:
        tables = [_table(f"{_NAME}[{k!r}]", s, keyed[k], reading) for k, s in splits.items()]
    source = from_tables(_NAME, tables, reading)
    reading.note(format="a table of image paths" if source.files else "a table")
    return source


def _is_table(value: object) -> bool:
    return isinstance(value, Mapping) or hasattr(value, "columns") or hasattr(value, "column_names")


def _table(name: str, split: str | None, table: object, reading: Reading) -> Table:
    """Takes named columns of one length from any library."""
    metadata = None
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
        metadata = whole.schema.metadata
    else:
        raise InputError(
            f"{name} cannot be a {type(table).__name__}. Give a dict with train_x and train_y, "
            "a table with columns of inputs and labels, or a dict of such tables by split."
        )
    pairs = [(str(key), _cells(f"{name}: {key!r}", column)) for key, column in pairs]
    if len(lengths := {len(cells) for _, cells in pairs}) > 1:
        counts = some((f"{key} has {len(cells)}" for key, cells in pairs), 20)
        raise InputError(f"{name}: the numbers of rows differ: {counts}.")
    declared = parquet.class_names(metadata)

    def column(key: str, cells: _Cells) -> Column:
        kind = _kind(next((cell for cell in _objects(cells) if not is_missing(cell)), None))
        # Paths make a manifest, except in Hugging Face's tables, whose labels keep their classes.
        is_paths = kind == "values" and b"huggingface" not in (metadata or {})
        is_paths = is_paths and all(isinstance(c, str | os.PathLike) for c in _objects(cells))
        inputs = functools.partial(_inputs, name, key, cells, reading)
        values = functools.partial(_values, cells, kind)
        return Column(values, kind, None if is_paths else inputs, declared.get(key, ()))

    columns = named_columns((key, column(key, cells)) for key, cells in pairs)
    return Table(name, max(lengths, default=0), columns, rows_of(name), split)


def _cells(name: str, column: object) -> _Cells:
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return pa.chunked_array([column]) if isinstance(column, pa.Array) else column
    if getattr(column, "ndim", 0) > 1:
        return np.asarray(column)
    if isinstance(column, str | bytes | Mapping) or not isinstance(column, Iterable):
        raise InputError(f"{name} must be a column of cells, not a {type(column).__name__}.")
    return column.tolist() if hasattr(column, "tolist") else list(column)


def _objects(cells: _Cells) -> Iterator[object]:
    return (c.as_py() for c in cells) if isinstance(cells, pa.ChunkedArray) else iter(cells)


def _kind(cell: object) -> Kind:
    embedded = isinstance(cell, Mapping) and "bytes" in cell
    if embedded or isinstance(cell, Image.Image) or getattr(cell, "ndim", 0) > 1:
        return "images"
    if _is_array(cell):
        kinds = set(map(type, _plain(cell)))
        if list in kinds:
            return "nested cells"
        return "vectors" if kinds <= {int, float} else "lists"
    return "bytes" if isinstance(cell, bytes) else "values"


def _values(cells: _Cells, kind: Kind) -> Iterable[object]:
    """Numbers that are mixed with text become text, as in a file."""
    mixed = kind == "values" and any(isinstance(cell, str) for cell in _objects(cells))
    return (str(c) if mixed and c is not None else c for c in map(_plain, _objects(cells)))


def _plain(cell: object) -> Any:
    """A cell as None, a number, a text or a list of those."""
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    if isinstance(cell, list | tuple | set):
        return [*map(_plain, cell)]
    if is_missing(cell):
        return None
    return cell if isinstance(cell, Cell) else str(cell)


def _inputs(table: str, key: str, cells: _Cells, reading: Reading) -> Iterable[np.ndarray | bytes]:
    """Arrays of one shape and type are read as in an .npz, and other cells as image files."""
    name = f"{table}: {key!r}"
    if isinstance(cells, pa.ChunkedArray) and isinstance(cells.type, pa.FixedShapeTensorType):
        cells = cells.to_pylist() if cells.null_count else cells.combine_chunks().to_numpy_ndarray()
    elif isinstance(cells, pa.ChunkedArray):
        cells = [cell for chunk in cells.chunks for cell in parquet.inputs_in(chunk)]
    if isinstance(cells, list) and all(_is_array(cell) for cell in cells):
        with explained(f"{name} holds a cell that is not an array", ValueError, TypeError):
            rows = [np.asarray(cell) for cell in cells]
        odd = [i for i, row in enumerate(rows) if row.shape != rows[0].shape]
        if odd and rows[0].ndim < 2:
            shapes = f"{rows[odd[0]].shape}, not {rows[0].shape}"
            raise InputError(f"{name}, row {odd[0]}: the features have the shape {shapes}.")
        # One image of another type must not change the type, and so the scale, of the others.
        if not odd and (rows[0].ndim < 2 or len({row.dtype for row in rows}) == 1):
            cells = np.stack(rows)
    if isinstance(cells, np.ndarray) and not (reading.config.mixed_sizes and cells.ndim > 2):
        return images.array_inputs(cells, name, reading.window)
    return (_image_file(cell, rows_of(table)(i), reading.window) for i, cell in enumerate(cells))


def _is_array(cell: object) -> bool:
    return isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) > 0


def _image_file(cell: object, where: str, window: Window | None) -> bytes:
    if isinstance(cell, Mapping):  # As Hugging Face keeps an image.
        cell = cell.get("bytes") or cell.get("path")
    with explained(where, InputError, ValueError, end="."):
        if isinstance(cell, bytes | bytearray | memoryview):
            return bytes(cell)
        if isinstance(cell, str | os.PathLike):
            return images.read_file(files.user_path(cell))
        if _is_array(cell):
            batch = np.atleast_2d(np.asarray(cell))[None]
            (pixels,) = images.array_inputs(batch, "the input", window)
            cell = Image.fromarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3)))
        if isinstance(cell, Image.Image):
            return images.as_file(cell)
    kind = "missing" if is_missing(cell) else f"a {type(cell).__name__}"
    raise InputError(f"{where}: the input is {kind}. Give an image, a path, bytes or an array.")
