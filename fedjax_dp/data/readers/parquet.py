"""Parquet files in the Hugging Face layout: an image or feature column, labels, and user ids."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fedjax_dp.data import images
from fedjax_dp.data.readers.table import find_column
from fedjax_dp.data.source import Chunk, Columns, Source, require_split, rows_of, splits_mentioned
from fedjax_dp.errors import InputError, some

_BATCH_ROWS, _BATCH_BYTES = 512, 2**26


def read(root: Path, paths: list[Path], columns: Columns) -> Source:
    """`paths` are the Parquet files under the folder `root`, or just `root` itself."""
    _check_shards(paths)
    rows, class_names = 0, []
    for path in paths:
        with _opened(path) as file:
            _batch_rows(path, file)  # Refuses huge rows before any are read.
            rows += file.metadata.num_rows
            label = _roles(path, file.schema_arrow, columns)["label"]
            class_names.append(_class_names(file.schema_arrow).get(label))
        if class_names[-1] != class_names[0]:
            raise InputError(f"{paths[0]} and {path} declare different classes for {label!r}.")
    splits = {path: _split_of(path, root) for path in paths}
    default = None if any(splits.values()) else "train"
    width = 0 if class_names[0] else _matrix_width(paths[0], label)
    chunks = (c for path in paths for c in _chunks(path, splits[path] or default, columns))
    if width:
        matrices = (_as_matrix(chunk, width) for chunk in chunks)
        return Source(str(root), matrices, [*map(str, range(width))], rows)
    return Source(str(root), chunks, class_names[0] or _flair_names(paths, label), rows)


def _matrix_width(path: Path, label: str) -> int:
    """The length of the label lists if they are 0/1 vectors rather than lists of classes, or 0."""
    with _opened(path) as file:
        if not _is_list(file.schema_arrow.field(label).type) or not file.metadata.num_rows:
            return 0
        cells = next(file.iter_batches(_batch_rows(path, file), columns=[label]))[0].to_pylist()
    width = len(cells[0] or ())
    vectors = all(cell and len(cell) == width and set(cell) <= {0, 1} for cell in cells)
    return width if vectors and width > 1 else 0


def _as_matrix(chunk: Chunk, width: int) -> Chunk:
    """Stacks a chunk's 0/1 label lists into a matrix [N, width]."""
    for row, cell in enumerate(chunk.y):
        if not isinstance(cell, list) or len(cell) != width:
            raise InputError(f"{chunk.where(row)}: the label is not {width} values of 0 or 1.")
    return chunk._replace(y=np.array(chunk.y, float))


def _flair_names(paths: list[Path], label: str) -> list[str] | None:
    """FLAIR defines its classes as the sorted names in all splits. None for other data."""
    names: set[str] = set()
    for path in paths:
        with _opened(path) as file:
            schema = file.schema_arrow
            if "fine_grained_labels" not in schema.names or not _is_list(schema.field(label).type):
                return None
            names |= set(pc.unique(pc.list_flatten(file.read([label])[0])).drop_null().to_pylist())
    return sorted(names) if all(isinstance(name, str) for name in names) else None


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not a complete Parquet file: {error}") from error


def _batch_rows(path: Path, file: pq.ParquetFile) -> int:
    """How many rows to read at once. Values are counted too, as repeats take no room on disk."""
    row_bytes = 1
    for group in map(file.metadata.row_group, range(file.num_row_groups)):
        columns = map(group.column, range(group.num_columns))
        size = sum(max(each.total_uncompressed_size, 4 * each.num_values) for each in columns)
        row_bytes = max(row_bytes, size // max(1, group.num_rows))
    if row_bytes > images.MAX_FILE_BYTES:
        raise InputError(f"{path} has rows of over {images.MAX_FILE_BYTES >> 20} MiB. Shrink them.")
    return max(1, min(_BATCH_ROWS, _BATCH_BYTES // row_bytes))


def _check_shards(paths: list[Path]) -> None:
    """A folder with train-00000-of-00005 must have the other four too."""
    shards: dict[tuple[Path, int], set[int]] = {}
    for path in paths:
        if match := re.fullmatch(r"(.*)-(\d{1,6})-of-(\d{1,6})(-\w+)?", path.stem):
            shards.setdefault((path.parent / match[1], int(match[3])), set()).add(int(match[2]))
    for (prefix, total), found in shards.items():
        if len(found) < total and len(paths) > 1:
            raise InputError(
                f"{prefix}-*: only the shards {some(sorted(found))} of {total} are there. Fetch "
                "the others, or drop '-of-N' from the file names to use a part on purpose."
            )


def _split_of(path: Path, root: Path) -> str | None:
    """From the file's name or, failing that, from the nearest folder below `root`."""
    for name in (path.stem, *reversed(path.relative_to(root).parts[:-1])):
        if len(found := splits_mentioned(name)) == 1:
            return found.pop()
    return None


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """The ClassLabel columns of the Hugging Face metadata, with their names."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        inner = {
            k: v[0] if isinstance(v, list) else v.get("feature", v) for k, v in features.items()
        }
        return {k: list(v["names"]) for k, v in inner.items() if "names" in v and k in schema.names}
    except (TypeError, LookupError, ValueError, AttributeError):
        return {}


def _is_list(dtype: pa.DataType) -> bool:
    types = pa.types
    return types.is_list(dtype) or types.is_large_list(dtype) or types.is_fixed_size_list(dtype)


def _is_image(dtype: pa.DataType) -> bool:
    if pa.types.is_struct(dtype) and dtype.get_field_index("bytes") >= 0:
        dtype = dtype.field("bytes").type
    return pa.types.is_binary(dtype) or pa.types.is_large_binary(dtype)


def _is_vector(dtype: pa.DataType) -> bool:
    tests = (pa.types.is_floating, pa.types.is_integer)
    return _is_list(dtype) and any(test(dtype.value_type) for test in tests)


def _is_scalar(dtype: pa.DataType) -> bool:
    dtype = dtype.value_type if pa.types.is_dictionary(dtype) else dtype
    tests = ("integer", "floating", "boolean", "string", "large_string", "string_view", "binary")
    return any(getattr(pa.types, f"is_{test}")(dtype) for test in tests)


def _roles(path: Path, schema: pa.Schema, columns: Columns) -> dict[str, str]:
    """Role -> column, for the roles that the file has."""
    names = schema.names
    pictures = [field.name for field in schema if _is_image(field.type)]
    found = {
        "input": find_column("input", names, path, columns.input, pictures),
        "label": find_column("label", names, path, columns.label, list(_class_names(schema))),
        "client": find_column("client", names, path, columns.client),
        "coarse": find_column("coarse", names, path),
    }
    found["split"] = find_column("split", [n for n in names if n not in found.values()], path)
    roles = {role: name for role, name in found.items() if name is not None}
    for role, name in roles.items():
        dtype = schema.field(name).type
        if role == "input":
            fits = _is_image(dtype) or _is_vector(dtype)
        else:
            fits = _is_scalar(dtype.value_type if role == "label" and _is_list(dtype) else dtype)
        if not fits:
            raise InputError(f"{path}: the {role} column {name!r} cannot be of the type {dtype}.")
    return roles


def _chunks(path: Path, split: str | None, columns: Columns) -> Iterator[Chunk]:
    with _opened(path) as file:
        roles = _roles(path, file.schema_arrow, columns)
        if split is None and "split" not in roles:
            raise InputError(f"{path}: put train, val or test in its name, as in the other files.")
        if file.metadata.num_rows == 0:
            raise InputError(f"{path} is empty. Fill it or leave it out.")
        start = 0
        for batch in file.iter_batches(_batch_rows(path, file), columns=list(set(roles.values()))):
            splits = [split] * len(batch)
            if "split" in roles:
                named, where = batch[roles["split"]].to_pylist(), rows_of(path, start)
                splits = [require_split(name, where(row)) for row, name in enumerate(named)]
            for name in dict.fromkeys(splits):
                rows = np.flatnonzero([each == name for each in splits])
                yield _chunk(str(name), batch.take(rows), roles, path, start + rows)
            start += len(batch)


def _chunk(
    split: str, batch: pa.RecordBatch, roles: dict[str, str], path: Path, rows: np.ndarray
) -> Chunk:
    def where(row: int) -> str:
        return rows_of(path)(rows[row])

    cells = {role: batch[name].to_pylist() for role, name in roles.items() if role != "input"}
    x = _inputs(batch[roles["input"]], where)
    return Chunk(split, x, cells["label"], where, cells.get("client"), cells.get("coarse"))


def _inputs(column: pa.Array, where: Callable[[int], str]) -> np.ndarray | list[bytes]:
    if pa.types.is_struct(column.type):
        column = pc.struct_field(column, "bytes")
    if column.null_count:
        row = column.is_null().index(True).as_py()
        raise InputError(f"{where(row)}: the input is missing. Images must be embedded as bytes.")
    if not _is_list(column.type):
        return column.to_pylist()
    lengths = pc.list_value_length(column).to_numpy()
    if (odd := np.flatnonzero(lengths != lengths[0])).size:
        raise InputError(f"{where(odd[0])}: {lengths[odd[0]]} features, not {lengths[0]}.")
    return column.flatten().to_numpy(zero_copy_only=False).reshape(len(column), lengths[0])
