"""Data that the caller holds in memory -> the client store, as its file would convert."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol, TypeAlias

from fedjax_dp import files
from fedjax_dp.data import convert, store
from fedjax_dp.data.readers import frames, npz
from fedjax_dp.data.reading import Reading
from fedjax_dp.data.source import Columns, Source, split_named
from fedjax_dp.errors import InputError

_NAME = "data"  # In messages, as the argument is called.


class ArrowTable(Protocol):
    """A table of pyarrow, pandas, Polars and the like."""

    def __arrow_c_stream__(self) -> object: ...


class HuggingFaceDataset(Protocol):
    def with_format(self, type: str, /) -> object: ...


# A mapping holds the arrays of an .npz, or columns, or a table for each split. A sequence has rows.
InMemory: TypeAlias = (
    Mapping[str, object] | Sequence[Mapping[str, object]] | ArrowTable | HuggingFaceDataset
)


def store_from(data: InMemory, columns: Columns) -> store.Store:
    """Converts on every call, since nothing tells whether an object has changed.

    The store is kept under a digest of all its files, so equal data takes its room once.
    """
    cache, reading = files.cache_dir("data"), Reading(columns, {"source": "the data in memory"})
    with (
        reading.logged(),
        files.writing(cache),
        tempfile.TemporaryDirectory(".partial", dir=cache) as scratch,
    ):
        converted = Path(scratch) / "store"
        converted.mkdir()
        convert.write_store(_source(data, reading), converted, reading)
        paths = (path for path in converted.rglob("*") if path.is_file())
        key = files.digest({str(p.relative_to(converted)): files.file_digest(p) for p in paths})
        with files.locked(folder := cache / key[:32]):
            if not folder.exists():
                converted.rename(folder)
    return store.open_store(folder, reading)


def _source(data: InMemory, reading: Reading) -> Source:
    columns = reading.columns
    if not isinstance(data, Mapping):
        return frames.read(_NAME, [(_NAME, None, data)], reading)
    if any(npz.split_and_field(str(key)) for key in data):
        if columns.input or columns.label or columns.client:
            raise InputError(f"{_NAME} has no columns to choose from. Leave data.*_column empty.")
        reading.note(format="arrays")
        return npz.from_arrays(_NAME, {str(key): value for key, value in data.items()}, reading)
    splits = {key: split_named(str(key)) for key in data}
    if not (splits and all(splits.values())) and not any(map(_is_table, data.values())):
        return frames.read(_NAME, [(_NAME, None, data)], reading)
    if unknown := [key for key, split in splits.items() if not split]:
        raise InputError(f"{_NAME}: the split {unknown[0]!r} is not train, val or test. Remove it.")
    tables = [(f"{_NAME}[{key!r}]", split, data[key]) for key, split in splits.items()]
    return frames.read(_NAME, tables, reading)


def _is_table(value: object) -> bool:
    return isinstance(value, Mapping) or hasattr(value, "columns") or hasattr(value, "column_names")
